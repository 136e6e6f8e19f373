"""Checks how little memory nnscript trains in, and prints Markdown (Linux only). It exits with 1 on a miss."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from catalogue import JAX, TENSORFLOW, TORCH, WORKLOADS
from harness import BENCH, ROOT, Bench, Record, launch, make_parser, steady_s
from report import Section, number, progress, publish, table, times, verdict

ARENA_SLACK = 0.10
AUTOENCODER_LIMIT = "300MB"
RECOMPUTING_TIME = 1.5
MIXED_SHARE = 0.60
CHART = ROOT / "docs" / "memory.svg"
CHART_ROUNDS = 10


@dataclass(frozen=True)
class Check:
    name: str
    measured: str
    target: str = ""
    met: bool = True


def megabytes(count: float) -> str:
    return f"{number(count / 1e6)} MB"


def first_line(errors: str) -> str:
    return errors.strip().partition("\n")[0].replace("|", "\\|")


def workload(bench: Bench, name: str, *arguments: str) -> list[str]:
    return bench.nnscript("workload.rhai", f"workload={name}", *arguments)


def arenas(bench: Bench) -> Iterator[Check]:
    """A fit plans several steps, such as a short last batch and validation. The worst of them counts."""
    for name in [*(load.name for load in WORKLOADS if load.name != "rebuild"), "deep"]:
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder) / "trace.json"
            bench.records(workload(bench, name, "epochs=1", "models=1", "--profile", str(trace)))
            events = json.loads(trace.read_text())["traceEvents"]
        plans = [event["args"] for event in events if event["name"] == "plan" and event["args"]["live_bytes"]]
        worst = max(plans, key=lambda plan: (plan["arena_bytes"] / plan["live_bytes"], plan["arena_bytes"]))
        slack = worst["arena_bytes"] / worst["live_bytes"] - 1
        measured = f"{slack:.1%} of {megabytes(worst['live_bytes'])}"
        target = f"at most {ARENA_SLACK:.0%}"
        yield Check(f"{name}: arena beyond the bytes alive at once", measured, target, slack <= ARENA_SLACK)


def small_device(bench: Bench) -> Iterator[Check]:
    script = ROOT / "examples" / "leaks" / "recompile_on_small_device.rhai"
    outcome = launch(bench.nnscript(script, "--memory-limit", AUTOENCODER_LIMIT), bench.threads)
    measured = first_line(outcome.errors) if outcome.status else "trains"
    yield Check(
        f"autoencoder, rebuilt under a limit of {AUTOENCODER_LIMIT}", measured, "trains", not outcome.status
    )


def recomputing(bench: Bench) -> Iterator[Check]:
    command = workload(bench, "deep", "epochs=3")
    [usual] = bench.records(command)
    plan = usual["plan"]
    limit = usual["data_bytes"] + plan["total"] - plan["workspace"] + plan["workspace"] // 3
    outcome = launch([*command, "--memory-limit", str(limit)], bench.threads)
    name, target = "deep, under a limit", "at most a third"
    if outcome.status:
        yield Check(f"{name}: workspace", first_line(outcome.errors), target, met=False)
        return
    [lean] = outcome.checked()
    workspace, slowdown = lean["plan"]["workspace"], steady_s(lean) / steady_s(usual)
    measured = f"{workspace / plan['workspace']:.0%} of {megabytes(plan['workspace'])}"
    yield Check(f"{name}: workspace", measured, target, workspace * 3 <= plan["workspace"])
    same = usual["final_loss"] is not None and lean["final_loss"] == usual["final_loss"]
    losses = "the same" if same else f"{lean['final_loss']}, not {usual['final_loss']}"
    yield Check(f"{name}: final loss", losses, "the same", same)
    yield Check(f"{name}: time", times(slowdown), f"at most {RECOMPUTING_TIME}×", slowdown <= RECOMPUTING_TIME)


def mixed_precision(bench: Bench) -> Iterator[Check]:
    [usual] = bench.records(workload(bench, "cnn", "epochs=3"))
    [mixed] = bench.records(workload(bench, "cnn", "epochs=3", "precision=mixed_bfloat16"))
    share = mixed["plan"]["workspace"] / usual["plan"]["workspace"]
    measured = f"{share:.0%} of {megabytes(usual['plan']['workspace'])}"
    yield Check("cnn in `mixed_bfloat16`: workspace", measured, f"at most {MIXED_SHARE:.0%}", share <= MIXED_SHARE)
    yield Check("cnn in `mixed_bfloat16`: time", times(steady_s(mixed) / steady_s(usual)))


def shrinking(bench: Bench) -> Section:
    checks = []
    for measure in (arenas, small_device, recomputing, mixed_precision):
        for check in measure(bench):
            progress(f"{check.name}: {check.measured}")
            checks.append(check)
    rows = ([check.name, check.measured, verdict(check.target, check.met)] for check in checks)
    failures = [f"missed: {check.name}" for check in checks if not check.met]
    return Section([table(["Check", "Measured", "Target"], rows)], list(map(asdict, checks)), failures)


def rebuilding(bench: Bench) -> Section:
    """Builds and trains the autoencoder round after round on each program, and draws its RSS."""
    loop = ["autoencoder", "--mode", "loop", "--rounds", str(CHART_ROUNDS)]
    commands = []
    for name, backend in [(JAX, "jax"), (TENSORFLOW, "tensorflow")]:
        keras = bench.peer("keras_peer.py", *loop, "--backend", backend)
        commands += [(name, False, keras), (name, True, [*keras, "--cleanup"])]
    commands.append((TORCH, False, bench.peer("torch_peer.py", *loop, python=bench.args.torch_cpu_python)))
    commands.append(("nnscript", False, workload(bench, "autoencoder", "mode=loop", f"rounds={CHART_ROUNDS}")))

    series: list[Record] = []
    rows = []
    for name, cleanup, command in commands:
        [report] = bench.records(command)
        label = name + (", with clean-up" if cleanup else "")
        label += ", CPU-only build" if name == TORCH and bench.args.torch_cpu_python else ""
        progress(f"{label}: {report['rss_mb']}")
        series.append(report | {"family": name, "label": label, "cleanup": cleanup})
        figures = [report["rss_mb"][0], report["rss_mb"][-1], report["peak_rss_mb"]]
        rows.append([label, report["version"], *(f"{figure:,.0f}" for figure in figures)])
    subprocess.run([bench.python, BENCH / "chart.py", CHART], input=json.dumps(series), text=True, check=True)
    header = ["RSS (MiB)", "Version", "After round 1", f"After round {CHART_ROUNDS}", "Peak"]
    return Section([table(header, rows)], series)


def main() -> None:
    sections = {"shrinking": shrinking, "rebuilding": rebuilding}
    parser = make_parser(__doc__)
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=sections,
        default=["shrinking"],
        metavar="NAME",
        help="shrinking (the default), or rebuilding, which runs the peers and redraws docs/memory.svg",
    )
    bench = Bench(parser.parse_args())
    publish(bench, ((name, sections[name](bench)) for name in bench.args.sections))


if __name__ == "__main__":
    main()
