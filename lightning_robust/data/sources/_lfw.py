"""Labeled Faces in the Wild, with the attribute scores of Kumar et al."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_robust.data.sources._column_source import AnnotatedImages
from lightning_robust.data.tables._reader import read_table
from lightning_robust.data.tables._sheet import Categories, Sheet

_KEYS = ("person", "imagenum")
_IMAGE_FOLDERS = ("lfw-deepfunneled", "lfw_funneled", "lfw")


class LFW(AnnotatedImages):
    """Faces (Huang, Ramesh, Berg and Learned-Miller, 2007) with attribute scores, split by person.

    The scores are a classifier's outputs (Kumar, Berg, Belhumeur and Nayar, 2009). An attribute such as ``Smiling``
    holds where its score is positive; ``Smiling > 0.5`` sets another threshold. The further column ``gender`` is
    ``Male`` under the names that the other face datasets use.

    Args:
        root: The folder of ``lfw_attributes.txt`` and the image folder, or the folder that holds it as ``lfw``.
        target: A column, a condition, bins or a list of these.
        group: Written like `target`.
        size: The side of a square, or (height, width).
    """

    _layout = (
        "Put lfw_attributes.txt (https://www.cs.columbia.edu/CAVE/databases/pubfig/) there, and beside it the images "
        "as lfw-deepfunneled/, lfw_funneled/ or lfw/, with a folder per person."
    )

    def __init__(
        self,
        root: str | Path = "data/lfw",
        *,
        target: str | list[str] = "Smiling",
        group: str | list[str] | None = "Male",
        size: int | list[int] = 224,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, target=target, group=group, size=size, **kwargs)

    def _read(self) -> Sheet:
        sheet = read_table(self._find("lfw_attributes.txt"), _KEYS, header_is_comment=True)
        sheet = replace(sheet, flags=frozenset(sheet.columns) - set(map(sheet.find, _KEYS)))
        if not sheet.has("Male"):
            return sheet
        scores = sheet.numbers("Male")
        return sheet.with_column("gender", pa.array(np.where(scores > 0, "male", "female"), mask=np.isnan(scores)))

    def _units(self, sheet: Sheet) -> Categories:
        return sheet.filled_categories("person")

    def _image_files(self, sheet: Sheet) -> tuple[Path, list[str]]:
        numbers = sheet.numbers("imagenum")
        sheet.require_filled("imagenum", np.isnan(numbers))
        people = ["_".join(person.split()) for person in sheet.texts("person")]
        files = [f"{person}/{person}_{number:04.0f}.jpg" for person, number in zip(people, numbers, strict=True)]
        here = sheet.path.parent
        folder = here if (here / people[0]).is_dir() else self._find(*_IMAGE_FOLDERS, inside=here)
        return folder / folder.name if (folder / folder.name).is_dir() else folder, files
