"""The small built-in networks. Those for images take pixels in [0, 1] and centre them themselves."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number, one_of

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh}


class CentrePixels(nn.Module):
    """Standardises with fixed numbers; by default it maps [0, 1] to [-1, 1]."""

    def __init__(self, mean: float = 0.5, std: float = 0.5) -> None:
        super().__init__()
        self.mean, self.std = mean, std

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class ResidualBlock(nn.Module):
    """He et al.'s CIFAR block, whose shortcut subsamples and pads rather than projects."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.added_channels = channels - in_channels
        self.conv1 = nn.Conv2d(in_channels, channels, 3, 2 if self.added_channels else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)

    def forward(self, inputs: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(inputs)))))
        if self.added_channels:
            half = self.added_channels // 2
            inputs = F.pad(inputs[:, :, ::2, ::2], (0, 0, 0, 0, half, half))
        return F.relu(inputs + residual)


def linear(input_shape: Sequence[int], num_classes: int, *, mean: float = 0.0, std: float = 1.0) -> nn.Module:
    return mlp(input_shape, num_classes, hidden=(), mean=mean, std=std)


def mlp(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    hidden: Sequence[int] = (128, 64),
    activation: str = "relu",
    dropout: float = 0.0,
    mean: float = 0.0,
    std: float = 1.0,
) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    if (mean, std) != (0, 1):
        layers["centre"] = _standardiser(mean, std)
    width = math.prod(input_shape)
    for index, size in enumerate(hidden, start=1):
        layers[f"hidden{index}"] = nn.Sequential(nn.Linear(width, size), _activation(activation), nn.Dropout(dropout))
        width = size
    return nn.Sequential(OrderedDict(layers, head=nn.Linear(width, num_classes)))


def cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    channels: Sequence[int] = (16, 32),
    hidden: int = 128,
    activation: str = "relu",
    dropout: float = 0.0,
    mean: float = 0.5,
    std: float = 0.5,
) -> nn.Module:
    depth, height, width = _image_shape("cnn", input_shape)
    layers: OrderedDict[str, nn.Module] = OrderedDict(centre=_standardiser(mean, std))
    for index, size in enumerate(channels, start=1):
        pool = nn.MaxPool2d(2, ceil_mode=True)
        layers[f"block{index}"] = nn.Sequential(nn.Conv2d(depth, size, 3, padding=1), pool, _activation(activation))
        depth, height, width = size, math.ceil(height / 2), math.ceil(width / 2)
    # Large images are pooled down to about 8×8, so that the dense layer stays small.
    window = (max(1, height // 8), max(1, width // 8))
    layers["pool"] = nn.AvgPool2d(window) if window != (1, 1) else nn.Identity()
    flat = depth * (height // window[0]) * (width // window[1])
    layers["hidden"] = nn.Sequential(
        nn.Flatten(), nn.Linear(flat, hidden), _activation(activation), nn.Dropout(dropout)
    )
    return nn.Sequential(OrderedDict(layers, head=nn.Linear(hidden, num_classes)))


def strided_cnn(
    input_shape: Sequence[int], num_classes: int, *, activation: str = "tanh", mean: float = 0.5, std: float = 0.5
) -> nn.Module:
    """A CNN for private training, where every weight takes noise: 31,018 of them on 28×28 grey images."""
    depth, *sides = _image_shape("strided_cnn", input_shape)
    sides = [math.ceil(side / 4) for side in sides]
    padding = 0 if min(sides) >= 5 else 1
    flat = 32 * math.prod(side - 2 + 2 * padding for side in sides)
    pool = nn.MaxPool2d(2, ceil_mode=True)
    layers = OrderedDict(
        centre=_standardiser(mean, std),
        block1=nn.Sequential(nn.Conv2d(depth, 16, 5, stride=2, padding=2), pool, _activation(activation)),
        block2=nn.Sequential(nn.Conv2d(16, 32, 3, padding=padding), _activation(activation)),
        hidden=nn.Sequential(nn.Flatten(), nn.Linear(flat, 32), _activation(activation)),
        head=nn.Linear(32, num_classes),
    )
    # Pooling on a CPU is much quicker in this layout.
    return nn.Sequential(layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def resnet32(input_shape: Sequence[int], num_classes: int) -> nn.Module:
    depth = _image_shape("resnet32", input_shape)[0]
    stem = nn.Sequential(nn.Conv2d(depth, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
    layers: OrderedDict[str, nn.Module] = OrderedDict(centre=CentrePixels(), stem=stem)
    for index, (before, size) in enumerate([(16, 16), (16, 32), (32, 64)], start=1):
        layers[f"layer{index}"] = nn.Sequential(*(ResidualBlock(size if i else before, size) for i in range(5)))
    layers["pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network = nn.Sequential(OrderedDict(layers, head=nn.Linear(64, num_classes)))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return network


BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "linear": linear,
    "mlp": mlp,
    "cnn": cnn,
    "strided_cnn": strided_cnn,
    "resnet32": resnet32,
}


def _standardiser(mean: float, std: float) -> nn.Module:
    return CentrePixels(number("mean", mean), number("std", std, above=0))


def _activation(name: str) -> nn.Module:
    return _ACTIVATIONS[one_of("activation", name, _ACTIVATIONS)]()


def _image_shape(name: str, input_shape: Sequence[int]) -> Sequence[int]:
    if len(input_shape) != 3:
        raise ValueError(
            f"{name!r} takes images of shape (channels, height, width), but a sample has shape "
            f"{tuple(input_shape)}. Use 'mlp' or 'linear' for this data."
        )
    return input_shape
