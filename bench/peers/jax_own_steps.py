"""Times the steps of steps.rhai on JAX, each under one jax.jit that reuses its state's memory."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import sizes
import workloads as w

Array = Any
State = Any
LAYOUT = ("NHWC", "HWIO", "NHWC")


def model(*shapes: tuple[int, ...]) -> State:
    """A kernel and a bias for each shape, Adam's two moments, and its step count."""
    rng = np.random.default_rng(sizes.SEED)
    weights = [
        (jnp.asarray(rng.normal(size=shape) / math.sqrt(math.prod(shape[:-1]))), jnp.zeros(shape[-1]))
        for shape in shapes
    ]
    return weights, jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights), jnp.zeros(())


def descend(state: State, loss: Callable[[State], Array], rate: float) -> State:
    weights, first, second, steps = state
    gradients = jax.grad(loss)(weights)
    steps += 1
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
    size = rate * jnp.sqrt(1 - 0.999**steps) / (1 - 0.9**steps)
    weights = jax.tree.map(lambda x, m, v: x - size * m / (jnp.sqrt(v) + 1e-7), weights, first, second)
    return weights, first, second, steps


def normalized(x: Array, scale_and_shift: State) -> Array:
    scale, shift = scale_and_shift
    return jax.nn.relu((x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-3) * scale + shift)


def make(weights: State, key: Array) -> Array:
    dense, first_norm, first, second_norm, second = weights
    x = (jax.random.normal(key, (64, 100)) @ dense[0] + dense[1]).reshape(64, 7, 7, 128)
    for norm, (kernel, bias) in ((first_norm, first), (second_norm, second)):
        x = lax.conv_transpose(normalized(x, norm), kernel, (2, 2), "SAME", dimension_numbers=LAYOUT) + bias
    return jnp.tanh(x)


def judge(weights: State, x: Array) -> Array:
    for kernel, bias in weights[:2]:
        x = lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=LAYOUT) + bias
        x = jax.nn.leaky_relu(x, 0.2)
    return x.reshape(64, -1) @ weights[2][0] + weights[2][1]


def dcgan(state: State, real: Array) -> State:
    maker, critic, key = state
    key, first, second = jax.random.split(key, 3)
    made = make(maker[0], first)

    def critic_loss(weights: State) -> Array:
        return jax.nn.softplus(-judge(weights, real)).mean() + jax.nn.softplus(judge(weights, made)).mean()

    critic = descend(critic, critic_loss, 2e-4)
    maker = descend(maker, lambda own: jax.nn.softplus(-judge(critic[0], make(own, second))).mean(), 2e-4)
    return maker, critic, key


def gradient_penalty(state: State, real: Array) -> State:
    critic, key = state
    key, first, second = jax.random.split(key, 3)
    made = jax.random.uniform(first, real.shape, minval=-1)
    between = real + jax.random.uniform(second, (64, 1, 1, 1)) * (made - real)

    def loss(weights: State) -> Array:
        slope = jax.grad(lambda x: judge(weights, x).sum())(between)
        penalty = ((jnp.sqrt((slope**2).sum((1, 2, 3))) - 1) ** 2).mean()
        return judge(weights, made).mean() - judge(weights, real).mean() + 10 * penalty

    return descend(critic, loss, 2e-4), key


def physics(state: State, points: Array) -> State:
    def loss(weights: State) -> Array:
        def first(x: Array) -> tuple[Array, Array]:
            for kernel, bias in weights[:-1]:
                x = jnp.tanh(x @ kernel + bias)
            u = (x @ weights[-1][0] + weights[-1][1]).flatten()
            return u.sum(), u

        def second(x: Array) -> tuple[Array, tuple[Array, Array]]:
            slopes, u = jax.grad(first, has_aux=True)(x)
            return slopes[:, 0].sum(), (slopes, u)

        curvature, (slopes, u) = jax.grad(second, has_aux=True)(points)
        return ((slopes[:, 1] + u * slopes[:, 0] - 0.01 * curvature[:, 0]) ** 2).mean()

    return descend(state, loss, 1e-3)


def report(name: str, step: Callable[[State, Array], State], state: State, data: Array) -> None:
    compiled = jax.jit(step, donate_argnums=0)

    def call() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, data))

    call()
    print(json.dumps({"name": name, "seconds": w.best_call(call)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # JAX uses the cores that the process is pinned to.
    parser.add_argument("--threads", type=w.positive, required=True)
    parser.parse_args()
    images = jax.random.uniform(jax.random.key(0), (64, 28, 28, 1), minval=-1)
    points = jax.random.uniform(jax.random.key(0), (1024, 2), minval=-1)
    maker = model((100, 7 * 7 * 128), (128,), (4, 4, 128, 64), (64,), (4, 4, 64, 1))
    critic = ((4, 4, 1, 64), (4, 4, 64, 128), (7 * 7 * 128, 1))
    report("DCGAN", dcgan, (maker, model(*critic), jax.random.key(1)), images)
    report("gradient penalty", gradient_penalty, (model(*critic), jax.random.key(1)), images)
    report("physics-informed", physics, model((2, 64), (64, 64), (64, 64), (64, 1)), points)


if __name__ == "__main__":
    main()
