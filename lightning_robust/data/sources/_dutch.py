"""The Dutch census extract, as CSV or ARFF."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_robust.data._local_files import local_path
from lightning_robust.data.sources._column_source import find_file
from lightning_robust.data.sources._feature_source import FeatureSource
from lightning_robust.data.tables._reader import read_table
from lightning_robust.data.tables._sheet import Origin, Sheet, column_key
from lightning_robust.data.tables._text import check_file, check_length, collect, delimited_records, opened

_FILES = ("dutch.csv", "dutch_census_2001.arff", "dutch_census_2001.csv", "dutch.arff")
_LAYOUT = (
    "The Dutch census may not be redistributed, so nothing is downloaded. Put your copy there as dutch.csv or "
    "dutch_census_2001.arff, or give the file itself as `root`."
)
# The CSV's codes, then the ARFF's, then the names that both get.
_MEANINGS = {
    "sex": {"female": "female", "male": "male", "2": "female", "1": "male"},
    "occupation": dict.fromkeys(["0", "5_4_9", "low-level"], "low-level")
    | dict.fromkeys(["1", "2_1", "high-level"], "high-level"),
}
_ATTRIBUTE = re.compile(r"""@attribute\s+(?:'([^']*)'|"([^"]*)"|([^\s{]+))""", re.IGNORECASE)


class Dutch(FeatureSource):
    """60,420 rows of the 2001 Dutch census (Statistics Netherlands). It has no official split.

    Every column is a category, ``age`` included, though its codes look like numbers.

    Args:
        root: The CSV or ARFF file, its folder, or the folder that holds that as ``dutch``.
        target: A column, a condition, bins or a list of these.
        group: Written like `target`.
    """

    is_benchmark = True
    drop_incomplete = True

    def __init__(
        self,
        root: str | Path = "data/dutch",
        *,
        target: str | list[str] = "occupation",
        group: str | list[str] | None = "sex",
        **kwargs: Any,
    ) -> None:
        super().__init__(target=target, group=group, **kwargs)
        self.root = root

    def _read(self) -> Sheet:
        root = local_path(self.root)
        path = root if root.is_file() else find_file(root, _FILES, "Dutch", _LAYOUT)
        sheet = self._read_file(path, self._expected_columns())
        for column in self._feature_columns(sheet):
            if column_key(column) not in _MEANINGS:
                sheet.numbers(column, "Correct it to one of the census's codes, or list the column in `ignore`.")
        return sheet

    def _read_file(self, path: str | Path, expected: Sequence[str]) -> Sheet:
        path = local_path(path)
        sheet = _read_arff(path) if path.suffix.lower() == ".arff" else read_table(path, [*expected, *_MEANINGS])
        for column, meanings in _MEANINGS.items():
            sheet = sheet.recoded(column, meanings) if sheet.has(column) else sheet
        return sheet

    def _coded_columns(self, sheet: Sheet) -> list[str]:
        return list(sheet.columns)


def _read_arff(path: Path) -> Sheet:
    # SciPy's reader cannot say in which line a fault is, and drops a row's surplus cells.
    check_file(path)
    names = []
    with opened(path) as text:
        for number, line in enumerate(text, 1):
            if attribute := _ATTRIBUTE.match(line.strip()):
                names.append(next(filter(None, attribute.groups()), "").lower())
            elif line.strip().lower() == "@data" and names:
                check_length(path, len(names))
                rows = ("" if row.lstrip().startswith("%") else row for row in text)
                return collect(
                    Origin(path), names, delimited_records(path, rows, ",", first_line=number + 1, quote="'")
                )
    raise ValueError(f"{path} lacks the @attribute and @data lines of an ARFF file. Copy it again.")
