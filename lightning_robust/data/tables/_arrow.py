"""Tables that come as Arrow columns: Parquet files and data frames."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_robust.data.tables._sheet import Origin, Sheet, column_key
from lightning_robust.data.tables._text import check_size


class Frame(Protocol):
    """A table in memory: a pandas or Polars DataFrame, an Arrow table or a Hugging Face dataset."""

    @property
    def shape(self) -> tuple[int, int]: ...


def read_parquet(origin: Origin, lists: Mapping[str, str]) -> Sheet:
    from pyarrow import parquet

    try:
        with origin.path.open("rb") as raw, parquet.ParquetFile(raw) as file:
            about = file.metadata
            size = sum(about.row_group(index).total_byte_size for index in range(about.num_row_groups))
            check_size(origin.path, size=size, rows=about.num_rows, columns=about.num_columns)
            table = file.read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{origin.path} is a damaged Parquet file ({error}). Copy or export it again.") from None
    if not table.num_rows:
        raise ValueError(f"{origin.path} has no rows. Export the table again.")
    return Sheet.of_file(origin, _columns(origin.path, table, {}, lists), np.arange(1, table.num_rows + 1))


def read_frame(frame: Any, decimal: str | None, lists: Mapping[str, str]) -> Sheet:
    """Its rows count from 0, as in the frame itself."""
    name = Path(f"<{type(frame).__name__}>")
    is_dataset = hasattr(type(frame), "with_format")
    if not isinstance(shape := getattr(frame, "shape", None), tuple) or len(shape) != 2:
        raise TypeError(
            f"Cannot read {name} as a table. Give a path, a DataFrame, an Arrow table or one split of a dataset."
        )
    if not shape[0]:
        raise ValueError(f"{name} has no rows. Check how it was filtered.")
    check_size(name, rows=shape[0], columns=shape[1])
    try:
        # A dataset's own table lacks its shuffles and selections.
        table = frame.with_format("arrow")[:] if is_dataset else pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ValueError(
            f"{name} cannot be turned into Arrow columns ({error}). Give each column a name of its own and one type, "
            "or drop it."
        ) from None
    features = frame.features if is_dataset else {}
    labels = {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}
    return Sheet.of_file(Origin(name, "row", decimal), _columns(name, table, labels, lists), np.arange(table.num_rows))


def _columns(
    path: Path, table: pa.Table, labels: dict[str, list[str]], lists: Mapping[str, str]
) -> list[tuple[str, Any]]:
    """`labels` names the values of the columns that hold class numbers."""
    columns = []
    for name, values in zip(table.column_names, table.columns, strict=True):
        if name.startswith("__index_level_"):  # The row numbers that pandas stores.
            continue
        try:
            if column_key(name) in lists and pa.types.is_nested(values.type):
                values = pc.binary_join(values.cast(pa.list_(pa.string())), lists[column_key(name)]).fill_null("NA")
            columns.append((" ".join(name.split()), _named(values, labels[name]) if name in labels else _cells(values)))
        except pa.ArrowException:
            warnings.warn(f"Left out {name!r} of {path}, which is neither text nor numbers.", stacklevel=2)
    return columns


def _cells(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(values.type):  # Arrow cannot unpack the string views that Polars gives in one step.
        values = values.cast(pa.dictionary(values.type.index_type, pa.large_string()))
    if pa.types.is_floating(values.type):
        return pc.if_else(pc.is_nan(values), None, values)
    return values if pa.types.is_integer(values.type) else values.cast(pa.large_string())


def _named(numbers: pa.ChunkedArray, names: list[str]) -> pa.Array:
    codes = numbers.fill_null(-1).to_numpy()
    return pa.DictionaryArray.from_arrays(np.where(codes < 0, len(names), codes), [*names, ""], ordered=True)
