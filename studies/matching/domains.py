"""What the matching studies share: two domains held as tensors."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset


class Samples(NamedTuple):
    clean: Tensor
    targets: Tensor
    shifted: Tensor
    #: Where the shifted samples are others than the clean ones.
    shifted_targets: Tensor | None = None


Sets = tuple[Samples, Samples, Samples]


class Domains(LightningDataModule):
    """Trains on clean samples, and scores clean and shifted ones.

    Args:
        reader: Makes the training, validation and test samples from `root`. It runs once in a process.
        root: The dataset's folder.
        batch_size: Samples per batch.
        train_on_shifted: Add the shifted copies of the training samples to the training set.
    """

    def __init__(
        self, reader: Callable[[Path], Sets], root: str, *, batch_size: int = 64, train_on_shifted: bool = False
    ) -> None:
        super().__init__()
        self.reader, self.root, self.batch_size, self.train_on_shifted = reader, root, batch_size, train_on_shifted

    def setup(self, stage: str | None = None) -> None:
        self.train, self.val, self.test = _read(self.reader, self.root)

    def train_dataloader(self) -> DataLoader:
        clean, targets, shifted, _ = self.train
        if self.train_on_shifted:
            clean, targets = torch.cat([clean, shifted]), torch.cat([targets, targets])
        return self._loader(clean, targets, shuffle=True)

    def paired_dataloader(self) -> DataLoader:
        return self._loader(self.train.clean, self.train.shifted, shuffle=True)

    def val_dataloader(self) -> dict[str, DataLoader]:
        return self._both(self.val)

    def test_dataloader(self) -> dict[str, DataLoader]:
        return self._both(self.test)

    def _both(self, samples: Samples) -> dict[str, DataLoader]:
        targets = samples.targets if samples.shifted_targets is None else samples.shifted_targets
        return {"clean": self._loader(*samples[:2]), "shifted": self._loader(samples.shifted, targets)}

    def _loader(self, *columns: Tensor, shuffle: bool = False) -> DataLoader:
        return DataLoader(TensorDataset(*columns), self.batch_size, shuffle=shuffle)


@cache
def _read(reader: Callable[[Path], Sets], root: str) -> Sets:
    # Every run sees the same shifted samples, whatever its seed.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        return reader(Path(root))
