"""Features, splits and images of a Table, and what travels with a checkpoint."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from lightning_robust import ERM
from lightning_robust.data import DemographicDataModule
from lightning_robust.data.sources import Table
from tests.support import quiet_trainer
from tests.tables.support import HEADER, ROWS, csv_text, fitted, greys_of, inputs_of, write, write_image


@pytest.fixture
def people():
    """120 visits of 30 patients, whose outcome follows from the dose."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "patient": [f"p{index % 30}" for index in range(120)],
            "dose": random.normal(50, 10, 120).round(2),
            "site": random.choice(["north", "south", "west"], 120),
            "sex": ["f", "m"] * 60,
        }
    )
    frame["outcome"] = np.where(frame.dose > 50, "well", "ill")
    frame.to_csv("people.csv", index=False)
    return frame


def people_data(**options):
    source = Table("people.csv", target="outcome", group="sex", unit="patient")
    return DemographicDataModule(source, batch_size=16, **options)


def loans(text=None, **options):
    return Table(write("loans.csv", text or csv_text()), **{"target": "outcome", **options})


def test_encoders_see_the_training_rows_only_and_patients_stay_on_one_side(people):
    data = people_data()
    data.setup("fit")
    splits = [data.train_set, data.val_set, data.test_set]
    frames = [people.iloc[split.rows.numpy()] for split in splits]
    oracle = make_column_transformer((StandardScaler(), ["dose"]), (OneHotEncoder(), ["site", "sex"])).fit(frames[0])
    for split, frame in zip(splits, frames, strict=True):
        torch.testing.assert_close(inputs_of(split), torch.tensor(oracle.transform(frame), dtype=torch.float32))
    assert sum(map(len, frames)) == 120
    assert sum(frame.patient.nunique() for frame in frames) == 30


def test_predict_needs_only_the_checkpoint_and_the_new_rows(people):
    module, data, trainer = ERM("linear"), people_data(), quiet_trainer()
    trainer.fit(module, data)
    trainer.save_checkpoint("run.ckpt")
    torch.load("run.ckpt", weights_only=True)
    expected = module.eval()(inputs_of(data.test_set)).softmax(1)
    new_rows = people.iloc[data.test_set.rows.numpy()][["sex", "site", "dose"]].rename(columns=str.upper)
    new_rows.to_csv("new.csv", sep=";", decimal=",", index=False)
    Path("people.csv").unlink()
    predicted = quiet_trainer().predict(ERM("linear"), people_data(predict_path="new.csv"), ckpt_path="run.ckpt")
    torch.testing.assert_close(torch.cat(predicted), expected)


@pytest.mark.parametrize("restore_first", [True, False])
def test_restored_encoders_win_over_the_rows_at_hand(restore_first):
    first = loans()
    expected = inputs_of(fitted(first).train)[2:5]
    state = json.loads(json.dumps(first.state_dict()))
    second = loans(csv_text(ROWS[2:5]))
    if restore_first:
        second.load_state_dict(state)
    data = fitted(second)
    if not restore_first:
        second.load_state_dict(state)
    assert torch.equal(inputs_of(data.train), expected)


def test_state_of_another_format_is_refused():
    with pytest.raises(ValueError, match="format 99"):
        loans().load_state_dict({"format_version": 99})


def test_unseen_and_missing_values_of_new_rows_are_handled_and_stated():
    source = loans(features=["age", "city"])
    fitted(source)
    with pytest.warns(UserWarning) as caught:
        new = source.load_unlabelled(write("new.csv", "city,age\nOSLO,\nRome,23\n"))
    ages = np.array([row[0] for row in ROWS])
    assert source.feature_names == ["age", "city = köln, nord", "city = oslo", "city = são paulo"]
    expected = [[0, 0, 1, 0], [(23 - ages.mean()) / ages.std(), 0, 0, 0]]
    torch.testing.assert_close(inputs_of(new), torch.tensor(expected, dtype=torch.float32))
    assert (new.targets.tolist(), new.sample_names()) == ([-1, -1], ["new.csv:2", "new.csv:3"])
    gap, unseen = (str(warning.message) for warning in caught)
    assert "'age' is missing" in gap and "new.csv, line 2" in gap
    assert "'Rome' in new.csv, line 3" in unseen
    with pytest.raises(ValueError, match=r"new\.csv has no column 'age'"):
        source.load_unlabelled(write("new.csv", "city,sex\nOslo,male\n"))


def test_gaps_in_training_get_features_of_their_own():
    source = loans("x,c,same,outcome\n1,a,0.1,no\n?,,0.1,yes\n3,a,0.1,no\n")
    inputs = inputs_of(fitted(source).train)
    assert source.feature_names == ["x", "x is missing", "same", "c is missing", "c = a"]
    torch.testing.assert_close(inputs, torch.tensor([[-1.0, 0, 0, 0, 1], [0, 1, 0, 1, 0], [1, 0, 0, 0, 1]]))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_number_can_stand_for_a_gap(suffix):
    frame = pd.DataFrame({"x": [1.0, -999.0, 3.0], "outcome": ["no", "yes", "no"]})
    getattr(frame, f"to_{suffix}")(f"t.{suffix}", index=False)
    data = fitted(Table(f"t.{suffix}", target="outcome", missing_values=[-999]))
    assert inputs_of(data.train).tolist() == [[-1, 0], [0, 1], [1, 0]]


def test_encoders_fitted_on_a_public_table_do_not_depend_on_the_private_rows():
    public = write("public.csv", csv_text([row[:4] for row in ROWS], HEADER[:4]))
    states = []
    for rows in (ROWS, [*ROWS, [99, 1e9, "Oslo", "male", "denied"]]):
        source = loans(csv_text(rows), fit_on=public)
        fitted(source)
        states.append(source.state_dict())
    assert states[0] == states[1] != {}


def test_feature_options():
    source = loans(ignore=["City", "sex"], categorical=["age"], group="sex")
    fitted(source)
    assert source.feature_names == ["income", *(f"age = {age}" for age in (15, 23, 35, 47, 60, 61))]
    source = loans(target="age > 40", features=None, ignore=["city", "sex", "outcome"])
    fitted(source)
    assert source.feature_names == ["income"]


def test_rows_work_in_a_spawned_worker_and_refuse_to_before_fitting():
    source = loans()
    train = source.load().train
    with pytest.raises(ValueError, match="not fitted"):
        train[0]
    source.fit(train)
    assert torch.equal(inputs_of(pickle.loads(pickle.dumps(train))), inputs_of(train))


def test_an_id_is_no_feature(people):
    people.assign(patient=[f"p{index}" for index in range(120)]).to_csv("people.csv", index=False)
    with pytest.raises(ValueError, match=r"'patient' has 120 different texts.*`ignore`"):
        fitted(Table("people.csv", target="outcome"))
    assert fitted(Table("people.csv", target="outcome", name="patient")).train.sample_names()[:2] == ["p0", "p1"]


def with_split(words):
    return csv_text([[*row, word] for row, word in zip(ROWS, words, strict=True)], [*HEADER, "part"])


def test_a_split_column_and_a_test_file():
    text = with_split(["train", "Training", "VAL", "test", "train", "validation"])
    data = loans(
        text, split="part", test_path=write("more.csv", csv_text([row[::-1] for row in ROWS[:1]], HEADER[::-1]))
    ).load()
    assert data.train.sample_names() == ["loans.csv:2", "loans.csv:3", "loans.csv:6"]
    assert data.val.sample_names() == ["loans.csv:4", "loans.csv:7"]
    assert data.test.sample_names() == ["loans.csv:5", "more.csv:2"]


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        (["train"] * 5 + ["tset"], {}, "line 7: 'part' is 'tset'.*train, training, val"),
        (["train"] * 5 + [""], {}, "line 7: 'part' has no value"),
        (["test"] * 6, {}, "no training rows"),
        (["test", "train", "train"] + ["test"] * 3, {}, "line 2: the class 'denied' occurs in no training row"),
        (["train"] * 5 + ["test"], {"unit": "city"}, r"'Köln, Nord' is in both the training set \(.*line 3\).*line 7"),
        (["train"] * 6, {"features": ["age", "outcome"]}, "both the target and one of the `features`"),
        (["train"] * 6, {"ignore": HEADER}, "No column of loans.csv is left"),
        (["train"] * 6, {"test_path": "short.csv"}, "short.csv has no column 'income'"),
        (["train"] * 6, {"encoding": "ansi-ish"}, "`encoding` is 'ansi-ish'"),
        (["train"] * 6, {"image": "city", "features": ["age"]}, "the images are the only inputs"),
    ],
)
def test_bad_splits_and_options_are_explained(words, options, message):
    write("short.csv", "age,outcome\n1,denied\n")
    with pytest.raises(ValueError, match=message):
        loans(with_split(words), split="part", **options).load()


def image_table(files, **options):
    for grey in (10, 20, 30):
        write_image(f"study/scans/{grey}.png", grey)
    text = csv_text([[file, ["ill", "well"][index % 2]] for index, file in enumerate(files)], ["file", "outcome"])
    return Table(write("study/labels.csv", text), target="outcome", image="file", size=4, **options)


def test_image_paths_are_relative_to_their_table():
    source = image_table(["scans/30.png", "scans\\10.png", Path("study/scans/20.png").absolute()], channels=1)
    train = fitted(source).train
    assert (greys_of(train), train[0][0].shape, source.state_dict()) == ([30, 10, 20], (1, 4, 4), {})
    assert greys_of(source.load_unlabelled(write("new.csv", "file\nstudy/scans/20.png\n"))) == [20]
    assert greys_of(source.load_unlabelled(Path("study/scans"))) == [10, 20, 30]
    assert greys_of(image_table(["20.png", "10.png"], image_root="study/scans").load().train) == [20, 10]


def test_an_image_listed_twice_is_one_unit():
    assert image_table(["scans/10.png", "scans/20.png", "scans/10.png"]).load().train.units.tolist() == [0, 1, 0]


def test_a_missing_image_is_named_at_once_and_a_broken_one_when_it_is_read():
    with pytest.raises(FileNotFoundError, match=r"scans/40\.png"):
        image_table(["scans/10.png", "scans/40.png"]).load()
    write("study/scans/page.png", "<html>Sign in</html>")
    train = image_table(["scans/10.png", "scans/page.png"]).load().train
    with pytest.raises(ValueError, match=r"page\.png is an HTML page"):
        train[1]
