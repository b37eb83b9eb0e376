"""A table's encoded inputs lead back to the cells that the user wrote."""

import numpy as np
import pytest
import torch

from lightning_robust.data.sources import Table
from tests.tables.support import csv_text, fitted, inputs_of, write


@pytest.fixture
def table(tmp_path):
    random = np.random.default_rng(0)
    columns = {
        "Town": random.choice(["São Paulo", "Oslo", ""], 300),
        "Age": random.integers(17, 91, 300).astype(float),
        "Gain": np.where(random.random(300) < 0.9, 0, random.integers(1, 100_000, 300)).astype(float),
        "Dose": np.where(random.random(300) < 0.2, np.nan, random.integers(-500, 500, 300) / 10_000),
        "Year": np.full(300, 2024.0),
    }
    rows = [[*row, index % 2] for index, row in enumerate(zip(*(c.tolist() for c in columns.values()), strict=True))]
    text = csv_text(rows, [*columns, "y"], number=lambda value: "" if np.isnan(value) else str(value))
    return Table(write(tmp_path / "t.csv", text), target="y"), columns


def test_decoding_gives_back_each_cell_exactly(table):
    source, columns = table
    decoded = source.decode(inputs_of(fitted(source).train))
    assert set(decoded) == set(columns)
    for name, values in columns.items():
        np.testing.assert_array_equal(decoded[name], values)


def test_inputs_that_are_not_the_tables_have_no_columns(table):
    source, _ = table
    assert source.decode(torch.zeros(2, 8)) == {}
    fitted(source)
    assert source.decode(torch.zeros(2, 3, 8, 8)) == {}
