"""Rows under named columns, each of which remembers the file and the line that it came from."""

import itertools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_robust._files import printable
from lightning_robust.data.tables._numbers import evident_mark, is_ambiguous, matches, to_numbers

MISSING_VALUES = ("?", "NA", "N/A", "#N/A", "NaN", "null")
BLANKS = " \t\r\n\x1a\u00a0\u2007\u2009\u200b\u202f\u3000\ufeff"

# Longer decimals could be thousands, and longer whole parts ids that a float would round.
_FRACTION = re.compile(r"-?\d{1,13}[.,]\d\d?|-?\d([.,]\d{1,14})?[eE][-+]0?\d")


def column_key(name: str) -> str:
    """What two spellings of one column's name have in common.

    >>> column_key(" Blond_Hair") == column_key("blond hair")
    True
    """
    return re.sub(r"[\s_.-]+", " ", unicodedata.normalize("NFKC", name.strip(BLANKS)).casefold())


def listing(names: Iterable[str], most: int = 100) -> str:
    """`names` as a short list that is safe to print."""
    names = list(names)
    shown = ", ".join(printable(name[:80]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


@dataclass(frozen=True)
class Origin:
    """A file, and what is known about it beyond its cells."""

    path: Path
    #: What a position in the file is called.
    position: str = "line"
    #: The decimal mark that the user stated.
    decimal: str | None = None
    #: Whether the format makes ``1.234`` a fraction, unless other cells show decimal commas.
    points_are_usual: bool = True
    #: For rows that stand for the files of a folder, their names.
    file_names: Sequence[str] | None = None


class Categories(NamedTuple):
    """An index into `names` per row, or -1 where the cell is missing."""

    codes: np.ndarray
    names: list[str]


@dataclass(frozen=True, eq=False)
class Sheet:
    """The rows of one or more files. Cells stay as they were written until somebody asks what they mean.

    Attributes:
        columns: Text, or numbers if the file stored them as such.
        origins: The files.
        files: Each row's index into `origins`.
        lines: Each row's position in its file.
        flags: Columns that mean yes where they are positive.
        missing_values: Texts that stand for an empty cell, in any letter case.
        match_case: Whether values that differ only in letter case are different.
        clashes: For each column whose name the header gives to other cells too, the error that reading it raises.
    """

    columns: Mapping[str, Any]
    origins: tuple[Origin, ...]
    files: np.ndarray
    lines: np.ndarray
    flags: frozenset[str] = frozenset()
    missing_values: Sequence[str] = MISSING_VALUES
    match_case: bool = False
    clashes: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_file(cls, origin: Origin, named: Iterable[tuple[str, Any]], lines: Any) -> "Sheet":
        """The sheet of these names and their cells. A name may repeat, with equal cells or if it is never read."""
        columns, clashes = {}, {}
        spellings: dict[str, str] = {}
        for name, cells in named:
            first = spellings.setdefault(column_key(name), name)
            if first not in columns:
                columns[first] = cells
            elif not cells.equals(columns[first]):
                clashes[first] = (
                    f"The header of {origin.path} has both {first!r} and {name!r}, which count as one name, and their "
                    "cells differ. Rename one of them, or list the name in `ignore` if you need neither."
                )
        return cls(columns, (origin,), np.zeros(len(lines), np.int8), np.asarray(lines, np.int64), clashes=clashes)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def path(self) -> Path:
        return self.origins[0].path

    def place(self, row: Any) -> str:
        """Where a row is, for a message."""
        origin, line = self.origins[self.files[row]], self.lines[row]
        if origin.file_names is not None:
            return printable(str(origin.path / origin.file_names[line]))
        return f"{origin.path}, {origin.position} {line}"

    def has(self, name: str) -> bool:
        return column_key(name) in self._names

    def find(self, name: str) -> str:
        """The column's name as the file spells it."""
        if not self.has(name):
            raise ValueError(f"{self.path} has no column {name!r}. Its columns are: {listing(self.columns)}.")
        return self._names[column_key(name)]

    def select(self, rows: np.ndarray) -> "Sheet":
        """The rows where the mask `rows` is true."""
        if rows.all():
            return self
        mask = pa.array(rows)
        columns = {name: cells.filter(mask) for name, cells in self.columns.items()}
        return replace(self, columns=columns, files=self.files[rows], lines=self.lines[rows])

    def first_rows(self, name: str, count: int) -> "Sheet":
        """The start of one column."""
        columns = {name: self._cells(name)[:count]}
        return replace(self, columns=columns, files=self.files[:count], lines=self.lines[:count])

    def followed_by(self, other: "Sheet", required: Iterable[str]) -> "Sheet":
        """The rows of both. `other` must have the `required` columns, and is empty in the rest that it lacks."""
        for name in required:
            other.find(self.find(name))
        columns = {}
        for name, cells in self.columns.items():
            parts = [cells, other.columns[other.find(name)] if other.has(name) else pa.nulls(len(other), cells.type)]
            kind = cells.type if cells.type == parts[1].type else pa.large_string()
            columns[name] = pa.concat_arrays([_joined(part.cast(kind)) for part in parts])
        return replace(
            self,
            columns=columns,
            origins=self.origins + other.origins,
            files=np.concatenate([self.files, other.files + len(self.origins)]),
            lines=np.concatenate([self.lines, other.lines]),
            clashes={**{self.find(name): why for name, why in other.clashes.items() if self.has(name)}, **self.clashes},
        )

    def with_column(self, name: str, cells: Any) -> "Sheet":
        return replace(self, columns={**self.columns, self.find(name) if self.has(name) else name: cells})

    def recoded(self, name: str, meanings: Mapping[str, str | None], *, into: str | None = None) -> "Sheet":
        """Replace a column's values by their `meanings`, whose order becomes the categories' order.

        None means missing. A missing cell has the value ``""``. A value that is not listed is an error.
        """
        codes, values = self.categories(name)
        order = list(dict.fromkeys(meaning for meaning in meanings.values() if meaning is not None))
        known = {self.value_key(value): meaning for value, meaning in {"": None, **meanings}.items()}
        indices = []
        for code, value in enumerate([*values, ""]):
            if self.value_key(value) not in known:
                raise ValueError(
                    f"{self.place((codes == code).argmax())}: {self.find(name)!r} is {value!r}. Correct it to one "
                    f"of: {listing(filter(None, meanings))}."
                )
            meaning = known[self.value_key(value)]
            indices.append(len(order) if meaning is None else order.index(meaning))
        cells = pa.DictionaryArray.from_arrays(np.array(indices, np.int8)[codes], [*order, ""], ordered=True)
        return self.with_column(into or name, cells)

    def distinct(self, name: str) -> tuple[np.ndarray, pa.Array]:
        """A column as an index per row into its trimmed texts. The text of a missing cell is empty."""
        cells = _joined(self._cells(name))
        if not pa.types.is_dictionary(cells.type):
            cells = cells.cast(pa.large_string()).fill_null("").dictionary_encode()
        texts = pc.utf8_trim(cells.dictionary, BLANKS)
        markers = pa.array([value.strip().lower() for value in self.missing_values], texts.type)
        return cells.indices.to_numpy(), pc.if_else(pc.is_in(pc.utf8_lower(texts), markers), "", texts)

    def texts(self, name: str) -> list[str]:
        """A column that has no missing cell, as text."""
        codes, texts = self.distinct(name)
        self.require_filled(name, _is_empty(texts)[codes])
        return texts.take(codes).to_pylist()

    def written(self, name: str) -> list[str]:
        """A column's text as it stands, in which ``NA`` is no missing value."""
        return _joined(self._cells(name)).cast(pa.large_string()).fill_null("").to_pylist()

    def is_empty(self, name: str) -> bool:
        # The first rows nearly always settle it, at a fraction of the cost.
        start = self.first_rows(name, 100)
        return all(_is_empty(texts)[codes].all() for codes, texts in (part.distinct(name) for part in (start, self)))

    def require_filled(self, name: str, is_missing: np.ndarray) -> None:
        if is_missing.any():
            raise ValueError(f"{self.place(is_missing.argmax())}: {self.find(name)!r} has no value. Fill it in.")

    def cell(self, name: str, row: Any) -> str:
        value = self.columns[self.find(name)][int(row)].as_py()
        return "" if value is None else str(value).strip(BLANKS)[:80]

    def value_key(self, text: str) -> str:
        """What two spellings of one value have in common, such as ``1`` and ``1.0``, or ``Male`` and ``male.``."""
        text = " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").split())
        if _FRACTION.fullmatch(text):
            return f"{float(text.replace(',', '.')) + 0:.15g}"
        text = text[:-1] if text[-1:] == "." and text[-2:-1].isalpha() else text
        return text if self.match_case else text.casefold()

    def categories(self, name: str) -> Categories:
        """A column's values in natural order, each under its most common spelling."""
        codes, texts = self.distinct(name)
        spellings = texts.to_pylist()
        keys = [self.value_key(text) for text in spellings]
        counts: Counter[tuple[str, str]] = Counter()
        for key, text, count in zip(keys, spellings, np.bincount(codes, minlength=len(keys)).tolist(), strict=True):
            if text and count:
                counts[key, text] += count
        names = dict(sorted(counts, key=lambda pair: (counts[pair], pair)))
        is_ordered = pa.types.is_dictionary(self.columns[self.find(name)].type)
        order = [key for key in keys if key in names] if is_ordered else sorted(names, key=natural_order)
        index = {key: position for position, key in enumerate(order)}
        shown = [key if re.fullmatch(r"-?\d+", key) else " ".join(names[key].split()) for key in order]
        return Categories(np.array([index.get(key, -1) for key in keys], np.int64)[codes], shown)

    def labels(self, name: str) -> Categories:
        """Like `categories`, but ``-999.0`` too is missing if ``-999`` is."""
        codes, names = self.categories(name)
        markers = {self.value_key(value) for value in self.missing_values if re.fullmatch(r"[-\d.]+", value)}
        is_kept = np.array([self.value_key(value) not in markers for value in names], bool)
        new_codes = np.append(np.where(is_kept, is_kept.cumsum() - 1, -1), -1)
        return Categories(new_codes[codes], list(itertools.compress(names, is_kept)))

    def filled_categories(self, name: str) -> Categories:
        found = self.categories(name)
        self.require_filled(name, found.codes < 0)
        return found

    def numbers(self, name: str, remedy: str = "Correct it.") -> np.ndarray:
        """A column as float64, with NaN where a cell is missing."""
        values, unreadable = self.numbers_where_possible(name)
        if unreadable.any():
            row = unreadable.argmax()
            raise ValueError(
                f"{self.place(row)}: {self.find(name)!r} is {self.cell(name, row)!r}, which is not a finite number"
                f"{' written like the others' if np.isfinite(values).any() else ''}. {remedy}"
            )
        return values

    def numbers_where_possible(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column as float64, and a mask of the cells that are neither numbers nor missing."""
        cells = self._cells(name)
        markers = to_numbers(pa.array(self.missing_values, pa.string()), ".")
        if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
            values = _joined(cells).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            return np.where(np.isin(values, markers) | np.isinf(values), np.nan, values), np.isinf(values)
        codes, texts = self.distinct(name)
        values = np.empty(len(self))
        for file in range(len(self.origins)):
            rows = self.files == file
            values[rows] = to_numbers(texts, self._decimal_mark(name, file, codes, texts))[codes[rows]]
        return np.where(np.isin(values, markers), np.nan, values), np.isnan(values) & ~_is_empty(texts)[codes]

    def _cells(self, name: str) -> Any:
        if (name := self.find(name)) in self.clashes:
            raise ValueError(self.clashes[name])
        return self.columns[name]

    @cached_property
    def _names(self) -> dict[str, str]:
        return {column_key(name): name for name in self.columns}

    @cached_property
    def _marks_by_file(self) -> list[set[str]]:
        marks: list[set[str]] = [set() for _ in self.origins]
        for name in self.columns.keys() - self.clashes.keys():
            codes, texts = self.distinct(name)
            for file, found in enumerate(marks):
                found.update(evident_mark(self._written_in(file, codes, texts)) or "")
        return marks

    def _written_in(self, file: int, codes: np.ndarray, texts: pa.Array) -> pa.Array:
        return texts.filter(np.bincount(codes[self.files == file], minlength=len(texts)) > 0)

    def _decimal_mark(self, name: str, file: int, codes: np.ndarray, texts: pa.Array) -> str:
        """The stated mark, else the one that the column shows, else the one that the rest of its file shows."""
        origin, written = self.origins[file], self._written_in(file, codes, texts)
        mark = origin.decimal or evident_mark(written)
        if mark or not is_ambiguous(written).any():
            return mark or "."
        if len(marks := self._marks_by_file[file]) == 1:
            if marks == {","} and origin.points_are_usual and matches(written, r"\.").any():
                warnings.warn(
                    f"In {origin.path}, the points in {self.find(name)!r} are read as marks between thousands, because "
                    "other columns seem to have decimal commas. Set `decimal` to '.' or ',' to settle it.",
                    stacklevel=2,
                )
            return next(iter(marks))
        if origin.points_are_usual and not pc.any(pc.match_substring(written, ",")).as_py():
            return "."
        row = (is_ambiguous(texts)[codes] & (self.files == file)).argmax()
        raise ValueError(
            f"{self.place(row)}: {self.find(name)!r} is {self.cell(name, row)!r}, and nothing in the file shows "
            "whether that mark sets off decimals or thousands. Set `decimal` to '.' or ','."
        )


def _joined(cells: Any) -> pa.Array:
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def _is_empty(texts: pa.Array) -> np.ndarray:
    return pc.equal(texts, "").to_numpy(zero_copy_only=False)


def natural_order(key: str) -> tuple[Any, ...]:
    """Numbers by value, then text, in which ``3-9`` comes before ``10-19``."""
    if re.fullmatch(r"-?\d+(\.\d+)?", key):
        return 0, float(key), key
    return 1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), key
