"""Finds the programs that the benchmark compares, and runs them pinned to cores and under a time limit."""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
PEERS = BENCH / "peers"
ROOT = BENCH.parent
TARGET = ROOT / "target"
CPUS = sorted(os.sched_getaffinity(0))
FLAGS = set(Path("/proc/cpuinfo").read_text().split())
PATIENCE_S = 600.0  # for a run that has to finish

Record = dict[str, Any]


@dataclass
class Outcome:
    """What a process did. `records` are the JSON lines that it printed."""

    command: list[str]
    records: list[Record] = field(default_factory=list)
    first_record_s: float = 0.0
    status: int = 0
    errors: str = ""
    stopped_at_rss_mb: float | None = None  # its peak so far, if the time limit stopped it

    def checked(self) -> list[Record]:
        """The records of a run that succeeded. Any other ends the benchmark."""
        if self.status != 0 or not self.records:
            what = "failed" if self.stopped_at_rss_mb is None else "ran out of time"
            sys.exit(f"{shlex.join(self.command)} {what}\n{self.errors}")
        return self.records


def peak_rss_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def launch(command: list[str], cores: int, limit_s: float = PATIENCE_S, feed: str = "") -> Outcome:
    """Runs a command on the first `cores` cores, with `feed` as its input."""
    outcome = Outcome(command)
    os.sched_setaffinity(0, CPUS[:cores])  # of this thread, whose children inherit it
    with tempfile.TemporaryFile("w+") as source, tempfile.TemporaryFile("w+") as errors:
        source.write(feed)
        source.seek(0)
        started = time.perf_counter()
        process = subprocess.Popen(
            command,
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=os.environ | {"RAYON_NUM_THREADS": str(cores)},
            process_group=0,
        )

        def stop() -> None:
            # A process that has just ended has no status to read and nothing to stop.
            with suppress(OSError, IndexError):
                outcome.stopped_at_rss_mb = peak_rss_mb(process.pid)
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(limit_s, stop)
        timer.start()
        try:
            for line in process.stdout or []:
                if line.startswith("{"):
                    outcome.first_record_s = outcome.first_record_s or time.perf_counter() - started
                    outcome.records.append(json.loads(line))
            outcome.status = process.wait()
        finally:
            timer.cancel()
            os.sched_setaffinity(0, CPUS)
            if process.poll() is None:
                stop()
        errors.seek(0)
        outcome.errors = errors.read()
    return outcome


def steady_s(report: Record) -> float:
    """The quickest epoch after the first."""
    return float(min(report["epoch_s"][1:]))


def positive(text: str) -> int:
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return value


def program(text: str) -> str:
    if not (os.path.isfile(text) and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return os.path.abspath(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """The options that run.py and memory.py share."""
    parser = argparse.ArgumentParser(description=description)
    cores = range(1, len(CPUS) + 1)
    add = parser.add_argument
    add("--threads", type=int, choices=cores, default=min(2, len(CPUS)), metavar="N", help="default: 2")
    add("--binary", type=program, help="the nnscript to measure (default: build the release)")
    add("--python", type=program, help="an interpreter that has peers/requirements.txt (default: install them)")
    add("--torch-cpu-python", type=program, help="one with PyTorch's CPU-only build, which is leaner")
    add("--json", type=Path, help="write every run's figures here")
    add("--update-docs", action="store_true", help="rewrite the figures in docs/benchmark.md")
    return parser


class Bench:
    """The command line, and the programs, each built or installed when it is first needed."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.threads: int = args.threads

    @cached_property
    def binary(self) -> str:
        if self.args.binary:
            return str(self.args.binary)
        subprocess.run(["cargo", "build", "--release", "--locked", "--target-dir", TARGET], cwd=ROOT, check=True)
        return str(TARGET / "release" / "nnscript")

    @cached_property
    def python(self) -> str:
        if self.args.python:
            return str(self.args.python)
        home, requirements = TARGET / "peers", PEERS / "requirements.txt"
        python, stamp = home / "bin" / "python", home / "requirements.txt"
        if not stamp.exists() or stamp.read_text() != requirements.read_text():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
            stamp.write_text(requirements.read_text())
        return str(python)

    @cached_property
    def candle(self) -> str:
        if self.args.candle:
            return str(self.args.candle)
        # candle picks its vector instructions when it is compiled.
        environment = os.environ | {"RUSTFLAGS": "-C target-cpu=native"}
        build = ["cargo", "build", "--release", "--locked", "--target-dir", str(TARGET / "candle")]
        subprocess.run(build, cwd=PEERS / "candle", env=environment, check=True)
        return str(TARGET / "candle" / "release" / "candle-peer")

    @cached_property
    def peaks(self) -> dict[str, float]:
        """GFLOP/s in each type that the processor multiplies, by limits.c, which needs gcc and x86-64 with FMA."""
        with tempfile.TemporaryDirectory() as folder:
            build = ["gcc", "-O2", "-march=native", "-fopenmp", "-o", f"{folder}/limits", str(BENCH / "limits.c")]
            try:
                subprocess.run([*build, "-lm"], check=True, capture_output=True)
            except (OSError, subprocess.CalledProcessError):
                print("gcc cannot build limits.c here, so shares of the peak are left out", file=sys.stderr)
                return {}
            output = subprocess.check_output([f"{folder}/limits", str(self.threads)], text=True)
        single, half = re.findall(r"(\d+) GFLOP/s in float32, (\d+) in bfloat16", output)[-1]
        return {"float32": float(single), "bfloat16": float(half) or float(single)}

    def share(self, gflop: float | None, seconds: float, dtype: str = "float32") -> float | None:
        """How much of the processor's peak this work reached."""
        return gflop / seconds / self.peaks[dtype] if gflop and self.peaks else None

    def nnscript(self, script: str | Path, *arguments: str, threads: int | None = None) -> list[str]:
        """The command for a script, whose path is relative to this folder."""
        count = str(threads or self.threads)
        return [self.binary, "--quiet", "--threads", count, str(BENCH / script), *arguments]

    def peer(self, script: str, *arguments: str, python: str | None = None) -> list[str]:
        return [python or self.python, str(PEERS / script), *arguments, "--threads", str(self.threads)]

    def records(self, command: list[str], feed: str = "") -> list[Record]:
        return launch(command, self.threads, feed=feed).checked()
