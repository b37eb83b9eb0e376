"""A column that may not mean what it is read as gets a warning, and its sound twin gets none."""

import os
import sys

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from lightning_robust.data.sources import Table
from tests.tables.support import csv_text, fitted, inputs_of, labels_of, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def table(columns, **options):
    """200 rows, in which each of `columns` is repeated as often as needed."""
    columns = {"z": [1, 2, 3], "y": ["no", "yes"], **columns}
    rows = [[cells[row % len(cells)] for cells in map(list, columns.values())] for row in range(200)]
    return Table(write("t.csv", csv_text(rows, list(columns))), **{"target": "y", **options})


AGES = list(range(18, 90))
DOSES = [cell for dose in range(40) for cell in (dose / 4, "-", "-")]
ROWS = range(200)


@pytest.mark.parametrize(
    ("columns", "options", "warning"),
    [
        ({"y": ["3.1", "3.10", "3.11"]}, {}, "'y' count as one: 3.1 = 3.10"),
        ({"y": ["1E+2", "100", "7"]}, {}, r"100 = 1E\+2"),
        ({"code": ["250.1", "250.10", "4"]}, {"categorical": ["code"]}, "'code' count as one"),
        ({"grade": ["A", "a", "b"]}, {}, "A = a.*`match_case`"),
        ({"v": ["3.1", "3.10", "4"]}, {"where": "v == 3.1"}, "'v' count as one"),
        ({"dose": DOSES}, {}, r"40 different amounts.*'-' \(t.csv, line 3\)"),
        ({"weight": [f"{age} kg" for age in AGES]}, {}, "'weight' looks like 72 different amounts"),
        ({"age": [*AGES, 999]}, {}, "line 74: 'age' is 999, in 2 rows.*between 18 and 89.*`missing_values`"),
        ({"age": [*AGES, -99]}, {}, "'age' is -99"),
        ({"answer": [1, 2, 3, 9]}, {}, "'answer' is 9"),
        ({"age": [*AGES, 999]}, {"group": "age >= 60", "ignore": ["age"]}, "'age' is 999"),
        ({"age": [*AGES, -9999.0]}, {"target": "age cut at 60"}, "'age' is -9999"),
        ({"zip": ["94110", "02134"]}, {}, "line 3: 'zip' is '02134'.*`categorical`"),
        ({"PassengerId": ROWS}, {}, "'PassengerId' looks like an id, but is a feature"),
        ({"region": ["EU", "NA", "APAC"]}, {"where": "region != EU"}, "also leaves out 67 rows"),
        ({"x": ["1.234", "2.500"], "tags": ["1,2", "3"]}, {}, "the points in 'x'.*`decimal`"),
    ],
)
def test_a_doubtful_column_is_named(columns, options, warning):
    with pytest.warns(UserWarning, match=warning):
        fitted(table(columns, **options))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"y": ["1", "1.0", "0", "0.00"]}, {}),
        ({"grade": ["A", "a", "b"]}, {"match_case": True}),
        ({"dose": DOSES}, {"missing_values": ["-"]}),
        ({"dose": DOSES}, {"categorical": ["dose"]}),
        ({"band": [f"{age}-{age + 4}" for age in range(0, 100, 5)]}, {}),
        ({"age": [*AGES, 99]}, {}),
        ({"age": [*AGES, 999]}, {"missing_values": [999]}),
        ({"degrees": range(-9, 30)}, {}),
        ({"zip": ["94110", "02134"]}, {"categorical": ["zip"]}),
        ({"id": ROWS}, {"name": "id"}),
        ({"paid": ROWS, "store_id": range(5)}, {}),
        ({"region": ["EU", "NA", "APAC"]}, {"where": "region != EU", "missing_values": []}),
        ({"patient": range(40)}, {"unit": "patient"}),
        ({"speaker": range(5)}, {"group": "speaker"}),
        ({"patient": range(30), "part": ["train", "val", "test"]}, {"split": "part"}),
    ],
)
def test_a_sound_column_is_not(columns, options):
    fitted(table(columns, **options))


@pytest.mark.parametrize("name", ["Patient ID", "patientid", "patient_nbr", "subject", "userId", "lesion_id", "MRN"])
@pytest.mark.parametrize("is_feature", [True, False])
def test_a_repeated_id_without_a_unit_is_named(name, is_feature):
    with pytest.warns(UserWarning, match=f"'{name}' looks like an id, and has 40 values in 200 rows.*unit='{name}'"):
        table({name: range(40)}, ignore=[] if is_feature else [name]).load()


def test_an_id_on_two_sides_of_a_given_split_is_named():
    with pytest.warns(UserWarning, match="unit='patient'"):
        table({"patient": range(40), "part": ["train", "val", "test"]}, split="part").load()


def test_a_number_that_stands_for_a_gap_is_no_class_in_any_spelling():
    with pytest.warns(UserWarning, match="Left out 66 of 200"):
        data = table({"y": ["0.0", "1.0", "-999.0"]}, missing_values=[-999], drop_incomplete=True).load()
    assert labels_of(data, data.train) == ["0", "1"] * 67


def test_nan_in_parquet_is_missing_whatever_texts_are():
    parquet.write_table(pa.table({"x": [1, 2, 3], "y": [0.0, 1.0, float("nan")]}), "t.parquet")
    with pytest.raises(ValueError, match="row 3: 'y' has no value"):
        Table("t.parquet", target="y", missing_values=["-"]).load()


TWICE = "x,score,y,Score\n1,1,a,{}\n3,2,b,2\n"


@pytest.mark.parametrize("options", [{"features": ["x"]}, {"ignore": ["score"]}])
def test_a_repeated_name_does_not_matter_while_it_is_unused(options):
    path = write("t.csv", TWICE.format(5))
    assert inputs_of(fitted(Table(path, test_path=path, target="y", **options)).test).tolist() == [[-1], [1]]


@pytest.mark.parametrize("option", ["target", "group", "unit", "name", "split", "test_path"])
def test_a_repeated_name_is_refused_wherever_it_is_used(option):
    path = write("t.csv", TWICE.format(5))
    options = {"path": path, "target": "y", "features": ["x"], option: "score"}
    if option == "test_path":
        options = {"path": write("sound.csv", TWICE.format(1)), "test_path": path, "target": "y"}
    with pytest.raises(ValueError, match=r"of t\.csv has both 'score' and 'Score'"):
        fitted(Table(**options))


def test_a_column_that_is_there_twice_is_read_once():
    source = Table(write("t.csv", TWICE.format(1)), target="y")
    fitted(source)
    assert source.feature_names == ["x", "score"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize(("kind", "line"), [("csv", 2), ("parquet", 1)])
def test_a_table_whose_name_is_not_utf8(kind, line):
    content = getattr(pd.DataFrame({"x": [1, 2], "y": ["a", "b"]}), f"to_{kind}")(index=False)
    path = write(os.fsdecode(b"caf\xe9"), content)
    assert Table(path, target="y").load().train.sample_names()[0] == f"caf\\xe9:{line}"
