"""Readers of datasets as people download them."""

from lightning_robust.data.sources._base import Source, SourceData
from lightning_robust.data.sources._digits import Digits
from lightning_robust.data.sources._images import ImageFiles
from lightning_robust.data.sources._split import Split

__all__ = [
    "Digits",
    "ImageFiles",
    "Source",
    "SourceData",
    "Split",
]
