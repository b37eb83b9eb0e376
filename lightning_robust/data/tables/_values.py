"""Targets that are not one class per row: amounts, and labels of which a row may have several."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_robust.data._local_files import local_path
from lightning_robust.data.tables._rules import MAX_LABELS, is_plain_column, read_labels
from lightning_robust.data.tables._sheet import BLANKS, Sheet, listing, natural_order
from lightning_robust.data.tables._text import check_file, check_size, opened
from lightning_robust.data.tables._warnings import warn_of_placeholders

#: A float32 column per target, with NaN where a cell is missing, and the columns' names.
Values = tuple[np.ndarray, list[str]]

_YES, _NO = {"1", "yes", "y", "true", "t"}, {"0", "no", "n", "false", "f"}


def read_amounts(sheet: Sheet, names: Sequence[str]) -> Values:
    names, columns = list(map(sheet.find, names)), []
    for name in names:
        columns.append(values := sheet.numbers(name, "Correct it, or leave out `task` if the column holds classes."))
        warn_of_placeholders(sheet, name, values)
        if (is_huge := np.abs(values) > np.finfo(np.float32).max).any():
            raise ValueError(f"{sheet.place(is_huge.argmax())}: {name!r} is too large for float32. Rescale it.")
    return np.stack(columns, 1).astype(np.float32), names


def read_flags(sheet: Sheet, rules: Sequence[str]) -> Values:
    """A label per rule, which is a yes-or-no column or a condition."""
    columns, labels = [], []
    for rule in rules:
        if is_plain_column(sheet, rule):
            codes, names = sheet.labels(rule)
            keys = [name.casefold() for name in names]
            is_binary, label = set(keys) <= _YES | _NO or set(keys) == {"-1", "1"}, sheet.find(rule)
            meanings = [key in _YES for key in keys]
        else:
            codes, names = read_labels(sheet, rule, "class")[0]
            is_binary, label, meanings = len(names) == 2, names[-1], [False, True]
        if not is_binary:
            raise ValueError(
                f"In {sheet.path}, {rule!r} has the values {listing(names, 8)}, and a label must be yes or no. Write "
                f"a condition such as '{label} == {names[-1][:40]}', or set `label_separator` if a cell lists labels."
            )
        columns.append(np.array([*meanings, np.nan], np.float32)[codes])
        labels.append(label)
    return np.stack(columns, 1), labels


def read_joined(sheet: Sheet, column: str, separator: str, names: Sequence[str] | None) -> Values:
    """Labels listed in one cell, by name or by their place in `names`. An empty cell has none."""
    codes, texts = sheet.distinct(column)
    listed = [[label for part in text.split(separator) if (label := part.strip(BLANKS))] for text in texts.to_pylist()]
    spellings = {sheet.value_key(label): label for labels in reversed(listed) for label in labels}
    if names is None:
        names = [spellings[key] for key in sorted(spellings, key=natural_order)]
        _check_labels(sheet, column, separator, names)
    places = {str(place): place for place in range(len(names))}
    by_name = {sheet.value_key(name): place for place, name in enumerate(names)}
    places = by_name if spellings.keys() <= by_name.keys() else places | by_name
    check_size(sheet.path, rows=len(sheet), columns=len(names))
    table = np.zeros((len(listed), len(names)), np.float32)
    for code, labels in enumerate(listed):
        for label in labels:
            if sheet.value_key(label) not in places:
                raise ValueError(
                    f"{sheet.place((codes == code).argmax())}: {label[:80]!r} is neither one of the `class_names` nor "
                    f"a number from 0 to {len(names) - 1}. Correct it, or check `label_separator`."
                )
            table[code, places[sheet.value_key(label)]] = 1
    values = table[codes]
    is_marked = [bool(text.strip(BLANKS)) for text in sheet.written(column)] & ~values.any(1)
    if (is_empty := ~values.any(1) & ~is_marked).any():
        warnings.warn(
            f"{sheet.place(is_empty.argmax())}: {column!r} is empty, in {is_empty.sum():,} rows in all. They count as "
            "having none of the labels. If they were never labelled, write NA there and set `drop_incomplete`.",
            stacklevel=2,
        )
    values[is_marked] = np.nan
    return values, list(names)


def read_names(names: str | Path | Sequence[str] | None, encoding: str | None) -> list[str] | None:
    """The `class_names` option: a list, or a text file with a name on each line."""
    if names is None:
        return None
    if isinstance(names, str | Path):
        check_file(path := local_path(names))
        with opened(path, encoding) as file:
            names = file.read().rstrip(BLANKS).split("\n")
    names = [str(name).strip(BLANKS) for name in names]
    if "" in names or len(set(names)) < len(names) or not 0 < len(names) <= MAX_LABELS["class"]:
        raise ValueError(
            f"`class_names` has an empty or a repeated name: {listing(names, 30)}. Give one name for each number "
            "from 0, in a list or on the lines of a file."
        )
    return names


def _check_labels(sheet: Sheet, column: str, separator: str, names: Sequence[str]) -> None:
    if not names:
        raise ValueError(f"{column!r} of {sheet.path} is empty. Choose another `target`.")
    # With the wrong separator, every combination would pass for a label of its own.
    for mark in ",;| ":
        parts = ([part.strip() for part in name.split(mark)] for name in names if mark in name)
        if joined := next((own for own in parts if set(own) <= set(names)), None):
            raise ValueError(
                f"In {sheet.path}, {mark.join(joined)[:80]!r} of {column!r} looks like several labels, but "
                f"`label_separator` is {separator!r}. Set it to {mark!r}, or list the labels in `class_names`."
            )
