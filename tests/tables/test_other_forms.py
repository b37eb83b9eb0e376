"""Data frames, JSON Lines, files with no header and image ids read as the plain table does."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from lightning_robust import ERM
from lightning_robust.config._fingerprint import fingerprint
from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import ImageFolder, Table
from tests.support import quiet_trainer
from tests.tables.support import HEADER, ROWS, csv_text, fitted, greys_of, inputs_of, labels_of, write, write_image
from tests.tables.test_reading import assert_is_clean

pytestmark = pytest.mark.filterwarnings("error::UserWarning:lightning_robust")

FRAME = pd.DataFrame(ROWS, columns=HEADER)
JSON_LINES = FRAME.to_json(orient="records", lines=True)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_axis([9, 3, 5, 1, 8, 2]).astype({"city": "category", "age": "Int64"}),
        FRAME.set_index("outcome"),
        pa.table(FRAME).set_column(2, "city", pa.array(list(FRAME.city), pa.string_view()).dictionary_encode()),
        pa.concat_tables([pa.table(FRAME[:2]), pa.table(FRAME[2:])]),
    ],
)
def test_a_frame(frame):
    assert_is_clean(frame)


def test_a_frame_may_be_the_test_set_and_counts_its_rows_from_zero():
    data = fitted(Table(write("loans.csv", csv_text()), test_path=FRAME[::-1], target="outcome"))
    assert torch.equal(inputs_of(data.test), inputs_of(data.train).flip(0))
    assert data.test.sample_names()[:2] == ["<DataFrame>:0", "<DataFrame>:1"]


class Dataset:
    """What `Table` uses of a Hugging Face dataset."""

    def __init__(self, **columns):
        self._table = pa.table(columns)
        self.shape, self.features = self._table.shape, {"label": SimpleNamespace(names=["pos", "neg"]), "x": object()}

    def with_format(self, kind):
        return {"arrow": self._table}[kind]


def test_class_labels_of_a_dataset_keep_their_names_and_order():
    train, test = Dataset(x=[1, 2, 3], label=[1, 0, 1]), Dataset(x=[4, 5], label=[-1, 0])
    with pytest.warns(UserWarning, match="Left out 1 of 5 rows.*<Dataset>, row 0"):
        data = Table(train, test_path=test, target="label", drop_incomplete=True).load()
    assert (data.class_names, data.train.targets.tolist()) == (["pos", "neg"], [1, 0, 1])
    assert labels_of(data, data.test) == ["pos"]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME[:0], "has no rows"),
        (FRAME.assign(age=[1, "x", 3, 4, 5, 6]), "column age.*one type"),
        (FRAME.assign(outcome=[None, *FRAME.outcome[1:]]), "<DataFrame>, row 0: 'outcome' has no value"),
        (FRAME.age, "Cannot read <Series> as a table"),
        ({"train": FRAME}, "one split"),
        (np.zeros((3, 2)), "cannot be turned into Arrow"),
    ],
)
def test_a_bad_frame_is_explained(frame, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Table(frame, target="outcome").load()


def test_a_checkpoint_holds_no_frame_and_predicts_from_a_file():
    data, trainer = SourceDataModule(Table(FRAME, target="outcome"), val_fraction=0, test_fraction=0), quiet_trainer()
    trainer.fit(module := ERM("linear"), data)
    trainer.save_checkpoint("run.ckpt")
    torch.load("run.ckpt", weights_only=True)
    new = SourceDataModule(Table("absent.csv", target="outcome"), predict_path=write("new.jsonl", JSON_LINES))
    predicted = quiet_trainer().predict(ERM("linear"), new, ckpt_path="run.ckpt")
    torch.testing.assert_close(torch.cat(predicted), module.eval()(inputs_of(data.train_set)).softmax(1))


@pytest.mark.parametrize("kind", [pd.DataFrame, pa.table])
def test_stored_runs_are_named_by_a_frames_content(kind):
    frames = [kind({"x": [1, last], "y": ["a", "b"]}) for last in (2, 2, 3)]
    first, same, other = (fingerprint(SourceDataModule(Table(frame, target="y"))) for frame in frames)
    assert first == same != other


def test_new_options_rename_stored_runs_only_when_they_are_set():
    sources = (None, ImageFolder("a"), Table("a", target="y"))
    # As the first release names them.
    assert [fingerprint(SourceDataModule(source)) for source in sources] == ["b125975f6a", "679d6151a2", "8736cd58ef"]
    assert fingerprint(ImageFolder("a", class_order="numeric")) != fingerprint(ImageFolder("a"))


@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES,
        JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        JSON_LINES.replace('"age":35', '"age":"35"').encode("utf-16"),
    ],
)
def test_json_lines(content):
    assert_is_clean(write("loans.JSONL", content))


def test_json_lines_with_gaps_late_keys_and_lists():
    rows = [
        {"y": True, "x": 1.234, "tags": 1},
        {"x": None, "y": False},
        {"y": True, "x": 3.234, "c": "\ud83d", "tags": []},
    ]
    source = Table(write("t.ndjson", "\n\n".join(map(json.dumps, rows))), target="y")
    with pytest.warns(UserWarning, match="neither text nor numbers in t.ndjson: tags"):
        data = fitted(source)
    assert (data.class_names, source.feature_names[:3]) == (["false", "true"], ["x", "x is missing", "c is missing"])
    assert source.state_dict()["encodings"][0]["mean"] == pytest.approx(2.234)
    assert data.train.sample_names() == ["t.ndjson:1", "t.ndjson:3", "t.ndjson:5"]


@pytest.mark.parametrize(("text", "line"), [(JSON_LINES[:-9], 6), ("[1, 2]\n", 1), ('{\n"a": 1\n}', 1)])
def test_a_line_that_is_no_json_object_is_named(text, line):
    with pytest.raises(ValueError, match=f"t.jsonl, line {line} is not one whole JSON object"):
        Table(write("t.jsonl", text), target="outcome").load()


@pytest.mark.parametrize("separator", ",;\t|")
def test_a_file_with_no_header(separator):
    text = csv_text(separator=separator)
    assert_is_clean(write("loans.data", text.partition("\n")[2]), column_names=HEADER)
    assert_is_clean(write("loans.csv", text), column_names=HEADER)


def test_new_rows_need_every_column_or_a_header():
    source = Table(write("t.csv", "a,1,5\nb,3,7\n"), target="y", column_names=["y", "x", "z"])
    fitted(source)
    for text in (",3,5\n", "z;x\n5;3\n"):
        assert inputs_of(source.load_unlabelled(write("new.csv", text))).tolist() == [[1, -1]]
    with pytest.raises(ValueError, match="line 1 has 2 cells, but there are 3 columns"):
        source.load_unlabelled(write("new.csv", "3,5\n"))
    with pytest.raises(ValueError, match="`column_names` is 'y,x,z'"):
        Table("t.csv", target="y", column_names="y,x,z")


def test_image_ids_find_their_files():
    for name, grey in {"007.png": 10, "7.BMP": 20, "deep/1.2.3.png": 30, "8.png": 40, "8.bmp": 50}.items():
        write_image(f"scans/{name}", grey)

    def load(*ids):
        frame = pd.DataFrame({"id": ids, "y": [index % 2 for index in range(len(ids))]})
        return Table(frame, target="y", image="id", image_root="scans", size=4).load().train

    train = load("007", "7", "deep/1.2.3", "8.bmp")
    assert (greys_of(train), train.sample_names()[0]) == ([10, 20, 30, 50], "007")
    with pytest.raises(ValueError, match=r"both scans.8\.bmp and scans.8\.png"):
        load("7", "8")
    with pytest.raises(FileNotFoundError, match="1 of 2 images"):
        load("7", "9")
