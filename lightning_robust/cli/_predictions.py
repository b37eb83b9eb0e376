"""The table that ``predict`` writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_robust._files import write_csv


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
