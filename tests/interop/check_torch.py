"""Loads PyTorch's weights into the same models here, and compares what both compute."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from common import ROOT, Array, Check, assert_close, nnscript, run_all

Forward = Callable[[nn.ModuleDict, Tensor], Tensor]


def predicted(folder: Path, script: str, x: Tensor) -> Array:
    save_file({"x": x.contiguous()}, folder / "x.safetensors")
    return np.array(nnscript(folder, f'{script} print(model.predict(load("x.safetensors").x).to_array());')[0])


def alike(
    modules: dict[str, nn.Module], forward: Forward, x: Tensor, model: str, names: str, folder: Path
) -> None:
    """`x` is as we take it, with its channels last."""
    theirs = nn.ModuleDict(modules).eval()
    state = theirs.state_dict()
    for key, value in state.items():
        if value.is_floating_point():
            value.uniform_(*((0.5, 1.5) if key.endswith("running_var") else (-0.5, 0.5)))
    save_file(state, folder / "weights.safetensors")
    script = f'{model} model.load_torch_weights("weights.safetensors", #{{ names: #{{ {names} }} }});'
    with torch.no_grad():
        assert_close([predicted(folder, script, x)], [forward(theirs, x).numpy()])


def in_turn(modules: nn.ModuleDict, x: Tensor) -> Tensor:
    return nn.Sequential(*modules.values())(x.movedim(-1, 1) if x.is_floating_point() else x)


def stack(x: Tensor, layers: list[tuple[nn.Module, str]]) -> Check:
    """Each layer is named after its module. `NAME` in its text stands for that option."""
    ours = [text.replace("NAME", f'name: "m{i}"') for i, (_, text) in enumerate(layers)]
    model = f"let model = Sequential([Input({list(x.shape[1:])}), {', '.join(ours)}]);"
    return partial(alike, {f"m{i}": module for i, (module, _) in enumerate(layers)}, in_turn, x, model, "")


def recurrent(modules: nn.ModuleDict, x: Tensor) -> Tensor:
    for module in modules.values():
        x = module(x)[0]
    return x


def attending(modules: nn.ModuleDict, x: Tensor) -> Tensor:
    x = modules["norm"](modules["own"](x, x, x)[0])
    return modules["other"](x, x[..., :2], x[..., :2])[0]


def small_checks() -> dict[str, Check]:
    torch.manual_seed(0)
    images, sequences = torch.randn(3, 7, 6, 2), torch.randn(3, 5, 4)
    rnns: dict[str, nn.Module] = {
        "a": nn.LSTM(4, 3, num_layers=2, batch_first=True, bidirectional=True),
        "b": nn.GRU(6, 4, batch_first=True),
        "c": nn.RNN(4, 2, batch_first=True),
    }
    attention: dict[str, nn.Module] = {
        "own": nn.MultiheadAttention(4, 2, batch_first=True),
        "norm": nn.LayerNorm(4),
        "other": nn.MultiheadAttention(4, 2, kdim=2, vdim=2, batch_first=True),
    }
    return {
        "images": stack(
            images,
            [
                (nn.Conv2d(2, 4, (3, 2)), "Conv2D(4, [3, 2], #{ NAME })"),
                (nn.BatchNorm2d(4), "BatchNormalization(#{ epsilon: 1e-5, NAME })"),
                (nn.PReLU(4), "PReLU(#{ shared_axes: [1, 2], NAME })"),
                (nn.Conv2d(4, 8, 2, groups=4), "DepthwiseConv2D(2, #{ depth_multiplier: 2, NAME })"),
                (nn.Conv2d(8, 6, 1, groups=2), "Conv2D(6, 1, #{ groups: 2, NAME })"),
                (nn.GroupNorm(2, 6), "GroupNormalization(2, #{ epsilon: 1e-5, NAME })"),
                (nn.ConvTranspose2d(6, 3, 3, 2), "Conv2DTranspose(3, 3, 2, #{ NAME })"),
                (nn.AvgPool2d(2), "AveragePooling2D(2)"),
                (nn.Flatten(), "Flatten()"),
                (nn.ReLU(), "ReLU(), Dropout(0.5)"),
                (nn.Linear(48, 5), "Dense(5, #{ NAME })"),
                (nn.Linear(5, 5), "Dense(5, #{ NAME })"),
            ],
        ),
        "flattened_input": stack(images, [(nn.Flatten(), "Flatten()"), (nn.Linear(84, 2), "Dense(2, #{ NAME })")]),
        "flattened_by_hand": stack(
            images, [(nn.Flatten(), "Permute([3, 1, 2]), Flatten()"), (nn.Linear(84, 2), "Dense(2, #{ NAME })")]
        ),
        "sequences": stack(
            sequences,
            [
                (nn.Conv1d(4, 3, 2), "Conv1D(3, 2, #{ NAME })"),
                (nn.Flatten(), "Flatten()"),
                (nn.Linear(12, 2), "Dense(2, #{ NAME })"),
            ],
        ),
        "tokens": stack(
            torch.randint(9, (3, 4)),
            [
                (nn.Embedding(9, 3), "Embedding(9, 3, #{ NAME })"),
                (nn.Flatten(), "Flatten()"),
                (nn.Linear(12, 2), "Dense(2, #{ NAME })"),
            ],
        ),
        "recurrent": partial(
            alike,
            rnns,
            recurrent,
            sequences,
            """let all = #{ return_sequences: true }; let model = Sequential([Input([5, 4]),
                Bidirectional(LSTM(3, all)), Bidirectional(LSTM(3, all)), GRU(4, all), SimpleRNN(2, all)]);""",
            'bidirectional: "a", bidirectional_1: "a:1", gru: "b", simple_rnn: "c"',
        ),
        "attention": partial(
            alike,
            attention,
            attending,
            sequences,
            """let x = Input([5, 4]);
            let y = MultiHeadAttention(2, 2).apply(x, x);
            y = LayerNormalization(#{ epsilon: 1e-5, name: "norm" }).apply(y);
            let model = Model(x, MultiHeadAttention(2, 2).apply(y, y.slice(2, 0, 2)));""",
            'multi_head_attention: "own", multi_head_attention_1: "other"',
        ),
    }


def resnet18_logits(state: dict[str, Tensor], x: Tensor) -> Tensor:
    def unit(x: Tensor, conv: str, norm: str, stride: int) -> Tensor:
        kernel = state[f"{conv}.weight"]
        x = nn.functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        statistics = (state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return nn.functional.batch_norm(x, *statistics)

    x = nn.functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in state else 1
        y = unit(unit(x, f"{block}.conv1", f"{block}.bn1", stride).relu(), f"{block}.conv2", f"{block}.bn2", 1)
        x = (y + (unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x)).relu()
    return nn.functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def resnet18(folder: Path) -> None:
    weights, example = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), ROOT / "examples" / "resnet"
    x = torch.randn(4, 224, 224, 3, generator=torch.Generator().manual_seed(0))
    script = f"""import "{example}/resnet18" as resnet;
        let model = resnet::build(#{{ classes: 1000 }}); model.load_torch_weights("{weights}");"""
    gap = np.abs(
        predicted(folder, script, x) - resnet18_logits(load_file(weights), x.movedim(-1, 1)).numpy()
    ).max()
    print(f"ResNet-18's logits differ from PyTorch's by at most {gap:.1e}")
    assert gap < 1e-3


if __name__ == "__main__":
    run_all("PyTorch", small_checks() | {"resnet18": resnet18})
