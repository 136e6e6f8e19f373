"""Sets nnscript's TPE beside random search and Optuna's TPE, on three standard test functions.

Each figure is the median, over the seeds, of how far above the minimum the best trial ends. The exit status
is 1 unless, on every function, ours is below random search's and no higher than Optuna's.
"""

import argparse
import math
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import optuna

BENCH = Path(__file__).resolve().parent
SEEDS = 20
TRIALS = 100

Function = Callable[[list[float]], float]


def branin(x: list[float]) -> float:
    valley = x[1] - 5.1 / (4 * math.pi**2) * x[0] ** 2 + 5 / math.pi * x[0] - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x[0]) + 10 - 0.397887


def hartmann(x: list[float]) -> float:
    wells: list[tuple[float, list[float], list[int]]] = [
        (1.0, [10, 3, 17, 3.5, 1.7, 8], [1312, 1696, 5569, 124, 8283, 5886]),
        (1.2, [0.05, 10, 17, 0.1, 8, 14], [2329, 4135, 8307, 3736, 1004, 9991]),
        (3.0, [3, 3.5, 1.7, 10, 17, 8], [2348, 1451, 3522, 2883, 3047, 6650]),
        (3.2, [17, 8, 0.05, 10, 0.1, 14], [4047, 8828, 8732, 5743, 1091, 381]),
    ]
    return 3.32237 - sum(
        depth * math.exp(-sum(widths[axis] * (x[axis] - centre[axis] * 1e-4) ** 2 for axis in range(6)))
        for depth, widths, centre in wells
    )


def rosenbrock(x: list[float]) -> float:
    return sum(100 * (x[axis + 1] - x[axis] ** 2) ** 2 + (1 - x[axis]) ** 2 for axis in range(3))


FUNCTIONS: list[tuple[Function, list[tuple[float, float]]]] = [
    (branin, [(-5, 10), (0, 15)]),
    (hartmann, [(0, 1)] * 6),
    (rosenbrock, [(-5, 10)] * 4),
]


def ours(binary: str, function: Function, sampler: str) -> float:
    settings = [f"function={function.__name__}", f"sampler={sampler}", f"seeds={SEEDS}", f"trials={TRIALS}"]
    printed = subprocess.check_output([binary, "--quiet", str(BENCH / "search.rhai"), *settings], text=True)
    return statistics.median(map(float, printed.split()))


def theirs(function: Function, ranges: list[tuple[float, float]], seed: int) -> float:
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    for _ in range(TRIALS):
        trial = study.ask()
        study.tell(trial, function([trial.suggest_float(f"x{axis}", *ends) for axis, ends in enumerate(ranges)]))
    return float(study.best_value)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=str(BENCH.parent / "target" / "release" / "nnscript"))
    binary = parser.parse_args().binary
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    print(f"| Function | TPE | Optuna {optuna.__version__} | Random |\n|---|---|---|---|")
    is_met = True
    for function, ranges in FUNCTIONS:
        tpe, random = (ours(binary, function, sampler) for sampler in ["tpe", "random"])
        peer = statistics.median(theirs(function, ranges, seed) for seed in range(SEEDS))
        print(f"| {function.__name__.title()}, {len(ranges)} axes | {tpe:.3g} | {peer:.3g} | {random:.3g} |")
        is_met &= tpe < random and tpe <= peer
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
