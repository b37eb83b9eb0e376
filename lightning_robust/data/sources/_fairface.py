"""FairFace."""

from pathlib import Path
from typing import Any

from lightning_robust.data.sources._column_source import AnnotatedImages
from lightning_robust.data.tables._reader import read_table
from lightning_robust.data.tables._sheet import Sheet

_COLUMNS = ("file", "age", "gender", "race")
_MIN_AGES = {
    "0-2": "0",
    "3-9": "3",
    **{f"{age}-{age + 9}": str(age) for age in range(10, 70, 10)},
    "more than 70": "70",
}
# A spreadsheet takes two of the bins for dates. No other bin can turn into these texts.
_AGES = {
    **{age: age for age in _MIN_AGES},
    **dict.fromkeys(["03-Sep", "3-Sep", "Sep-03", "09-Mar", "9-Mar", "Mar-09"], "3-9"),
    **dict.fromkeys(["Oct-19", "19-Oct"], "10-19"),
}


class FairFace(AnnotatedImages):
    """Faces with the columns ``age``, ``gender``, ``race`` and ``service_test`` (Kärkkäinen and Joo, 2021).

    ``age`` is one of nine bins, and the further column ``min_age`` is the number at which a bin starts. The
    publisher's validation file is the test set, as there is no other.

    Args:
        root: The folder of the two label files, ``train`` and ``val``, or the folder that holds it as ``fairface``.
        target: A column, a condition, bins or a list of these.
        group: Written like `target`.
        size: The side of a square, or (height, width).
    """

    _layout = (
        "Get the images, fairface_label_train.csv and fairface_label_val.csv from https://github.com/joojs/fairface "
        "and put them there, with the images in train/ and val/."
    )

    def __init__(
        self,
        root: str | Path = "data/fairface",
        *,
        target: str | list[str] = "gender",
        group: str | list[str] | None = "race",
        size: int | list[int] = 224,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, target=target, group=group, size=size, **kwargs)

    def _read(self) -> Sheet:
        train, test = (read_table(self._find(f"fairface_label_{part}.csv"), _COLUMNS) for part in ("train", "val"))
        sheet = train.followed_by(test, required=_COLUMNS).recoded("age", _AGES)
        return sheet.recoded("age", _MIN_AGES, into="min_age").recoded("gender", {"Female": "female", "Male": "male"})

    def _image_files(self, sheet: Sheet) -> tuple[Path, list[str]]:
        return self._find("train").parent, sheet.texts("file")
