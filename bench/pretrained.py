"""Compares work on pretrained models with transformers on PyTorch: the time of a step, and the peak memory."""

from dataclasses import dataclass

from harness import Bench
from report import Section, at_least, number, table, verdict


@dataclass
class Case:
    workload: str
    most_rss_mb: int
    speed_target: float | None
    limit_mib: int | None = None
    dtype: str = "float32"

    @property
    def name(self) -> str:
        base = "" if self.dtype == "float32" else f", {self.dtype} base"
        limit = "" if self.limit_mib is None else f", limit {self.limit_mib} MiB"
        return self.workload + base + limit


CASES = [
    Case("embed", 200, 1.5),
    Case("finetune", 1500, 1.5),
    Case("finetune", 1000, None, limit_mib=965),
    Case("lora", 1400, 1.5),
    Case("lora", 500, None, limit_mib=460, dtype="bfloat16"),
    Case("generate", 600, 3),
]


def section(bench: Bench) -> Section:
    theirs = {}
    rows = []
    records = []
    for case in CASES:
        command = bench.nnscript("pretrained.rhai", f"workload={case.workload}", f"dtype={case.dtype}")
        if case.limit_mib:
            command[1:1] = ["--memory-limit", str(case.limit_mib << 20)]
        [ours] = bench.records(command)
        if case.workload not in theirs:
            [theirs[case.workload]] = bench.records(bench.peer("pretrained_peer.py", case.workload))
        peer = theirs[case.workload]

        seconds = [number(run["steady_s"]) for run in (ours, peer)]
        speed = at_least(peer["steady_s"] / ours["steady_s"], case.speed_target)
        memory = [f"{run['peak_rss_mb']:,.0f}" for run in (ours, peer)]
        target = verdict(f"{case.most_rss_mb:,}", ours["peak_rss_mb"] <= case.most_rss_mb)
        rows.append([case.name, *seconds, *speed, *memory, target])
        records.append({"name": case.name, "nnscript": ours, "pytorch": peer})
    header = ["Workload", "nnscript (s)", "PyTorch (s)", "PyTorch ÷ nnscript", "Target"]
    against_torch = table([*header, "nnscript (MiB)", "PyTorch (MiB)", "Target"], rows)

    [ours] = bench.records(bench.nnscript("pretrained.rhai", "workload=embed"))
    [onnx] = bench.records(bench.peer("onnx_peer.py"))
    row = [
        "embed",
        number(ours["steady_s"]),
        number(onnx["steady_s"]),
        *at_least(onnx["steady_s"] / ours["steady_s"], 1),
    ]
    against_onnx = table(
        ["Workload", "nnscript (s)", "ONNX Runtime (s)", "ONNX Runtime ÷ nnscript", "Target"], [row]
    )
    return Section([against_torch, against_onnx], [*records, {"name": "embed", "nnscript": ours, "onnx": onnx}])
