"""Has the installed Keras save the models of the recordings and some more, and opens them with `load_model`."""

import json
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

import recorder
from common import RECORDINGS, Check, assert_close, nnscript, numbered, run_all
from generate import CASES

# Keras writes a stack's repeated layer only once, so that its file is of another model.
MISWRITTEN = {"shared_batch_normalization"}
APPLICATIONS = ("MobileNetV2", "MobileNetV3Small", "EfficientNetB0")
AS_ARRAYS = 'fn show(y) { print(if type_of(y) == "array" { y } else { [y] }.map(|y| y.to_array())); }'


def recorded(case: recorder.Case, folder: Path) -> None:
    """The loaded model has to pass the whole of the recording's check: predictions, training and scores."""
    keras.backend.clear_session(free_memory=False)
    path = RECORDINGS / "cases" / case.name
    recording, names = load_file(path.with_suffix(".safetensors")), dict[str, object]()
    model = recorder.build(case, names)
    metrics = keras.tree.map_structure(recorder.to_metric, case.metrics)
    model.compile(**recorder.to_keras(case.compile_options, names) | {"metrics": metrics})
    model.set_weights(numbered(recording, "before"))
    model.save(folder / "model.keras")

    lines = recorder.script(case).replace("${script_dir()}", str(path.parent)).splitlines()
    compiling = next(line for line in lines if line.startswith("model.compile"))
    if any("Lambda" in line for line in lines):
        return refused(folder, "it has layers that nnscript lacks: Lambda")
    if case.name in MISWRITTEN:
        return compare(folder, keras.saving.load_model(folder / "model.keras"))
    # A loss or a metric that is Python code has to be given again.
    loading = f'load_model("model.keras", #{{ compile: false }}); {compiling}'
    script = f"""import "{RECORDINGS}/check" as check; {AS_ARRAYS}
        let model = {loading if "|" in compiling else 'load_model("model.keras");'}
        show(model.get_weights()); {lines[-1]}"""
    assert_close(nnscript(folder, script)[0], numbered(recording, "before"), 0)
    if model.weights:
        weights_alone(model, lines, folder)


def weights_alone(model: keras.Model, lines: list[str], folder: Path) -> None:
    """The model that the recording's script builds takes the weights from both kinds of HDF5 file."""
    building = "\n".join(line for line in lines if not line.startswith(("import", "check::")))
    for name in ("model.weights.h5", "model.h5"):
        try:
            model.save_weights(folder / name) if "weights" in name else model.save(folder / name)
        except (ValueError, TypeError, NotImplementedError):
            assert name == "model.h5", "only the older format fails for some models"
            continue
        script = f'{AS_ARRAYS} {building} model.load_weights("{name}"); show(model.get_weights());'
        assert_close(nnscript(folder, script)[0], model.get_weights(), 0)


def refused(folder: Path, phrase: str) -> None:
    try:
        nnscript(folder, 'load_model("model.keras");')
    except AssertionError as error:
        assert phrase in str(error), str(error)
    else:
        raise AssertionError("it was loaded")


def compare(folder: Path, model: keras.Model, tolerance: float = 2e-5, name: str = "model.keras") -> None:
    """Compares predictions on inputs that end in zeros, which a mask may take for padding."""
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(0, 4, (3, *x.shape[1:])).astype(x.dtype) for x in model.inputs]
    for x in inputs:
        x[1, -2:] = 0
    save_file({str(i): x for i, x in enumerate(inputs)}, folder / "x.safetensors")
    script = f'{AS_ARRAYS} show(load_model("{name}").predict(load("x.safetensors").values()));'
    given = inputs[0] if len(inputs) == 1 else keras.tree.pack_sequence_as(model.input, inputs)
    expected = model.predict(given, verbose=0)
    assert_close(nnscript(folder, script)[0], keras.tree.flatten(expected), tolerance)


def saved(
    make: Callable[[], keras.Model], folder: Path, tolerance: float = 2e-5, name: str = "model.keras"
) -> None:
    keras.utils.set_random_seed(0)
    model, rng = make(), np.random.default_rng(0)
    for variable in model.weights:
        if variable.name in ("bias", "beta", "gamma", "moving_mean", "moving_variance"):
            variable.assign(recorder.make_weight(variable, rng))
    model.save(folder / name)
    compare(folder, model, tolerance, name)


def operators() -> keras.Model:
    x = keras.Input((4, 3))
    y = layers.Dense(3)(x)
    parts = [
        (2 - y[:, 1:, :2] * 3 / (1 + ops.square(x[:, :-1, 1:]))) ** 2,
        ops.flip(ops.where(y > 0, -y, ops.exp(y)), 1)[..., 1],
        ops.concatenate([ops.mean(y, 1), ops.max(x, axis=1), y[:, -1]], axis=-1),
        ops.transpose(ops.reshape(y, (-1, 2, 6)), (0, 2, 1)) + np.arange(2, dtype="float32"),
        ops.softmax(ops.matmul(y, ops.transpose(x, (0, 2, 1))), axis=1),
        ops.squeeze(ops.expand_dims(ops.clip(ops.relu(y), 0.1, 1.0), 1), 1)[:, None],
        ops.sum(ops.cast(ops.cast(x, "int32"), "float32"), axis=(1, 2), keepdims=True),
    ]
    return keras.Model(x, parts)


def more_operations() -> keras.Model:
    x = keras.Input((4, 6))
    y = layers.Dense(6)(x)
    reductions = [ops.var, ops.std, ops.prod, ops.logsumexp, ops.norm, ops.argmax, ops.cumsum, ops.sort]
    parts = [
        *(reduce(y, axis=1) for reduce in reductions),
        *(function(y) for function in (ops.gelu, ops.hard_silu, ops.round, ops.ceil, ops.tril, ops.normalize)),
        *ops.split(y, 3, 2),
        *ops.split(y, [1, 3], 1),
        *ops.top_k(y, 2),
        y[:, ::2, 1::3] + ops.log1p(x[:, :2, :2]) % 0.3,
        ops.einsum("bij,bkj->bik", y, x) + ops.ones_like(y[..., :4]),
        ops.roll(ops.repeat(ops.tile(y, (1, 2, 1)), 2, 1), 3, 1),
        ops.pad(ops.pad(y, ((0, 0), (1, 2), (0, 0)), "reflect"), ((0, 0), (0, 0), (1, 0)), constant_values=2),
        ops.take_along_axis(ops.swapaxes(x, 1, 2), ops.argsort(ops.moveaxis(y, 1, 2), 1), 1),
        ops.leaky_relu(y, 0.3) + ops.gelu(y, approximate=False),
    ]
    return keras.Model(x, parts)


def given_masks() -> keras.Model:
    ids = keras.Input((5,), dtype="int32")
    words = layers.Embedding(5, 4, mask_zero=True)(ids)
    both = layers.Add()([words, layers.Dense(4, activation=layers.PReLU(shared_axes=1))(words)])
    parts = [
        layers.GlobalAveragePooling1D()(both),
        layers.GlobalAveragePooling1D()(words, mask=ids != 1),
        layers.Softmax(axis=1)(ops.sum(words, -1), mask=ids != 2),
        layers.GRU(2)(words, mask=ids != 3),
        layers.Attention()([words, words], mask=[ids != 1, ids != 2]),
    ]
    model = keras.Model(ids, parts)
    # An activation gets its weights only when it first runs.
    model(np.ones((1, 5), "int32"))
    return model


def nested() -> keras.Model:
    """A layer that two models share, a model that is applied twice, and ends that are dictionaries."""
    row, shared = keras.Input((3,)), layers.Dense(3, activation="tanh")
    inner = keras.Model(row, layers.Dense(3)(shared(shared(row))))
    b, a = keras.Input((3,), name="b"), keras.Input((2, 3), name="a")
    first = inner(layers.Dense(3)(shared(b)), training=False)
    steps = layers.TimeDistributed(keras.Sequential([layers.Dense(4), layers.Dense(2)]))(a)
    return keras.Model({"b": b, "a": a}, {"z": inner(first), "y": steps})


def padded() -> keras.Model:
    x = keras.Input((5, 2))
    y = layers.Dropout(0.5)(layers.Masking()(x))
    y = layers.MultiHeadAttention(2, 2)(query=y, value=y)
    y = layers.Add()([y, layers.Dense(2)(y)])
    return keras.Model(x, [layers.GlobalAveragePooling1D()(layers.BatchNormalization()(y)), layers.LSTM(2)(y)])


def narrow(policy: str) -> keras.Model:
    return keras.Sequential([keras.Input((3,)), layers.Dense(2, dtype=policy), layers.Activation("linear")])


def application(name: str) -> keras.Model:
    return getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), include_top=False)


def trains_alike(model: keras.Model, x: NDArray[np.float32], folder: Path) -> None:
    """Saves the model, and compares the weights after an epoch in Keras with those after one of ours."""
    model.save(folder / "model.keras")
    model.fit(x, x, batch_size=2, shuffle=False, verbose=0)
    script = f"""{AS_ARRAYS} let model = load_model("model.keras"); let x = tensor({json.dumps(x.tolist())});
        model.fit(x, x, #{{ batch_size: 2, shuffle: false }}); show(model.get_weights());"""
    assert_close(nnscript(folder, script)[0], model.get_weights())


def resumed(optimizer: Callable[[], keras.Optimizer], folder: Path) -> None:
    """A model that was saved after an epoch goes on training as it does in Keras."""
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.LayerNormalization(), layers.Dense(3)])
    model.compile(optimizer(), keras.losses.mean_absolute_error)
    model.fit(x, x, batch_size=2, shuffle=False, verbose=0)
    trains_alike(model, x, folder)


def stateful(folder: Path) -> None:
    """A loaded layer carries its state from one call to the next, as Keras's does."""
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
    model = keras.Sequential([keras.Input((3, 4), batch_size=2), layers.LSTM(5, stateful=True)])
    model.save(folder / "model.keras")
    script = f"""{AS_ARRAYS} let model = load_model("model.keras"); let x = tensor({json.dumps(x.tolist())});
        show([model.predict(x), model.predict(x)]);"""
    assert_close(nnscript(folder, script)[0], [model.predict(x, verbose=0) for _ in range(2)])


def constrained(folder: Path) -> None:
    """Constraints are loaded, and hold the weights where they do in Keras."""
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    limits = keras.constraints
    stack = [
        layers.Dense(4, kernel_constraint=limits.MaxNorm(0.5), bias_constraint=limits.NonNeg()),
        layers.Dense(4, kernel_constraint=limits.UnitNorm(axis=1)),
        layers.Dense(3, kernel_constraint=limits.MinMaxNorm(0.2, 0.4, rate=0.5)),
    ]
    model = keras.Sequential([keras.Input((3,)), *stack])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    trains_alike(model, x, folder)


def named(folder: Path) -> None:
    """Inputs keep their names, and are fed by them."""
    keras.utils.set_random_seed(0)
    inputs = {"width": keras.Input((2,), name="width"), "age": keras.Input((1,), name="age")}
    model = keras.Model(inputs, layers.Dense(2)(layers.Concatenate()([inputs["width"], inputs["age"]])))
    model.save(folder / "model.keras")
    script = f"""{AS_ARRAYS} let model = load_model("model.keras");
        show(model.predict(#{{ age: tensor([[3.0]]), width: tensor([[1.0, 2.0]]) }}));"""
    expected = model.predict({"age": np.array([[3.0]]), "width": np.array([[1.0, 2.0]])}, verbose=0)
    assert_close(nnscript(folder, script)[0], [expected])


def lacking(stack: Callable[[], list[keras.Layer]], phrase: str, folder: Path) -> None:
    keras.Sequential([keras.Input((4, 4, 2)), *stack()]).save(folder / "model.keras")
    refused(folder, phrase)


optimizers = keras.optimizers
OPTIMIZERS: dict[str, Callable[[], keras.Optimizer]] = {
    "amsgrad": lambda: optimizers.Adam(0.05, amsgrad=True),
    "adamw_schedule": lambda: optimizers.AdamW(optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)),
    "rmsprop": lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "momentum": lambda: optimizers.SGD(0.05, 0.9),
    "sgd_schedule": lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 8)),
    "adagrad": lambda: optimizers.Adagrad(0.05),
    "adadelta": lambda: optimizers.Adadelta(1.0),
    "adamax": lambda: optimizers.Adamax(0.05),
    "nadam": lambda: optimizers.Nadam(0.05),
    "lion": lambda: optimizers.Lion(0.01),
    "lamb": lambda: optimizers.Lamb(0.05),
    "averaged": lambda: optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=3),
}
OTHERS: dict[str, Check] = {
    "operators": partial(saved, operators),
    "more_operations": partial(saved, more_operations),
    "given_masks": partial(saved, given_masks),
    "nested": partial(saved, nested),
    **{f"{make.__name__}_h5": partial(saved, make, name="model.h5") for make in (operators, nested, padded)},
    "padded": partial(saved, padded),
    "stateful": stateful,
    "constrained": constrained,
    "named": named,
    "float16": partial(saved, partial(narrow, "float16"), tolerance=1e-2),
    "bfloat16": partial(saved, partial(narrow, "bfloat16"), tolerance=5e-2),
    **{name: partial(saved, partial(application, name)) for name in APPLICATIONS},
    **{f"{name}_h5": partial(saved, partial(application, name), name="model.h5") for name in APPLICATIONS},
    **{f"resumed_{name}": partial(resumed, optimizer) for name, optimizer in OPTIMIZERS.items()},
    "lacking_layers": partial(
        lacking,
        lambda: [
            layers.RandomHue(0.1),
            keras.Sequential([layers.TimeDistributed(layers.ActivityRegularization())]),
        ],
        "lacks: ActivityRegularization, RandomHue",
    ),
    "lacking_option": partial(
        lacking,
        lambda: [layers.MaxPooling2D(2, data_format="channels_first")],
        'data_format = "channels_first" is not implemented',
    ),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    checks: dict[str, Check] = {name: partial(recorded, case) for name, case in CASES.items()}
    run_all(f"Keras {keras.__version__}", checks | OTHERS)
