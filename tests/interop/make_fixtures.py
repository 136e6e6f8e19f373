"""Has the installed Keras write its fixture, with what it predicts before and after more training."""

import keras
import numpy as np
from keras import layers, ops
from safetensors.numpy import save_file

from common import ROOT


def build() -> keras.Model:
    tokens, image = keras.Input((4,), dtype="int32"), keras.Input((4, 4, 1))
    words = layers.Embedding(5, 2, mask_zero=True)(tokens)
    words = layers.MultiHeadAttention(1, 2)(words, words, use_causal_mask=True)
    words = layers.Add()([words, layers.Dense(2)(words)])
    summary = layers.Bidirectional(layers.GRU(1))(layers.BatchNormalization()(words))
    vision = keras.Sequential([layers.Conv2D(2, 3, kernel_regularizer="l2"), layers.GlobalMaxPooling2D()])
    shared = layers.Dense(2, activation="tanh", name="shared")
    both = shared(summary) * 2 - ops.square(shared(vision(image[:, 1:])))
    return keras.Model([tokens, image], layers.Dense(3, activation="softmax", name="kind")(both))


def main() -> None:
    keras.utils.set_random_seed(0)
    x = [
        np.array([[1, 2, 0, 0], [4, 3, 2, 1], [3, 0, 0, 0]], "int32"),
        np.random.default_rng(0).normal(size=(3, 4, 4, 1)).astype("float32"),
    ]
    y, model = np.array([0, 2, 1], "int32"), build()
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, epochs=2, shuffle=False, verbose=0)
    path = ROOT / "tests" / "fixtures" / f"keras_{keras.__version__.rpartition('.')[0].replace('.', '_')}.keras"
    model.save(path)
    arrays = {"tokens": x[0], "image": x[1], "y": y, "before": model.predict(x, verbose=0)}
    model.fit(x, y, epochs=2, shuffle=False, verbose=0)
    save_file(arrays | {"after": model.predict(x, verbose=0)}, path.with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
