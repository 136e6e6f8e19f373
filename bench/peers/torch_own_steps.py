"""Times the steps of steps.rhai on PyTorch."""

import argparse
import json
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

import sizes
import workloads as w


def descent(model: nn.Module, rate: float) -> Callable[[torch.Tensor], None]:
    weights = list(model.parameters())
    optimizer = torch.optim.Adam(weights, rate, eps=1e-7, fused=True)

    def descend(loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss.backward(inputs=weights)
        optimizer.step()

    return descend


def slope_of(outputs: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(outputs.sum(), inputs, create_graph=True)[0]


def image_steps(layout: torch.memory_format) -> dict[str, Callable[[], None]]:
    real = (torch.rand(64, 1, 28, 28) * 2 - 1).to(memory_format=layout)
    maker = nn.Sequential(
        nn.Linear(100, 7 * 7 * 128),
        nn.Unflatten(1, (128, 7, 7)),
        nn.BatchNorm2d(128),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(128, 64, 4, 2, 1),
        nn.BatchNorm2d(64),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(64, 1, 4, 2, 1),
        nn.Tanh(),
    ).to(memory_format=layout)
    critic = nn.Sequential(
        nn.Conv2d(1, 64, 4, 2, 1),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(64, 128, 4, 2, 1),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Flatten(),
        nn.Linear(7 * 7 * 128, 1),
    ).to(memory_format=layout)
    train_maker = descent(maker, 2e-4)
    train_critic = descent(critic, 2e-4)

    def dcgan() -> None:
        with torch.no_grad():
            made = maker(torch.randn(64, 100))
        train_critic(F.softplus(-critic(real)).mean() + F.softplus(critic(made)).mean())
        train_maker(F.softplus(-critic(maker(torch.randn(64, 100)))).mean())

    def gradient_penalty() -> None:
        made = torch.rand_like(real) * 2 - 1
        between = torch.lerp(real, made, torch.rand(64, 1, 1, 1)).requires_grad_()
        penalty = (slope_of(critic(between), between).flatten(1).norm(dim=1) - 1).square().mean()
        train_critic(critic(made).mean() - critic(real).mean() + 10 * penalty)

    return {"DCGAN": dcgan, "gradient penalty": gradient_penalty}


def physics_step() -> Callable[[], None]:
    points = (torch.rand(1024, 2) * 2 - 1).requires_grad_()
    hidden = [layer for inputs in (2, 64, 64) for layer in (nn.Linear(inputs, 64), nn.Tanh())]
    net = nn.Sequential(*hidden, nn.Linear(64, 1))
    train = descent(net, 1e-3)

    def step() -> None:
        u = net(points).flatten()
        slopes = slope_of(u, points)
        curvature = slope_of(slopes[:, 0], points)[:, 0]
        train((slopes[:, 1] + u * slopes[:, 0] - 0.01 * curvature).square().mean())

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=w.positive, required=True)
    torch.set_num_threads(parser.parse_args().threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(sizes.SEED)
    steps = [*image_steps(torch.channels_last).items(), *image_steps(torch.contiguous_format).items()]
    for name, step in [*steps, ("physics-informed", physics_step())]:
        step()
        print(json.dumps({"name": name, "seconds": w.best_call(step)}))


if __name__ == "__main__":
    main()
