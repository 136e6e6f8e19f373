"""Compares the uses of wide vectors: large matmuls, and training in bfloat16."""

from harness import Bench, Record, steady_s
from report import Section, at_least, number, percent, progress, table, times
from training import LOSS_FACTOR, chosen

# Where matmuls are most of a step, bfloat16 should be this much faster than float32.
MIXED_GAIN = 1.5
MATMUL_BOUND = ("transformer", "wide", "discriminator", "attention", "finetune")
NOT_TRAINED = ("rebuild", "tiny")


def matmul(bench: Bench) -> Section:
    ours = bench.records(bench.nnscript("matmul.rhai"))
    sides = [str(case["side"]) for case in ours]
    theirs = bench.records(bench.peer("matmul_peer.py", *sides))
    rows = []
    for case, peer in zip(ours, theirs, strict=True):
        gflop = 2 * case["side"] ** 3 / 1e9
        speeds = [number(gflop / seconds) for seconds in (case["seconds"], peer["numpy"], peer["torch"])]
        ratio = min(peer["numpy"], peer["torch"]) / case["seconds"]
        share = percent(bench.share(gflop, case["seconds"]))
        rows.append([f"{case['side']}²", *speeds, *at_least(ratio, 1), share])
    peers = ["NumPy's OpenBLAS", "PyTorch", "nnscript ÷ best peer"]
    return Section([table(["GFLOP/s", "nnscript", *peers, "Target", "Share of the peak"], rows)], ours + theirs)


def mixed(bench: Bench) -> Section:
    rows = []
    records: list[Record] = []
    failures = []

    def add(name: str, gflop: float | None, single: float, half: float, autocast: float) -> None:
        gain = at_least(single / half, MIXED_GAIN if name in MATMUL_BOUND else None)
        share = percent(bench.share(gflop, half, "bfloat16"))
        rows.append([name, *map(number, [single, half, autocast]), *gain, *at_least(autocast / half, 1), share])
        records.append({"workload": name, "float32_s": single, "bfloat16_s": half, "autocast_s": autocast})
        progress(f"{name}: {times(single / half)} float32, {times(autocast / half)} autocast")

    for workload in chosen(bench):
        if workload.name in NOT_TRAINED:
            continue
        command = bench.nnscript("workload.rhai", f"workload={workload.name}", f"epochs={workload.epochs}")
        [single] = bench.records(command)
        [half] = bench.records([*command, "precision=mixed_bfloat16"])
        [peer] = bench.records(
            bench.peer("torch_peer.py", workload.name, "--epochs", str(workload.epochs), "--autocast")
        )
        add(workload.name, workload.gflop, steady_s(single), steady_s(half), steady_s(peer))
        loss = half["final_loss"]
        if loss is None or loss > max(single["final_loss"], peer["final_loss"]) * LOSS_FACTOR:
            failures.append(f"{workload.name} ends at a loss of {loss} in bfloat16, not {single['final_loss']}")

    command = bench.nnscript("pretrained.rhai", "workload=finetune")
    runs = [
        command,
        [*command, "precision=mixed_bfloat16"],
        bench.peer("pretrained_peer.py", "finetune", "--bfloat16"),
    ]
    single_s, half_s, autocast_s = (bench.records(run)[0]["steady_s"] for run in runs)
    add("finetune", None, single_s, half_s, autocast_s)

    header = ["Workload", "`float32` (s)", "`mixed_bfloat16` (s)", "PyTorch's autocast (s)"]
    header += ["`float32` ÷ mixed", "Target", "Autocast ÷ mixed", "Target", "Share of the peak"]
    peak = [f"The peak in bfloat16 was {bench.peaks['bfloat16']:,.0f} GFLOP/s."] if bench.peaks else []
    return Section([table(header, rows), *peak], records, failures)
