"""Runs one benchmark workload on PyTorch and prints one JSON line."""

import argparse
import gc
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import sizes
import workloads as w
from torch_models import Dense, make_model

Score = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def sweep(
    score: Score,
    batches: Iterable[tuple[Tensor, Tensor]],
    device: torch.device,
    optimizer: torch.optim.Optimizer | None = None,
) -> tuple[float, float]:
    """Mean loss and accuracy over `batches`, training on them if given an optimizer."""
    total_loss, total_hits = torch.zeros(2, device=device)
    count = 0
    for x, y in batches:
        loss, hits = score(x, y)
        if optimizer is not None:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        total_loss.add_(loss.detach(), alpha=x.shape[0])
        total_hits += hits
        count += x.shape[0]
    return total_loss.item() / count, total_hits.item() / count


def train(args: argparse.Namespace, x: Tensor, y: Tensor, epochs: int, on_epoch: w.OnEpoch) -> None:
    spec = sizes.SPECS[args.workload]
    with x.device:
        model = make_model(args.workload)
    optimizer: torch.optim.Optimizer
    if args.workload == "cnn":
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, fused=True)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-7, fused=True)
    no_hits = torch.zeros((), device=x.device)

    def score(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # NHWC data seen as NCHW is already channels_last, so this copies nothing.
        with torch.autocast(x.device.type, torch.bfloat16, enabled=args.autocast):
            output = model(inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs).float()
        if spec.classes:
            return F.cross_entropy(output, targets), (output.argmax(1) == targets).sum()
        return F.mse_loss(output, targets), no_hits

    step = torch.compile(score, dynamic=False) if args.compile else score
    for _ in range(epochs):
        model.train()
        order = torch.randperm(spec.train, device=x.device).split(spec.batch)
        batches = ((x.index_select(0, rows), y.index_select(0, rows)) for rows in order)
        loss, _ = sweep(step, batches, x.device, optimizer)
        if spec.validation:
            model.eval()
            held_out = zip(x[spec.train :].split(spec.batch), y[spec.train :].split(spec.batch), strict=True)
            with torch.no_grad():
                sweep(step, held_out, x.device)
        on_epoch(loss)


def rebuild(device: torch.device, epochs: int, on_epoch: w.OnEpoch) -> None:
    with device, torch.no_grad():
        ones = torch.ones(sizes.REBUILD_ROWS, sizes.REBUILD_UNITS)
        for _ in range(epochs):
            for _ in range(sizes.REBUILD_LAYERS):
                output = Dense(sizes.REBUILD_UNITS, sizes.REBUILD_UNITS)(ones)
                mean_square = output.square().mean().item()
            on_epoch(mean_square)


def cleanup() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    startup_s = w.process_age()
    parser = w.make_parser(__doc__)
    parser.add_argument("--compile", action="store_true", help="torch.compile model and loss")
    parser.add_argument("--autocast", action="store_true", help="compute in bfloat16")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")

    w.limit_threads(args.threads)
    if args.threads:
        torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # as TensorFlow and XLA do
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(sizes.SEED)

    device = torch.device(args.device)
    run: w.Run = partial(rebuild, device)
    if args.workload != "rebuild":
        x, y = (torch.from_numpy(array).to(device) for array in w.make_data(args.workload))
        run = partial(train, args, x, y.argmax(1) if sizes.SPECS[args.workload].classes else y)
    w.measure(
        args,
        peer=f"torch-{args.device}" + ("-compile" if args.compile else ""),
        version=torch.__version__,
        startup_s=startup_s,
        run=run,
        cleanup=cleanup,
    )


if __name__ == "__main__":
    main()
