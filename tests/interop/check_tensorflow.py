"""What only Keras on TensorFlow can save: the files of Keras 2, and models with vocabularies."""

import json
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras import layers

from common import Array, Check, assert_close, nnscript, run_all

AS_ARRAYS = 'fn show(y) { print(if type_of(y) == "array" { y } else { [y] }.map(|y| y.to_array())); }'
TEXTS = ["A fine film, a fine cast.", "Not fine.", "dull, dull and long", "a long film"]


def sequences() -> tf_keras.Model:
    """Masks, states, attention, a base that is used twice and partly frozen, and TensorFlow's operators."""
    ids, row = tf_keras.Input((4,), dtype="int32", name="ids"), tf_keras.Input((4,))
    first = layers.Dense(4, activation=layers.LeakyReLU(0.1), kernel_regularizer="l2", trainable=False)
    base = tf_keras.Model(row, layers.Dense(4)(layers.BatchNormalization()(first(row))))
    words = layers.Embedding(5, 2, mask_zero=True, input_length=4)(ids)
    steps, *states = layers.LSTM(4, return_state=True, return_sequences=True)(words)
    summary = layers.Bidirectional(layers.GRU(2))(layers.MultiHeadAttention(1, 2)(steps, steps))
    last = layers.LSTM(4, recurrent_activation="hard_sigmoid")(steps, initial_state=states)
    y = layers.LayerNormalization()(layers.Add()([base(summary, training=False), base(last, training=False)]))
    y = tf.concat([(y + 3.0) * 0.5, 2 - tf.reduce_mean(y, axis=1, keepdims=True), y[:, 1::2], tf.nn.relu(y)], -1)
    return tf_keras.Model(ids, tf_keras.Sequential([layers.Dense(3, "swish"), layers.Dense(2, "hard_sigmoid")])(y))


def images() -> tf_keras.Model:
    return tf_keras.Sequential(
        [
            layers.Conv2D(2, 3, input_shape=(8, 8, 1), activation="relu"),
            layers.BatchNormalization(),
            layers.DepthwiseConv2D(2, padding="same"),
            layers.SeparableConv2D(2, 2),
            layers.Conv2DTranspose(2, 2, 2),
            layers.MaxPooling2D(),
            layers.ZeroPadding2D(),
            layers.Flatten(),
            layers.Dense(2),
        ]
    )


def application(name: str) -> tf_keras.Model:
    return getattr(tf_keras.applications, name)(weights=None, input_shape=(32, 32, 3), include_top=False)


def samples(model: tf_keras.Model) -> Array:
    x = np.random.default_rng(0).uniform(0, 4, (4, *model.input.shape[1:])).astype(model.input.dtype.name)
    x[1, -2:] = 0
    return x


def predicts(make: Callable[[], tf_keras.Model], name: str, folder: Path) -> None:
    tf_keras.utils.set_random_seed(0)
    model, rng = make(), np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) == 1 and weight.dtype.is_floating:
            weight.assign(rng.uniform(0.5, 1, weight.shape))
    model.save(folder / name)
    x = samples(model)
    script = f"""{AS_ARRAYS} let model = load_model("{name}");
        show(model.predict(tensor({json.dumps(x.tolist())}))); print(model.trainable_weights.len());"""
    predictions, trainable = nnscript(folder, script)
    assert_close(predictions, [model.predict(x, verbose=0)])
    assert trainable == len(model.trainable_weights)


def resumes(make: Callable[[], tf_keras.Model], optimizer: Callable[[], Any], folder: Path) -> None:
    tf_keras.utils.set_random_seed(0)
    model = make()
    x, y = samples(model), np.eye(2, dtype="float32")[[0, 1, 1, 0]]
    model.compile(
        optimizer(), tf_keras.losses.Huber(), ["accuracy", "mae", tf_keras.metrics.RootMeanSquaredError()]
    )
    model.fit(x, y, verbose=0)
    model.save(folder / "model.h5")
    model.fit(x, y, epochs=2, shuffle=False, verbose=0)
    script = f"""{AS_ARRAYS} let model = load_model("model.h5"); let x = tensor({json.dumps(x.tolist())});
        model.fit(x, tensor({json.dumps(y.tolist())}), #{{ epochs: 2, shuffle: false }});
        show(model.predict(x));"""
    assert_close(nnscript(folder, script)[0], [model.predict(x, verbose=0)], 1e-4)


def with_vocabularies() -> keras.Model:
    stock = keras.layers
    text, city = keras.Input((1,), dtype="string", name="text"), keras.Input((1,), dtype="string", name="city")
    code, age = keras.Input((1,), dtype="int64", name="code"), keras.Input((1,), name="age")
    adapted = [
        (stock.TextVectorization(output_mode="tf_idf", ngrams=2), text, TEXTS),
        (stock.TextVectorization(max_tokens=20, output_mode="tf_idf", pad_to_max_tokens=True), text, TEXTS),
        (stock.StringLookup(output_mode="one_hot"), city, ["Köln", "", "New York", "Köln"]),
        (stock.IntegerLookup(output_mode="multi_hot", mask_token=0, num_oov_indices=2), code, [5, 20000001, 5]),
        (stock.Discretization(num_bins=3, output_mode="one_hot"), age, np.arange(60.0)),
    ]
    parts = []
    for layer, source, data in adapted:
        layer.adapt(data)
        parts.append(stock.Flatten()(layer(source)))
    ids = stock.TextVectorization(vocabulary=["fine", "dull"], output_sequence_length=3)(text)
    parts.append(stock.CategoryEncoding(4, "count")(ids))
    return keras.Model([text, city, code, age], stock.Dense(2)(stock.Concatenate()(parts)))


ROWS: list[list[Any]] = [
    ["a FINE film!", "dull; new", ""],
    ["Köln", "", "Paris"],
    [20000001, 3, 0],
    [5.0, 30.0, 70.0],
]


def predict_rows(model: keras.Model) -> Array:
    return np.asarray(model([tf.constant(column)[:, None] for column in ROWS]))


def vocabularies(folder: Path) -> None:
    keras.utils.set_random_seed(0)
    model = with_vocabularies()
    model.save(folder / "model.keras")
    columns = zip(("text", "city", "code", "age"), ROWS, strict=True)
    table = ", ".join(f"{name}: {json.dumps(rows, ensure_ascii=False)}" for name, rows in columns)
    script = f'{AS_ARRAYS} show(load_model("model.keras").predict(Table(#{{ {table} }})));'
    assert_close(nnscript(folder, script)[0], [predict_rows(model)])


optimizers = tf_keras.optimizers
OPTIMIZERS: dict[str, Callable[[], Any]] = {
    "adam": lambda: optimizers.Adam(0.01, epsilon=1e-4),
    "rmsprop": lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "legacy_adam": lambda: optimizers.legacy.Adam(0.01, epsilon=1e-4, amsgrad=True),
    "legacy_sgd": lambda: optimizers.legacy.SGD(0.01, momentum=0.9, decay=0.1),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    checks: dict[str, Check] = {"vocabularies": vocabularies}
    for make in (sequences, images):
        checks[f"{make.__name__}_h5"] = partial(predicts, make, "model.h5")
    checks["images_keras"] = partial(predicts, images, "model.keras")
    for name in ("MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "ResNet50", "VGG16", "DenseNet121"):
        checks[name] = partial(predicts, partial(application, name), "model.h5")
    checks |= {f"resumed_{name}": partial(resumes, images, optimizer) for name, optimizer in OPTIMIZERS.items()}
    run_all(f"Keras {tf_keras.__version__} and {keras.__version__} on TensorFlow", checks)
