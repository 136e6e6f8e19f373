"""Runs the tests on a real GPU, and then the benchmark beside PyTorch (Linux only).

`--build` makes the binaries, on any machine with Rust. The run itself needs only those, this repository,
the NVIDIA driver, and a Python with PyTorch's CUDA build and peers/requirements.txt's psutil.
The exit status is 1 if a test fails or a target is missed. CUDA_VISIBLE_DEVICES chooses the card.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import BENCH, CPUS, PEERS, ROOT, TARGET, Record, launch, positive, steady_s

WORKLOADS = ["cnn", "lstm", "mlp", "autoencoder"]
BINARIES = ["nnscript", "device", "long", "end_to_end"]
END_TO_END = [
    "custom::",
    "errors::",
    "examples::",
    "keras_parity::",
    "memory::",
    "models::",
    "planning::",
    "tensors::",
    "catalogue",
]
ABOUT_THE_HOST = ["goes_back_to_the_system", "far_larger_than_the_machine"]
SHARE_OF_CUBLAS = 0.8


def build(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cargo = ["cargo", "test", "--release", "--locked", "--no-run", "--message-format=json-render-diagnostics"]
    crates = ["-p", "nnscript", "-p", "nnscript-cuda", "--features", "nnscript/cuda"]
    tests = ["--test", "device", "--test", "long", "--test", "end_to_end"]
    built = subprocess.run([*cargo, *crates, *tests], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    for message in map(json.loads, built.stdout.splitlines()):
        if message.get("executable") and message["target"]["name"] in BINARIES:
            shutil.copy(message["executable"], folder / message["target"]["name"])


def name_the_card(binary: Path) -> str:
    chosen = subprocess.run([binary, "--device", "auto", "-e", "0"], capture_output=True, text=True).stderr
    if "device: cuda" not in chosen or "stand-in" in chosen:
        sys.exit(f"this needs a GPU, but nnscript says: {chosen.strip()}")
    return chosen.strip()


def test(folder: Path) -> list[str]:
    """Every operation against the CPU, and the end-to-end tests that are about computing and memory."""
    settings = {"DEVICE": "cuda", "BINARY": str(folder / "nnscript"), "ROOT": str(ROOT)}
    environment = os.environ | {f"NNSCRIPT_TEST_{name}": value for name, value in settings.items()}
    skips = [f"--skip={name}" for name in ABOUT_THE_HOST]
    suites = {"device": [], "long": [], "end_to_end": [*END_TO_END, *skips, "--test-threads=4"]}
    return [
        f"the {suite} tests failed"
        for suite, options in suites.items()
        if subprocess.run([folder / suite, *options], cwd=ROOT, env=environment).returncode != 0
    ]


def measure(args: argparse.Namespace, device: str) -> list[str]:
    """Prints the table, and returns the targets that were missed."""

    def record(*command: str | Path) -> Record:
        return launch([str(word) for word in command], len(CPUS)).checked()[0]

    ours = [args.binaries / "nnscript", "--quiet", "--device", device]
    missed = []
    print("\n| | nnscript | PyTorch | PyTorch ÷ nnscript | Final losses |\n|---|--:|--:|--:|---|")
    for workload in args.workloads:
        runs = [
            record(*ours, BENCH / "workload.rhai", f"workload={workload}"),
            record(args.python, PEERS / "torch_peer.py", workload, "--device", device),
        ]
        own, peer = map(steady_s, runs)
        losses = ", ".join(f"{run['final_loss'] or float('nan'):.3g}" for run in runs)
        print(f"| {workload}, an epoch | {own:.3g} s | {peer:.3g} s | {peer / own:.2f} | {losses} |", flush=True)
        if own >= peer:
            missed.append(f"{workload} is not ahead of PyTorch")

    own = record(*ours, BENCH / "gpu_product.rhai", f"size={args.size}")["seconds"]
    peer = record(args.python, BENCH / "gpu_product.py", str(args.size), device)["seconds"]
    rates = " | ".join(f"{2 * args.size**3 / seconds / 1e12:.3g} TFLOP/s" for seconds in (own, peer))
    print(f"| {args.size}² float32 product | {rates} | {peer / own:.2f} | |")
    if peer / own < SHARE_OF_CUBLAS:
        missed.append(f"the product runs at {peer / own:.0%} of PyTorch's speed, not {SHARE_OF_CUBLAS:.0%}")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--build", action="store_true", help="only build the binaries")
    add("--binaries", type=Path, default=TARGET / "gpu", help="their folder (default: target/gpu)")
    add("--python", default=sys.executable, help="an interpreter that has PyTorch (default: this one)")
    add("--only", choices=["tests", "benchmark"])
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--size", type=positive, default=4096, help="of the product (default: 4096)")
    add("--rehearse", action="store_true", help="check this script, by running its benchmark on the CPU")
    args = parser.parse_args()
    args.binaries = args.binaries.resolve()
    if args.build:
        return build(args.binaries)
    if args.rehearse:
        print("A rehearsal on the CPU: these are not a GPU's figures.")
        measure(args, "cpu")
        return None
    if missing := [name for name in BINARIES if not (args.binaries / name).is_file()]:
        parser.error(f"{args.binaries} lacks {', '.join(missing)}: make them with --build")
    print(name_the_card(args.binaries / "nnscript"), flush=True)
    failures = test(args.binaries) if args.only != "benchmark" else []
    failures += measure(args, "cuda") if args.only != "tests" else []
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
