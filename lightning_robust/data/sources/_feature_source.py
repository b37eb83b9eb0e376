"""Sources whose inputs are the other columns of their table."""

import copy
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_robust._files import valid_text
from lightning_robust.data.sources._column_source import ColumnSource
from lightning_robust.data.sources._split import Inputs, Split
from lightning_robust.data.tables._encoder import FORMAT_VERSION, EncodedRows, Encoding, feature_names
from lightning_robust.data.tables._rules import as_list, columns_in
from lightning_robust.data.tables._sheet import Sheet
from lightning_robust.data.tables._warnings import warn_of_id_features


class FeatureSource(ColumnSource):
    """Standardises numeric columns and one-hot encodes the others, as the training rows dictate.

    Args:
        features: The columns that the network sees. By default all but the target's, the group's included.
        ignore: Columns to take out of the default `features`.
        categorical: Columns whose numbers are codes rather than amounts.
        fit_on: A table with the same features, on which to fit the encoders in place of the training rows.
            Private training needs a public one for ε to cover the whole checkpoint.
    """

    mirror_keeps_label = False

    def __init__(
        self,
        *,
        features: list[str] | None = None,
        ignore: list[str] | None = None,
        categorical: list[str] | None = None,
        fit_on: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if features is not None and not features:
            raise ValueError("`features` is empty. List some columns, or leave it out to use them all.")
        self.features, self.ignore, self.categorical, self.fit_on = features, ignore, categorical, fit_on
        self._encodings: list[Encoding] | None = None
        self._is_restored = False
        self._loaded: EncodedRows | None = None
        self._unlabelled: EncodedRows | None = None

    @property
    def feature_names(self) -> list[str]:
        """What each position of an input vector stands for. Empty until the encoders are fitted or restored."""
        return feature_names(self._encodings or [])

    def decode(self, inputs: torch.Tensor) -> dict[str, np.ndarray]:
        """The table's columns, in its own units and spellings, from inputs ``(N, features)``. Empty for other inputs.

        A gap is NaN among numbers, and "" among categories.
        """
        if self._loaded is None or self._encodings is None or inputs.shape[1:] != (len(self.feature_names),):
            return {}
        return self._loaded.decode(self._encodings, inputs.float().numpy(force=True))

    def fit(self, train: Split) -> None:
        rows = train.inputs
        if self._is_restored or not isinstance(rows, EncodedRows):
            return
        columns = self._feature_columns(rows.sheet)
        basis, chosen = rows, np.arange(len(train)) if train.rows is None else train.rows.numpy()
        if self.fit_on is not None:
            basis = EncodedRows(self._read_file(self.fit_on, columns))
            chosen = np.arange(len(basis))
        columns = _without_empty(basis.sheet, columns)
        coded = self._coded_columns(rows.sheet)
        numeric = [name for name in columns if name not in coded and basis.is_numeric(name)]
        if self.features is None:
            warn_of_id_features(rows.sheet, numeric)
        encodings = basis.fit(numeric, [name for name in columns if name not in numeric], chosen)
        rows.encode(encodings)
        self._encodings = encodings

    def withhold_rare_values(self, train: Split, *, withhold: bool) -> bool:
        """Take single records' values out of encoders fitted on `train`, or put them back. Says if they changed."""
        rows, own = train.inputs, self._encodings or []
        has_withheld = any("withheld" in one or None in one.get("categories", ()) for one in own)
        if withhold == has_withheld or self.fit_on is not None or not own or not isinstance(rows, EncodedRows):
            return False
        chosen = np.arange(len(train)) if train.rows is None else train.rows.numpy()
        owners = chosen if train.units is None else train.units.numpy()
        numeric, categorical = ([one["name"] for one in own if kind in one] for kind in ("mean", "categories"))
        whole = rows.fit(numeric, categorical, chosen)
        discreet = rows.without_rare_values(whole, chosen, owners)
        # Encoders that were restored from other data say nothing of these records.
        if whole == discreet or own not in (whole, discreet):
            return False
        self.load_state_dict({"format_version": FORMAT_VERSION, "encodings": discreet if withhold else whole})
        return True

    def was_fitted_on(self, train: Split) -> bool | None:
        numeric = [encoding for encoding in self._encodings or [] if "mean" in encoding and "withheld" not in encoding]
        if self.fit_on is not None or not numeric or not isinstance(train.inputs, EncodedRows) or train.rows is None:
            return None
        again = train.inputs.fit([encoding["name"] for encoding in numeric], [], train.rows.numpy())
        pairs = zip(numeric, again, strict=True)
        return all(abs(old["mean"] - new["mean"]) <= 1e-9 * (old["scale"] + abs(old["mean"])) for old, new in pairs)

    def load_unlabelled(self, path: Path) -> Split:
        expected = [encoding["name"] for encoding in self._encodings or []] or self._expected_columns()
        sheet = self._read_file(path, expected)
        self._unlabelled = EncodedRows(sheet, are_new=True)
        if self._encodings is not None:
            self._unlabelled.encode(self._encodings)
        return Split(self._unlabelled, torch.full((len(sheet),), -1), names=self._row_names(sheet))

    def state_dict(self) -> dict[str, Any]:
        if self._encodings is None:
            return {}
        return {"format_version": FORMAT_VERSION, "encodings": copy.deepcopy(self._encodings)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state:
            return
        if state.get("format_version") != FORMAT_VERSION or "encodings" not in state:
            raise ValueError(
                f"The checkpoint's encoders have the format {state.get('format_version')!r}, and this release reads "
                f"{FORMAT_VERSION}. Use the source that it was trained on, or upgrade lightning-robust."
            )
        if state["encodings"] != self._encodings:
            for rows in (self._loaded, self._unlabelled):
                if rows is not None:
                    rows.encode(state["encodings"])
        self._encodings, self._is_restored = copy.deepcopy(state["encodings"]), True

    @abstractmethod
    def _read_file(self, path: str | Path, expected: Sequence[str]) -> Sheet:
        """One file in this source's format, which may lack the target."""

    def _inputs(self, sheet: Sheet) -> tuple[Inputs, Sequence[str]]:
        self._feature_columns(sheet)
        self._loaded = EncodedRows(sheet)
        if self._encodings is not None:
            self._loaded.encode(self._encodings)
        return self._loaded, self._row_names(sheet)

    def _expected_columns(self) -> list[str]:
        named = (self.features, self.ignore, self.categorical, self._other_columns())
        return [*columns_in(self._rules()), *(name for names in named for name in as_list(names))]

    def _other_columns(self) -> list[str]:
        """Columns that are no features unless `features` lists them."""
        return []

    def _coded_columns(self, sheet: Sheet) -> list[str]:
        return [sheet.find(name) for name in as_list(self.categorical)]

    def _row_names(self, sheet: Sheet) -> Sequence[str]:
        return _RowNames(sheet)

    def _feature_columns(self, sheet: Sheet) -> list[str]:
        targets, ignored = columns_in(self.target, sheet), [sheet.find(name) for name in as_list(self.ignore)]
        if self.features is None:
            others = [sheet.find(name) for name in self._other_columns() if sheet.has(name)]
            columns = [name for name in sheet.columns if name not in targets + others]
        else:
            columns = list(dict.fromkeys(map(sheet.find, as_list(self.features))))
        if leaked := [name for name in columns if name in targets]:
            raise ValueError(f"{leaked[0]!r} is both the target and one of the `features`. Take it out of `features`.")
        columns = [name for name in columns if name not in ignored]
        if not columns:
            raise ValueError(f"No column of {sheet.path} is left as a feature. Check `features` and `ignore`.")
        return columns


class _RowNames(Sequence[str]):
    """``file.csv:12`` for the row in line 12."""

    def __init__(self, sheet: Sheet) -> None:
        self.origins, self.files, self.lines = sheet.origins, sheet.files, sheet.lines

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, row: Any) -> Any:
        return f"{valid_text(self.origins[self.files[row]].path.name)}:{self.lines[row]}"


def _without_empty(sheet: Sheet, columns: list[str]) -> list[str]:
    empty = [name for name in columns if sheet.is_empty(name)]
    if len(empty) == len(columns):
        raise ValueError(f"All features of {sheet.path} are empty. Fill them in, or choose other `features`.")
    for name in empty:
        warnings.warn(
            f"Left out {name!r} of {sheet.path}, which has no values. If it holds formulas, open the workbook and "
            "save it, so that their results are stored.",
            stacklevel=2,
        )
    return [name for name in columns if name not in empty]
