"""Segmentation masks: image files whose pixels are class numbers."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lightning_robust.data.sources._images import ImageFiles, _opened, _shown, check_present, upright_size
from lightning_robust.data.sources._split import IGNORED
from lightning_robust.data.tables._sheet import listing

_VALUES = 256


class MaskFiles:
    """Mask files that index like an int64 tensor ``(N, height, width)``, scaled and cropped like their images.

    Every file is read once here, to check and count its values.

    Args:
        paths: One file per image.
        images: The images.
        names: The name of each pixel value from 0. By default the values that occur are the classes.
        ignore_label: The value, or the name, of pixels that have no class.

    Attributes:
        class_names: Those of the labels from 0, among which the ignored one is not.
        counts: The pixels of each class in each mask, ``(N, K)``.
    """

    def __init__(
        self, paths: Sequence[str], images: ImageFiles, *, names: Sequence[str] | None, ignore_label: int | str
    ) -> None:
        if isinstance(ignore_label, str) and ignore_label not in (names or ()):
            raise ValueError(
                f"`ignore_label` is {ignore_label!r}. Give a pixel value, or one of the `class_names`: "
                f"{listing(names or ['none given'])}."
            )
        ignored = list(names or ()).index(ignore_label) if isinstance(ignore_label, str) else ignore_label
        self._files, self._rows = _RawMasks(paths, size=images.size, channels=1), torch.arange(len(paths))
        check_present(paths, "masks")
        for image, mask in zip(images.paths, paths, strict=True):
            _check_pair(image, mask)
        counts = np.stack([pixel_counts(self._files[row].numpy(), _VALUES) for row in range(len(paths))])
        found = [value for value in np.flatnonzero(counts.any(0)).tolist() if value != ignored]
        values = found if names is None else [value for value in range(min(len(names), _VALUES)) if value != ignored]
        if unnamed := sorted(set(found) - set(values)):
            raise ValueError(
                f"The mask {_shown(paths[int(counts[:, unnamed[0]].argmax())])} has the value {unnamed[0]}, and "
                f"`class_names` names only 0 to {len(names or ()) - 1}. Add its name, or make it the `ignore_label`."
            )
        if len(values) < 2:
            raise ValueError(
                f"The masks have only the classes {values}, beside the ignored value {ignored}. If that value is a "
                "class, as in black and white masks, set `ignore_label` to -1."
            )
        self.class_names = [str(value) if names is None else names[value] for value in values]
        self.counts = torch.from_numpy(counts[:, values])
        self._labels = torch.full((_VALUES,), IGNORED).index_copy(0, torch.tensor(values), torch.arange(len(values)))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, indices: Any, /) -> Tensor:
        return self._labels[self._files[self._rows[indices]].squeeze(-3).long()]

    def select(self, indices: Tensor) -> "MaskFiles":
        """The masks at `indices`. Reads none."""
        chosen = copy.copy(self)
        chosen._rows, chosen.counts = self._rows[indices], self.counts[indices]
        return chosen


def pixel_counts(mask: np.ndarray, width: int) -> np.ndarray:
    return np.bincount(mask[mask >= 0], minlength=width)


class _RawMasks(ImageFiles):
    def _read(self, row: int) -> np.ndarray:
        with _opened(self.paths[row]) as file:
            is_lossy, mask = file.format in ("JPEG", "MPO"), ImageOps.exif_transpose(file)
            # A palette image's values are its indices, not their colours.
            values = np.asarray(mask).astype(np.int64)
        if mask.mode in ("RGB", "RGBA", "LA"):
            colours = values[..., : 1 if mask.mode == "LA" else 3]
            values = colours[..., 0] if (colours == colours[..., :1]).all() else colours
        if is_lossy or mask.mode == "F" or values.ndim != 2 or values.min() < 0 or values.max() >= _VALUES:
            cause = "is a JPEG, which blurs class numbers" if is_lossy else "has colours, or values beyond 0 to 255"
            raise ValueError(
                f"The mask {_shown(self.paths[row])} {cause}. Save it as a grey or palette PNG in which each pixel's "
                "value is the number of its class."
            )
        fitted = ImageOps.fit(Image.fromarray(values.astype(np.uint8)), self.size[::-1], Image.Resampling.NEAREST)
        return np.asarray(fitted)[None]


def _check_pair(image: str | Path, mask: str) -> None:
    (height, width), (rows, columns) = upright_size(image), upright_size(mask)
    # A mask may be a smaller or a larger version of its image, to within a pixel.
    if abs(height * columns - width * rows) > max(height, width, rows, columns):
        raise ValueError(
            f"The mask {_shown(mask)} is {rows}×{columns} pixels and its image {_shown(image)} {height}×{width}, so "
            "they do not cover each other. Save them with the same shape."
        )
