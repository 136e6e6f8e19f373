"""The time to predict one row on one thread: a prepared nnscript model beside PyTorch, eager and frozen.

Run it with an interpreter that has PyTorch. The exit status is 1 if nnscript is the slower, or if the
two disagree on the output.
"""

import itertools
import math
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
MODELS = [[4, 16, 3], [16, 64, 64, 4], [256, 128, 64, 6]]
ROUNDS = 15
CALLS = 2000


def wave(*shape: int) -> torch.Tensor:
    return (torch.arange(math.prod(shape), dtype=torch.float64).sin() / 4).float().reshape(shape)


def ours(widths: list[int]) -> tuple[float, float]:
    """The first output, and the median microseconds of a call."""
    command = ["cargo", "bench", "-q", "--locked", "-p", "nnscript-core", "--bench", "latency", "--"]
    lines = subprocess.check_output([*command, *map(str, widths)], cwd=ROOT, text=True).split()
    return float(lines[0]), statistics.median(map(float, lines[1:]))


def timed(model: Callable[[torch.Tensor], torch.Tensor], row: torch.Tensor) -> tuple[float, float]:
    rounds = []
    with torch.inference_mode():
        for _ in range(ROUNDS):
            started = time.perf_counter()
            for _ in range(CALLS):
                model(row)
            rounds.append((time.perf_counter() - started) * 1e6 / CALLS)
        return float(model(row)[0, 0]), statistics.median(rounds)


def peer(widths: list[int]) -> list[tuple[float, float]]:
    layers: list[torch.nn.Module] = []
    for before, after in itertools.pairwise(widths):
        linear = torch.nn.Linear(before, after)
        linear.load_state_dict({"weight": wave(before, after).T, "bias": wave(after)})
        layers += [linear, torch.nn.ReLU()]
    model, row = torch.nn.Sequential(*layers[:-1], torch.nn.Softmax(1)).eval(), wave(1, widths[0])
    with warnings.catch_warnings(action="ignore"):
        frozen = torch.jit.freeze(torch.jit.trace(model, row))
    return [timed(model, row), timed(frozen, row)]


def main() -> int:
    torch.set_num_threads(1)
    print(f"| Widths | nnscript | PyTorch {torch.__version__} | frozen TorchScript | Times as fast |")
    print("|---|---|---|---|---|")
    failed = False
    for widths in MODELS:
        (output, micros), theirs = ours(widths), peer(widths)
        ratio = min(time for _, time in theirs) / micros
        times = " | ".join(f"{time:.2f} µs" for time in [micros, *(time for _, time in theirs)])
        print(f"| {', '.join(map(str, widths))} | {times} | {ratio:.1f} |")
        if not all(math.isclose(output, other, rel_tol=1e-3) for other, _ in theirs):
            print(f"the outputs differ: {output} and {theirs[0][0]}", file=sys.stderr)
            failed = True
        failed |= ratio < 1
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
