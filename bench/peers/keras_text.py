"""Times TextVectorization of Keras on TensorFlow on the lines of a file, as bench/text.rhai does ours."""

import argparse
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

ROUNDS = 3


def best(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(args.threads)
    # One batch of all the texts is its quickest way.
    texts = tf.constant(args.texts.read_text().splitlines())
    words = keras.layers.TextVectorization(max_tokens=20000, output_sequence_length=100)
    counts = keras.layers.TextVectorization(max_tokens=2000, ngrams=2, output_mode="tf_idf")
    for name, layer in [("ids", words), ("tf-idf of words and pairs", counts)]:
        seconds = best(partial(layer.adapt, texts))
        print(json.dumps({"name": f"{name}: adapt", "seconds": seconds, "total": layer.vocabulary_size()}))
        seconds = min(best(partial(call, texts)) for call in (layer, tf.function(layer)))
        total = float(layer(texts).numpy().mean(dtype="float64"))
        print(json.dumps({"name": f"{name}: apply", "seconds": seconds, "total": total}))


if __name__ == "__main__":
    main()
