"""Measures nnscript against itself: its start, more threads, crowded cores, and ten times the work."""

import json
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from harness import ROOT, Bench, Record, launch, steady_s
from report import Section, at_least, number, progress, table, times, verdict
from training import chosen

LAUNCH_TARGET_MS = 10
CROWDED = ("cnn", "lstm", "mlp")
CROWDED_TARGET = 1.5
CORES = (1, 16, 64)
GROWTH = 10
NOISE = 1.1  # how far a time may exceed its ideal
PLANNING_TARGET_S = 0.5
LOOKUP_GROWTH = 20  # for jobs that sort or look up by name, and that outgrow the cache; a quadratic one gives 100
LSTM_GROWTH = 64  # four times the units, whose orthogonal matrix takes cubic work


def start(bench: Bench) -> Section:
    command = [bench.binary, "--quiet", "-e", ""]
    seconds = []
    for _ in range(50):
        started = time.perf_counter()
        subprocess.run(command, check=True)
        seconds.append(time.perf_counter() - started)
    median = statistics.median(seconds) * 1000
    row = ["An empty script", number(median), verdict(f"under {LAUNCH_TARGET_MS}", median < LAUNCH_TARGET_MS)]
    return Section([table(["From launch to exit", "Time (ms)", "Target"], [row])], [{"seconds": seconds}])


def threads(bench: Bench) -> Section:
    """One thread against two, whatever `--threads` says."""

    def train(name: str, epochs: int, count: int) -> Record:
        command = bench.nnscript("workload.rhai", f"workload={name}", f"epochs={epochs}", threads=count)
        return launch(command, count).checked()[0]

    rows, crowded_rows, records = [], [], []
    for workload in chosen(bench):
        name, epochs = workload.name, workload.epochs
        progress(f"{name}, one thread and two")
        one, two = (steady_s(train(name, epochs, count)) for count in (1, 2))
        rows.append([name, number(one), number(two), *at_least(one / two, workload.scaling)])
        records.append({"workload": name, "one_thread_s": one, "two_threads_s": two})
        if name in CROWDED:
            with ThreadPoolExecutor(2) as pool:
                pair = [pool.submit(train, name, epochs, 2) for _ in range(2)]
            # The mean of the slower, since the quickest epoch may come after the other process has ended.
            crowded = max(statistics.fmean(run.result()["epoch_s"][1:]) for run in pair)
            target = verdict(f"at most {CROWDED_TARGET}×", crowded / one <= CROWDED_TARGET)
            crowded_rows.append([name, number(crowded), times(crowded / one), target])
            records[-1]["crowded_s"] = crowded
    blocks = [table(["Workload", "One thread (s)", "Two threads (s)", "Gain", "Target"], rows)]
    if crowded_rows:
        blocks.append(table(["Two processes at once", "Epoch (s)", "Against one thread", "Target"], crowded_rows))
    return Section(blocks, records)


def cores(bench: Bench) -> Section:
    """Projects each workload to more cores than there are, from runs of cores.rs on one."""
    build = [
        "cargo",
        "bench",
        "--no-run",
        "--locked",
        "-p",
        "nnscript",
        "--bench",
        "cores",
        "--message-format=json",
    ]
    messages = map(json.loads, subprocess.check_output(build, cwd=ROOT, text=True).splitlines())
    [program] = [it["executable"] for it in messages if it.get("executable") and it["target"]["name"] == "cores"]

    def total(kernels: list[Record], key: str) -> float:
        return float(sum(kernel[key] for kernel in kernels))

    rows = []
    records = []
    for workload in chosen(bench):
        if workload.name in ("rebuild", "tiny"):
            continue
        progress(f"{workload.name}, as if on more cores")
        runs = {count: launch([program, workload.name, str(count)], 1).checked()[0]["kernels"] for count in CORES}
        alone = total(runs[1], "seconds")
        row = [workload.name, f"{total(runs[CORES[-1]], 'serial_s') / alone:.1%}"]
        for count in CORES[1:]:
            kernels = runs[count]
            busy = sum(kernel["threads"] * kernel["seconds"] for kernel in kernels) / total(kernels, "seconds")
            row += [f"{busy:.0f}", f"{alone / total(kernels, 'projected_s'):.1f}×"]
        rows.append([*row, max(runs[CORES[-1]], key=lambda kernel: kernel["projected_s"])["name"]])
        records.append({"workload": workload.name, "kernels": runs})
    columns = [name for count in CORES[1:] for name in (f"Threads used, of {count}", "Estimated gain")]
    return Section([table(["Workload", "Serial share", *columns, "Then the slowest kernels"], rows)], records)


def growth(bench: Bench) -> Section:
    records = []

    def run(job: str, scale: int = 1) -> Record:
        with tempfile.TemporaryDirectory() as folder:
            command = bench.nnscript("growth.rhai", f"job={job}", f"scale={scale}", f"folder={folder}")
            [record] = bench.records(command)
        records.append(record | {"job": job, "scale": scale})
        return record

    def at_most(ratio: float, target: float) -> list[str]:
        return [times(ratio), verdict(f"at most {target:g}×", ratio <= target)]

    rows = []
    for job, label, memory_target in [
        ("samples", "samples", GROWTH),
        ("depth", "layers", GROWTH),
        ("length", "steps in a sequence", GROWTH),
        ("rounds", "models built and dropped", NOISE),
    ]:
        small, large = run(job), run(job, GROWTH)
        ratio = {key: large[key] / small[key] for key in small}
        memory = max(ratio["peak_bytes"], ratio["peak_rss_bytes"])
        rows.append([label, *at_most(ratio["seconds"], GROWTH * NOISE), *at_most(memory, memory_target)])

    lookups = []
    for job, label in [
        ("assignment", "rows, each assigned to"),
        ("unrolling", "steps of an unrolled LSTM, planned"),
        ("cells", "rows of a table, each read"),
        ("columns", "columns, selected and dropped"),
        ("trials", "trials of a random search"),
        ("journal", "choices in a journal, resumed and plotted"),
        ("arrays", "arrays in a file, loaded by name"),
        ("torch", "layers, loaded from PyTorch"),
        ("charts", "charts in a plot"),
    ]:
        lookups.append([label, *at_most(run(job, GROWTH)["seconds"] / run(job)["seconds"], LOOKUP_GROWTH)])

    lstm = run("lstm", 4)["seconds"] / run("lstm")["seconds"]
    planning = run("planning")["seconds"]
    planning_target = verdict(f"under {PLANNING_TARGET_S} s", planning < PLANNING_TARGET_S)
    denormals = run("denormals", 4)["seconds"] / run("normals", 4)["seconds"]
    others = [
        ["Building, compiling and planning 1,000 layers", f"{number(planning)} s", planning_target],
        ["Building LSTM(2048), against LSTM(512)", *at_most(lstm, LSTM_GROWTH)],
        ["An epoch on denormal numbers, against ordinary ones", *at_most(denormals, NOISE)],
    ]
    blocks = [
        table(["Ten times the", "Time", "Target", "Memory", "Target"], rows),
        table(["Ten times the", "Time", "Target"], lookups),
        table(["Job", "Time", "Target"], others),
    ]
    return Section(blocks, records)
