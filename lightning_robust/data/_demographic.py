"""Data whose samples belong to groups."""

from lightning_robust.data._base import SourceDataModule


class DemographicDataModule(SourceDataModule):
    """Batches of ``(inputs, target, group)``."""
