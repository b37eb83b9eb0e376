"""Tables as people save them give the clean result, or a message that names the place and the cause."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from lightning_robust.data.sources import Table
from lightning_robust.data.tables import _reader, _text
from lightning_robust.data.tables._reader import read_table
from tests.tables.support import HEADER, ROWS, csv_text, fitted, inputs_of, labels_of, write

CLEAN = csv_text()
SEMICOLONS = csv_text(separator=";", number=lambda value: str(value).replace(".", ","))


def assert_is_clean(path, **options):
    data = fitted(Table(path, target="outcome", group="sex", **options))
    frame = pd.DataFrame(ROWS, columns=HEADER)
    numbers = frame[["age", "income"]]
    expected = np.hstack([(numbers - numbers.mean()) / numbers.std(ddof=0), pd.get_dummies(frame[["city", "sex"]])])
    torch.testing.assert_close(inputs_of(data.train), torch.tensor(expected.astype(np.float32)))
    assert labels_of(data, data.train) == [(row[4], row[3]) for row in ROWS]


SAME = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": csv_text(separator="\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bars": csv_text(separator="|"),
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": csv_text(number=lambda value: str(value).replace(".", ",")),
    "commas between thousands": csv_text(number=lambda value: f"{value:,}"),
    "points between thousands": csv_text(separator=";", number=lambda v: f"{v:,}".translate({44: 46, 46: 44})),
    "exponents and minus signs": csv_text(number=lambda value: f"{value:E}".replace("-", "−", value < 0)),
    "separator line": "sep=;\n" + SEMICOLONS,
    "title": "Loans in 2024\n\n" + CLEAN,
    "padded title": "Loans;;;;\n;;;;\n" + SEMICOLONS,
    "title that is a column's name": "Outcome\n" + CLEAN,
    "header spelling": csv_text(header=["AGE", " Income ", "City\u00a0", "Sex", "OUTCOME "]),
    "spaces around values": CLEAN.replace(",male,", ",  male ,").replace(",Oslo", ", Oslo\u00a0"),
    "empty rows": CLEAN.replace("\n47", "\n\n,,,,\n  \n47") + "\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "decomposed accents": CLEAN.replace("ã", "a\u0303", 1),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", SAME)
def test_forms_of_one_table_read_alike(form):
    assert_is_clean(write("loans.csv", SAME[form]))


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (CLEAN.replace("female,denied", "Female,DENIED.", 1), "count as one"),
        ("Exported by,Bank\n" + CLEAN, "line 1, which stands above the header"),
        (CLEAN.replace("\n47", "\n" + ",".join(HEADER) + "\n47"), "line 4, which repeats the header"),
        (
            csv_text([[i, *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
            "column 1 of loans.csv, which has no name",
        ),
        (csv_text([[*row, ""] for row in ROWS], [*HEADER, "notes"]), "'notes' of loans.csv, which has no values"),
    ],
)
def test_what_is_skipped_or_merged_is_stated(text, warning):
    with pytest.warns(UserWarning) as caught:
        assert_is_clean(write("loans.csv", text))
    assert any(warning in str(one.message) for one in caught)


def test_a_column_called_hash_stays_a_column():
    text = csv_text([[i, *row] for i, row in enumerate(ROWS)], ["#", *HEADER])
    assert_is_clean(write("loans.csv", text), ignore=["#"])


def test_another_encoding_is_asked_for_and_then_read():
    path = write("loans.csv", SEMICOLONS, "cp1252")
    with pytest.raises(ValueError, match=r"loans.csv, line 2 is not utf-8.*`encoding`"):
        assert_is_clean(path)
    assert_is_clean(path, encoding="cp1252")


def test_parquet_with_an_index_and_categories():
    frame = pd.DataFrame(ROWS, columns=HEADER, index=[9, 3, 5, 1, 8, 2]).astype({"city": "category"})
    frame.to_parquet("loans.parquet")
    assert_is_clean("loans.parquet")


def workbook(**sheets):
    book = Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("loans.xlsx")
    return "loans.xlsx"


def test_the_worksheet_with_the_columns_is_read():
    assert_is_clean(workbook(notes=[["Read me", "first"]], loans=[["Loans"], [], HEADER, *ROWS[:2], [], *ROWS[2:]]))


def test_two_fitting_worksheets_need_a_choice():
    path = workbook(old=[HEADER, *ROWS[:3]], new=[HEADER, *ROWS])
    with pytest.raises(ValueError, match=r"old, new\. Set `worksheet`"):
        assert_is_clean(path)
    with pytest.raises(ValueError, match="Choose one of: old, new"):
        assert_is_clean(path, worksheet="newest")
    assert_is_clean(path, worksheet="New")


def test_a_fault_in_a_workbook_is_placed_by_its_row():
    with pytest.raises(ValueError, match=r"loans.xlsx, row 9: 'income' is '#DIV/0!'"):
        assert_is_clean(workbook(loans=[["Loans"], HEADER, *ROWS, [1, "#DIV/0!", "Oslo", "male", "denied"]]))


REFUSED = {
    "html": ("<!DOCTYPE html><html><body>Quota exceeded", "loans.csv is an HTML page"),
    "empty": ("", "loans.csv is empty"),
    "only blank lines": ("\n" * 1000, "no rows"),
    "only a header": (csv_text([]), "no rows below its header"),
    "one endless line": ("x" * 1_000_001, "line 1 has over 1,000,000 characters"),
    "gzip": (gzip.compress(CLEAN.encode(), mtime=0), "Unpack it"),
    "cut short": (CLEAN[:-15], "line 7 has 3 cells, but there are 5 columns"),
    "unquoted separator": (CLEAN.replace('"Köln, Nord"', "Köln, Nord"), "line 3 has 6 cells"),
    "open quote": (csv_text(ROWS[2:5]).replace(",denied", ',"denied'), "line 3 cannot be read.*quotation mark"),
    "text among numbers": (CLEAN.replace("87.25", "about 87"), "line 4: 'income' is 'about 87'"),
    "line after a cell of two lines": (CLEAN.replace("Köln, ", "Köln,\n").replace("87.25", "x"), "line 5: 'income'"),
    "infinity": (CLEAN.replace("87.25", "1e999"), "line 4: 'income' is '1e999'"),
    "two decimal marks": (SEMICOLONS.replace("87,25", "87.25"), "line 4: 'income' is '87.25'"),
    "currency": (csv_text(number=lambda value: f"${value}"), "line 2: 'income' holds numbers with signs"),
    "dates": (csv_text(number=lambda value: "01/02/2024"), "line 2: 'income' holds dates"),
    "total": (CLEAN + "241,25421.5,,,\n", "line 8: 'outcome' has no value.*`drop_incomplete`"),
    "one name twice": (csv_text(header=["age", "Age ", *HEADER[2:]]), "both 'age' and 'Age'"),
    "header among the rows": (csv_text([HEADER, *ROWS[1:]], ROWS[0]), "line 1 looks like part of the table"),
    "damaged parquet": (b"PAR1 and no more", "damaged Parquet"),
    "damaged workbook": (b"PK\x03\x04 and no more", "no readable xlsx"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_faults_are_named(form):
    content, message = REFUSED[form]
    with pytest.raises(ValueError, match=message):
        assert_is_clean(write("loans.csv", content))


def test_a_value_given_as_the_target_does_not_become_the_header():
    with pytest.raises(ValueError, match="choose among its columns: age, income, city, sex, outcome"):
        Table(write("loans.csv", CLEAN), target="approved").load()


def test_a_missing_table_and_a_folder_are_named():
    with pytest.raises(FileNotFoundError, match=r"absent\.csv does not exist"):
        assert_is_clean("absent.csv")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        assert_is_clean(".")


def test_an_ambiguous_number_is_never_guessed():
    path = write("t.csv", "x;y\n7;a\n1.234;b\n")
    with pytest.raises(ValueError, match=r"line 3: 'x' is '1.234'.*`decimal`"):
        read_table(path, ["y"]).numbers("x")
    assert read_table(path, ["y"], decimal=",").numbers("x").tolist() == [7, 1234]
    assert read_table(path, ["y"], decimal=".").numbers("x").tolist() == [7, 1.234]


@pytest.mark.parametrize(
    ("text", "value"), [("x;z\n1.234;0,5\n", 1234), ("x;z\n1,234;0,5\n", 1.234), ("x,z\n1.234,5\n", 1.234)]
)
def test_the_rest_of_the_file_settles_an_ambiguous_number(text, value):
    assert read_table(write("t.csv", text), ["x"]).numbers("x").tolist() == [value]


def test_each_file_has_its_own_decimal_mark():
    source = Table(write("a.csv", CLEAN), test_path=write("b.csv", SEMICOLONS), target="outcome")
    data = fitted(source)
    assert torch.equal(inputs_of(data.train), inputs_of(data.test))


@given(
    st.lists(
        st.tuples(st.floats(-1e12, 1e12), st.text('ab,;"|\t\n é', min_size=1).map(lambda text: f"<{text}>")),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("|", ",")]),
)
def test_whatever_pandas_writes_is_read_back(rows, style):
    pd.DataFrame(rows, columns=["number", "text"]).to_csv("t.csv", index=False, sep=style[0], decimal=style[1])
    sheet = read_table("t.csv", ["text"], decimal=style[1])
    assert list(zip(sheet.numbers("number").tolist(), sheet.texts("text"), strict=True)) == rows


def test_rows_survive_being_read_in_chunks(monkeypatch):
    monkeypatch.setattr(_text, "_CELLS_PER_CHUNK", 10)
    assert_is_clean(write("loans.csv", CLEAN))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(("limit", "value"), [("BYTES", 100), ("ROWS", 5), ("COLUMNS", 4), ("CELLS", 29)])
def test_limits_are_refused_before_any_row_is_parsed(monkeypatch, suffix, limit, value):
    write("loans.csv", CLEAN)
    pd.DataFrame(ROWS, columns=HEADER).to_parquet("loans.parquet")
    monkeypatch.setattr(_text, f"MAX_{limit}", value)
    monkeypatch.setattr(_reader, "collect", None)
    with pytest.raises(ValueError, match=f"more than {value} {limit.lower()}"):
        assert_is_clean(f"loans.{suffix}")


def test_a_workbook_is_measured_before_it_is_unpacked(monkeypatch):
    with zipfile.ZipFile("big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", " " * 100_000)
    monkeypatch.setattr(_reader, "MAX_WORKBOOK_BYTES", 10 * Path("big.xlsx").stat().st_size)
    with pytest.raises(ValueError, match="limit for a workbook"):
        assert_is_clean("big.xlsx")
