"""The user's own table."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust.data._local_files import local_path
from lightning_robust.data.sources._audio import AUDIO_SUFFIXES, AudioFiles, unlabelled_audio
from lightning_robust.data.sources._column_source import TEST, TRAIN, VAL
from lightning_robust.data.sources._feature_source import FeatureSource
from lightning_robust.data.sources._images import (
    _SUFFIXES,
    ImageFiles,
    channel_count,
    check_present,
    find_files,
    height_and_width,
    unlabelled_images,
    with_suffixes,
)
from lightning_robust.data.sources._masks import MaskFiles
from lightning_robust.data.sources._split import Inputs, Split
from lightning_robust.data.sources._texts import Texts
from lightning_robust.data.tables._arrow import Frame
from lightning_robust.data.tables._file_names import check_pattern, fields_in, filled_in, read_file_names
from lightning_robust.data.tables._reader import read_table
from lightning_robust.data.tables._rules import as_list, columns_in, rows_where
from lightning_robust.data.tables._sheet import BLANKS, MISSING_VALUES, Categories, Sheet
from lightning_robust.data.tables._values import Values, read_joined, read_names
from lightning_robust.data.tables._warnings import warn_of_repeated_ids

_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "dev"], VAL),
    **dict.fromkeys(["test", "testing"], TEST),
}


class Table(FeatureSource):
    """A table with a row per sample, whose inputs are its columns, the text in one, or the files that one names.

    Args:
        path: A CSV, JSON Lines, Parquet or xlsx file; or a DataFrame, an Arrow table or a Hugging Face dataset.
            With `pattern`, a folder.
        target: What to predict: a column, a condition such as ``age >= 60``, bins such as
            ``age cut at 15, 60``, or a list of these for their intersections. ``[]`` or None with `mask`, and
            with `text` for a language model.
        group: The groups, written like `target`.
        val_path: A table with the same columns, to validate on.
        test_path: A table with the same columns, to test on.
        split: A column that says ``train``, ``val`` or ``test``.
        test_where: A condition, such as ``take < 5``, whose rows are the test set.
        unit: A column that identifies a person or patient, whose rows stay on one side of every split.
        name: A column by which predictions name each row, in place of its file and line.
        image: A column of image paths, which become the inputs. They may lack the suffix.
        text: A column of text, which becomes the inputs.
        audio: A column of paths of audio files, which become the inputs.
        mask: A column of paths of masks, whose pixels are class numbers, to segment `image`. Like `image` and
            `audio`, it may be a path with columns in braces, such as ``masks/{id}.png``.
        image_root: What the paths of images, masks and audio are relative to; by default the folder of their table.
        size: The side of a square, or (height, width), to which images are scaled and cropped.
        channels: 3 for RGB images, 1 for grey.
        mirror_keeps_label: Whether the standard augmentation may flip images.
        sample_rate: The rate in Hz to which audio is resampled.
        duration: The seconds to which audio is cut, or padded with silence.
        label_separator: What stands between the labels that a cell of `target` lists, for a multi-label task.
        class_names: The names of the numbers from 0 in such cells or in masks: a list, or a file with one to a line.
        ignore_label: The value, or the name, of a mask's pixels that have no class; -1 if there are none.
        pattern: Makes a table of a folder's files, with the column ``file`` and one for each field of a path such
            as ``{digit}_{speaker}_{take}.wav``.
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
        target: str | list[str] | None,
        group: str | list[str] | None = None,
        val_path: str | Path | Frame | None = None,
        test_path: str | Path | Frame | None = None,
        split: str | None = None,
        test_where: str | None = None,
        unit: str | None = None,
        name: str | None = None,
        image: str | None = None,
        text: str | None = None,
        audio: str | None = None,
        mask: str | None = None,
        image_root: str | Path | None = None,
        size: int | list[int] = 224,
        channels: int = 3,
        mirror_keeps_label: bool = True,
        sample_rate: int = 16_000,
        duration: float = 5.0,
        label_separator: str | None = None,
        class_names: list[str] | str | Path | None = None,
        ignore_label: int | str = 255,
        pattern: str | None = None,
        drop_incomplete: bool = False,
        missing_values: list[str | int | float] | None = None,
        match_case: bool = False,
        decimal: str | None = None,
        encoding: str | None = None,
        worksheet: str | None = None,
        column_names: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        # A config file cannot give null for a required argument, so an empty list says the same.
        target = None if target == [] and (mask, text) != (None, None) else target
        self.image, self.text, self.audio, self.mask = image, text, audio, mask
        self.target, self.label_separator, self.class_names = target, label_separator, class_names
        super().__init__(target=target, group=group, **kwargs)
        self.image_root, self.ignore_label, self.val_path, self.test_where = (
            image_root,
            ignore_label,
            val_path,
            test_where,
        )
        self.pattern = None if pattern is None else check_pattern(pattern)
        self._check_options()
        self.modality = "text" if text is not None else "audio" if audio is not None else None
        self.sample_rate: int = whole_number("sample_rate", sample_rate, at_least=1000, at_most=384_000)
        self.duration = number("duration", duration, at_least=0.01, at_most=3600)
        if encoding is not None:
            try:
                "".encode(codecs.lookup(encoding).name)
            except LookupError:
                raise ValueError(f"`encoding` is {encoding!r}. Give a name such as 'cp1252' or 'utf-16-le'.") from None
        if column_names is not None and (isinstance(column_names, str) or len(column_names) < 2):
            raise ValueError(f"`column_names` is {column_names!r}. List the names of all columns, in their order.")
        height_and_width(size)
        self.path, self.test_path, self.split, self.unit, self.name = path, test_path, split, unit, name
        self.size, self.channels = size, channel_count(channels)
        self.mirror_keeps_label, self.drop_incomplete = mirror_keeps_label, drop_incomplete
        self.missing_values, self.match_case = missing_values, match_case
        self.decimal = None if decimal is None else one_of("decimal", decimal, (".", ","))
        self.encoding, self.worksheet, self.column_names = encoding, worksheet, column_names

    def load_unlabelled(self, path: Path) -> Split:
        """The rows of a table with the same inputs. With `image` or `audio`, also such a file or a folder of them."""
        if not self._input_columns():
            return super().load_unlabelled(path)
        if self.image is not None and (Path(path).is_dir() or Path(path).suffix.lower() in _SUFFIXES):
            return unlabelled_images(path, size=self.size, channels=self.channels)
        if self.audio is not None and (Path(path).is_dir() or Path(path).suffix.lower() in AUDIO_SUFFIXES):
            return unlabelled_audio(path, sample_rate=self.sample_rate, duration=self.duration)
        inputs, names = self._inputs(self._read_file(path, self._input_columns()))
        return Split(inputs, torch.full((len(names),), -1), names=names)

    def _default_task(self) -> str:
        if self.mask is not None:
            return "segmentation"
        if self.label_separator is not None:
            return "multilabel"
        return "causal_lm" if self.text is not None and self.target is None else "multiclass"

    def _check_options(self) -> None:
        kinds = [kind for kind in ("image", "text", "audio") if getattr(self, kind) is not None]
        has_features = bool(self.features or self.ignore or self.categorical or self.fit_on)
        only = {"image": "the images are the only inputs"}.get(kind := "".join(kinds), "that is the only input")
        lists_labels = self.label_separator is not None
        faults = {
            "Give only one of `image`, `text` and `audio`.": len(kinds) > 1,
            f"With `{kind}`, {only}. Leave out `features`, `ignore`, `categorical` and `fit_on`.": kinds
            and has_features,
            "`image_root` is set but `image` is not. Set `image` to the column of image paths.": (
                self.image_root is not None and kind not in ("image", "audio")
            ),
            "With `mask`, set `image`, set `target` to [], and leave out `task` and `rename_classes`.": (
                self.mask is not None and (self.image is None or self.target is not None or self.rename_classes)
            ),
            "`label_separator` needs some text, one `target` column, and no `task` but 'multilabel'.": lists_labels
            and (not self.label_separator or self._task != "multilabel" or len(as_list(self.target)) != 1),
            "`class_names` goes with `label_separator` or `mask`. Name other classes with `rename_classes`.": (
                self.class_names is not None and not lists_labels and self.mask is None
            ),
            "With `pattern`, set `image` or `audio` to 'file'.": self.pattern and kind not in ("image", "audio"),
        }
        for message, is_at_fault in faults.items():
            if is_at_fault:
                raise ValueError(message)

    def _read(self) -> Sheet:
        sheet = self._read_rows(self.path, self._expected_columns())
        for path in (self.val_path, self.test_path):
            if path is not None:
                needed = self._input_columns() or self._feature_columns(sheet)
                needed += [*columns_in(self._rules(), sheet), *_named_in(self.mask, self.unit, self.name)]
                sheet = sheet.followed_by(self._read_rows(path, list(sheet.columns)), needed)
        return sheet

    def _read_rows(self, path: str | Path | Frame, expected: Sequence[str]) -> Sheet:
        if self.pattern is None:
            return self._read_file(path, expected)
        if not isinstance(path, str | os.PathLike) or not (folder := local_path(path)).is_dir():
            raise FileNotFoundError(f"`pattern` reads the files of a folder, and {path!s:.200} is none. Correct it.")
        return self._with_options(read_file_names(folder, find_files(folder), self.pattern))

    def _read_file(self, path: str | Path | Frame, expected: Sequence[str]) -> Sheet:
        sheet = read_table(
            path,
            expected,
            encoding=self.encoding,
            decimal=self.decimal,
            worksheet=self.worksheet,
            column_names=self.column_names,
            lists=dict.fromkeys(as_list(self.target), self.label_separator) if self.label_separator else None,
        )
        return self._with_options(sheet)

    def _with_options(self, sheet: Sheet) -> Sheet:
        missing_values = MISSING_VALUES if self.missing_values is None else list(map(str, self.missing_values))
        return replace(sheet, missing_values=missing_values, match_case=self.match_case)

    def _input_columns(self) -> list[str]:
        """Those that hold text or name files. Empty if the inputs are features."""
        return _named_in(self.image, self.audio) if self.text is None else [self.text]

    def _other_columns(self) -> list[str]:
        named = [name for name in (self.split, self.unit, self.name) if name is not None]
        return [*named, *self._input_columns(), *_named_in(self.mask)]

    def _values(self, sheet: Sheet, task: str) -> Values | None:
        if self.label_separator is None:
            return super()._values(sheet, task)
        names = read_names(self.class_names, self.encoding)
        return read_joined(sheet, as_list(self.target)[0], self.label_separator, names)

    def _other_targets(self, sheet: Sheet, inputs: Inputs) -> tuple[Any, list[str]]:
        if self.mask is None or not isinstance(inputs, ImageFiles):
            return super()._other_targets(sheet, inputs)
        paths, names = self._paths(sheet, self.mask), read_names(self.class_names, self.encoding)
        if same := set(paths) & set(inputs.paths):
            raise ValueError(f"{min(same)} is both an image and a mask. Make `pattern` or `where` leave the masks out.")
        masks = MaskFiles(paths, inputs, names=names, ignore_label=self.ignore_label)
        return masks, masks.class_names

    def _parts(self, sheet: Sheet) -> np.ndarray:
        parts, is_first = np.array([TRAIN, TEST if self.val_path is None else VAL, TEST])[sheet.files], sheet.files == 0
        if self.split is not None:
            first = replace(sheet.select(is_first), match_case=False)
            codes, names = first.recoded(self.split, {word: word for word in _SPLITS}).filled_categories(self.split)
            parts[is_first] = np.array([_SPLITS[word] for word in names])[codes]
        if self.test_where is not None:
            parts[np.flatnonzero(is_first)[rows_where(sheet.select(is_first), self.test_where, "test_where")]] = TEST
        if self.unit is None:
            # Whoever predicts or groups by an id wants it on every side, and `_units` keeps a file on one.
            rules = (self.target, self.group, self._input_columns())
            used = [column for own in rules for column in columns_in(own, sheet)]
            others = [name for name in sheet.columns if name not in used] if self._refuses_shared_units else []
            warn_of_repeated_ids(sheet, others, parts, will_hold_out=not {VAL, TEST} <= set(np.unique(parts)))
        return parts

    def _units(self, sheet: Sheet) -> Categories | None:
        if self.unit is not None:
            return sheet.filled_categories(self.unit)
        if (column := self.image or self.audio) is not None:
            # A file that is listed twice must not be both trained and tested on.
            ids: dict[str, int] = {}
            codes = [ids.setdefault(path, len(ids)) for path in self._paths(sheet, column)]
            return Categories(np.array(codes), list(ids)) if len(ids) < len(sheet) else None
        return None

    def _row_names(self, sheet: Sheet) -> Sequence[str]:
        return super()._row_names(sheet) if self.name is None else sheet.texts(self.name)

    def _inputs(self, sheet: Sheet) -> tuple[Inputs, Sequence[str]]:
        if self.text is not None:
            return Texts(self._texts(sheet, self.text)), self._row_names(sheet)
        if (column := self.image or self.audio) is None:
            return super()._inputs(sheet)
        paths, names = self._paths(sheet, column), filled_in(sheet, self.name or column)
        check_present(paths, "images" if self.audio is None else "audio files")
        if self.audio is None:
            return ImageFiles(paths, size=self.size, channels=self.channels), names
        return AudioFiles(paths, sample_rate=self.sample_rate, duration=self.duration), names

    def _texts(self, sheet: Sheet, column: str) -> list[str]:
        texts = sheet.written(column)
        if empty := [row for row, text in enumerate(texts) if not text.strip(BLANKS)]:
            raise ValueError(
                f"{sheet.place(empty[0])}: {sheet.find(column)!r} has no text. In all, {len(empty):,} rows "
                "have none. Fill them in, or set `drop_incomplete` to leave them out of labelled data."
            )
        return texts

    def _is_complete(self, sheet: Sheet) -> np.ndarray:
        columns = self._input_columns() if self.text is not None and self.drop_incomplete else []
        filled = [[bool(text.strip(BLANKS)) for text in sheet.written(name)] for name in columns]
        return np.logical_and.reduce(np.array([super()._is_complete(sheet), *filled]))

    def _paths(self, sheet: Sheet, column: str) -> list[str]:
        own = [origin.path if origin.file_names else origin.path.parent for origin in sheet.origins]
        folders = [str(local_path(self.image_root or folder)) for folder in own]
        names = filled_in(sheet, column)
        local_path(names[0])
        files = zip(sheet.files.tolist(), names, strict=True)
        paths = [os.path.join(folders[table], file.replace("\\", "/")) for table, file in files]  # noqa: PTH118
        return with_suffixes(paths, _SUFFIXES if self.audio is None else AUDIO_SUFFIXES)


def _named_in(*options: str | None) -> list[str]:
    """The columns that these options read, each of which is a column or a path with columns in braces."""
    return [name for option in options if option is not None for name in fields_in(option) or [option]]
