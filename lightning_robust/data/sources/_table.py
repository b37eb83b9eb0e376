"""The user's own table."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_robust._checks import one_of
from lightning_robust.data._local_files import local_path
from lightning_robust.data.sources._column_source import TEST, TRAIN, VAL
from lightning_robust.data.sources._feature_source import FeatureSource
from lightning_robust.data.sources._images import (
    _SUFFIXES,
    ImageFiles,
    channel_count,
    height_and_width,
    unlabelled_images,
    with_suffixes,
)
from lightning_robust.data.sources._split import Inputs, Split
from lightning_robust.data.tables._arrow import Frame
from lightning_robust.data.tables._reader import read_table
from lightning_robust.data.tables._rules import columns_in
from lightning_robust.data.tables._sheet import MISSING_VALUES, Categories, Sheet
from lightning_robust.data.tables._warnings import warn_of_repeated_ids

_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "dev"], VAL),
    **dict.fromkeys(["test", "testing"], TEST),
}


class Table(FeatureSource):
    """A table with a row per sample, whose inputs are its columns or the images that one names.

    Args:
        path: A CSV, JSON Lines, Parquet or xlsx file; or a DataFrame, an Arrow table or a Hugging Face dataset.
        target: What to predict: a column, a condition such as ``age >= 60``, bins such as
            ``age cut at 15, 60``, or a list of these for their intersections.
        group: The groups, written like `target`.
        test_path: A table with the same columns, to test on.
        split: A column that says ``train``, ``val`` or ``test``.
        unit: A column that identifies a person or patient, whose rows stay on one side of every split.
        name: A column by which predictions name each row, in place of its file and line.
        image: A column of image paths, which become the inputs. They may lack the suffix.
        image_root: What those paths are relative to; by default the folder of their table.
        size: The side of a square, or (height, width), to which images are scaled and cropped.
        channels: 3 for RGB images, 1 for grey.
        mirror_keeps_label: Whether the standard augmentation may flip images.
        drop_incomplete: Leave out rows without a target or a group, with a warning, rather than refuse them.
        missing_values: Texts that stand for an empty cell. By default ?, NA, N/A, #N/A, NaN and null.
        match_case: Keep apart values that differ only in letter case.
        decimal: ``.`` or ``,``, for a file that does not show which it uses.
        encoding: That of a text file which has no byte-order mark and is not UTF-8, such as ``cp1252``.
        worksheet: The sheet of a workbook in which several have the columns.
        column_names: The columns, in order, of a text file that has no header.
    """

    def __init__(
        self,
        path: str | Path | Frame,
        *,
        target: str | list[str],
        group: str | list[str] | None = None,
        test_path: str | Path | Frame | None = None,
        split: str | None = None,
        unit: str | None = None,
        name: str | None = None,
        image: str | None = None,
        image_root: str | Path | None = None,
        size: int | list[int] = 224,
        channels: int = 3,
        mirror_keeps_label: bool = True,
        drop_incomplete: bool = False,
        missing_values: list[str | int | float] | None = None,
        match_case: bool = False,
        decimal: str | None = None,
        encoding: str | None = None,
        worksheet: str | None = None,
        column_names: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(target=target, group=group, **kwargs)
        if image is not None and (self.features or self.ignore or self.categorical or self.fit_on):
            raise ValueError(
                "With `image`, the images are the only inputs. Leave out `features`, `ignore`, `categorical` and "
                "`fit_on`."
            )
        if image is None and image_root is not None:
            raise ValueError("`image_root` is set but `image` is not. Set `image` to the column of image paths.")
        if encoding is not None:
            try:
                "".encode(codecs.lookup(encoding).name)
            except LookupError:
                raise ValueError(f"`encoding` is {encoding!r}. Give a name such as 'cp1252' or 'utf-16-le'.") from None
        if column_names is not None and (isinstance(column_names, str) or len(column_names) < 2):
            raise ValueError(f"`column_names` is {column_names!r}. List the names of all columns, in their order.")
        height_and_width(size)
        self.path, self.test_path, self.split, self.unit, self.name = path, test_path, split, unit, name
        self.image, self.image_root, self.size, self.channels = image, image_root, size, channel_count(channels)
        self.mirror_keeps_label, self.drop_incomplete = mirror_keeps_label, drop_incomplete
        self.missing_values, self.match_case = missing_values, match_case
        self.decimal = None if decimal is None else one_of("decimal", decimal, (".", ","))
        self.encoding, self.worksheet, self.column_names = encoding, worksheet, column_names

    def load_unlabelled(self, path: Path) -> Split:
        """The rows of a table with the same features. With `image`, also an image or a folder of them."""
        if self.image is None:
            return super().load_unlabelled(path)
        if Path(path).is_dir() or Path(path).suffix.lower() in _SUFFIXES:
            return unlabelled_images(path, size=self.size, channels=self.channels)
        images, names = self._inputs(self._read_file(path, [self.image]))
        return Split(images, torch.full((len(names),), -1), names=names)

    def _read(self) -> Sheet:
        sheet = self._read_file(self.path, self._expected_columns())
        if self.test_path is None:
            return sheet
        test = self._read_file(self.test_path, list(sheet.columns))
        needed = [self.image] if self.image is not None else self._feature_columns(sheet)
        return sheet.followed_by(
            test, [*needed, *columns_in(self._rules(), sheet), *filter(None, (self.unit, self.name))]
        )

    def _read_file(self, path: str | Path | Frame, expected: Sequence[str]) -> Sheet:
        sheet = read_table(
            path,
            expected,
            encoding=self.encoding,
            decimal=self.decimal,
            worksheet=self.worksheet,
            column_names=self.column_names,
        )
        missing_values = MISSING_VALUES if self.missing_values is None else list(map(str, self.missing_values))
        return replace(sheet, missing_values=missing_values, match_case=self.match_case)

    def _other_columns(self) -> list[str]:
        return [name for name in (self.split, self.unit, self.name, self.image) if name is not None]

    def _parts(self, sheet: Sheet) -> np.ndarray:
        parts = super()._parts(sheet)
        if self.split is not None:
            first = replace(sheet.select(sheet.files == 0), match_case=False)
            codes, names = first.recoded(self.split, {word: word for word in _SPLITS}).filled_categories(self.split)
            parts[sheet.files == 0] = np.array([_SPLITS[word] for word in names])[codes]
        if self.unit is None:
            # Whoever predicts or groups by an id wants it on every side, and `_units` keeps an image on one.
            used = [column for rules in (self.target, self.group, self.image) for column in columns_in(rules, sheet)]
            others = [name for name in sheet.columns if name not in used]
            warn_of_repeated_ids(sheet, others, parts, will_hold_out=not {VAL, TEST} <= set(np.unique(parts)))
        return parts

    def _units(self, sheet: Sheet) -> Categories | None:
        if self.unit is not None:
            return sheet.filled_categories(self.unit)
        if self.image is not None:
            # An image that is listed twice must not be both trained and tested on.
            ids: dict[str, int] = {}
            codes = [ids.setdefault(path, len(ids)) for path in self._image_paths(sheet)]
            return Categories(np.array(codes), list(ids)) if len(ids) < len(sheet) else None
        return None

    def _row_names(self, sheet: Sheet) -> Sequence[str]:
        return super()._row_names(sheet) if self.name is None else sheet.texts(self.name)

    def _inputs(self, sheet: Sheet) -> tuple[Inputs, Sequence[str]]:
        if self.image is None:
            return super()._inputs(sheet)
        images = ImageFiles(self._image_paths(sheet), size=self.size, channels=self.channels)
        images.check_present()
        return images, sheet.texts(self.name or self.image)

    def _image_paths(self, sheet: Sheet) -> list[str]:
        folders = [str(local_path(self.image_root or origin.path.parent)) for origin in sheet.origins]
        names = sheet.texts(str(self.image))
        local_path(names[0])
        files = zip(sheet.files.tolist(), names, strict=True)
        return with_suffixes([os.path.join(folders[table], file.replace("\\", "/")) for table, file in files])  # noqa: PTH118
