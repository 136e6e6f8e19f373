"""Tests and measures nnscript on a GPU in under eight minutes (Linux only).

`--build` makes target/gpu.tar.gz, on any machine with Rust. Unpack that on the GPU's machine, and run its copy
of this script. It needs only the NVIDIA driver, and for the peer a Python with PyTorch. Each stage has a time
limit and a log of its own, and summary.md is rewritten after each. The exit status is 1 if a stage fails or a
target is missed. CUDA_VISIBLE_DEVICES chooses the card.
"""

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import BENCH, PEERS, ROOT, TARGET, Record
from report import at_least, number, table

BINARIES = ["nnscript", "device", "long", "end_to_end"]
PACKED_BINARIES = "bin.tar.xz"
# What the stages read, beside the binaries.
CARRIED = ["bench", "examples", "tests/fixtures", "tests/keras_parity", "tests/pretrained"]
MOST_ARCHIVE_BYTES = 25_000_000

# Ahead of PyTorch at its best, and for the matmul 80% of cuBLAS in true float32.
TARGETS = {"mlp": 1, "cnn": 1, "lstm": 1, "autoencoder": 1, "finetune": 1, "finetune-bfloat16": 1, "matmul": 0.8}
SETTINGS = {
    (False, False): "eager",
    (False, True): "eager, TF32",
    (True, False): "graph",
    (True, True): "graph, TF32",
}
VALUE_TOLERANCE = 2e-3
KERNELS_SHOWN = 8

# A card that seems this small chooses the large tiles for the tests' sizes.
MULTIPROCESSORS = "1,2"
SANITIZED = ["every_tile", "movement::", "reductions::", "recurrent::", "attention::", "training::"]
# The other modules are about the host, or hold its resident size steadier than a driver's compiler does.
END_TO_END = ["keras_recording", "tensors::", "custom::", "errors::", "models::", "pretrained::every_family"]


def build(archive: Path) -> None:
    cargo = ["cargo", "test", "--release", "--locked", "--no-run", "--message-format=json-render-diagnostics"]
    crates = ["-p", "nnscript", "-p", "nnscript-cuda", "--features", "nnscript/cuda"]
    tests = ["--test", "device", "--test", "long", "--test", "end_to_end"]
    built = subprocess.run([*cargo, *crates, *tests], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    tracked = subprocess.check_output(["git", "ls-files", *CARRIED], cwd=ROOT, text=True)
    with tarfile.open(archive, "w:gz") as packed, tempfile.TemporaryDirectory() as folder:
        # The binaries have much code in common, which gzip's window is too short to see.
        with tarfile.open(f"{folder}/{PACKED_BINARIES}", "w:xz") as binaries:
            for message in map(json.loads, built.stdout.splitlines()):
                if message.get("executable") and (name := message["target"]["name"]) in BINARIES:
                    subprocess.run(["strip", "-o", f"{folder}/{name}", message["executable"]], check=True)
                    binaries.add(f"{folder}/{name}", f"bin/{name}")
        packed.add(f"{folder}/{PACKED_BINARIES}", f"gpu/{PACKED_BINARIES}")
        for name in tracked.splitlines():
            packed.add(ROOT / name, f"gpu/{name}")
    size = archive.stat().st_size
    print(f"{archive}: {size / 1e6:.1f} MB")
    if size > MOST_ARCHIVE_BYTES:
        sys.exit(f"that is above {MOST_ARCHIVE_BYTES / 1e6:g} MB")


class Session:
    """The stages, and what they have found so far."""

    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args = args
        self.work = work
        self.outcomes: list[list[str]] = []
        self.failures: list[str] = []

    def run(self, stage: str, limit_s: float, *commands: list[str | Path], **variables: str) -> None:
        """The commands run side by side. Everything that they print goes straight into the stage's log."""
        started = time.perf_counter()
        processes: list[subprocess.Popen[bytes]] = []
        with self.log(stage).open("a") as log:
            try:
                for command in commands:
                    process = subprocess.Popen(
                        command,
                        cwd=self.work,
                        env=os.environ | variables,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
                    processes.append(process)
                deadline = started + limit_s * self.args.patience
                statuses = [process.wait(deadline - time.perf_counter()) for process in processes]
                outcome = f"failed with status {max(statuses, key=abs)}" if any(statuses) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "ran out of time"
            except OSError as error:
                outcome = f"failed to start: {error}"
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        self.note(stage, outcome, time.perf_counter() - started)
        if outcome != "passed":
            self.failures.append(f"{stage} {outcome}")

    def note(self, stage: str, outcome: str, seconds: float) -> None:
        self.outcomes.append([stage, outcome, f"{seconds:.0f}"])
        print(f"{stage}: {outcome} ({seconds:.0f} s)", flush=True)
        (self.args.out / "summary.md").write_text(self.summary()[0])

    def log(self, stage: str) -> Path:
        return Path(self.args.out) / f"{stage}.log"

    def lines(self, stage: str) -> list[str]:
        return self.log(stage).read_text(errors="replace").splitlines() if self.log(stage).exists() else []

    def records(self, stage: str) -> list[Record]:
        """Those that were printed whole, even by a stage that then failed."""
        return [json.loads(line) for line in self.lines(stage) if line.startswith("{") and line.endswith("}")]

    def nnscript(self, device: str, workloads: list[str], *arguments: str | Path) -> list[str | Path]:
        options = [f"workloads={','.join(workloads)}", f"small={json.dumps(self.args.small)}"]
        return [ROOT / "bin/nnscript", "--quiet", "--device", device, BENCH / "gpu.rhai", *options, *arguments]

    def smoke(self) -> None:
        script = "let x = ones([64, 64]); assert(x.matmul(x).relu().sum().item() == 262144);"
        self.run("smoke", 20, [ROOT / "bin/nnscript", "--device", "cuda", "-e", script])

    def benchmark(self) -> None:
        workloads = self.args.workloads
        self.run("benchmark", 70, self.nnscript("cuda", workloads, "timed=true"))
        self.run("cpu-values", 30, self.nnscript("cpu", workloads))
        small = ["--small"] if self.args.small else []
        self.run("pytorch", 80, [self.args.python, PEERS / "torch_gpu.py", *workloads, *small])
        for workload in workloads:
            trace = self.args.out / f"{workload}.json"
            self.run(f"profile-{workload}", 8, self.nnscript("cuda", [workload], "--profile", trace))

    def tests(self) -> None:
        self.run("tests", 100, *shared_tests([], []), NNSCRIPT_TEST_MULTIPROCESSORS=MULTIPROCESSORS)

    def sanitizer(self) -> None:
        program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        for tool in ("memcheck", "racecheck"):
            if program is None:
                self.note(tool, "skipped: there is no compute-sanitizer", 0)
                continue
            command: list[str | Path] = [program, "--tool", tool, "--error-exitcode", "1"]
            self.run(tool, 60, *shared_tests(command, SANITIZED), NNSCRIPT_TEST_MULTIPROCESSORS="1")

    def longer(self) -> None:
        self.run("long", 60, [ROOT / "bin/long"])
        settings = {"DEVICE": "cuda", "BINARY": str(ROOT / "bin/nnscript"), "ROOT": str(ROOT)}
        variables = {f"NNSCRIPT_TEST_{name}": value for name, value in settings.items()}
        self.run("end-to-end", 480, [ROOT / "bin/end_to_end", *END_TO_END], **variables)

    def summary(self) -> tuple[str, list[str]]:
        """The text, and all that has failed or been missed."""
        failures = list(self.failures)
        blocks = [line for line in self.lines("smoke") if line.startswith("device:")]
        if self.args.small:
            blocks.append("These are small sizes, with PyTorch on the CPU. They are not a GPU's figures.")
        blocks.append(table(["Stage", "Outcome", "Seconds"], self.outcomes))

        expected = {record["workload"]: record["values"] for record in self.records("cpu-values")}
        rows = []
        for ours in self.records("benchmark"):
            workload = ours["workload"]
            agrees = workload in expected and all(map(is_close, ours["values"], expected[workload]))
            peers = [run for run in self.records("pytorch") if run["workload"] == workload and "step_s" in run]
            seconds = {(run["graph"], run["tf32"]): run["step_s"] for run in peers}
            rivals = [run["step_s"] for run in peers if workload != "matmul" or not run["tf32"]]
            ratio = min(rivals, default=0) / ours["step_s"]
            if not agrees:
                failures.append(f"{workload} gives {ours['values']}, and the CPU {expected.get(workload)}")
            if ratio < TARGETS[workload] and not self.args.small:
                failures.append(f"{workload} has {ratio:.2f} of PyTorch's speed")
            times = [ours["step_s"], *map(seconds.get, SETTINGS)]
            cells = ["" if each is None else number(each * 1e6) for each in times]
            rows.append(
                [workload, "agree" if agrees else "**differ**", *cells, *at_least(ratio, TARGETS[workload])]
            )
        header = ["A step (µs)", "Values", "nnscript", *SETTINGS.values(), "PyTorch ÷ nnscript", "Target"]
        blocks += [table(header, rows)] if rows else []
        blocks += [slowest_kernels(trace) for trace in sorted(self.args.out.glob("*.json"))]
        return "\n\n".join(blocks) + "\n", failures


def shared_tests(wrapper: list[str | Path], filters: list[str]) -> list[list[str | Path]]:
    """A command for each core. In one process, the tests of many generated kernels take minutes."""
    program = ROOT / "bin/device"
    listing = subprocess.check_output([program, "--list", "--format=terse", *filters], text=True)
    names = [line.removesuffix(": test") for line in listing.splitlines()]
    count = min(len(names), len(os.sched_getaffinity(0)))
    return [[*wrapper, program, "--exact", *names[first::count]] for first in range(count)]


def is_close(actual: float | None, expected: float | None) -> bool:
    """NaN comes as None."""
    return actual is not None and expected is not None and math.isclose(actual, expected, rel_tol=VALUE_TOLERANCE)


def slowest_kernels(trace: Path) -> str:
    """Each by its quickest run, since a kernel's first includes compiling it."""
    quickest: dict[str, float] = {}
    counts: Counter[str] = Counter()
    try:
        events = json.loads(trace.read_text())["traceEvents"]
    except ValueError:
        return f"{trace.name} was cut short."
    for event in (event for event in events if event["ph"] == "X"):
        name = f"{event['name']}, {event['cat']}, {event['args']['layer']}"
        quickest[name] = min(quickest.get(name, math.inf), event["dur"])
        counts[name] += 1
    names = sorted(quickest, key=lambda name: -quickest[name] * counts[name])[:KERNELS_SHOWN]
    rows = [[name, str(counts[name]), number(quickest[name])] for name in names]
    return table([f"Kernels of {trace.stem}", "Runs", "Quickest (µs)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--build", action="store_true", help="only build the archive")
    add("--longer", action="store_true", help="run the longer tests instead, in under ten minutes")
    add("--only", choices=["benchmark", "tests", "sanitizer"], help="run only this after the smoke test")
    add("--out", type=Path, default=Path("results"), help="a new or empty folder (default: results)")
    add("--python", default=sys.executable, help="an interpreter that has PyTorch (default: this one)")
    add("--workloads", nargs="+", choices=TARGETS, default=list(TARGETS))
    add("--small", action="store_true", help="for the tests' stand-in driver: small sizes, and no targets")
    args = parser.parse_args()
    if args.build:
        return build(TARGET / "gpu.tar.gz")
    if not (ROOT / PACKED_BINARIES).is_file():
        parser.error("run the copy of this script in the archive that --build makes")
    shutil.unpack_archive(ROOT / PACKED_BINARIES, ROOT)
    args.out = args.out.resolve()
    args.python = os.path.abspath(shutil.which(args.python) or args.python)
    args.patience = 10 if args.small else 1
    args.out.mkdir(parents=True, exist_ok=True)
    if (args.out / "summary.md").exists():
        parser.error(f"{args.out} has the results of another run; choose another folder with --out")

    with tempfile.TemporaryDirectory() as work:
        session = Session(args, Path(work))
        stages = {"benchmark": session.benchmark, "tests": session.tests, "sanitizer": session.sanitizer}
        session.smoke()
        if args.longer:
            session.longer()
        else:
            for name in [args.only] if args.only else stages:
                stages[name]()
    text, failures = session.summary()
    print(f"\n{text}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
