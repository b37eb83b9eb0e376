"""The table that ``predict`` writes."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_robust._files import require_ours, write_csv

# A table to which somebody has added a column is theirs. Only the start of a very long header is read.
_HEADER = rb'sample,prediction(,probability_[^,\r\n]*|,"probability_([^"]|"")*")+(\r?\n|[^\n]*\Z)'


def check_output(path: Path, data_settings: Iterable[Any]) -> None:
    """Only an earlier table of predictions may be replaced, and not one that the data is read from."""
    inputs = (setting for setting in data_settings if isinstance(setting, str | Path))
    if path.suffix == ".ckpt" or _place(path) in map(_place, inputs):
        raise ValueError(f"--output is {path}, which the table must not replace. Name a new .csv file.")
    require_ours(path, _HEADER)


def write_predictions(path: Path, batches: Sequence[Tensor], class_names: Sequence[str], dataset: Any) -> int:
    """Write one row per sample: its name, the predicted class and every class's probability. Returns the count."""
    probabilities = torch.cat([batch.cpu() for batch in batches])
    if (broken := probabilities.isnan().any(1).nonzero()).numel():
        raise FloatingPointError(
            f"The network's output is not finite for sample {int(broken[0])}. Look for NaN or infinite inputs."
        )
    samples = dataset.sample_names() if hasattr(dataset, "sample_names") else range(len(probabilities))
    rows = (
        [sample, class_names[int(row.argmax())], *(float(f"{value:.6g}") for value in row.tolist())]
        for sample, row in zip(samples, probabilities, strict=False)
    )
    write_csv(path, ["sample", "prediction", *(f"probability_{name}" for name in class_names)], rows)
    return len(probabilities)


def _place(path: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 - `Path` raises on text such as "~text".
