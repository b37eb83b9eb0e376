"""A folder as a table: a row per file, and a column per field of a pattern such as ``{digit}_{speaker}.wav``."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from lightning_robust._files import valid_text
from lightning_robust.data.tables._sheet import Origin, Sheet, column_key, listing

#: The column of each file's path below the folder.
FILE = "file"
_FIELD = re.compile(r"\{([^{}]+)\}")


def fields_in(pattern: str) -> list[str]:
    return _FIELD.findall(pattern)


def check_pattern(pattern: str) -> str:
    fields = list(map(column_key, fields_in(pattern)))
    if not fields or len({*fields, FILE}) <= len(fields) or "}{" in pattern:
        raise ValueError(
            f"`pattern` is {pattern!r}. Write a file's path below the folder, with a name in braces for each part "
            "that varies, as in '{digit}_{speaker}_{take}.wav'. The names must differ, stand apart, and not be 'file'."
        )
    return pattern.replace("\\", "/")


def read_file_names(folder: Path, files: Sequence[str], pattern: str) -> Sheet:
    """The `files` that fit `pattern`. A field holds no slash, and a name that fits in two ways is refused."""
    *texts, end = _FIELD.split(pattern)[::2]
    stem, dot, suffix = end.rpartition(".")
    ending = f"{re.escape(stem + dot)}(?i:{re.escape(suffix)})"
    lazy, greedy = (
        re.compile("".join(re.escape(text) + field for text in texts) + ending) for field in ("([^/]+?)", "([^/]+)")
    )
    names, rows, skipped = [], [], []
    for file in files:
        if found := lazy.fullmatch(file):
            if (other := greedy.fullmatch(file)) and other.groups() != found.groups():
                raise ValueError(
                    f"{folder / file} fits {pattern!r} both as {listing(found.groups())} and as "
                    f"{listing(other.groups())}. Rename the file, or add a field to `pattern`."
                )
            names.append(file)
            rows.append([valid_text(cell) for cell in (file, *found.groups())])
        elif dot and file.lower().endswith(f".{suffix.lower()}"):
            skipped.append(file)
    if not rows:
        raise ValueError(
            f"No file in {folder} fits `pattern`, {pattern!r}. Its files are: {listing(files, 3) or 'none'}."
        )
    # Other folders, such as that of the masks, are left out on purpose.
    used = {name.rpartition("/")[0] for name in names}
    if skipped := [file for file in skipped if file.rpartition("/")[0] in used]:
        warnings.warn(
            f"Skipped the files in {folder} that do not fit {pattern!r}: {listing(skipped, 3)}.", stacklevel=2
        )
    columns = zip([FILE, *fields_in(pattern)], map(pa.array, zip(*rows, strict=True)), strict=True)
    return Sheet.of_file(Origin(folder, decimal=".", file_names=names), columns, np.arange(len(rows)))


def filled_in(sheet: Sheet, template: str) -> list[str]:
    """Each row's text in the column `template`, or `template` with the row's cells in its fields."""
    if sheet.has(template) or not fields_in(template):
        return sheet.texts(template)
    columns = {field: sheet.texts(field) for field in fields_in(template)}

    def fill(row: int) -> str:
        return _FIELD.sub(lambda field: columns[field[1]][row], template)

    return list(map(fill, range(len(sheet))))
