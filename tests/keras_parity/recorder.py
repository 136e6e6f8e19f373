"""Runs a model in Keras and writes the same model as a script that checks nnscript against it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file  # type: ignore[import-not-found, unused-ignore]

NAMESPACES = (
    keras.layers,
    keras.optimizers,
    keras.optimizers.schedules,
    keras.losses,
    keras.metrics,
    keras.regularizers,
    keras.constraints,
    keras.callbacks,
    keras.models,
)

Array = NDArray[Any]
Value = Any  # whatever Keras takes or gives, or a `Call`, `Name` or `Function` that stands for it


class Call:
    """One constructor call, which can be made in Keras or printed as Rhai."""

    def __init__(self, class_name: str, /, *args: Value, **options: Value) -> None:
        self.class_name, self.args, self.options = class_name, args, options


class Calls:
    """`K.Dense(4, activation="relu")` is `Call("Dense", 4, activation="relu")`."""

    def __getattr__(self, class_name: str) -> Value:
        return lambda *args, **options: Call(class_name, *args, **options)


K = Calls()


@dataclass
class Name:
    """A node or a shared layer of the case."""

    name: str


@dataclass
class Function:
    """The same function in both languages."""

    python: Callable[..., Any]
    rhai: str


def to_keras(value: Value, names: Mapping[str, Any]) -> Value:
    if isinstance(value, Call):
        home = next(space for space in NAMESPACES if hasattr(space, value.class_name))
        return getattr(home, value.class_name)(*to_keras(value.args, names), **to_keras(value.options, names))
    if isinstance(value, Name):
        return names[value.name]
    if isinstance(value, Function):
        return value.python
    if isinstance(value, (list, tuple)):
        return type(value)(to_keras(item, names) for item in value)
    if isinstance(value, dict):
        return {key: to_keras(item, names) for key, item in value.items()}
    return value


def to_rhai(value: Value) -> str:
    if isinstance(value, Call):
        arguments = [*value.args, value.options] if value.options else value.args
        return f"{value.class_name}({', '.join(map(to_rhai, arguments))})"
    if isinstance(value, Name):
        return value.name
    if isinstance(value, Function):
        return value.rhai
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(to_rhai, value))}]"
    if isinstance(value, dict):
        keys = (key if isinstance(key, str) else f'"{key}"' for key in value)
        pairs = (f"{key}: {to_rhai(item)}" for key, item in zip(keys, value.values(), strict=True))
        return f"#{{ {', '.join(pairs)} }}"
    return "()" if value is None else json.dumps(value)


@dataclass
class Case:
    """A model, how it is trained, and the kind of data that it gets.

    `layers` is a stack, or for a graph a dict from a node's name to (layer, input node(s), call options),
    where "x" is the model's first input. The options may be left out. A layer with several outputs has
    their names joined by commas, and a tuple of input nodes is passed as separate arguments.
    """

    name: str
    shape: tuple[int, ...]
    layers: list[Any] | dict[str, tuple[Any, ...]]
    loss: Value = "mse"
    optimizer: Value = field(default_factory=lambda: K.SGD(learning_rate=0.1))
    metrics: Value = None
    targets: str = "real"  # real | positive | binary | one_hot | class_id: one word, or one for each output
    tokens: int = 0  # the first input is ids below this, padded with 0
    pad_start: bool = False  # the padding comes before the ids rather than after
    any_length: bool = False  # declares the first axis as unknown
    samples: int = 11  # leaves a short last batch
    other_inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: str = ""  # by default the last node
    shared: dict[str, Call] = field(default_factory=dict)  # layers that the model refers to by `Name`
    adapt: str = ""  # a shared layer that is adapted to x
    sample_weight: tuple[int, ...] | None = None  # the shape of each sample's weights
    compile: dict[str, Any] = field(default_factory=dict)
    fit: dict[str, Any] = field(default_factory=dict)
    windows: dict[str, Any] = field(default_factory=dict)  # x is one series, cut up with these options
    batch_by_batch: bool = False  # trains with train_on_batch
    augments: bool = False  # also records the output in training
    reference: str = "3.16 jax"  # the version and backend of Keras that it is recorded with

    @property
    def inputs(self) -> dict[str, Call]:
        shape = (None, *self.shape[1:]) if self.any_length else self.shape
        first = K.Input(shape, dtype="int32") if self.tokens else K.Input(shape)
        return {"x": first} | {name: K.Input(shape) for name, shape in self.other_inputs.items()}

    @property
    def ends(self) -> list[Name | list[Name]]:
        """A graph's inputs and outputs."""
        ends = (list(self.inputs), self.outputs.split() or list(self.layers)[-1:])
        return [one_or_list([Name(name) for name in names]) for names in ends]

    @property
    def compile_options(self) -> dict[str, Any]:
        options = {"optimizer": self.optimizer, "loss": self.loss}
        return options | ({"metrics": self.metrics} if self.metrics else {}) | self.compile

    @property
    def fit_options(self) -> dict[str, Any]:
        options = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0} | self.fit
        return {key: value for key, value in options.items() if not (self.windows and key == "batch_size")}


def to_metric(value: Value) -> Value:
    """A loss and a metric can have the same name, and Keras averages the two differently."""
    if isinstance(value, Call):
        return getattr(keras.metrics, value.class_name)(*value.args, **value.options)
    return to_keras(value, {})


def one_or_list(items: list[Any]) -> Value:
    return items[0] if len(items) == 1 else items


def arguments_of(source: Value, options: dict[str, Any] | None = None) -> tuple[list[Any], dict[str, Any]]:
    if isinstance(source, tuple):
        return [Name(name) for name in source], options or {}
    return [Name(source) if isinstance(source, str) else [Name(name) for name in source]], options or {}


def build(case: Case, names: dict[str, Any]) -> keras.Model:
    for name, call in (case.shared | case.inputs).items():
        names[name] = to_keras(call, names)
    if isinstance(case.layers, list):
        return keras.Sequential([names["x"], *to_keras(case.layers, names)])
    for name, (layer, *use) in case.layers.items():
        arguments, options = to_keras(arguments_of(*use), names)
        outputs = to_keras(layer, names)(*arguments, **options)
        names.update(zip(name.split(", "), keras.tree.flatten(outputs), strict=True))
    return keras.Model(*to_keras(case.ends, names))


def model_lines(case: Case) -> list[str]:
    lines = [f"let {name} = {to_rhai(layer)};" for name, layer in case.shared.items()]
    if isinstance(case.layers, list):
        stack = [f"    {to_rhai(layer)}," for layer in [case.inputs["x"], *case.layers]]
        return [*lines, "let model = Sequential([", *stack, "]);"]
    lines += [f"let {name} = {to_rhai(call)};" for name, call in case.inputs.items()]
    for name, (layer, *use) in case.layers.items():
        arguments, options = arguments_of(*use)
        applied = f"{to_rhai(layer)}.{to_rhai(Call('apply', *arguments, **options))}"
        if ", " in name:
            lines.append(f"let outputs = {applied};")
            lines += [f"let {part} = outputs[{i}];" for i, part in enumerate(name.split(", "))]
        else:
            lines.append(f"let {name} = {applied};")
    return [*lines, f"let model = {to_rhai(K.Model(*case.ends))};"]


def script(case: Case) -> str:
    lines = [
        'import "../check" as check;',
        "",
        *model_lines(case),
        f"model.compile({to_rhai(case.compile_options)});",
    ]
    recording = f"load(`${{script_dir()}}/{case.name}.safetensors`)"
    if case.adapt:
        lines.append(f"check::adapting({case.adapt}, {recording});")
    if case.batch_by_batch:
        lines.append(f"check::batch_by_batch(model, {recording});")
    elif case.windows:
        lines.append(
            f"check::on_windows(model, {recording}, {to_rhai(case.windows)}, {to_rhai(case.fit_options)});"
        )
    else:
        lines.append(f"check::against_keras(model, {recording}, {to_rhai(case.fit_options)});")
    return "\n".join(lines) + "\n"


def make_inputs(case: Case, rng: np.random.Generator) -> list[Array]:
    shape = (case.samples, *(case.shape[1:] if case.windows else case.shape))
    if case.tokens:
        lengths = rng.integers(1, shape[1] + 1, size=(case.samples, 1))
        ids = (rng.integers(1, case.tokens, size=shape) * (np.arange(shape[1]) < lengths)).astype("int32")
        first: Array = ids[:, ::-1] if case.pad_start else ids
    else:
        first = rng.normal(size=shape).astype("float32")
    return [
        first,
        *(rng.normal(size=(case.samples, *shape)).astype("float32") for shape in case.other_inputs.values()),
    ]


def make_targets(kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    ids = rng.integers(0, shape[-1], size=shape[:-1])
    if kind == "class_id":
        return ids.astype("int32")
    targets: dict[str, Array] = {
        "real": rng.normal(size=shape),
        "positive": rng.uniform(0.1, 2.0, size=shape),
        "binary": rng.integers(0, 2, size=shape),
        "one_hot": np.eye(shape[-1])[ids],
    }
    return targets[kind].astype("float32")


def make_weight(variable: keras.Variable, rng: np.random.Generator) -> Array:
    """No weight starts at 0 or 1, so that a forgotten bias or scale shows."""
    if variable.name in ("gamma", "moving_variance", "scale"):
        return np.asarray(rng.uniform(0.5, 1.5, size=variable.shape), "float32")
    fan_in = int(np.prod(variable.shape[:-1])) if len(variable.shape) > 1 else 16
    return np.asarray(rng.normal(scale=fan_in**-0.5, size=variable.shape), "float32")


def numbered(name: str, arrays: list[Array]) -> dict[str, Array]:
    return {f"{name}.{i}": array for i, array in enumerate(arrays)}


def named(name: str, arrays: list[Array]) -> dict[str, Array]:
    return {name: arrays[0]} if len(arrays) == 1 else numbered(name, arrays)


def batches_of_windows(case: Case, series: Array, targets: Array | None) -> Value:
    return keras.utils.timeseries_dataset_from_array(series, targets, **case.windows)


def train(case: Case, model: keras.Model, data: dict[str, Any]) -> Value:
    if not case.batch_by_batch:
        return model.fit(**data, **to_keras(case.fit_options, {})).history
    steps = []
    for start in range(0, case.samples, 4):
        # Keras carries its metrics from one call to the next, and nnscript reports each batch on its own.
        model.reset_metrics()
        steps.append(
            model.train_on_batch(data["x"][start : start + 4], data["y"][start : start + 4], return_dict=True)
        )
    return {name: [step[name] for step in steps] for name in steps[0]}


def record(case: Case) -> dict[str, Array]:
    """What Keras computes before, during and after training."""
    keras.backend.clear_session()
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    names: dict[str, Any] = {}
    model = build(case, names)
    metrics = keras.tree.map_structure(to_metric, case.metrics)
    model.compile(**to_keras(case.compile_options, names) | {"metrics": metrics})
    for variable in model.weights:
        if variable.name != "count":
            variable.assign(make_weight(variable, rng))

    inputs = make_inputs(case, rng)
    x, arrays = one_or_list(inputs), named("x", inputs)
    if case.adapt:
        names[case.adapt].adapt(x)
        arrays |= numbered("adapted", names[case.adapt].get_weights())
    predictions = keras.tree.flatten(
        model.predict(batches_of_windows(case, x, None) if case.windows else x, verbose=0)
    )
    kinds = case.targets.split() if " " in case.targets else [case.targets] * len(predictions)
    shapes = [(case.samples, *prediction.shape[1:]) for prediction in predictions]
    targets = [make_targets(kind, shape, rng) for kind, shape in zip(kinds, shapes, strict=True)]
    arrays |= named("y", targets) | named("prediction", predictions) | numbered("before", model.get_weights())
    if case.augments:
        arrays["in_training"] = model(x, training=True)

    data = {"x": x, "y": one_or_list(targets)}
    if case.windows:
        data = {"x": batches_of_windows(case, x, targets[0])}
    if case.sample_weight is not None:
        weights = [make_targets("positive", (case.samples, *case.sample_weight), rng) for _ in targets]
        data["sample_weight"] = one_or_list(weights)
        arrays |= named("sample_weight", weights)
    history = train(case, model, data)
    arrays |= {f"history.{name}": np.array(values, "float32") for name, values in history.items()}
    arrays |= numbered("after", model.get_weights())
    scores = model.evaluate(**data, batch_size=None if case.windows else 4, verbose=0, return_dict=True)
    arrays |= {f"score.{name}": np.array([value], "float32") for name, value in scores.items()}
    return {name: np.array(array, order="C") for name, array in arrays.items()}


def write(case: Case, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(record(case), folder / f"{case.name}.safetensors")
    (folder / f"{case.name}.rhai").write_text(script(case))
