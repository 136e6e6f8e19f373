"""Runs the `embed` workload of pretrained_peer.py on ONNX Runtime and prints one JSON line."""

import argparse
import json
import resource
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = parser.parse_args().threads
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)
    ids = np.random.default_rng(0).integers(1000, 20000, (32, 128))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        session.run(None, inputs)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"workload": "embed", "steady_s": min(seconds[1:]), "peak_rss_mb": peak}))


if __name__ == "__main__":
    main()
