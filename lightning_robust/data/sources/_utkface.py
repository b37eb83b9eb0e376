"""UTKFace, whose labels are in its file names."""

import re
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa

from lightning_robust._files import valid_text
from lightning_robust.data._local_files import local_path
from lightning_robust.data.sources._column_source import AnnotatedImages
from lightning_robust.data.sources._images import find_images
from lightning_robust.data.tables._sheet import Origin, Sheet, listing

# Age, gender and race. The published set has names that lack the race, and the time stamp is not always well formed.
_NAME = re.compile(r"(\d{1,3})_(\d?)_(?:(\d?)_)?\d+[^_]*")
_RACES = {"0": "White", "1": "Black", "2": "Asian", "3": "Indian", "4": "Other"}


class UTKFace(AnnotatedImages):
    """Faces with the columns ``age``, ``gender`` and ``race`` (Zhang, Song and Qi, 2017). It has no official split.

    Args:
        root: The folder of images, or the folder that holds it as ``UTKFace``.
        target: A column, a condition, bins or a list of these.
        group: Written like `target`. By default the young and the old, against everybody between.
        size: The side of a square, or (height, width).
    """

    _layout = (
        "Get the aligned and cropped faces from https://susanqq.github.io/UTKFace/ and unpack them there, as "
        "<age>_<gender>_<race>_<time>.jpg.chip.jpg."
    )

    def __init__(
        self,
        root: str | Path = "data/UTKFace",
        *,
        target: str | list[str] = "gender",
        group: str | list[str] | None = "age < 15 or age >= 60",
        size: int | list[int] = 64,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, target=target, group=group, size=size, **kwargs)

    def _read(self) -> Sheet:
        folder = local_path(self.root)
        folder = folder / "UTKFace" if (folder / "UTKFace").is_dir() else folder
        files = find_images(folder) if folder.is_dir() else []
        fields = {file: _NAME.fullmatch(file.rpartition("/")[2]) for file in files}
        labelled = {file: found for file, found in fields.items() if found}
        if not labelled:
            raise FileNotFoundError(f"Found no images of UTKFace in {folder.absolute()}. {self._layout}")
        if unlabelled := [file for file in files if file not in labelled]:
            warnings.warn(
                f"Left out {len(unlabelled):,} of {len(files):,} images in {folder}, whose names are not "
                f"<age>_<gender>_<race>_<time>: {listing(unlabelled, 5)}.",
                stacklevel=2,
            )
        columns = {
            name: pa.array([found[index] for found in labelled.values()], pa.string())
            for index, name in enumerate(("age", "gender", "race"), 1)
        }
        names = list(labelled)
        columns["file"] = pa.array(list(map(valid_text, names)))
        sheet = Sheet.of_file(Origin(folder, file_names=names), columns.items(), range(len(names)))
        # A code that the publisher does not define counts as a missing field.
        genders = {"0": "male", "1": "female"} | dict.fromkeys("23456789")
        return sheet.recoded("gender", genders).recoded("race", _RACES)

    def _image_files(self, sheet: Sheet) -> tuple[Path, list[str]]:
        names = sheet.origins[0].file_names or []
        return sheet.path, [names[line] for line in sheet.lines]
