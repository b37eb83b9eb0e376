"""The table that ``predict`` writes."""

import itertools
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from lightning.pytorch import Callback
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from lightning_robust._files import replacing, require_ours, write_csv
from lightning_robust.tasks import CausalLM, Segmentation, Task

# A table to which somebody has added a column is theirs. Only the start of a very long header is read.
_PREFIX = rb"(probability|predicted|share|reward)_"
_HEADER = rb'sample(,prediction)?(,%b[^,\r\n]*|,"%b([^"]|"")*")+(,mask)?(\r?\n|[^\n]*\Z)' % (_PREFIX, _PREFIX)
ONE_LOADER = "`predict` needs exactly one dataloader, with at least one sample."
_MASK = rb"(?s)\x89PNG.{37}Software\x00lightning-robust"


class PredictionSpool(Callback):
    """Keeps the batches that `Trainer.predict` makes in a temporary `file`, since they need not fit in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.batches = file, 0

    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Tensor, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx:
            raise ValueError(ONE_LOADER)
        pickle.dump(outputs.cpu(), self._file)
        self.batches += 1

    def __iter__(self) -> Iterator[Tensor]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self.batches))


def check_output(path: Path, data_settings: Iterable[Any]) -> None:
    """Only an earlier table of predictions may be replaced, and not one that the data is read from."""
    inputs = (setting for setting in data_settings if isinstance(setting, str | Path))
    if path.suffix == ".ckpt" or _place(path) in map(_place, inputs):
        raise ValueError(f"--output is {path}, which the table must not replace. Name a new .csv file.")
    require_ours(path, _HEADER)


def write_predictions(
    path: Path, batches: Iterable[Tensor], task: Task, class_names: Sequence[str], dataset: Any
) -> int:
    """Write one row per sample: its name and the task's columns. Masks go in a folder beside it. Returns the count.

    `batches` is read several times, and never held whole.
    """
    count = 0
    for batch in batches:
        # Tasks that predict classes or tokens mark a NaN output with -1.
        is_broken = batch == -1 if isinstance(task, Segmentation | CausalLM) else ~batch.isfinite()
        if (broken := is_broken.nonzero()).numel():
            raise FloatingPointError(
                f"The network's output is not finite for sample {count + int(broken[0, 0])}. "
                "Look for NaN or infinite inputs."
            )
        count += len(batch)
    masks = _write_masks(path, batches, count, len(class_names)) if isinstance(task, Segmentation) else []
    header = ["sample", *task.tabulate(next(iter(batches)).cpu(), class_names), *["mask"] * bool(masks)]
    samples = dataset.sample_names() if hasattr(dataset, "sample_names") else range(count)
    cells = (row for batch in batches for row in zip(*task.tabulate(batch.cpu(), class_names).values(), strict=True))
    named = enumerate(zip(samples, cells, strict=False))
    write_csv(path, header, ([name, *map(_rounded, row), *masks[index : index + 1]] for index, (name, row) in named))
    return count


def _write_masks(table: Path, batches: Iterable[Tensor], count: int, num_classes: int) -> list[str]:
    """Each mask as a PNG of class numbers, named by its row. Returns their paths from the table's folder."""
    names = [f"{table.stem}_masks/{row}.png" for row in range(count)]
    for name in names:
        require_ours(table.parent / name, _MASK)
    signature = PngInfo()
    signature.add_text("Software", "lightning-robust")
    for name, mask in zip(names, itertools.chain.from_iterable(batches), strict=True):
        pixels = mask.cpu().numpy().astype(np.uint8 if num_classes <= 256 else np.uint16)
        with replacing(table.parent / name) as draft:
            Image.fromarray(pixels).save(draft, "PNG", pnginfo=signature)
    return names


def _rounded(value: Any) -> Any:
    # Six digits would round a price or a timestamp.
    return float(f"{value:.{6 if abs(value) < 1 else 8}g}") if isinstance(value, float) else value


def _place(path: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 - `Path` raises on text such as "~text".
