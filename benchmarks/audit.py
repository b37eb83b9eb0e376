"""The time of a quick audit of the small CNN, and the memory of an audit as the data grows."""

import tempfile
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.harness import Figure, clock, peak_megabytes
from lightning_robust import audit
from lightning_robust.models import build_model

_CLASSES = 10


class _Noise(Dataset):
    """Images that are made when asked for, so that the data itself takes no memory. All have the label 0."""

    def __init__(self, size: int, shape: tuple[int, ...]) -> None:
        self.size, self.shape = size, shape

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int, int]:
        return torch.rand(self.shape), 0, index % 4


def run(device: torch.device) -> Iterator[Figure]:
    start = clock(device)
    _audit(_never_fooled("cnn", (3, 32, 32)).to(device), _Noise(10_000, (3, 32, 32)), quick=True)
    yield Figure("quick audit of the small CNN, 10,000 images of 32 px", clock(device) - start, "s", at_most=120)
    few, many = (peak_megabytes(_audit_every_sample, device, size) for size in (1_000, 10_000))
    # Keeping the added images would take 110 MB.
    yield Figure("audit's added peak memory, from 1,000 images to 10,000", many - few, "MB", at_most=20)


def _audit_every_sample(device: torch.device, size: int) -> None:
    model, images = _never_fooled("linear", (3, 32, 32)).to(device), _Noise(size, (3, 32, 32))
    _audit(model, images, quick=True, max_samples=size, corruptions=["contrast"], attack_budgets=["8/255"])


def _never_fooled(name: str, shape: tuple[int, ...]) -> nn.Module:
    """The slowest case: every sample goes through every step of the attack at every budget."""
    model = build_model(name, shape, _CLASSES)
    with torch.no_grad():
        model.head.bias[0] = 20
    return model


def _audit(model: nn.Module, images: Dataset, **options: object) -> None:
    with tempfile.TemporaryDirectory() as folder:
        audit(model, DataLoader(images, 64), folder, verbose=False, **options)
