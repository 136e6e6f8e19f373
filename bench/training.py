"""Trains each workload on nnscript and on its peers in turn, and compares time, memory and loss."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import catalogue as c
from harness import FLAGS, PATIENCE_S, Bench, launch, steady_s
from report import Section, at_least, number, percent, progress, table, times, verdict

OURS = "nnscript"
FAMILIES = [c.TORCH, c.JAX, c.TENSORFLOW, c.CANDLE]
KERAS_TINY_MODELS = 5
# Initial weights and data differ between the programs, so their losses agree only roughly.
# On the CNN the peers themselves end anywhere from 0.005 to 2.
LOSS_FACTOR = 1.5
CLOSE = 1.5  # a peer within this factor of the fastest runs in the later rounds too
SHARE = 0.85  # of the peak, which meets a target too


@dataclass(frozen=True)
class Result:
    """A run that the time limit stopped has only the peak that it had reached by then."""

    workload: str
    program: str
    peak_rss_mb: float
    version: str | None = None
    steady_s: float | None = None
    launch_s: float | None = None
    final_loss: float | None = None

    @property
    def family(self) -> str:
        return self.program.partition(",")[0]


Figure = Callable[[Result], float | None]


def chosen(bench: Bench) -> list[c.Workload]:
    return [workload for workload in c.WORKLOADS if workload.name in bench.args.workloads]


def programs(bench: Bench, workload: c.Workload) -> list[str]:
    peers = list(workload.peers)
    if bench.args.every_setting:
        peers += [*c.USUAL, c.TORCH_CPU, *(c.RARELY_BEST if workload.name != "rebuild" else [])]
    return [OURS, *(peer for peer in dict.fromkeys(peers) if peer != c.TORCH_CPU or bench.args.torch_cpu_python)]


def contenders(results: list[Result]) -> list[str]:
    """nnscript, and the peers that could still turn out to be the fastest."""
    fastest = best(results, lambda result: result.steady_s, *FAMILIES)
    close = [result.program for result in results if result.steady_s and result.steady_s < fastest * CLOSE]
    return list(dict.fromkeys([OURS, *close]))


def command(bench: Bench, program: str, workload: c.Workload, models: int) -> list[str]:
    name, epochs = workload.name, str(workload.epochs)
    if program == OURS:
        return bench.nnscript("workload.rhai", f"workload={name}", f"epochs={epochs}", f"models={models}")
    if program == c.CANDLE:
        return [bench.candle, name, epochs, str(models)]
    script, *settings = {
        c.TORCH: "torch_peer.py",
        c.TORCH_CPU: "torch_peer.py",
        c.TORCH_COMPILED: "torch_peer.py --compile",
        c.JAX: "keras_peer.py --backend jax",
        c.JAX_GROUPED: "keras_peer.py --backend jax --steps-per-execution 32",
        c.TENSORFLOW: "keras_peer.py --backend tensorflow",
        c.TENSORFLOW_GROUPED: "keras_peer.py --backend tensorflow --steps-per-execution 32",
        c.TENSORFLOW_XLA: "keras_peer.py --backend tensorflow --jit on",
    }[program].split()
    python = bench.args.torch_cpu_python if program == c.TORCH_CPU else None
    return bench.peer(script, name, "--epochs", epochs, "--models", str(models), *settings, python=python)


def measure(bench: Bench, program: str, workload: c.Workload) -> Result:
    """Times the launch from outside: until the result arrives, less the epochs after the first."""
    fewer = workload.name == "tiny" and program.startswith("Keras")
    models = KERAS_TINY_MODELS if fewer else c.TINY_MODELS
    limit_s = PATIENCE_S if program == OURS else bench.args.limit
    outcome = launch(command(bench, program, workload, models), bench.threads, limit_s)
    if program != OURS and outcome.stopped_at_rss_mb is not None and not outcome.records:
        progress(f"{workload.name}, {program}: stopped after {limit_s} s")
        return Result(workload.name, program, outcome.stopped_at_rss_mb)
    # A peer may be stopped while it shuts down, with its result already in.
    [report] = outcome.records if outcome.stopped_at_rss_mb and outcome.records else outcome.checked()
    seconds = steady_s(report) * c.TINY_MODELS / models
    progress(f"{workload.name}, {program}: {seconds:.3f} s")
    return Result(
        workload=workload.name,
        program=program,
        peak_rss_mb=report["peak_rss_mb"],
        version=report["version"],
        steady_s=seconds,
        launch_s=outcome.first_record_s - sum(report["epoch_s"][1:]),
        final_loss=report["final_loss"],
    )


def best(results: list[Result], figure: Figure, *families: str) -> float:
    """The lowest figure of these programs, which is infinite if none has one."""
    figures = (figure(result) for result in results if result.family in families)
    return min((value for value in figures if value is not None), default=math.inf)


def comparison(
    title: str,
    groups: dict[c.Workload, list[Result]],
    figure: Figure,
    headings: list[str],
    judge: Callable[[c.Workload, float, float], list[str]],
) -> list[str]:
    """A table with each peer at its best setting, and the best of them in bold.

    `judge` gives the cells under `headings`, from our figure and the best peer's.
    """
    rows = []
    for workload, results in groups.items():
        ours, theirs = best(results, figure, OURS), best(results, figure, *FAMILIES)
        row = [workload.name, number(ours)]
        for family in FAMILIES:
            value, runs = best(results, figure, family), [run for run in results if run.family == family]
            if math.isinf(value):
                row.append("stopped" if runs else "")
                continue
            unfinished = all(run.steady_s is None for run in runs)
            cell = ("≥ " if unfinished else "") + number(value)
            row.append(f"**{cell}**" if value == theirs else cell)
        rows.append(row + ([""] * len(headings) if math.isinf(theirs) else judge(workload, ours, theirs)))
    return [f"**{title}**", table(["Workload", OURS, *FAMILIES, *headings], rows)] if rows else []


def judge_speed(bench: Bench, workload: c.Workload, ours: float, theirs: float) -> list[str]:
    ratio = theirs / ours
    share = bench.share(workload.gflop, ours)
    if workload.avx2_speed:
        wanted = workload.speed if "avx512f" in FLAGS else workload.avx2_speed
        target = verdict(f"{wanted:g}×", ratio >= wanted)
    elif share is None:
        target = verdict(f"{workload.speed:g}×", ratio >= workload.speed)
    else:
        target = verdict(f"{workload.speed:g}× or {SHARE:.0%}", ratio >= workload.speed or share >= SHARE)
    return [times(ratio), percent(share), target]


def failures(workload: c.Workload, results: list[Result]) -> list[str]:
    peers = [result for result in results if result.program != OURS and result.steady_s is not None]
    if not peers:
        progress(f"{workload.name} is not compared, as no peer finished it: raise --limit")
        return []
    found = []
    fastest = min(peers, key=lambda result: result.steady_s or 0)
    ratio = (fastest.steady_s or 0) / best(results, lambda result: result.steady_s, OURS)
    if ratio < workload.floor:
        found.append(f"{workload.name} has regressed to {times(ratio)} {fastest.program}, below {workload.floor}×")
    loss = best(results, lambda result: result.final_loss, OURS)
    worst = max((result.final_loss for result in peers if result.final_loss is not None), default=math.inf)
    if not math.isfinite(loss) or loss > worst * LOSS_FACTOR:
        found.append(f"{workload.name} ends at a loss of {loss:.4g}, and the peers at {worst:.4g} at worst")
    return found


def section(bench: Bench) -> Section:
    groups: dict[c.Workload, list[Result]] = {workload: [] for workload in chosen(bench)}
    for _ in range(bench.args.rounds):
        for workload, results in groups.items():
            running = contenders(results) if results else programs(bench, workload)
            results += [measure(bench, program, workload) for program in running]

    lean = {workload: results for workload, results in groups.items() if workload.leanness}
    launched = {workload: results for workload, results in lean.items() if workload.name != "tiny"}
    everything = [result for results in groups.values() for result in results]
    versions = sorted({f"{result.family} {result.version}" for result in everything if result.version})
    settings = "every setting" if bench.args.every_setting else "their usual settings"
    ratio = "Best peer ÷ nnscript"
    peak = f"The peak was {bench.peaks['float32']:.0f} GFLOP/s. " if bench.peaks else ""
    blocks = [
        *comparison(
            "Steady epoch (s)",
            groups,
            lambda result: result.steady_s,
            [ratio, "Share of the peak", "Target"],
            partial(judge_speed, bench),
        ),
        *comparison(
            "Peak RSS (MiB)",
            lean,
            lambda result: result.peak_rss_mb,
            [ratio, "Target"],
            lambda load, ours, theirs: at_least(theirs / ours, load.leanness),
        ),
        *comparison(
            "Launch to the end of the first epoch (s)",
            launched,
            lambda result: result.launch_s,
            [ratio, "Target"],
            lambda load, ours, theirs: at_least(theirs / ours, load.launch),
        ),
        f"{peak}Rounds: {bench.args.rounds}. The peers ran at {settings}, and were stopped after "
        f"{bench.args.limit} s. {'; '.join(versions)}.",
    ]
    found = [failure for workload, results in groups.items() for failure in failures(workload, results)]
    return Section(blocks, [{"peak_gflops": bench.peaks}, *map(asdict, everything)], found)
