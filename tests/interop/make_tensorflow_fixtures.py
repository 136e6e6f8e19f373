"""Has Keras on TensorFlow write its fixtures, with what it predicts."""

import keras
import numpy as np
import tf_keras
from safetensors.numpy import save_file

from check_tensorflow import predict_rows, samples, sequences, with_vocabularies
from common import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


def main() -> None:
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)
    model = sequences()
    x = samples(model)
    model.compile(tf_keras.optimizers.legacy.SGD(0.1), "mse", ["accuracy"])
    model.fit(x, np.eye(2)[[0, 1, 1, 0]], epochs=3, verbose=0)
    model.save(FIXTURES / "keras_2.h5")
    arrays = {"ids": x, "keras_2": model.predict(x, verbose=0)}

    model = with_vocabularies()
    model.save(FIXTURES / "keras_text.keras")
    arrays["keras_text"] = predict_rows(model)

    inner = keras.Sequential([keras.layers.Dense(3), keras.layers.BatchNormalization()])
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), inner, keras.layers.Dense(2)])
    model.save_weights(FIXTURES / "keras_3.weights.h5")
    arrays["keras_3_weights"] = model.predict(x, verbose=0)
    save_file(arrays, FIXTURES / "keras_predictions.safetensors")


if __name__ == "__main__":
    main()
