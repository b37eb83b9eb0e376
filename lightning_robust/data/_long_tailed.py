"""Long-tailed subsets of a source."""

from typing import Any

import torch

from lightning_robust.data._base import SourceDataModule
from lightning_robust.data.sources import Source, Split


class LongTailedDataModule(SourceDataModule):
    """Class k keeps ⌊n_max · ratio^(−k/(K−1))⌋ training samples."""

    def __init__(self, source: Source | None = None, *, imbalance_ratio: float = 10.0, **kwargs: Any) -> None:
        super().__init__(source, **kwargs)
        self.imbalance_ratio = imbalance_ratio

    def select_training(self, train: Split) -> Split:
        rows = [(train.targets == k).nonzero()[:, 0] for k in range(self.num_classes)]
        largest = min(map(len, rows))
        sizes = [int(largest * self.imbalance_ratio ** (-k / (len(rows) - 1))) for k in range(len(rows))]
        return train.select(torch.cat([own[:size] for own, size in zip(rows, sizes, strict=True)]))
