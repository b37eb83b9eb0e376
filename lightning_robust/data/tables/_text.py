"""Tables stored as text: from bytes to numbered records, and from records to a sheet."""

import codecs
import csv
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa

from lightning_robust.data._local_files import describe_bad_download
from lightning_robust.data.tables._sheet import BLANKS, Origin, Sheet

MAX_BYTES = 4_000_000_000
MAX_ROWS = 20_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 500_000_000

#: A line's number and its cells.
Record = tuple[int, list[str]]

_CELLS_PER_CHUNK = 200_000
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def check_file(path: Path) -> None:
    """Refuse what is missing, too large or left by a failed download, without reading it."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the path of a table.")
    if not path.is_file():
        raise FileNotFoundError(f"The table {path.absolute()} does not exist. Put it there, or correct the path.")
    check_size(path, size=path.stat().st_size)
    cause = describe_bad_download(path)
    # A table may open with more blank lines than that check reads.
    if cause is not None and not (cause == "is empty" and path.stat().st_size > 512):
        raise ValueError(f"{path} {cause}. Download or export the table again.")


def check_size(path: Path, *, size: int = 0, rows: int = 0, columns: int = 0) -> None:
    for count, limit, what in (
        (size, MAX_BYTES, "bytes"),
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise ValueError(
                f"{path} has more than {limit:,} {what}, which is the limit for a table. Save the part that you need, "
                "or read it with a DataModule of your own."
            )


def check_length(path: Path, columns: int) -> None:
    """Refuse a text file with too many lines, which is far quicker than parsing up to the limit."""
    lines = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            lines += block.count(b"\n") or block.count(b"\r")
            check_size(path, rows=lines - 1, columns=columns)


@contextmanager
def opened(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """The file as text: in the encoding that its byte-order mark names, else in `encoding`, else in UTF-8."""
    with path.open("rb") as raw:
        start = raw.read(4096)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
    if not (marked or encoding) and b"\0" in start:
        line = start.partition(b"\0")[0].count(b"\n") + 1
        raise ValueError(
            f"{path}, line {line} has a NUL byte, so this is no text table, and it is not Parquet or xlsx. Unpack it "
            "if it is an archive, save an .xls file as .xlsx, or set `encoding` if it is UTF-16."
        )
    encoding = marked or encoding or "utf-8"
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise ValueError(
            f"{path}, line {line} is not {encoding} text. Save the file as UTF-8, or set `encoding` of a Table, "
            "for example to 'cp1252' for Excel on Western European Windows."
        ) from None


def delimited_records(
    path: Path, lines: Iterable[str], delimiter: str, *, first_line: int = 1, quote: str = '"'
) -> Iterator[Record]:
    """Each record of CSV text, with the line on which it starts."""
    # Not pyarrow's reader, which gives no lines and lets an open quotation mark swallow the rest of the file.
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line} cannot be read ({error}). Look there for a quotation mark that is not closed, or "
            "that is not doubled inside a quoted cell."
        ) from None


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip(BLANKS)


def collect(origin: Origin, header: Sequence[str], records: Iterable[Record]) -> Sheet:
    """The sheet of `records` under `header`. Only empty rows and repeats of the header are skipped."""
    names = [" ".join(name.strip(BLANKS).split()) for name in header]
    while names and not names[-1]:
        names.pop()
    check_size(origin.path, columns=len(names))
    width, header = len(names), list(header[: len(names)])
    chunks: list[list[pa.Array]] = []
    pending: list[str] = []
    lines: list[int] = []
    for line, cells in records:
        if not (cells and cells[0].strip(BLANKS)) and is_blank(cells):
            continue
        if len(cells) != width:
            cells = _fitted(origin, line, cells, width)
        if cells == header:
            warnings.warn(f"Skipped {origin.path}, {origin.position} {line}, which repeats the header.", stacklevel=2)
            continue
        pending += cells
        lines.append(line)
        if len(pending) >= _CELLS_PER_CHUNK:
            check_size(origin.path, rows=len(lines), columns=width)
            chunks.append(_as_columns(pending, width))
            pending = []
    if not lines:
        raise ValueError(f"{origin.path} has no rows below its header. Download or export the table again.")
    chunks.append(_as_columns(pending, width))
    columns = []
    for index, name in enumerate(names):
        cells_of_column = pa.chunked_array([chunk[index] for chunk in chunks])
        if name:
            columns.append((name, cells_of_column))
        elif not is_blank(cells_of_column.unique().to_pylist()):
            warnings.warn(f"Left out column {index + 1} of {origin.path}, which has no name.", stacklevel=2)
    return Sheet.of_file(origin, columns, lines)


def _fitted(origin: Origin, line: int, cells: list[str], width: int) -> list[str]:
    """A record of another length than the header, if that can only be a matter of empty cells at its end."""
    if len(cells) > width and is_blank(cells[width:]):
        return cells[:width]
    if len(cells) < width and origin.position == "row":
        return cells + [""] * (width - len(cells))
    hint = (
        "Name every column, and put quotation marks around cells that contain the separator."
        if len(cells) > width
        else "Complete or remove the line; if it is the last, the file may have been cut short."
    )
    count = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
    raise ValueError(f"{origin.path}, {origin.position} {line} has {count}, but there are {width} columns. {hint}")


def _as_columns(cells: list[str], width: int) -> list[pa.Array]:
    by_column = pa.array(cells, pa.string()).take(np.arange(len(cells)).reshape(-1, width).T.ravel())
    rows = len(cells) // width
    return [by_column.slice(index * rows, rows) for index in range(width)]
