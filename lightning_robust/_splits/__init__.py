"""Which samples a model has seen: their fingerprints, and the record of them that a checkpoint keeps."""

from lightning_robust._splits._fingerprints import (
    Fingerprinted,
    Fingerprints,
    file_fingerprints,
    name_fingerprints,
    text_hashes,
    value_fingerprints,
)
from lightning_robust._splits._record import NEW, TEST, TRAIN, VAL, SampleRecord, combined

__all__ = [
    "NEW",
    "TEST",
    "TRAIN",
    "VAL",
    "Fingerprinted",
    "Fingerprints",
    "SampleRecord",
    "combined",
    "file_fingerprints",
    "name_fingerprints",
    "text_hashes",
    "value_fingerprints",
]
