"""DataModules. A source reads a dataset's files; a DataModule applies a protocol to any source."""

from lightning_robust.data import sources
from lightning_robust.data._base import SourceDataModule
from lightning_robust.data._corrupted import CorruptedDataModule
from lightning_robust.data._demographic import DemographicDataModule
from lightning_robust.data._long_tailed import LongTailedDataModule
from lightning_robust.data._shifted import ShiftedDataModule

__all__ = [
    "CorruptedDataModule",
    "DemographicDataModule",
    "LongTailedDataModule",
    "ShiftedDataModule",
    "SourceDataModule",
    "sources",
]
