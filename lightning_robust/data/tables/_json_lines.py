"""Tables stored as one JSON object to a line."""

import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_robust.data.tables._sheet import BLANKS, Origin, Sheet, column_key, listing
from lightning_robust.data.tables._text import check_length, collect, opened


def read_json_lines(path: Path, encoding: str | None, lists: Mapping[str, str]) -> Sheet:
    """The columns are the keys of all lines. A key that a line lacks is an empty cell."""
    check_length(path, 1)
    is_nested: dict[str, bool] = {}
    for _, row in _objects(path, encoding, lists):
        for key, value in row.items():
            is_nested[key] = is_nested.get(key, False) or isinstance(value, list | dict)
    names = [key for key in is_nested if not is_nested[key]]
    if nested := [key for key in is_nested if is_nested[key]]:
        warnings.warn(f"Left out what is neither text nor numbers in {path}: {listing(nested)}.", stacklevel=2)
    records = ((line, [_text(row.get(name)) for name in names]) for line, row in _objects(path, encoding, lists))
    return collect(Origin(path, decimal="."), names, records)


def _objects(path: Path, encoding: str | None, lists: Mapping[str, str]) -> Iterator[tuple[int, dict[str, Any]]]:
    # Not pyarrow's reader, which names no line and refuses a column that mixes 1 with "?".
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
    with opened(path, encoding) as file:
        for line, text in enumerate(file, 1):
            if not (text := text.strip(BLANKS)):
                continue
            try:
                row = decoder.decode(text)
            except (json.JSONDecodeError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise ValueError(
                    f"{path}, line {line} is not one whole JSON object: {text[:80]!r}. Write each row as "
                    '{"name": value, ...} on a line of its own.'
                )
            for key, value in row.items():
                is_flat = isinstance(value, list) and all(isinstance(item, str) for item in value)
                if is_flat and column_key(key) in lists:
                    row[key] = lists[column_key(key)].join(value)
            yield line, row


def _text(value: str | bool | None) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    # Text that was cut short may end in half of an emoji.
    return (value or "").encode(errors="backslashreplace").decode()
