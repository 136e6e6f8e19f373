"""Times one rank against two on this machine, each on one thread, and prints the table of docs/cluster.md.

It needs Open MPI, two idle cores, and a command that was built with --features mpi. The exit status is 1 if
two ranks end at another loss than one does.
"""

import argparse
import math
import os
import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).resolve().parent
WORKLOADS = {
    "cnn": "CNN, 35 thousand weights, batches of 128",
    "mlp_512": "MLP, 670 thousand weights, batches of 512",
    "mlp_32": "the same MLP, batches of 32",
    "search": "a search of 40 trials",
}
# Rounding differences grow as training goes on.
LOSS_TOLERANCE = 0.02


def measure(binary: str, workload: str, ranks: int, threads: int) -> tuple[float, float]:
    """The seconds and the loss."""
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(ranks), "--mca", "btl", "self,vader"]
    launcher += ["--mca", "btl_vader_single_copy_mechanism", "none", "--mca", "oob_tcp_if_include", "lo"]
    launcher += ["--mca", "pml", "ob1"] + ["--allow-run-as-root"] * (os.geteuid() == 0)
    command = [binary, "--quiet", "--threads", str(threads), str(BENCH / "cluster.rhai"), f"workload={workload}"]
    seconds, loss = subprocess.check_output(launcher + command).split()
    return float(seconds), float(loss)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=str(BENCH.parent / "target" / "release" / "nnscript"))
    parser.add_argument("--rounds", type=int, default=3, help="the fastest of this many counts")
    args = parser.parse_args()

    print("| Workload | 1 rank | 2 ranks | Speed-up | 1 rank, 2 threads |\n|---|--:|--:|--:|--:|")
    losses_agree = True
    for workload, title in WORKLOADS.items():
        settings = [(1, 1), (2, 1), (1, 2)]
        rounds = [[measure(args.binary, workload, *each) for each in settings] for _ in range(args.rounds)]
        (one, loss), (two, shared_loss), (threaded, _) = map(min, zip(*rounds, strict=True))
        print(f"| {title} | {one:.2f} s | {two:.2f} s | {one / two:.2f}× | {threaded:.2f} s |", flush=True)
        losses_agree &= math.isclose(loss, shared_loss, rel_tol=LOSS_TOLERANCE)
    return 0 if losses_agree else 1


if __name__ == "__main__":
    sys.exit(main())
