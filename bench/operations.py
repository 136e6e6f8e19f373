"""Compares small pieces of work: eager operations, a custom training loop, text, and steps at awkward sizes."""

import json
import math
import random
import statistics
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from harness import PEERS, Bench, Record
from report import Section, at_least, number, table, times, verdict

WORST_SHOWN = 10
# The programs take turns, so that a busy minute on the machine does not count against one of them.
STEP_ROUNDS = 4


def paired(ours: list[Record], theirs: list[Record]) -> list[Record]:
    """Each case with both times, from the worst ratio to the best."""
    if [case["name"] for case in ours] != [case["name"] for case in theirs]:
        sys.exit("nnscript and its peer timed different cases")
    cases = [
        case | {"peer_seconds": peer["seconds"], "ratio": peer["seconds"] / case["seconds"]}
        for case, peer in zip(ours, theirs, strict=True)
    ]
    return sorted(cases, key=lambda case: case["ratio"])


def comparison(subject: str, peer: str, cases: Iterable[Record], target: float) -> str:
    header = [subject, "nnscript (µs)", f"{peer} (µs)", f"{peer} ÷ nnscript", "Target"]
    rows = (
        [case["name"], number(case["seconds"] * 1e6), number(case["peer_seconds"] * 1e6)]
        + at_least(case["ratio"], target)
        for case in cases
    )
    return table(header, rows)


def eager(bench: Bench) -> Section:
    ours = bench.records(bench.nnscript("eager.rhai"))
    theirs = bench.records([bench.python, str(PEERS / "numpy_peer.py")])
    cases = paired(ours, theirs)
    for case, peer in zip(ours, theirs, strict=True):
        if case["shape"] != peer["shape"]:
            sys.exit(f"{case['name']} has the shape {case['shape']}, but {peer['shape']} in NumPy")
    return Section([comparison("Operation", "NumPy", cases, 1)], cases)


def custom_loop(bench: Bench) -> Section:
    name = {"name": "16–32–32–1, Adam, batch 32"}
    [ours] = bench.records(bench.nnscript("custom_loop.rhai"))
    [theirs] = bench.records(bench.peer("torch_steps.py", "custom-loop"))
    cases = paired([name | ours], [name | theirs])
    return Section([comparison("Step", "PyTorch", cases, 3)], cases)


def sparse(bench: Bench) -> Section:
    cases = paired(bench.records(bench.nnscript("sparse.rhai")), bench.records(bench.peer("torch_sparse.py")))
    rows = [
        [case["name"], number(case["seconds"] * 1e6), verdict("under 1,000", case["seconds"] < 1e-3)]
        + [number(case["peer_seconds"] * 1e6), times(case["ratio"]), number(case["workspace"] / 1e6)]
        for case in cases
    ]
    header = ["Optimizer", "nnscript (µs)", "Target", "PyTorch (µs)", "PyTorch ÷ nnscript", "Workspace (MB)"]
    return Section([table(header, rows)], cases)


def made_up_texts() -> str:
    """A million words in 10,000 lines, as frequent as Zipf's law has them, some capitalised or punctuated."""
    dice = random.Random(0)
    words = ["".join(dice.choices("etaoinshrdlucmfw", k=dice.randint(2, 9))) for _ in range(50_000)]
    drawn = dice.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=1_000_000)
    spelled = [f"{word.capitalize()}," if dice.random() < 0.1 else word for word in drawn]
    return "".join(" ".join(spelled[start : start + 100]) + "\n" for start in range(0, len(spelled), 100))


def text(bench: Bench) -> Section:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "texts.txt"
        path.write_text(made_up_texts())
        ours = bench.records(bench.nnscript("text.rhai", f"texts={path}"))
        theirs = bench.records(bench.peer("keras_text.py", str(path)))
    for case, peer in zip(ours, theirs, strict=True):
        if not math.isclose(case["total"], peer["total"], rel_tol=1e-4):
            sys.exit(f"{case['name']} gives {case['total']}, but {peer['total']} in Keras")
    cases = paired(ours, theirs)
    return Section([comparison("A million words", "Keras", cases, 1)], cases)


def quickest(runs: list[Record]) -> list[Record]:
    """For each name, the least of each time."""
    best: dict[str, Record] = {}
    for run in runs:
        known = best.get(run["name"], run)
        best[run["name"]] = {key: min(value, known[key]) for key, value in run.items()}
    return list(best.values())


def own_steps(bench: Bench) -> Section:
    programs = [bench.nnscript("steps.rhai"), bench.peer("torch_own_steps.py"), bench.peer("jax_own_steps.py")]
    rounds = [[bench.records(program) for program in programs] for _ in range(STEP_ROUNDS)]
    ours, *peers = [quickest([case for run in runs for case in run]) for runs in zip(*rounds, strict=True)]
    against_peers = []
    against_fit = []
    for case in ours:
        name = case["name"]
        if "fit" in case:
            ratios = [case[way] / case["fit"] for way in ("apply", "step_fit", "train_on_batch")]
            target = verdict("at most 1.1×", max(ratios[:2]) <= 1.1)
            against_fit.append([name, number(case["fit"] * 1e6), *map(times, ratios), target])
            continue
        theirs = [run["seconds"] for peer in peers for run in peer if run["name"] == name]
        cells = [number(seconds * 1e3) for seconds in [case["seconds"], *theirs]]
        against_peers.append([name, *cells, *at_least(min(theirs) / case["seconds"], 2)])
    peers_header = ["Step", "nnscript (ms)", "PyTorch (ms)", "JAX (ms)", "Best peer ÷ nnscript", "Target"]
    fit_header = ["Model", "A step of `fit` (µs)", "`step.apply`", "`step.fit`", "`train_on_batch`", "Target"]
    blocks = [table(peers_header, against_peers), table(fit_header, against_fit)]
    return Section(blocks, [*ours, *peers[0], *peers[1]])


def sweep(bench: Bench) -> Section:
    ours = bench.records(bench.nnscript("sweep.rhai"))
    sizes = "".join(json.dumps(case) + "\n" for case in ours)
    cases = paired(ours, bench.records(bench.peer("torch_steps.py", "sweep"), feed=sizes))
    rows = []
    for layer in dict.fromkeys(case["layer"] for case in ours):
        ratios = [case["ratio"] for case in cases if case["layer"] == layer]
        spread = map(times, [ratios[0], statistics.median(ratios), ratios[-1]])
        rows.append([layer, str(len(ratios)), str(sum(ratio < 1 for ratio in ratios)), *spread])
    summary = table(["Layer", "Sizes", "Slower than PyTorch", "Worst", "Median", "Best"], rows)
    shown = max(WORST_SHOWN, sum(case["ratio"] < 1 for case in cases))
    return Section([summary, comparison("The worst steps", "PyTorch", cases[:shown], 1)], cases)
