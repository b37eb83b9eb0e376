"""JSON lists of prompts whose answers may come in several styles, as RM-Bench's do."""

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from lightning_robust.data.tables._json_lines import _text
from lightning_robust.data.tables._sheet import Origin, Sheet
from lightning_robust.data.tables._text import check_file, collect, opened


def read_styled_pairs(path: Path, chosen: str, rejected: str, encoding: str | None) -> Sheet:
    """A row per pair of styles. A folder's files follow each other in the order of their names."""
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files:
        raise FileNotFoundError(f"{path} has no .json file. Give the path of a table, or of RM-Bench's folder.")
    rows = [
        {"file": file.stem, **row}
        for file in files
        for number, entry in enumerate(_entries(file, encoding), 1)
        for row in _pairs(entry, chosen, rejected, f"{file}, entry {number}")
    ]
    names = list({key: None for row in rows for key, value in row.items() if not isinstance(value, list | dict)})
    cells = ([_text(row[name]) if isinstance(row.get(name), str | bool) else "" for name in names] for row in rows)
    return collect(Origin(path, "pair", decimal="."), names, enumerate(cells, 1))


def _entries(path: Path, encoding: str | None) -> list[dict[str, Any]]:
    check_file(path)
    with opened(path, encoding) as file:
        try:
            entries = json.load(file, parse_int=str, parse_float=str, parse_constant=str)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(
                f"{path} is not valid JSON: {error}. Correct it, or if it has an object to a line, rename it to .jsonl."
            ) from error
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"{path} is not a JSON list of objects. If it has an object to a line, rename it to .jsonl.")
    return entries


def _pairs(entry: dict[str, Any], chosen: str, rejected: str, place: str) -> Iterator[dict[str, Any]]:
    better, worse = answers = entry.get(chosen), entry.get(rejected)
    if not any(isinstance(own, list) for own in answers):
        yield entry
        return
    are_lists = isinstance(better, list) and isinstance(worse, list) and len(better) == len(worse) > 0
    if not are_lists or not all(isinstance(text, str) for text in (*entry[chosen], *entry[rejected])):
        raise ValueError(
            f"{place}: {chosen!r} and {rejected!r} must each be one text, or list a text for each of the same styles. "
            "Write a conversation out as text, with the model's chat template."
        )
    styles = len(entry[chosen])
    for first, second in product(range(styles), repeat=2):
        # Swapping the styles reverses whatever a model makes of them. Equal ones move on together.
        other = (second, first) if first != second else ((first + 1) % styles,) * 2
        yield entry | {
            chosen: entry[chosen][first],
            rejected: entry[rejected][second],
            "chosen_style": str(first),
            "rejected_style": str(second),
            "difficulty": "hard" if first < second else "easy" if first > second else "same_style",
            "chosen_rewrite": entry[chosen][other[0]],
            "rejected_rewrite": entry[rejected][other[1]],
        }
