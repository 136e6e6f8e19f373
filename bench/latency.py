"""The time to predict one row on one thread: a prepared nnscript model beside eager PyTorch.

Run it with an interpreter that has PyTorch. The exit status is 1 if nnscript is the slower, or if the
two disagree on the output.
"""

import itertools
import math
import statistics
import subprocess
import sys
import time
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


def peer(widths: list[int]) -> tuple[float, float]:
    layers: list[torch.nn.Module] = []
    for before, after in itertools.pairwise(widths):
        linear = torch.nn.Linear(before, after)
        linear.load_state_dict({"weight": wave(before, after).T, "bias": wave(after)})
        layers += [linear, torch.nn.ReLU()]
    model, row = torch.nn.Sequential(*layers[:-1], torch.nn.Softmax(1)).eval(), wave(1, widths[0])
    return timed(model, row)


def main() -> int:
    torch.set_num_threads(1)
    print(f"| Widths | nnscript | PyTorch {torch.__version__} | Times as fast |")
    print("|---|--:|--:|--:|")
    failed = False
    for widths in MODELS:
        (output, micros), (expected, theirs) = ours(widths), peer(widths)
        ratio = theirs / micros
        print(f"| {', '.join(map(str, widths))} | {micros:.2f} µs | {theirs:.2f} µs | {ratio:.1f} |")
        if not math.isclose(output, expected, rel_tol=1e-3):
            print(f"the outputs differ: {output} and {expected}", file=sys.stderr)
            failed = True
        failed |= ratio < 1
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
