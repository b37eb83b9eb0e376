"""Warnings about columns that can be read, but may not mean what they are read as. None changes a value."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from lightning_robust.data.tables._numbers import matches
from lightning_robust.data.tables._sheet import Sheet, column_key, listing

_NINES = re.compile(r"-?9+(\.9+)?")
_AMOUNT = r"^[<>≤≥~]?\s*[-+−]?[.,]?\d[\d.,]*\s*[\pL°/²³]*$"
_PERSON = "patient|subject|person|participant|respondent|user|customer|client|speaker|student|employee|household"
_PERSON_COLUMN = re.compile(rf"({_PERSON}) ?(id|no|nr|nbr|num|number|code|key|name)?|mrn")
_ID_COLUMN = re.compile(r"(.* )?(id|uuid|guid|identifier)|pid|uid|index|unnamed: 0")


def warn_of_merged_values(sheet: Sheet, name: str) -> None:
    """Name the spellings that count as one value, unless they can hardly differ, like ``1`` and ``1.0``."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    for text in sheet.distinct(name)[1].to_pylist():
        text = " ".join(unicodedata.normalize("NFC", text).split())
        plain = re.sub(r"^(-?\d+)\.0+$", r"\1", text.replace(",", ".").replace("−", "-"))
        spellings[sheet.value_key(text)].setdefault("0" if plain == "-0" else plain, text)
    if merged := [" = ".join(sorted(same.values())) for same in spellings.values() if len(same) > 1]:
        warnings.warn(
            f"In {sheet.path}, these spellings of {name!r} count as one: {listing(merged, 5)}. If they differ, set "
            "`match_case` to keep letter case apart, or put a letter before codes that look like numbers.",
            stacklevel=2,
        )


def warn_of_placeholders(sheet: Sheet, name: str, values: np.ndarray) -> None:
    """Name a number such as -999 that lies far from all others."""
    known = values[~np.isnan(values)]
    for extreme in {known.min(), known.max()} if len(known) else ():
        if not _NINES.fullmatch(written := f"{extreme:.15g}") or not len(rest := known[known != extreme]):
            continue
        gap, spread = np.abs(rest - extreme).min(), np.ptp(rest)
        if 0 < 2 * spread < gap or (extreme < 0 <= rest.min()):
            rows = values == extreme
            warnings.warn(
                f"{sheet.place(rows.argmax())}: {name!r} is {written}, in {rows.sum():,} rows in all, and otherwise "
                f"lies between {rest.min():g} and {rest.max():g}. It is read as an amount. If it stands for an empty "
                "cell, add it to `missing_values`.",
                stacklevel=2,
            )


def warn_of_codes(sheet: Sheet, name: str) -> None:
    """For a column that is read as amounts: say if it is written like postcodes."""
    # Codes show in the first rows, and measurements are spared a second pass.
    start = sheet.first_rows(name, 1000)
    codes, texts = start.distinct(name)
    if (padded := matches(texts, r"^0\d{2,}$")[codes]).any():
        warnings.warn(
            f"{sheet.place(padded.argmax())}: {name!r} is {sheet.cell(name, padded.argmax())!r}, with a leading zero "
            "like a code, but is read as an amount. If it holds codes, list it in `categorical` or `ignore`.",
            stacklevel=2,
        )


def warn_of_amounts(sheet: Sheet, name: str, is_text: np.ndarray) -> None:
    """For a column that is read as categories: say if most of them are numbers, with or without a unit."""
    codes, texts = sheet.distinct(name)
    count = matches(texts, _AMOUNT).sum()
    if count > max(10, len(texts) / 2):
        row = (is_text & (codes == np.bincount(codes[is_text]).argmax())).argmax()
        warnings.warn(
            f"In {sheet.path}, {name!r} looks like {count:,} different amounts, but each becomes a category because of "
            f"texts such as {sheet.cell(name, row)!r} ({sheet.place(row)}). Add those to `missing_values` if they "
            "stand for empty cells, or write plain numbers. If it holds codes, list the column in `categorical`.",
            stacklevel=2,
        )


def warn_of_id_features(sheet: Sheet, features: Iterable[str]) -> None:
    """Name a feature that numbers the rows, which gives the label away in a table that is sorted by it."""
    for name in features:
        if _is_id(name) and len(sheet.distinct(name)[1]) > max(20, 0.9 * len(sheet)):
            warnings.warn(
                f"In {sheet.path}, {name!r} looks like an id, but is a feature. If the rows were numbered class by "
                "class, it gives the label away. List it in `ignore`, or set `name` to it.",
                stacklevel=2,
            )


def warn_of_repeated_ids(sheet: Sheet, columns: Iterable[str], parts: np.ndarray, *, will_hold_out: bool) -> None:
    """Name a column that seems to identify people, if one's rows are or may come to be in different `parts`."""
    for name in columns:
        if not _is_id(name) or name in sheet.clashes:
            continue
        codes, texts = sheet.distinct(name)
        is_filled = matches(texts, ".")[codes]
        rows, ids = is_filled.sum(), len(np.unique(codes[is_filled]))
        # A few values with many rows each, as of a `store_id`, are categories.
        is_many = ids > 2 if _PERSON_COLUMN.fullmatch(_words(name)) else ids >= max(20, rows / 100)
        sides = rows if will_hold_out else len(np.unique(3 * codes[is_filled].astype(np.int64) + parts[is_filled]))
        if is_many and sides > ids:
            warnings.warn(
                f"In {sheet.path}, {name!r} looks like an id, and has {ids:,} values in {rows:,} rows. Rows with the "
                "same id can be both trained and tested on, which inflates the scores. If it identifies a person or "
                f"the like, set `unit={name!r}`.",
                stacklevel=2,
            )


def _is_id(name: str) -> bool:
    return bool(_PERSON_COLUMN.fullmatch(_words(name)) or _ID_COLUMN.fullmatch(_words(name)))


def _words(name: str) -> str:
    return column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
