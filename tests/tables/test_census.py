"""Adult and Dutch, from made-up rows in the published layouts."""

import functools
import hashlib
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch

from lightning_robust.data.sources import Adult, Dutch, _adult
from tests.tables.support import fitted, inputs_of, labels_of, write


def adult_row(age, workclass, sex, income):
    return (
        f"{age}, {workclass}, {1000 + age}, Masters, 14, Divorced, Sales, Unmarried, Other, {sex}, 0, 0, 40, Peru, "
        f"{income}\n"
    )


TRAIN = adult_row(30, "Private", "Male", "<=50K") + adult_row(50, "?", "Female", ">50K") + "\n"
TEST = (
    "|1x3 Cross validator\n" + adult_row(60, "Private", "Female", ">50K.") + adult_row(40, "?", "Male", "<=50K.") + "\n"
)


def write_adult(folder="data/adult", train=TRAIN, test=TEST):
    write(f"{folder}/adult.data", train)
    write(f"{folder}/adult.test", test)


@pytest.mark.parametrize("root", ["data", "data/adult"])
def test_adult(root):
    write_adult()
    source = Adult(root)
    data = fitted(source)
    assert data.class_names == ["<=50K", ">50K"]
    assert labels_of(data, data.train) == [("<=50K", "Male"), (">50K", "Female")]
    assert labels_of(data, data.test) == [(">50K", "Female"), ("<=50K", "Male")]
    test = dict(zip(source.feature_names, inputs_of(data.test).T.tolist(), strict=True))
    assert (test["age"], test["workclass is missing"]) == ([2, 0], [0, 1])
    assert not any(name.startswith(("fnlwgt", "income")) for name in test)


@pytest.mark.parametrize("header", ["", ",".join(_adult._COLUMNS[:-1]).replace("-", ".") + "\n"])
def test_adult_predicts_rows_without_an_income(header):
    write_adult()
    source = Adult()
    data = fitted(source)
    rows = "".join(line.rpartition(",")[0] + "\n" for line in TRAIN.splitlines())
    assert torch.equal(inputs_of(source.load_unlabelled(write("new.csv", header + rows))), inputs_of(data.train))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test": TEST[:-40]}, "adult.test, line 3 has 8 cells"),
        ({"test": TEST.replace(">50K.", "rich")}, "adult.test, line 2: 'income' is 'rich'"),
        ({"train": "<html><title>404</title>"}, "adult.data is an HTML page"),
    ],
)
def test_adult_faults_are_placed(files, message):
    write_adult(**files)
    with pytest.raises(ValueError, match=message):
        Adult().load()


def test_adult_says_where_its_files_belong():
    with pytest.raises(FileNotFoundError, match=r"data/adult\. Get adult\.data and adult\.test"):
        Adult().load()


def test_adult_downloads_only_what_is_missing(monkeypatch):
    write_adult("published")
    server = HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory="published"))
    checksums = {"adult.data": "0" * 64, "adult.test": hashlib.sha256(TEST.encode()).hexdigest()}
    monkeypatch.setattr(_adult, "_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setattr(_adult, "_CHECKSUMS", checksums)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("LIGHTNING_ROBUST_OFFLINE", raising=False)
    write("data/adult/adult.data", TRAIN)
    with server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        Adult("data").download()
    assert Path("data/adult/adult.test").read_text() == TEST


CSV = "sex,age,marital_status,occupation\r\nmale,6,1,1\r\nfemale,10,2,0\r\nmale,10,4,0\r\n"
ARFF = (
    "% Note\n@relation census\n\n@attribute sex {2,1}\n@attribute age {10,6}\n@ATTRIBUTE 'Marital_status' {1,2,4}\n"
    "@attribute occupation {5_4_9,2_1}\n\n@data\n\n1,6,1,2_1\n% Another\n2,10,2,5_4_9\n1,10,4,'5_4_9'\n"
)


@pytest.mark.parametrize(("name", "text"), [("dutch.csv", CSV), ("dutch_census_2001.arff", ARFF)], ids=["csv", "arff"])
def test_both_forms_of_dutch_are_all_categories(name, text):
    path = write(f"data/dutch/{name}", text)
    source = Dutch("data")
    data = fitted(source)
    assert labels_of(data, data.train) == [("high-level", "male"), ("low-level", "female"), ("low-level", "male")]
    assert data.train.targets.tolist() == [1, 0, 0]
    assert source.feature_names[:5] == ["sex = female", "sex = male", "age = 6", "age = 10", "marital_status = 1"]
    expected = [[0, 1, 1, 0, 1, 0, 0], [1, 0, 0, 1, 0, 1, 0], [0, 1, 0, 1, 0, 0, 1]]
    assert inputs_of(data.train).tolist() == inputs_of(source.load_unlabelled(path)).tolist() == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.arff", ARFF + "1,6,1,2_1,7\n", "line 15 has 5 cells"),
        ("d.arff", ARFF.replace("2,10,2,5_4_9", "3,10,2,5_4_9"), "line 13: 'sex' is '3'"),
        ("d.arff", CSV, "lacks the @attribute and @data lines"),
        ("d.csv", CSV.replace("male,6", "male,six"), "line 2: 'age' is 'six'"),
    ],
    ids=["surplus cell", "unknown code", "no arff", "no code"],
)
def test_dutch_faults_are_placed(name, text, message):
    with pytest.raises(ValueError, match=message):
        Dutch(write(name, text)).load()


def test_dutch_says_where_its_files_belong():
    with pytest.raises(FileNotFoundError, match=r"dutch\.csv or dutch_census_2001\.arff"):
        Dutch().load()
