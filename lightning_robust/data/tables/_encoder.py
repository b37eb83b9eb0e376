"""From the columns of a table to a vector per row, with statistics of the training rows only."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust._splits import Fingerprints, value_fingerprints
from lightning_robust.data.tables._numbers import matches
from lightning_robust.data.tables._sheet import Categories, Sheet
from lightning_robust.data.tables._warnings import (
    warn_of_amounts,
    warn_of_codes,
    warn_of_merged_values,
    warn_of_placeholders,
)

FORMAT_VERSION = 1
MAX_CATEGORIES = 1_000
# A mean and a deviation are enough to solve for two values.
_FEWEST_OWNERS = 3

_NUMBER_WITH_SIGN = r"^(\([^a-zA-Z]*\d[^a-zA-Z]*\)|[^a-zA-Z]*(\d\s*[%$€£¥]|[$€£¥]\s*-?\d)[^a-zA-Z]*)$"
_DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})([ T].*)?$"
_NOT_A_NUMBER = (
    "Correct it, add it to `missing_values` if it stands for an empty cell, or list the column in `categorical` "
    "or `ignore`."
)

#: How one column is encoded, in plain values: its name, and either `categories` or `mean`, `scale` and `has_gaps`.
#: After private training a category may be None, and a column of numbers `withheld`.
Encoding = dict[str, Any]


class EncodedRows:
    """Rows that index like a float tensor ``(N, features)``, once `encode` has been called.

    Categories stay indices until a batch needs them one-hot.

    Args:
        sheet: The rows.
        are_new: Whether these are rows to predict, of which every gap and unseen value is worth a warning.
    """

    def __init__(self, sheet: Sheet, *, are_new: bool = False) -> None:
        self.sheet, self.are_new = sheet, are_new
        self._read: dict[tuple[str, bool], Any] = {}
        self._width: int | None = None
        self.encodings: list[Encoding] | None = None

    def __len__(self) -> int:
        return len(self.sheet)

    def __getitem__(self, rows: Any, /) -> Tensor:
        if self._width is None:
            raise ValueError(
                f"The encoders for {self.sheet.path} are not fitted. Use the source through a DataModule, restore "
                "a checkpoint that was trained on it, or call `source.fit(train)`."
            )
        numbers, hot = self._numbers[rows], self._hot[rows]
        # The extra last position takes the values that have no category.
        vectors = numbers.new_zeros(*numbers.shape[:-1], self._width + 1).scatter_(-1, hot.long(), 1.0)
        vectors[..., : numbers.shape[-1]] = numbers
        return vectors[..., :-1].contiguous()

    def fingerprints(self, rows: Tensor) -> Fingerprints:
        """Of the encoded values, which do not depend on the file's format, spellings or other columns."""
        return value_fingerprints(self.__getitem__, rows)

    def is_numeric(self, name: str) -> bool:
        """Whether a column that the user said nothing about holds numbers. Refuses one that fits neither kind."""
        sheet = self.sheet
        values, unreadable = sheet.numbers_where_possible(name)
        if not unreadable.any():
            self._read[name, True] = values
            warn_of_codes(sheet, name)
            return True
        if np.isfinite(values).sum() >= unreadable.sum():
            sheet.numbers(name, _NOT_A_NUMBER)
        codes, texts = sheet.distinct(name)
        for pattern, what in ((_NUMBER_WITH_SIGN, "numbers with signs around them"), (_DATE, "dates")):
            fits = matches(texts, pattern)[codes]
            if 2 * fits.sum() > unreadable.sum():
                raise ValueError(
                    f"{sheet.place(fits.argmax())}: {name!r} holds {what}, such as {sheet.cell(name, fits.argmax())!r}."
                    " Turn them into plain numbers, or list the column in `categorical` or `ignore`."
                )
        count = len(self._column(name, numeric=False).names)
        if count > max(20, 0.9 * unreadable.sum()):
            raise ValueError(
                f"In {sheet.path}, {name!r} has {count:,} different texts in {len(sheet):,} rows, like a name or an "
                "id. List it in `ignore`, or in `categorical` if it is a feature."
            )
        warn_of_amounts(sheet, name, unreadable)
        return False

    def fit(self, numeric: Sequence[str], categorical: Sequence[str], rows: np.ndarray) -> list[Encoding]:
        """The encodings of these columns, from `rows` alone."""
        encodings: list[Encoding] = []
        for name in numeric:
            values = self._column(name, numeric=True)[rows]
            known = values[~np.isnan(values)]
            mean = float(known.mean()) if len(known) else 0.0
            # Rounding gives a constant column a tiny deviation, by which other values must not be divided.
            scale = float(known.std()) if len(known) and known.min() < known.max() else 1.0
            encodings.append({"name": name, "mean": mean, "scale": scale, "has_gaps": len(known) < len(values)})
        for name in categorical:
            codes, names = self._column(name, numeric=False)
            keys = [*map(self.sheet.value_key, names), ""]
            encodings.append({"name": name, "categories": [keys[code] for code in np.unique(codes[rows])]})
        return encodings

    def without_rare_values(
        self, encodings: Sequence[Encoding], rows: np.ndarray, owners: np.ndarray
    ) -> list[Encoding]:
        """`encodings` of `rows`, of the same width, less whatever spells out a value of one or two `owners`."""
        kept = []
        for encoding in encodings:
            name = encoding["name"]
            if "categories" in encoding:
                counts = _owners_of_values(self._column(name, numeric=False).codes[rows], owners)[1]
                pairs = zip(encoding["categories"], counts, strict=True)
                kept.append(encoding | {"categories": [key if n >= _FEWEST_OWNERS else None for key, n in pairs]})
                continue
            values = self._column(name, numeric=True)[rows]
            values, known = values[~np.isnan(values)], owners[~np.isnan(values)]
            distinct, counts = _owners_of_values(values, known)
            usual = float(distinct[counts.argmax()]) if counts.max(initial=0) >= _FEWEST_OWNERS else 0.0
            # Beside one usual value, the statistics give away the few others. Those of a flag are only a count.
            is_telling = 0 < len(np.unique(known[values != usual])) < _FEWEST_OWNERS and not {*distinct} <= {0, 1}
            kept.append(encoding | {"mean": usual, "scale": 1.0, "withheld": True} if is_telling else encoding)
        return kept

    def encode(self, encodings: Sequence[Encoding]) -> None:
        """Standardised numbers come first, each followed by its mark for gaps if it has one; then the categories."""
        numbers = [part for encoding in encodings if "mean" in encoding for part in self._standardised(encoding)]
        categorical = [encoding for encoding in encodings if "categories" in encoding]
        starts = list(itertools.accumulate((len(one["categories"]) for one in categorical), initial=len(numbers)))
        hot = np.empty((len(self), len(categorical)), np.int32)
        for index, encoding in enumerate(categorical):
            positions = self._positions(encoding)
            hot[:, index] = np.where(positions < 0, starts[-1], starts[index] + positions)
        self._numbers = torch.from_numpy(np.stack(numbers, 1)) if numbers else torch.empty(len(self), 0)
        self._hot, self._width, self.encodings = torch.from_numpy(hot), starts[-1], list(encodings)

    def decode(self, encodings: Sequence[Encoding], vectors: np.ndarray) -> dict[str, np.ndarray]:
        """The columns that `vectors` stand for: numbers in the table's units, and categories as it spells them."""
        columns, parts = {}, iter(vectors.T)
        for encoding in (one for one in encodings if "mean" in one):
            values = _unstandardised(next(parts), encoding["mean"], encoding["scale"])
            columns[encoding["name"]] = np.where(next(parts) > 0, np.nan, values) if encoding["has_gaps"] else values
        for encoding in (one for one in encodings if "categories" in one):
            spellings = {self.sheet.value_key(text): text for text in self._column(encoding["name"], numeric=False)[1]}
            values = np.full(len(vectors), "(not seen in training)", object)
            for key in encoding["categories"]:
                values[next(parts) > 0] = spellings.get(key, key)
            columns[encoding["name"]] = values
        return {encoding["name"]: columns[encoding["name"]] for encoding in encodings}

    def _column(self, name: str, *, numeric: bool) -> Any:
        if (name, numeric) not in self._read:
            self._read[name, numeric] = self.sheet.numbers(name, _NOT_A_NUMBER) if numeric else self._categories(name)
        return self._read[name, numeric]

    def _categories(self, name: str) -> Categories:
        count = len(self.sheet.distinct(name)[1])
        if count <= 4 * MAX_CATEGORIES:
            found = self.sheet.categories(name)
            count = len(found.names)
            if count <= MAX_CATEGORIES:
                warn_of_merged_values(self.sheet, name)
                return found
        raise ValueError(
            f"In {self.sheet.path}, {name!r} has {count:,} different values, and the limit for a categorical feature "
            f"is {MAX_CATEGORIES:,}. List it in `ignore`, or merge its rare values."
        )

    def _standardised(self, encoding: Encoding) -> list[np.ndarray]:
        values = self._column(encoding["name"], numeric=True)
        warn_of_placeholders(self.sheet, encoding["name"], values)
        gaps = np.isnan(values)
        if not encoding["has_gaps"]:
            self._report(
                encoding["name"], gaps, "is missing, which it never was in training. The training mean is used"
            )
        scores = np.where(gaps, 0, (values - encoding["mean"]) / encoding["scale"]).astype(np.float32)
        return [scores, gaps.astype(np.float32)] if encoding["has_gaps"] else [scores]

    def _positions(self, encoding: Encoding) -> np.ndarray:
        codes, names = self._column(encoding["name"], numeric=False)
        known = {key: position for position, key in enumerate(encoding["categories"])}
        positions = np.array([known.get(key, -1) for key in [*map(self.sheet.value_key, names), ""]])[codes]
        cause = "not seen in training" + ", or too rare there for a private model to keep" * (None in known)
        self._report(encoding["name"], positions < 0, f"has a value {cause}. It counts as no category")
        return positions

    def _report(self, name: str, rows: np.ndarray, what: str) -> None:
        # Holding rows out always leaves a rare value or two unseen; more than that points to a fault in the file.
        if rows.sum() > (0 if self.are_new else len(rows) // 1000):
            first = rows.argmax()
            warnings.warn(
                f"In {rows.sum():,} of {len(rows):,} rows, {name!r} {what}. The first is "
                f"{self.sheet.cell(name, first)!r} in {self.sheet.place(first)}.",
                stacklevel=2,
            )


def _owners_of_values(values: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct `values` in order, and how many different `owners` have each."""
    distinct, codes = np.unique(values, return_inverse=True)
    pairs = np.unique(owners * len(distinct) + codes)
    return distinct, np.bincount(pairs % max(1, len(distinct)), minlength=len(distinct))


def _unstandardised(scores: np.ndarray, mean: float, scale: float) -> np.ndarray:
    """Rounded to the digits that survive in float32, so that an age of 60 does not come back as 59.999999."""
    shifts = scores.astype(float) * scale
    error = np.abs(shifts) * 2.0**-23 + (abs(mean) + scale) * 1e-14
    factor = 10.0 ** np.floor(-np.log10(error))
    return np.round((mean + shifts) * factor) / factor + 0.0


def feature_names(encodings: Sequence[Encoding]) -> list[str]:
    """What each position of an encoded row stands for."""
    names = []
    for encoding in encodings:
        name = encoding["name"]
        if "categories" in encoding:
            special = {"": f"{name} is missing", None: f"{name} (withheld)"}
            names += [special.get(key, f"{name} = {key}") for key in encoding["categories"]]
        else:
            names += [name, f"{name} is missing"] if encoding["has_gaps"] else [name]
    return names
