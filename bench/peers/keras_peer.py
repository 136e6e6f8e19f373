"""Runs one benchmark workload on Keras and prints one JSON line."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from functools import partial
from importlib import import_module
from importlib.abc import MetaPathFinder
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

import sizes
import workloads as w

if TYPE_CHECKING:
    import keras


class Hidden(MetaPathFinder):
    """Makes importing the given packages fail."""

    def __init__(self, packages: set[str]) -> None:
        self.packages = packages

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in self.packages:
            raise ModuleNotFoundError(name, name=name)


def import_keras(backend: str) -> None:
    """Imports Keras as if only `backend` were installed.

    Left visible, the other frameworks get imported too, and their start-up time
    and memory would be charged to this one.
    """
    global keras
    os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    sys.meta_path.insert(0, Hidden({"tensorflow", "jax", "torch"} - {backend}))
    import keras


def make_layers(workload: str) -> list[keras.Layer]:
    layers = keras.layers
    if workload == "cnn":
        return [
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(10, activation="softmax"),
        ]
    if workload == "lstm":
        return [
            layers.LSTM(75, return_sequences=True),
            layers.Dropout(0.3),
            layers.LSTM(75, return_sequences=True),
            layers.Dropout(0.3),
            layers.TimeDistributed(layers.Dense(1)),
        ]
    if workload == "mlp":
        return [
            layers.Dense(128, activation="relu"),
            layers.Dense(64, activation="relu"),
            layers.Dense(6, activation="softmax"),
        ]
    if workload == "tiny":
        return [layers.Dense(16, activation="relu"), layers.Dense(3, activation="softmax")]
    if workload == "gru":
        return [layers.GRU(128), layers.Dense(10, activation="softmax")]
    if workload == "embedding":
        return [layers.Embedding(sizes.VOCABULARY, 64), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    if workload == "conv1d":
        convolution = partial(layers.Conv1D, 64, 5, padding="same", activation="relu")
        stages = [(convolution(), layers.MaxPooling1D()) for _ in range(3)]
        return [*chain(*stages), layers.GlobalAveragePooling1D(), layers.Dense(10, activation="softmax")]
    if workload == "bilstm":
        return [layers.Bidirectional(layers.LSTM(128)), layers.Dense(10, activation="softmax")]
    if workload == "discriminator":
        stages = [
            (layers.Conv2D(filters, 4, strides=2, padding="same"), layers.LeakyReLU(0.2))
            for filters in sizes.DISCRIMINATOR_FILTERS
        ]
        return [*chain(*stages), layers.Flatten(), layers.Dense(10, activation="softmax")]
    if workload == "wide":
        return [
            layers.Dense(2048, activation="relu"),
            layers.Dense(2048, activation="relu"),
            layers.Dense(10, activation="softmax"),
        ]
    stack = [layers.Flatten(), layers.BatchNormalization()]
    for index, width in enumerate(sizes.AUTOENCODER_WIDTHS):
        stack.append(layers.Dense(width, activation="selu", kernel_initializer="he_normal"))
        stack.append(layers.BatchNormalization())
        if index in sizes.AUTOENCODER_DROPOUT_AFTER:
            stack.append(layers.Dropout(0.1))
    return [*stack, layers.Dense(4800, kernel_initializer="he_normal"), layers.Reshape((60, 80))]


def normalized(x: keras.KerasTensor, filters: int, size: int, stride: int) -> keras.KerasTensor:
    convolved = keras.layers.Conv2D(filters, size, strides=stride, padding="same", use_bias=False)(x)
    return keras.layers.BatchNormalization()(convolved)


def resnet(x: keras.KerasTensor) -> keras.KerasTensor:
    relu = keras.ops.relu
    x = relu(normalized(x, 16, 3, 1))
    for filters, stride in sizes.RESNET_BLOCKS:
        shortcut = x if stride == 1 else normalized(x, filters, 1, stride)
        x = relu(shortcut + normalized(relu(normalized(x, filters, 3, stride)), filters, 3, 1))
    return keras.layers.GlobalAveragePooling2D()(x)


def separable(x: keras.KerasTensor) -> keras.KerasTensor:
    layers, relu = keras.layers, keras.ops.relu
    x = relu(normalized(x, 32, 3, 2))
    for filters, stride in sizes.SEPARABLE_BLOCKS:
        x = layers.DepthwiseConv2D(3, strides=stride, padding="same", use_bias=False)(x)
        x = relu(normalized(relu(layers.BatchNormalization()(x)), filters, 1, 1))
    return layers.GlobalAveragePooling2D()(x)


def transformer(x: keras.KerasTensor) -> keras.KerasTensor:
    layers = keras.layers
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, activation="gelu")(x)))
    return layers.GlobalAveragePooling1D()(x)


def unet(x: keras.KerasTensor) -> keras.KerasTensor:
    layers = keras.layers

    def block(x: keras.KerasTensor, filters: int) -> keras.KerasTensor:
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    skips = []
    for filters in sizes.UNET_FILTERS:
        skips.append(block(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 2 * sizes.UNET_FILTERS[-1])
    for filters in reversed(sizes.UNET_FILTERS):
        x = block(layers.Concatenate()([layers.Conv2DTranspose(filters, 2, strides=2)(x), skips.pop()]), filters)
    return layers.Conv2D(1, 1)(x)


def make_model(workload: str, dtype: str) -> keras.Model:
    x = keras.Input(sizes.SPECS[workload].shape, dtype=dtype)
    if workload == "unet":
        return keras.Model(x, unet(x))
    bodies = {"resnet": resnet, "separable": separable, "transformer": transformer, "attention": transformer}
    features = bodies.get(workload)
    if features:
        return keras.Model(x, keras.layers.Dense(10, activation="softmax")(features(x)))
    return keras.Sequential([x, *make_layers(workload)])


def train(args: argparse.Namespace, x: np.ndarray, y: np.ndarray, epochs: int, on_epoch: w.OnEpoch) -> None:
    spec = sizes.SPECS[args.workload]
    model = make_model(args.workload, x.dtype.name)
    if args.workload == "cnn":
        optimizer = keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True)
    else:
        optimizer = keras.optimizers.Adam(1e-3)
    model.compile(
        optimizer=optimizer,
        loss="categorical_crossentropy" if spec.classes else "mse",
        metrics=["accuracy"] if spec.classes else None,
        steps_per_execution=args.steps_per_execution,
        jit_compile={"auto": "auto", "on": True, "off": False}[args.jit],
    )
    report = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: on_epoch(float(logs["loss"])))
    model.fit(
        x[: spec.train],
        y[: spec.train],
        validation_data=(x[spec.train :], y[spec.train :]) if spec.validation else None,
        batch_size=spec.batch,
        epochs=epochs,
        shuffle=True,
        callbacks=[report],
        verbose=0,
    )


def rebuild(epochs: int, on_epoch: w.OnEpoch) -> None:
    ones = keras.ops.ones((sizes.REBUILD_ROWS, sizes.REBUILD_UNITS))
    for _ in range(epochs):
        for _ in range(sizes.REBUILD_LAYERS):
            output = np.asarray(keras.layers.Dense(sizes.REBUILD_UNITS)(ones))
            mean_square = float(np.square(output).mean())
        on_epoch(mean_square)


def cleanup() -> None:
    keras.backend.clear_session()
    gc.collect()


def main() -> None:
    parser = w.make_parser(__doc__)
    parser.add_argument("--backend", choices=["tensorflow", "jax"], default="tensorflow")
    parser.add_argument("--steps-per-execution", type=w.positive, default=1)
    parser.add_argument("--jit", choices=["auto", "on", "off"], default="auto")
    args = parser.parse_args()

    w.limit_threads(args.threads)
    import_keras(args.backend)
    startup_s = w.process_age()

    keras.utils.set_random_seed(sizes.SEED)
    run: w.Run = rebuild
    if args.workload != "rebuild":
        run = partial(train, args, *w.make_data(args.workload))
    w.measure(
        args,
        peer=f"keras-{args.backend}",
        version=f"{keras.__version__}/{import_module(args.backend).__version__}",
        startup_s=startup_s,
        run=run,
        cleanup=cleanup,
    )


if __name__ == "__main__":
    main()
