"""The memory of `Trainer.test` with many samples and many classes."""

from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.harness import Figure, peak_megabytes
from lightning_robust import ERM
from lightning_robust.data.sources import Split
from lightning_robust.data.sources._split import collate_stacked

_CLASSES = 1000


def run(device: torch.device) -> Iterator[Figure]:
    few, many = (peak_megabytes(_test, device, size) for size in (1_000, 500_000))
    # The logits of all the samples would take 2,000 MB.
    yield Figure(
        "test's added peak memory, from 1,000 samples to 500,000 of 1,000 classes", many - few, "MB", at_most=100
    )


def _test(device: torch.device, size: int) -> None:
    samples = Split(torch.randn(size, 2), torch.arange(size) % _CLASSES)
    trainer = Trainer(accelerator=device.type, devices=1, logger=False, enable_progress_bar=False)
    trainer.test(ERM(nn.Linear(2, _CLASSES)), DataLoader(samples, 256, collate_fn=collate_stacked), verbose=False)
