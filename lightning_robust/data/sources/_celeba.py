"""CelebA, as its publisher and as Kaggle lay it out."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_robust.data.sources._column_source import TEST, TRAIN, VAL, AnnotatedImages
from lightning_robust.data.tables._reader import read_table
from lightning_robust.data.tables._sheet import Origin, Sheet
from lightning_robust.data.tables._text import check_file, check_length, collect, opened

_FILE = "image_id"
_PARTITIONS = {"0": TRAIN, "1": VAL, "2": TEST}


class CelebA(AnnotatedImages):
    """Faces with 40 yes-or-no attributes (Liu, Luo, Wang and Tang, 2015), in the official three splits.

    An attribute such as ``Young`` gives the labels ``not Young`` and ``Young``. The further column ``gender``
    is ``Male`` under the names that the other face datasets use.

    Args:
        root: The folder of the annotations and of ``img_align_celeba``, or the folder that holds it as ``celeba``.
        target: A column, a condition or a list of these. ``all`` gives every attribute but
            the group's as a multi-label target; for some of them, list those and set ``task="multilabel"``.
        group: Written like `target`.
        size: The side of a square, or (height, width). The files are 218 high and 178 wide.
    """

    _layout = (
        "Get list_attr_celeba.txt, list_eval_partition.txt and img_align_celeba.zip from "
        "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html, put them there and unpack the archive. Kaggle's copy, "
        "with .csv files, works too."
    )

    def __init__(
        self,
        root: str | Path = "data/celeba",
        *,
        target: str | list[str] = "Blond_Hair",
        group: str | list[str] | None = "Male",
        size: int | list[int] = 224,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, target=target, group=group, size=size, **kwargs)

    def _read(self) -> Sheet:
        path = self._find("list_attr_celeba.txt", "list_attr_celeba.csv", "Anno/list_attr_celeba.txt")
        sheet = read_table(path, [_FILE]) if path.suffix == ".csv" else _read_attributes(path)
        attributes = frozenset(sheet.columns) - {sheet.find(_FILE)}
        for attribute in sorted(attributes):
            sheet = sheet.recoded(attribute, {"-1": "-1", "1": "1"})
        sheet = replace(sheet, flags=attributes)
        return sheet.recoded("Male", {"-1": "female", "1": "male"}, into="gender") if sheet.has("Male") else sheet

    def _parts(self, sheet: Sheet) -> np.ndarray:
        path = self._find("list_eval_partition.txt", "list_eval_partition.csv", "Eval/list_eval_partition.txt")
        listed = read_table(path, [_FILE, "partition"]) if path.suffix == ".csv" else _read_partitions(path)
        codes, names = listed.recoded("partition", {code: code for code in _PARTITIONS}).filled_categories("partition")
        rows = pc.index_in(_files(sheet), _files(listed)).fill_null(-1).to_numpy()
        if (rows < 0).any():
            row = rows.argmin()
            raise ValueError(
                f"{sheet.place(row)}: {sheet.cell(_FILE, row)!r} is not in {path}, which may have been cut short. "
                "Download that file again."
            )
        return np.array([_PARTITIONS[name] for name in names])[codes[rows]]

    def _image_files(self, sheet: Sheet) -> tuple[Path, list[str]]:
        # Kaggle's archive, and unpacking the publisher's into a folder of its name, double the folder.
        folder = self._find("img_align_celeba", "Img/img_align_celeba")
        return folder / folder.name if (folder / folder.name).is_dir() else folder, sheet.texts(_FILE)


def _files(sheet: Sheet) -> pa.Array:
    codes, names = sheet.distinct(_FILE)
    # Codes are given out in order of appearance, so without repeats they count the rows.
    if len(names) < len(sheet):
        row = (codes != np.arange(len(sheet))).argmax()
        raise ValueError(f"{sheet.place(row)}: {sheet.cell(_FILE, row)!r} is listed twice. Remove one of its lines.")
    return names


def _read_attributes(path: Path) -> Sheet:
    """A line with the number of rows, a line of names with none for the file, and rows parted by runs of spaces."""
    check_file(path)
    with opened(path) as text:
        records = ((number, cells) for number, line in enumerate(text, 1) if (cells := line.split()))
        _, first = next(records, (0, []))
        announced = int(first[0]) if len(first) == 1 and first[0].isdecimal() else None
        names = first if announced is None else next(records, (0, []))[1]
        if "-1" in names or "1" in names:
            raise ValueError(f"{path} lacks the line of attribute names. Download it again.")
        check_length(path, len(names))
        sheet = collect(Origin(path), names if names[:1] == [_FILE] else [_FILE, *names], records)
    if announced not in (None, len(sheet)):
        raise ValueError(
            f"{path}, line 1 announces {announced:,} rows, but the file has {len(sheet):,}. Download it again, or "
            "correct that line if you shortened the file on purpose."
        )
    return sheet


def _read_partitions(path: Path) -> Sheet:
    check_file(path)
    check_length(path, 2)
    with opened(path) as text:
        return collect(Origin(path), [_FILE, "partition"], zip(itertools.count(1), map(str.split, text)))
