"""Runs the workloads on nnscript and on its peers, interleaved, and prints the ratios (Linux only).

The first run installs the peers into target/peers. The exit status is 1 if nnscript is slower
than the fastest peer on any workload, or ends at a clearly higher loss than all of them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

BENCH = Path(__file__).resolve().parent
ROOT = BENCH.parent
WORKLOADS = ["cnn", "lstm", "mlp", "autoencoder", "rebuild"]
OURS = "nnscript"
# Initial weights and data differ between the programs, so their losses agree only roughly.
# On the CNN the peers themselves end anywhere from 0.005 to 2.
LOSS_FACTOR = 1.5


@dataclass(frozen=True)
class Result:
    program: str
    version: str
    workload: str
    threads: int
    steady_s: float
    launch_s: float
    peak_rss_mb: float
    final_loss: float


def install_peers() -> Path:
    """An interpreter that has the peers at the listed versions."""
    home, requirements = ROOT / "target" / "peers", BENCH / "peers" / "requirements.txt"
    python, stamp = home / "bin" / "python", home / "requirements.txt"
    if not stamp.exists() or stamp.read_text() != requirements.read_text():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
        stamp.write_text(requirements.read_text())
    return python


def programs(args: argparse.Namespace, workload: str, threads: int) -> Iterator[tuple[str, list[str]]]:
    """nnscript, and each peer at each setting that can be its best."""
    count = ["--threads", str(threads)]
    yield OURS, [args.binary, *count, "--quiet", str(BENCH / "workload.rhai"), f"workload={workload}"]

    torch = [str(BENCH / "peers" / "torch_peer.py"), workload, *count]
    yield "PyTorch", [args.python, *torch]
    if args.torch_cpu_python:
        yield "PyTorch, CPU-only build", [args.torch_cpu_python, *torch]
    if args.compile and workload != "rebuild":
        yield "PyTorch, compiled", [args.python, *torch, "--compile"]

    for backend, name in [("jax", "Keras on JAX"), ("tensorflow", "Keras on TensorFlow")]:
        keras = [args.python, str(BENCH / "peers" / "keras_peer.py"), workload, *count, "--backend", backend]
        yield name, keras
        # Grouping pays only where steps are short, and takes JAX minutes to compile on the CNN.
        if workload in ("mlp", "lstm"):
            yield f"{name}, 32 steps a call", [*keras, "--steps-per-execution", "32"]


def measure(program: str, command: list[str], workload: str, threads: int) -> Result:
    """Times the launch from outside: until the result arrives, less the epochs after the first."""
    cpus = sorted(os.sched_getaffinity(0))[:threads]
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cpus),
        ) as process:
            line = next((line for line in process.stdout or [] if line.startswith("{")), None)
            elapsed = time.perf_counter() - started
        if process.returncode != 0 or line is None:
            errors.seek(0)
            sys.exit(f"{program} failed on {workload}: {' '.join(command)}\n{errors.read()}")
    report = json.loads(line)
    return Result(
        program=program,
        version=report["version"],
        workload=workload,
        threads=threads,
        steady_s=report["steady_s"],
        launch_s=elapsed - sum(report["epoch_s"][1:]),
        peak_rss_mb=report["peak_rss_mb"],
        final_loss=float("nan") if report["final_loss"] is None else report["final_loss"],
    )


def compare(results: list[Result], figure: Callable[[Result], float]) -> tuple[float, Result]:
    """nnscript's best figure, and the peer's run that has the best of theirs."""
    ours = min(figure(result) for result in results if result.program == OURS)
    return ours, min((result for result in results if result.program != OURS), key=figure)


def report(results: list[Result]) -> list[str]:
    """Prints a table for each measure, and returns what falls short."""
    groups: dict[tuple[str, int], list[Result]] = {}
    for result in results:
        groups.setdefault((result.workload, result.threads), []).append(result)
    measures: list[tuple[str, Callable[[Result], float]]] = [
        ("Steady epoch (s)", lambda result: result.steady_s),
        ("Launch to the end of the first epoch (s)", lambda result: result.launch_s),
        ("Peak RSS (MiB)", lambda result: result.peak_rss_mb),
    ]
    for title, figure in measures:
        print(f"\n### {title}\n\n| Workload | Threads | nnscript | Best peer | Which | Peer ÷ nnscript |")
        print("|---|--:|--:|--:|---|--:|")
        for (workload, threads), group in groups.items():
            ours, peer = compare(group, figure)
            cells = [workload, threads, f"{ours:.3g}", f"{figure(peer):.3g}", peer.program]
            print("|", " | ".join(map(str, cells)), f"| {figure(peer) / ours:.1f}× |")
    versions = sorted({f"{result.program.split(',')[0]} {result.version}" for result in results})
    print("\nVersions:", "; ".join(versions))

    shortfalls = []
    for (workload, threads), group in groups.items():
        ours, peer = compare(group, lambda result: result.steady_s)
        if ours > peer.steady_s:
            shortfalls.append(f"{workload} on {threads} thread(s) is slower than {peer.program}")
        loss = next(result.final_loss for result in group if result.program == OURS)
        worst = max(result.final_loss for result in group if result.program != OURS)
        if not loss <= worst * LOSS_FACTOR:
            shortfalls.append(f"{workload} ends at a loss of {loss:.4g}, and the peers at {worst:.4g} at worst")
    return shortfalls


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=1, help="times through everything; the best counts")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile, which is slow to start")
    parser.add_argument("--python", help="an interpreter that already has peers/requirements.txt")
    parser.add_argument("--torch-cpu-python", help="one with PyTorch's CPU-only build, which is the leanest")
    parser.add_argument("--binary", help="the nnscript to measure (default: build the release)")
    parser.add_argument("--json", type=Path, help="write every run's figures here")
    args = parser.parse_args()
    cpus = len(os.sched_getaffinity(0))
    if args.rounds < 1 or not all(1 <= threads <= cpus for threads in args.threads):
        parser.error(f"--rounds must be at least 1, and --threads from 1 to {cpus}")
    return args


def main() -> None:
    args = parse_arguments()
    args.python = args.python or str(install_peers())
    if not args.binary:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
        args.binary = str(ROOT / "target" / "release" / "nnscript")

    results = []
    for _ in range(args.rounds):
        for workload in args.workloads:
            for threads in args.threads:
                for program, command in programs(args, workload, threads):
                    result = measure(program, command, workload, threads)
                    print(f"{workload}, {threads} thread(s), {program}: {result.steady_s:.3f} s", file=sys.stderr)
                    results.append(result)
    if args.json:
        args.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    sys.exit("\n".join(report(results)) or None)


if __name__ == "__main__":
    main()
