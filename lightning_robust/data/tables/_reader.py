"""The one place that opens a table: CSV and its relatives, JSON Lines, Parquet, xlsx or a data frame."""

import itertools
import os
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_robust.data._local_files import local_path
from lightning_robust.data.tables import _text
from lightning_robust.data.tables._arrow import Frame, read_frame, read_parquet
from lightning_robust.data.tables._json_lines import read_json_lines
from lightning_robust.data.tables._sheet import BLANKS, Origin, Sheet, column_key, listing
from lightning_robust.data.tables._text import (
    MAX_COLUMNS,
    Record,
    collect,
    delimited_records,
    is_blank,
)

MAX_WORKBOOK_BYTES = 2_000_000_000
#: The header must be among this many of the first rows that are not empty.
HEADER_ROWS = 50

_DELIMITERS = ",;\t|"
_PREVIEW_CHARACTERS = 1_000_000


class _Header(NamedTuple):
    """The row that is taken for the header. The first three fields rank the separators that could be the file's."""

    expected_names: int = 0
    rows_as_long: int = 0
    width: int = 0
    line: int = 1


def read_table(
    path: str | Path | Frame,
    expected: Sequence[str],
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    worksheet: str | None = None,
    column_names: Sequence[str] | None = None,
    lists: Mapping[str, str] | None = None,
    default_header: Sequence[str] | None = None,
    header_is_comment: bool = False,
) -> Sheet:
    """Read a table as people save it, or say where and why that fails.

    Args:
        path: The file, or a data frame.
        expected: Names of columns, by which the header, the separator and the worksheet are recognised.
        encoding: The encoding of a text file without a byte-order mark, if it is not UTF-8.
        decimal: The decimal mark, if the user stated it.
        worksheet: Which sheet of a workbook to read.
        column_names: The columns of a text file, unless it opens with a header made of some of them.
        lists: Columns whose cells may be lists, with the separator by which to join their items.
        default_header: The columns of a published format that has no header. The last may be absent.
        header_is_comment: Whether a ``#`` that opens the header has no column below it.
    """
    lists = {column_key(name): separator for name, separator in (lists or {}).items()}
    if not isinstance(path, str | os.PathLike):
        return read_frame(path, decimal, lists)
    path = local_path(path)
    _text.check_file(path)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return read_json_lines(path, encoding, lists)
    keys = set(map(column_key, expected))
    with path.open("rb") as file:
        signature = file.read(4)
    if signature == b"PAR1":
        return read_parquet(Origin(path, "row", decimal), lists)
    if signature == b"PK\x03\x04":
        return _read_workbook(Origin(path, "row", decimal), keys, worksheet)
    with _text.opened(path, encoding) as text:
        preview = text.read(_PREVIEW_CHARACTERS).split("\n")
        if len(preview[0]) == _PREVIEW_CHARACTERS:
            raise ValueError(
                f"{path}, line 1 has over {_PREVIEW_CHARACTERS:,} characters, which is the limit for a header. "
                "Check that the file is a table with a row per line."
            )
        previews = {mark: _preview(path, preview, mark) for mark in _DELIMITERS}
        headers = {mark: _find_header(records, keys) for mark, records in previews.items()}
        lacks_header = column_names is not None and not _opens_with(column_names, previews.values())
        width = len(column_names or ()) if lacks_header else -1
        fitting = {mark: sum(_has_width(cells, width) for _, cells in records) for mark, records in previews.items()}
        delimiter = max(headers, key=lambda mark: (fitting[mark], headers[mark][:3]))
        header = headers[delimiter]
        _text.check_length(path, header.width)
        origin = Origin(path, "line", decimal, points_are_usual=delimiter == ",")
        text.seek(0)
        if lacks_header:
            return collect(origin, column_names or (), delimited_records(path, text, delimiter))
        if default_header is not None and header.expected_names < 2:
            names = default_header[:-1] if header.width == len(default_header) - 1 else default_header
            # In the published formats that have no header, a bar starts a comment.
            lines = ("" if line.lstrip('"').startswith("|") else line for line in text)
            return collect(origin, names, delimited_records(path, lines, delimiter))
        _check_above_header(origin, previews[delimiter], header, keys)
        records = delimited_records(
            path, itertools.islice(text, header.line - 1, None), delimiter, first_line=header.line
        )
        names = next(records, (0, []))[1]
        return collect(origin, names[1:] if header_is_comment and names[:1] == ["#"] else names, records)


def _preview(path: Path, lines: list[str], delimiter: str) -> list[Record]:
    records: list[Record] = []
    # A separator that is not the file's may trip over quotation marks. The right one reports that when it reads.
    with suppress(ValueError):
        filled = (record for record in delimited_records(path, lines, delimiter) if not is_blank(record[1]))
        records.extend(itertools.islice(filled, HEADER_ROWS))
    return records


def _opens_with(names: Sequence[str], previews: Iterable[list[Record]]) -> bool:
    """Whether the first row, under any of the separators, holds only these names."""
    keys = set(map(column_key, names))
    return any(records and keys.issuperset(map(column_key, _filled(records[0][1]))) for records in previews)


def _find_header(records: list[Record], keys: set[str]) -> _Header:
    """The first row with most of the expected names, among those that are too wide to be a title."""
    if not records:
        return _Header()
    lengths = Counter(len(cells) for _, cells in records)
    usual = np.quantile([len(_filled(cells)) for _, cells in records], 0.75)
    candidates = (
        _Header(
            len(keys.intersection(map(column_key, cells[:MAX_COLUMNS]))),
            lengths[len(cells)] * (len(cells) > 1),
            len(cells),
            line,
        )
        for line, cells in records
        if 2 * len(_filled(cells)) > usual
    )
    return max(candidates, key=lambda header: header.expected_names)


def _has_width(cells: list[str], width: int) -> bool:
    return 0 < width <= len(cells) and is_blank(cells[width:])


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip(BLANKS)]


def _check_above_header(origin: Origin, records: list[Record], header: _Header, keys: set[str]) -> None:
    names = _filled(dict(records).get(header.line, []))
    for line, cells in records:
        filled = _filled(cells)
        if line >= header.line or len(filled) < 2:
            continue
        place = f"{origin.path}, {origin.position} {line}"
        if len(filled) >= max(3, len(names) - 1):
            found = listing(name for name in names if column_key(name) in keys)
            raise ValueError(
                f"{place} looks like part of the table, but {found or 'the header'} first appears in "
                f"{origin.position} {header.line}. If that is the header, delete or move what is above it. If "
                f"{origin.position} {line} is, choose among its columns: {listing(filled)}."
            )
        warnings.warn(f"Skipped {place}, which stands above the header: {listing(filled, 4)}.", stacklevel=2)


def _read_workbook(origin: Origin, keys: set[str], wanted: str | None) -> Sheet:
    from openpyxl import load_workbook

    path = origin.path
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise ValueError(
                    f"{path} unpacks to more than {MAX_WORKBOOK_BYTES:,} bytes, which is the limit for a workbook. "
                    "Save it as CSV or Parquet."
                )
        # Given a file rather than a path, openpyxl does not insist on the suffix.
        with path.open("rb") as file, closing(load_workbook(file, read_only=True, data_only=True)) as workbook:
            sheets = {sheet.title: sheet for sheet in workbook.worksheets}
            previews = {
                title: list(itertools.islice(_worksheet_records(sheet), HEADER_ROWS)) for title, sheet in sheets.items()
            }
            headers = {title: _find_header(records, keys) for title, records in previews.items()}
            title = _choose_worksheet(path, headers, wanted)
            _check_above_header(origin, previews[title], headers[title], keys)
            records = (record for record in _worksheet_records(sheets[title]) if record[0] >= headers[title].line)
            return collect(origin, next(records)[1], records)
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, EOFError, OSError) as error:
        raise ValueError(
            f"{path} is a zip archive but no readable xlsx workbook ({error}). Unpack it, or save it as xlsx again."
        ) from None


def _choose_worksheet(path: Path, headers: dict[str, _Header], wanted: str | None) -> str:
    filled = {title: header for title, header in headers.items() if header.width}
    if wanted is not None:
        titles = [title for title in filled if column_key(title) == column_key(wanted)]
        if not titles:
            raise ValueError(f"{path} has no rows in a worksheet {wanted!r}. Choose one of: {listing(filled)}.")
        return titles[0]
    if not filled:
        raise ValueError(f"{path} is empty. Export the table again.")
    most = max(header.expected_names for header in filled.values())
    titles = [title for title, header in filled.items() if header.expected_names == most]
    if len(titles) > 1:
        raise ValueError(f"{path} has several worksheets that could be meant: {listing(titles)}. Set `worksheet`.")
    return titles[0]


def _worksheet_records(worksheet: Any) -> Iterator[Record]:
    # Some programs store wrong dimensions, beyond which openpyxl would not read.
    worksheet.reset_dimensions()
    for row, values in enumerate(worksheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else str(value) for value in values]
        if not is_blank(cells):
            yield row, cells
