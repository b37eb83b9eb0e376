"""From a source to dataloaders."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from lightning_robust._checks import whole_number
from lightning_robust.data.sources import Digits, Source, Split
from lightning_robust.data.sources._split import collate_stacked


class SourceDataModule(LightningDataModule):
    """Serves a source as it is. After `setup` it declares the facts that methods ask for.

    Args:
        source: The dataset; the digits by default.
        batch_size: Samples per batch and rank.
        val_fraction: The share of the training data held out for validation.
        num_workers: Worker processes per dataloader.
        seed: Decides which samples are held out or kept.
    """

    train_set: Split
    val_set: Split
    test_set: Split

    def __init__(
        self,
        source: Source | None = None,
        *,
        batch_size: int = 64,
        val_fraction: float = 0.1,
        num_workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.source = Digits() if source is None else source
        self.batch_size = whole_number("batch_size", batch_size)
        self.val_fraction, self.num_workers, self.seed = val_fraction, num_workers, seed

    def prepare_data(self) -> None:
        self.source.download()

    def setup(self, stage: str | None = None) -> None:
        data = self.source.load()
        self.class_names, self.group_names = data.class_names, data.group_names
        self.num_classes = len(data.class_names)
        generator = torch.Generator().manual_seed(self.seed)
        train, test = (data.train, data.test) if data.test is not None else _hold_out(data.train, 0.2, generator)
        train, val = (train, data.val) if data.val is not None else _hold_out(train, self.val_fraction, generator)
        self.train_set, self.val_set, self.test_set = self.select_training(train), val, test
        self.source.fit(self.train_set)
        self.input_shape = tuple(self.train_set[0][0].shape)
        self.class_counts = self.train_set.targets.bincount(minlength=self.num_classes)

    def select_training(self, train: Split) -> Split:
        """The protocol: which of the training samples to keep."""
        return train

    def train_dataloader(self) -> DataLoader:
        return self._loader(self.train_set, shuffle=True)

    def val_dataloader(self) -> Any:
        return self._loader(self.val_set)

    def test_dataloader(self) -> Any:
        return self._loader(self.test_set)

    def predict_dataloader(self) -> DataLoader:
        return self._loader(self.test_set)

    def _loader(self, split: Split, *, shuffle: bool = False) -> DataLoader:
        return DataLoader(split, self.batch_size, shuffle, num_workers=self.num_workers, collate_fn=collate_stacked)


def _hold_out(split: Split, fraction: float, generator: torch.Generator) -> tuple[Split, Split]:
    order = torch.randperm(len(split), generator=generator)
    held = int(fraction * len(split))
    return split.select(order[held:]), split.select(order[:held])
