"""What a repair of the last layer costs beside one pass over the data, and how that grows with the data."""

import tempfile
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import Figure, clock
from lightning_robust import repair
from lightning_robust.models import build_model

_CLASSES, _SHARES = 10, {"train": 0.7, "val": 0.1, "test": 0.2}


def run(device: torch.device) -> Iterator[Figure]:
    torch.manual_seed(0)
    network = build_model("resnet18", (3, 112, 112), _CLASSES).eval().to(device)
    images = _loaders(torch.rand(3000, 3, 112, 112))
    start = clock(device)
    with torch.no_grad():
        for loader in images.values():
            for inputs, *_ in loader:
                network(inputs.to(device))
    one_pass = clock(device) - start
    ratio = _seconds(network, images, device) / one_pass
    yield Figure("repair ÷ one forward pass, ResNet-18 at 112 px, 3,000 images", ratio, at_most=1.5)
    head = nn.Linear(128, _CLASSES).to(device)
    few, many = (_seconds(head, _loaders(torch.randn(size, 128)), device) for size in (10_000, 100_000))
    yield Figure("repair of 100,000 samples ÷ 10,000", many / few, at_most=12)


def _loaders(inputs: Tensor) -> dict[str, DataLoader]:
    """Labels that a head can learn in part, and two groups."""
    size, flat = len(inputs), inputs.flatten(1)[:, :_CLASSES]
    columns = inputs, (flat + flat.std() * torch.randn_like(flat)).argmax(1), torch.randint(2, (size,))
    parts = zip(*(column.split([round(share * size) for share in _SHARES.values()]) for column in columns), strict=True)
    return {split: DataLoader(TensorDataset(*part), 64) for split, part in zip(_SHARES, parts, strict=True)}


def _seconds(model: nn.Module, loaders: dict[str, DataLoader], device: torch.device) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = clock(device)
        repair(model, loaders, folder, objective="worst_group_class_accuracy", verbose=False)
        return clock(device) - start
