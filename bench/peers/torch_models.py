"""The benchmark's models in PyTorch, initialised as in Keras."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sizes

Init = Callable[[Tensor], Tensor]

relu = partial(nn.ReLU, inplace=True)


class Dense(nn.Linear):
    """A linear layer that is initialised once, and as in Keras."""

    def __init__(self, inputs: int, units: int, init: Init = nn.init.xavier_uniform_) -> None:
        self.init = init
        super().__init__(inputs, units)

    def reset_parameters(self) -> None:
        self.init(self.weight)
        nn.init.zeros_(self.bias)


class Conv(nn.Conv2d):
    """With a stride, Keras pads the far edges and this the near ones, which is the same work without a copy."""

    def __init__(
        self, inputs: int, filters: int, size: int = 3, stride: int = 1, groups: int = 1, bias: bool = True
    ) -> None:
        super().__init__(inputs, filters, size, stride, padding=size // 2, groups=groups, bias=bias)

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Lstm(nn.Module):
    """An LSTM that returns only the sequence, or only its last step."""

    def __init__(self, inputs: int, units: int, last: bool = False) -> None:
        super().__init__()
        self.last = last
        self.lstm = nn.LSTM(inputs, units, batch_first=True)
        nn.init.xavier_uniform_(self.lstm.weight_ih_l0)
        nn.init.orthogonal_(self.lstm.weight_hh_l0)
        nn.init.zeros_(self.lstm.bias_hh_l0)
        nn.init.zeros_(self.lstm.bias_ih_l0)
        nn.init.ones_(self.lstm.bias_ih_l0[units : 2 * units])  # forget gate

    def forward(self, x: Tensor) -> Tensor:
        sequence, (state, _) = self.lstm(x)
        return state[0] if self.last else sequence


class Gru(nn.Module):
    """A GRU that returns only its last step."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, units, batch_first=True)
        nn.init.xavier_uniform_(self.gru.weight_ih_l0)
        nn.init.orthogonal_(self.gru.weight_hh_l0)
        nn.init.zeros_(self.gru.bias_ih_l0)
        nn.init.zeros_(self.gru.bias_hh_l0)

    def forward(self, x: Tensor) -> Tensor:
        return self.gru(x)[1][0]


def normalized(inputs: int, filters: int, size: int, stride: int, groups: int = 1) -> nn.Module:
    convolution = Conv(inputs, filters, size, stride, groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters, eps=1e-3, momentum=0.01))


class Residual(nn.Module):
    def __init__(self, inputs: int, filters: int, stride: int) -> None:
        super().__init__()
        self.shortcut = nn.Identity() if stride == 1 else normalized(inputs, filters, 1, stride)
        first, second = normalized(inputs, filters, 3, stride), normalized(filters, filters, 3, 1)
        self.branch = nn.Sequential(first, relu(), second)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class Transformer(nn.Module):
    """One block with four heads, and the mean over its steps."""

    def __init__(self) -> None:
        super().__init__()
        self.project = Dense(128, 3 * 128)
        self.merge = Dense(128, 128)
        self.feed_forward = nn.Sequential(Dense(128, 512), nn.GELU(), Dense(512, 128))
        self.first_norm = nn.LayerNorm(128, eps=1e-3)
        self.second_norm = nn.LayerNorm(128, eps=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value)
        x = self.first_norm(x + self.merge(attended.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.feed_forward(x)).mean(1)


class BiLstm(nn.Module):
    """Returns the last state of each direction."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, units, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor) -> Tensor:
        _, (states, _) = self.lstm(x)
        return torch.cat(tuple(states), 1)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, filters: int) -> nn.Module:
            return nn.Sequential(Conv(inputs, filters), relu(), Conv(filters, filters), relu())

        small, large = sizes.UNET_FILTERS
        self.down = nn.ModuleList([block(3, small), block(small, large)])
        self.bottom = block(large, 2 * large)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * filters, filters, 2, 2) for filters in (large, small))
        self.up = nn.ModuleList(block(2 * filters, filters) for filters in (large, small))
        self.output = Conv(small, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([enlarge(x), skips.pop()], 1))
        return self.output(x).permute(0, 2, 3, 1)


class AsImage(nn.Module):
    """A sequence as an image one pixel high, since only images have the faster channels-last layout."""

    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(1).permute(0, 3, 1, 2)


def conv1d() -> nn.Module:
    stack = [AsImage()]
    for inputs in (32, 64, 64):
        stack += [nn.Conv2d(inputs, 64, (1, 5), padding=(0, 2)), relu(), nn.MaxPool2d((1, 2))]
    return on_images(stack, 64)


def discriminator() -> nn.Module:
    inputs = 3
    stack = []
    for filters in sizes.DISCRIMINATOR_FILTERS:
        stack += [nn.Conv2d(inputs, filters, 4, 2, padding=1), nn.LeakyReLU(0.2, inplace=True)]
        inputs = filters
    return nn.Sequential(*stack, nn.Flatten(), Dense(4 * 4 * inputs, 10)).to(memory_format=torch.channels_last)


def on_images(stack: list[nn.Module], channels: int, outputs: int = 10) -> nn.Module:
    model = nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), Dense(channels, outputs))
    return model.to(memory_format=torch.channels_last)


def resnet() -> nn.Module:
    inputs = 16
    stack = [normalized(3, inputs, 3, 1), relu()]
    for filters, stride in sizes.RESNET_BLOCKS:
        stack.append(Residual(inputs, filters, stride))
        inputs = filters
    return on_images(stack, inputs)


def separable() -> nn.Module:
    inputs = 32
    stack = [normalized(3, inputs, 3, 2), relu()]
    for filters, stride in sizes.SEPARABLE_BLOCKS:
        depthwise = normalized(inputs, inputs, 3, stride, groups=inputs)
        stack += [depthwise, relu(), normalized(inputs, filters, 1, 1), relu()]
        inputs = filters
    return on_images(stack, inputs)


def embedding() -> nn.Module:
    # The bag fuses the lookup with the mean. Its gradient is dense, since Keras's Adam moves every row.
    bag = nn.EmbeddingBag(sizes.VOCABULARY, 64, mode="mean")
    nn.init.uniform_(bag.weight, -0.05, 0.05)
    return nn.Sequential(bag, Dense(64, 1))


def autoencoder() -> nn.Module:
    norm = partial(nn.BatchNorm1d, eps=1e-3, momentum=0.01)
    inputs = 4800
    stack = [nn.Flatten(), norm(inputs)]
    for index, width in enumerate(sizes.AUTOENCODER_WIDTHS):
        stack += [Dense(inputs, width, nn.init.kaiming_normal_), nn.SELU(), norm(width)]
        if index in sizes.AUTOENCODER_DROPOUT_AFTER:
            stack.append(nn.Dropout(0.1))
        inputs = width
    output = Dense(inputs, 4800, nn.init.kaiming_normal_)
    return nn.Sequential(*stack, output, nn.Unflatten(1, (60, 80)))


def make_model(workload: str) -> nn.Module:
    """Classifiers end in logits: the loss applies the softmax."""
    stack, drop = nn.Sequential, partial(nn.Dropout, 0.3)
    makers: dict[str, Callable[[], nn.Module]] = {
        "cnn": lambda: on_images([Conv(3, 16), relu(), Conv(16, 16), relu()], 16),
        "lstm": lambda: stack(Lstm(205, 75), drop(), Lstm(75, 75), drop(), Dense(75, 1)),
        "mlp": lambda: stack(Dense(256, 128), relu(), Dense(128, 64), relu(), Dense(64, 6)),
        "autoencoder": autoencoder,
        "tiny": lambda: stack(Dense(8, 16), relu(), Dense(16, 3)),
        "resnet": resnet,
        "separable": separable,
        "gru": lambda: stack(Gru(32, 128), Dense(128, 10)),
        "transformer": lambda: stack(Transformer(), Dense(128, 10)),
        "embedding": embedding,
        "unet": lambda: UNet().to(memory_format=torch.channels_last),
        "conv1d": conv1d,
        "bilstm": lambda: stack(BiLstm(64, 128), Dense(256, 10)),
        "discriminator": discriminator,
        "attention": lambda: stack(Transformer(), Dense(128, 10)),
        "wide": lambda: stack(Dense(1024, 2048), relu(), Dense(2048, 2048), relu(), Dense(2048, 10)),
    }
    return makers[workload]()
