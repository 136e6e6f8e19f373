"""Times the steps of bench/gpu.rhai on PyTorch: eager and as a CUDA graph, with TF32 off and on.

It prints a JSON line for each workload and setting, and needs no package but PyTorch.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sizes import SPECS
from torch_models import make_model

Step = Callable[[], object]

WIDTH, HEADS, VOCABULARY = 768, 12, 30522
WARM_UP_STEPS = 3


class Block(nn.Module):
    """One of DistilBERT's."""

    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.output = nn.Linear(WIDTH, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.feed_forward = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = [project(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for project in self.projections]
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=0.1).transpose(1, 2).flatten(2)
        x = self.norms[0](x + self.output(mixed))
        return self.norms[1](x + self.feed_forward(x))


class DistilBert(nn.Module):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Embedding(512, WIDTH)
        self.body = nn.Sequential(nn.LayerNorm(WIDTH), nn.Dropout(0.1), *(Block() for _ in range(blocks)))
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Dropout(0.2), nn.Linear(WIDTH, 2))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.body(self.words(ids) + self.places.weight[: ids.shape[1]])[:, 0])


def training(workload: str, is_small: bool, is_captured: bool) -> Step:
    """A step gathers a batch, as each of `fit`'s does, and adds up its loss and its hits."""
    is_pretrained = workload.startswith("finetune")
    if is_pretrained:
        batch, classes = 2 if is_small else 16, 2
        model: nn.Module = DistilBert(1 if is_small else 6)
        x = torch.randint(VOCABULARY, (160, 8 if is_small else 128))
    else:
        spec = SPECS[workload]
        batch, classes = spec.batch, spec.classes
        model = make_model(workload)
        x = torch.rand(spec.train, *spec.shape) * 2 - 1
    y = torch.randint(classes, x.shape[:1]) if classes else x[..., :1] if workload == "lstm" else x
    optimizer: torch.optim.Optimizer
    if workload == "cnn":
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, fused=True)
    else:
        kind, rate = (torch.optim.AdamW, 2e-5) if is_pretrained else (torch.optim.Adam, 1e-3)
        optimizer = kind(model.parameters(), rate, fused=True, capturable=is_captured)
    rows = torch.randperm(len(x))[:batch]
    total_loss, total_hits = torch.zeros(2)

    def step() -> None:
        inputs, targets = x.index_select(0, rows), y.index_select(0, rows)
        # A graph cannot be captured with autocast's cache.
        with torch.autocast(x.device.type, torch.bfloat16, workload.endswith("bfloat16"), cache_enabled=False):
            # NHWC data seen as NCHW is already channels_last, so this copies nothing.
            output = model(inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs)
            loss = F.cross_entropy(output, targets) if classes else F.mse_loss(output, targets)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        optimizer.step()
        total_loss.add_(loss.detach())
        if classes and not is_pretrained:
            total_hits.add_((output.argmax(1) == targets).sum())

    return step


def product(size: int) -> Step:
    a, b = torch.randn(2, size, size)
    return lambda: a @ b


def captured(step: Step) -> Step:
    # Capturing needs the first steps to have run on a stream other than the default one.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda: graph.replay()


def seconds_a_step(step: Step, steps: int) -> float:
    def timed() -> float:
        started = time.perf_counter()
        for _ in range(steps):
            step()
        torch.zeros(()).item()  # waits for the device
        return (time.perf_counter() - started) / steps

    timed()
    return min(timed() for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--small", action="store_true", help="only try the code, at small sizes and on the CPU")
    args = parser.parse_args()
    torch.set_default_device("cpu" if args.small else "cuda")
    torch.backends.cudnn.benchmark = True
    graphs = [False] if args.small else [False, True]
    for workload, is_captured, uses_tf32 in itertools.product(args.workloads, graphs, [False, True]):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = uses_tf32
        record: dict[str, object] = {"workload": workload, "graph": is_captured, "tf32": uses_tf32}
        try:
            if workload == "matmul":
                step = product(128 if args.small else 4096)
            else:
                step = training(workload, args.small, is_captured)
            record["step_s"] = seconds_a_step(captured(step) if is_captured else step, 1 if args.small else 30)
        except RuntimeError as error:
            record["error"] = str(error)
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
