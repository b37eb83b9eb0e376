"""The Adult census extract."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_robust.data._local_files import local_path
from lightning_robust.data.sources._column_source import find_file
from lightning_robust.data.sources._download import download_files
from lightning_robust.data.sources._feature_source import FeatureSource
from lightning_robust.data.tables._reader import read_table
from lightning_robust.data.tables._sheet import Sheet

_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult/"
_CHECKSUMS: dict[str, str | None] = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
}
_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation", "relationship"),
    *("race", "sex", "capital-gain", "capital-loss", "hours-per-week", "native-country", "income"),
)
# The full stop that ends each label of the test file is among the differences that values ignore.
_INCOMES = {"<=50K": "<=50K", ">50K": ">50K"}


class Adult(FeatureSource):
    """32,561 training and 16,281 test rows of the 1994 US census (Becker and Kohavi).

    The sampling weight ``fnlwgt`` is no feature. Rows with a ``?`` stay, and it becomes a category of its own.

    Args:
        root: The folder of ``adult.data`` and ``adult.test``, or the folder that holds it as ``adult``.
        target: A column, a condition, bins or a list of these.
        group: Written like `target`.
    """

    is_benchmark = True
    drop_incomplete = True

    def __init__(
        self,
        root: str | Path = "data/adult",
        *,
        target: str | list[str] = "income",
        group: str | list[str] | None = "sex",
        **kwargs: Any,
    ) -> None:
        super().__init__(target=target, group=group, **kwargs)
        self.root = root

    def download(self) -> None:
        try:
            folder = self._find("adult.data").parent
        except FileNotFoundError:
            folder = local_path(self.root)
        download_files("Adult", _URL, _CHECKSUMS, folder)

    def _read(self) -> Sheet:
        train, test = (self._read_file(self._find(name), _COLUMNS) for name in _CHECKSUMS)
        return train.followed_by(test, required=train.columns).recoded("income", _INCOMES)

    def _read_file(self, path: str | Path, expected: Sequence[str]) -> Sheet:
        return read_table(path, _COLUMNS, default_header=_COLUMNS)

    def _other_columns(self) -> list[str]:
        return ["fnlwgt"]

    def _find(self, name: str) -> Path:
        layout = f"Get adult.data and adult.test from {_URL} and put them there."
        return find_file(Path(self.root), [name], "Adult", layout)
