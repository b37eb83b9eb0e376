"""The table that ``predict`` writes."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from lightning_robust._files import replacing, require_ours, write_csv
from lightning_robust.tasks import CausalLM, Segmentation, Task

# A table to which somebody has added a column is theirs. Only the start of a very long header is read.
_PREFIX = rb"(probability|predicted|share|reward)_"
_HEADER = rb'sample(,prediction)?(,%b[^,\r\n]*|,"%b([^"]|"")*")+(,mask)?(\r?\n|[^\n]*\Z)' % (_PREFIX, _PREFIX)
_MASK = rb"(?s)\x89PNG.{37}Software\x00lightning-robust"


def check_output(path: Path, data_settings: Iterable[Any]) -> None:
    """Only an earlier table of predictions may be replaced, and not one that the data is read from."""
    inputs = (setting for setting in data_settings if isinstance(setting, str | Path))
    if path.suffix == ".ckpt" or _place(path) in map(_place, inputs):
        raise ValueError(f"--output is {path}, which the table must not replace. Name a new .csv file.")
    require_ours(path, _HEADER)


def write_predictions(
    path: Path, batches: Sequence[Tensor], task: Task, class_names: Sequence[str], dataset: Any
) -> int:
    """Write one row per sample: its name and the task's columns. Masks go in a folder beside it. Returns the count."""
    columns: dict[str, list[Any]] = {}
    count = 0
    for batch in batches:
        # Tasks that predict classes or tokens mark a NaN output with -1.
        is_broken = batch == -1 if isinstance(task, Segmentation | CausalLM) else ~batch.isfinite()
        if (broken := is_broken.nonzero()).numel():
            raise FloatingPointError(
                f"The network's output is not finite for sample {count + int(broken[0, 0])}. "
                "Look for NaN or infinite inputs."
            )
        for name, values in task.tabulate(batch.cpu(), class_names).items():
            columns.setdefault(name, []).extend(map(_rounded, values))
        count += len(batch)
    if isinstance(task, Segmentation):
        columns["mask"] = _write_masks(path, [mask for batch in batches for mask in batch], len(class_names))
    samples = dataset.sample_names() if hasattr(dataset, "sample_names") else range(count)
    write_csv(path, ["sample", *columns], zip(samples, *columns.values(), strict=False))
    return count


def _write_masks(table: Path, masks: Sequence[Tensor], num_classes: int) -> list[str]:
    """Each mask as a PNG of class numbers, named by its row. Returns their paths from the table's folder."""
    names = [f"{table.stem}_masks/{row}.png" for row in range(len(masks))]
    for name in names:
        require_ours(table.parent / name, _MASK)
    signature = PngInfo()
    signature.add_text("Software", "lightning-robust")
    for name, mask in zip(names, masks, strict=True):
        pixels = mask.cpu().numpy().astype(np.uint8 if num_classes <= 256 else np.uint16)
        with replacing(table.parent / name) as draft:
            Image.fromarray(pixels).save(draft, "PNG", pnginfo=signature)
    return names


def _rounded(value: Any) -> Any:
    # Six digits would round a price or a timestamp.
    return float(f"{value:.{6 if abs(value) < 1 else 8}g}") if isinstance(value, float) else value


def _place(path: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 - `Path` raises on text such as "~text".
