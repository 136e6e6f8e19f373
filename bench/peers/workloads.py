"""Data, command line and measurement shared by the Python peers (Linux only)."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from sizes import SEED, SPECS, VOCABULARY

OnEpoch = Callable[[float], None]
"""Receives the mean training loss of an epoch, once its validation is done."""

Run = Callable[[int, OnEpoch], None]
"""Builds a new model and trains it for the given number of epochs."""


def make_data(workload: str) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets, training samples first; class targets are one-hot.

    The targets can be learned, so a peer that trains wrongly shows in its loss.
    """
    spec = SPECS[workload]
    count = spec.train + spec.validation
    if workload == "embedding":
        ids = np.random.default_rng(SEED).integers(VOCABULARY, size=(count, *spec.shape), dtype=np.int32)
        return ids, (ids[:, :1] / VOCABULARY).astype(np.float32)
    x = np.random.default_rng(SEED).random((count, *spec.shape), dtype=np.float32)
    x *= 2
    x -= 1
    if workload == "autoencoder":
        return x, x
    if workload in ("lstm", "unet"):
        return x, x[..., :1].copy()
    if workload in ("mlp", "tiny"):
        labels = x[:, : spec.classes].argmax(axis=1)
    else:
        labels = np.arange(count) % spec.classes
        x += (0.1 * labels - 0.45).astype(np.float32).reshape(-1, *[1] * len(spec.shape))
    return x, np.eye(spec.classes, dtype=np.float32)[labels]


def positive(text: str) -> int:
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return value


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=[*SPECS, "rebuild"])
    parser.add_argument("--mode", choices=["speed", "loop"], default="speed")
    parser.add_argument("--epochs", type=positive, default=4, help="epochs in speed mode")
    parser.add_argument("--models", type=positive, default=1000, help="models in an epoch of tiny")
    parser.add_argument("--rounds", type=positive, default=10, help="rounds in loop mode")
    parser.add_argument("--threads", type=positive, help="CPUs to use (default: all)")
    parser.add_argument("--cleanup", action="store_true", help="free caches after each round")
    return parser


def limit_threads(threads: int | None) -> None:
    """Confines the process to `threads` CPUs. Call before importing a framework.

    XLA has no thread count setting; it sizes its pools from the affinity mask.
    """
    if threads is None:
        return
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
        os.environ[name] = str(threads)


def process_age() -> float:
    """Seconds since the process started. psutil's create_time can be a second off."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    return time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")


def rss_mb() -> float:
    return round(int(psutil.Process().memory_info().rss) / 2**20, 1)


def peak_rss_mb() -> float:
    """Reads VmHWM, since getrusage's ru_maxrss inherits the parent's peak."""
    status = Path("/proc/self/status").read_text()
    return round(int(status.partition("VmHWM:")[2].split()[0]) / 1024, 1)


def best_call(work: Callable[[], object]) -> float:
    """The seconds that one call takes, timed as in timing.rhai."""
    best = float("inf")
    for _ in range(5):
        started, calls, chunk = time.perf_counter(), 0, 1
        while time.perf_counter() - started < 0.02:
            for _ in range(chunk):
                work()
            calls += chunk
            chunk *= 2
        best = min(best, (time.perf_counter() - started) / calls)
    return best


def many_models(run: Run, count: int, epochs: int, on_epoch: OnEpoch) -> None:
    """Makes an "epoch" of `count` new models trained for one epoch each. Its loss is their mean."""
    for _ in range(epochs):
        losses: list[float] = []
        for _ in range(count):
            run(1, losses.append)
        on_epoch(statistics.fmean(losses))


def measure(
    args: argparse.Namespace,
    *,
    peer: str,
    version: str,
    startup_s: float,
    run: Run,
    cleanup: Callable[[], object],
) -> None:
    """Times `run` in the requested mode and prints the one JSON line."""
    if args.workload == "tiny":
        run = partial(many_models, run, args.models)
    losses: list[float] = []
    rss: list[float] = []
    marks = [time.perf_counter()]

    def end_epoch(loss: float) -> None:
        marks.append(time.perf_counter())
        losses.append(loss)

    looping = args.mode == "loop"
    if looping:
        for _ in range(args.rounds):
            run(1, losses.append)
            if args.cleanup:
                cleanup()
            marks.append(time.perf_counter())
            rss.append(rss_mb())
    else:
        run(args.epochs, end_epoch)

    seconds = np.diff(marks).tolist()
    result = {
        "peer": peer,
        "version": version,
        "workload": args.workload,
        "mode": args.mode,
        "startup_s": round(startup_s, 2),
        "first_s": round(seconds[0], 4),
        "steady_s": None if looping else round(statistics.median(seconds[1:] or seconds), 4),
        "epoch_s": [round(value, 4) for value in seconds],
        "peak_rss_mb": max([peak_rss_mb(), *rss]),
        "rss_mb": rss,
        "round_s": round(statistics.median(seconds), 4) if looping else None,
        "final_loss": round(losses[-1], 6) if np.isfinite(losses[-1]) else None,
    }
    json.dump(result, sys.stdout)
    print(flush=True)
