"""Times the steps of sparse.rhai on PyTorch with sparse gradients, and prints a JSON line for each optimizer."""

import argparse
import itertools
import json
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn, optim

import workloads as w


def step(model: nn.Module, optimizers: list[optim.Optimizer], batches: Iterator[tuple[Tensor, Tensor]]) -> None:
    ids, y = next(batches)
    nn.functional.mse_loss(model(ids), y).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=w.positive, default=2)
    torch.set_num_threads(parser.parse_args().threads)
    batches = itertools.cycle(zip(torch.randint(1_000_000, (100, 64, 20)), torch.rand(100, 64, 1), strict=True))
    table = nn.EmbeddingBag(1_000_000, 64, mode="mean", sparse=True)
    head = nn.Linear(64, 1)
    model = nn.Sequential(table, head)
    for name, optimizers in [
        ("SGD", [optim.SGD(model.parameters(), 0.1)]),
        (
            "lazy Adam",
            [optim.SparseAdam(table.parameters()), optim.Adam(head.parameters(), fused=True)],
        ),
    ]:
        print(json.dumps({"name": name, "seconds": w.best_call(partial(step, model, optimizers, batches))}))


if __name__ == "__main__":
    main()
