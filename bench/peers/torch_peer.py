"""Runs one benchmark workload on PyTorch and prints one JSON line."""

import argparse
import gc
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import workloads as w

Init = Callable[[Tensor], Tensor]
Score = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Dense(nn.Linear):
    """A linear layer that is initialised once, and as in Keras."""

    def __init__(self, inputs: int, units: int, init: Init = nn.init.xavier_uniform_) -> None:
        self.init = init
        super().__init__(inputs, units)

    def reset_parameters(self) -> None:
        self.init(self.weight)
        nn.init.zeros_(self.bias)


class Conv(nn.Conv2d):
    def __init__(self, inputs: int, filters: int) -> None:
        super().__init__(inputs, filters, 3, padding=1)

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)


class Lstm(nn.Module):
    """An LSTM that returns only the sequence, initialised as in Keras."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, units, batch_first=True)
        nn.init.xavier_uniform_(self.lstm.weight_ih_l0)
        nn.init.orthogonal_(self.lstm.weight_hh_l0)
        nn.init.zeros_(self.lstm.bias_hh_l0)
        nn.init.zeros_(self.lstm.bias_ih_l0)
        nn.init.ones_(self.lstm.bias_ih_l0[units : 2 * units])  # forget gate

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]


def make_model(workload: str) -> nn.Module:
    """Classifiers end in logits: the loss applies the softmax."""
    relu = partial(nn.ReLU, inplace=True)
    if workload == "cnn":
        pool = (nn.AdaptiveAvgPool2d(1), nn.Flatten())
        model = nn.Sequential(Conv(3, 16), relu(), Conv(16, 16), relu(), *pool, Dense(16, 10))
        return model.to(memory_format=torch.channels_last)
    if workload == "lstm":
        return nn.Sequential(Lstm(205, 75), nn.Dropout(0.3), Lstm(75, 75), nn.Dropout(0.3), Dense(75, 1))
    if workload == "mlp":
        return nn.Sequential(Dense(256, 128), relu(), Dense(128, 64), relu(), Dense(64, 6))
    norm = partial(nn.BatchNorm1d, eps=1e-3, momentum=0.01)
    inputs = 4800
    stack = [nn.Flatten(), norm(inputs)]
    for index, width in enumerate(w.AUTOENCODER_WIDTHS):
        stack += [Dense(inputs, width, nn.init.kaiming_normal_), nn.SELU(), norm(width)]
        if index in w.AUTOENCODER_DROPOUT_AFTER:
            stack.append(nn.Dropout(0.1))
        inputs = width
    output = Dense(inputs, 4800, nn.init.kaiming_normal_)
    return nn.Sequential(*stack, output, nn.Unflatten(1, (60, 80)))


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
    spec = w.SPECS[args.workload]
    with x.device:
        model = make_model(args.workload)
    optimizer: torch.optim.Optimizer
    if args.workload == "cnn":
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, fused=True)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-7, fused=True)
    no_hits = x.new_zeros(())

    def score(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # NHWC data seen as NCHW is already channels_last, so this copies nothing.
        output = model(inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs)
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
        ones = torch.ones(w.REBUILD_ROWS, w.REBUILD_UNITS)
        for _ in range(epochs):
            for _ in range(w.REBUILD_LAYERS):
                output = Dense(w.REBUILD_UNITS, w.REBUILD_UNITS)(ones)
                mean_square = output.square().mean().item()
            on_epoch(mean_square)


def cleanup() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    startup_s = w.process_age()
    parser = w.make_parser(__doc__)
    parser.add_argument("--compile", action="store_true", help="torch.compile model and loss")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")

    w.limit_threads(args.threads)
    if args.threads:
        torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # as TensorFlow and XLA do
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(w.SEED)

    device = torch.device(args.device)
    run: w.Run = partial(rebuild, device)
    if args.workload != "rebuild":
        x, y = (torch.from_numpy(array).to(device) for array in w.make_data(args.workload))
        run = partial(train, args, x, y.argmax(1) if w.SPECS[args.workload].classes else y)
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
