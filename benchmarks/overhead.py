"""What the shared loop costs over a LightningModule written by hand."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import Figure, step_seconds
from lightning_robust import ERM
from lightning_robust.models import build_model

_SHAPE, _CLASSES, _BATCH = (1, 28, 28), 10, 128


class _HandWritten(LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters())


def run(device: torch.device) -> Iterator[Figure]:
    samples = 10 * _BATCH
    loader = DataLoader(TensorDataset(torch.rand(samples, *_SHAPE), torch.randint(_CLASSES, (samples,))), _BATCH)
    modules = {
        "ours": lambda: ERM(build_model("cnn", _SHAPE, _CLASSES)),
        "theirs": lambda: _HandWritten(build_model("cnn", _SHAPE, _CLASSES)),
    }
    seconds = step_seconds(modules, loader, device, steps=8, skip=2, rounds=12)
    yield Figure(
        "ERM step ÷ a hand-written LightningModule's, small CNN", seconds["ours"] / seconds["theirs"], at_most=1.05
    )
