"""The time of a quick audit of the small CNN, the gain from bf16, and the memory of an audit as the data grows."""

import tempfile
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.models import resnet18

from benchmarks.harness import Figure, call_seconds, clock, peak_megabytes
from lightning_robust import audit
from lightning_robust.models import build_model
from studies.precision import HAS_BF16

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
    if _has_bf16(device):
        yield Figure("clean audit of ResNet-18 at 224 px, fp32 ÷ bf16-mixed", _bf16_gain(device), at_least=2.5)


def _has_bf16(device: torch.device) -> bool:
    """Without instructions for it, bf16 is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and HAS_BF16


def _bf16_gain(device: torch.device, size: int = 256) -> float:
    model = resnet18(num_classes=_CLASSES).to(device)
    images = TensorDataset(torch.rand(size, 3, 224, 224), torch.arange(size) % _CLASSES)
    audits = {
        name: partial(_audit, model, images, checks="classes", precision=name) for name in ("32-true", "bf16-mixed")
    }
    seconds = call_seconds(audits, device, rounds=3)
    return seconds["32-true"] / seconds["bf16-mixed"]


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
