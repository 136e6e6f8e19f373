"""Times training steps on PyTorch: that of custom_loop.rhai, or those that sweep.rhai printed, read from stdin."""

import argparse
import json
import sys
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import sizes
import workloads as w
from torch_models import Conv, Dense, Lstm, on_images, relu


def custom_loop() -> float:
    x = torch.rand(32, 16) * 2 - 1
    y = x[:, :1].clone()
    w1, w2, w3 = (torch.empty(shape).uniform_(-0.3, 0.3) for shape in [(16, 32), (32, 32), (32, 1)])
    b1, b2, b3 = torch.zeros(32), torch.zeros(32), torch.zeros(1)
    weights = [weight.requires_grad_() for weight in (w1, b1, w2, b2, w3, b3)]
    optimizer = torch.optim.Adam(weights, 1e-3, eps=1e-7, fused=True)

    def step() -> None:
        hidden = b2.addmm(b1.addmm(x, w1).relu_(), w2).relu_()
        F.mse_loss(b3.addmm(hidden, w3), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return w.best_call(step)


def make_model(size: dict[str, Any]) -> nn.Module:
    inputs, units = size["shape"][-1], size["units"]
    if size["layer"] == "Dense":
        return nn.Sequential(Dense(inputs, units), relu(), Dense(units, units), relu(), Dense(units, 1))
    if size["layer"] == "LSTM":
        return nn.Sequential(Lstm(inputs, units, last=True), Dense(units, 1))
    first, second = Conv(inputs, units, size["kernel"], size["stride"]), Conv(units, units, size["kernel"])
    return on_images([first, relu(), second, relu()], units, outputs=1)


def best_step(size: dict[str, Any]) -> float:
    """The seconds of a step, in the quickest of three epochs that follow a first one."""
    model = make_model(size)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-7, fused=True)
    steps: int = size["steps"]
    count = steps * size["batch"]
    x, y = torch.rand(count, *size["shape"]) * 2 - 1, torch.rand(count, 1)
    epochs = []
    for _ in range(4):
        started = time.perf_counter()
        for rows in torch.randperm(count).split(size["batch"]):
            inputs = x.index_select(0, rows)
            output = model(inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs)
            F.mse_loss(output, y.index_select(0, rows)).backward()
            optimizer.step()
            optimizer.zero_grad()
        epochs.append(time.perf_counter() - started)
    return min(epochs[1:]) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["custom-loop", "sweep"])
    parser.add_argument("--threads", type=w.positive, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(sizes.SEED)
    if args.job == "custom-loop":
        print(json.dumps({"seconds": custom_loop()}))
    else:
        for size in map(json.loads, sys.stdin):
            print(json.dumps({"name": size["name"], "seconds": best_step(size)}))


if __name__ == "__main__":
    main()
