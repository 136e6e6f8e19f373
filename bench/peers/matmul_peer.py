"""Times square float32 matmuls on NumPy and on PyTorch, and prints a JSON line for each size."""

import argparse
import json
from functools import partial

import numpy as np
import torch

import workloads as w


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", type=w.positive, nargs="+")
    parser.add_argument("--threads", type=w.positive, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    pairs = [np.random.default_rng(0).random((2, side, side), dtype=np.float32) for side in args.sides]
    # One library at a time, since each one's idle threads spin for a while.
    by_numpy = [w.best_call(partial(np.matmul, *pair)) for pair in pairs]
    by_torch = [w.best_call(partial(torch.matmul, *torch.from_numpy(pair))) for pair in pairs]
    for side, numpy_s, torch_s in zip(args.sides, by_numpy, by_torch, strict=True):
        print(json.dumps({"side": side, "numpy": numpy_s, "torch": torch_s}))


if __name__ == "__main__":
    main()
