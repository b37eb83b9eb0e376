"""`audit(slices=True)`: the search, thresholds, a baseline, and slices that are given."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import Table
from tests.audit.models import CLEAN_ONLY, run
from tests.tables.support import csv_text, write


def people(size=3000, rows_each=1):
    """The label is the sign of `score`, except for those of 60 or over in York, for whom it is the opposite."""
    random = np.random.default_rng(0)
    score, age, town = random.normal(size=size), random.integers(18, 90, size), random.choice(["York", "<Bath>"], size)
    labels = (score > 0) != ((age >= 60) & (town == "York"))
    rows = zip((score + np.sign(score)).tolist(), age, town, range(size), np.where(labels, "yes", "no"), strict=True)
    text = csv_text([row for row in rows for _ in range(rows_each)], ["score", "Age", "Town", "id", "y"])
    return SourceDataModule(Table(write("t.csv", text), target="y", unit="id"), test_fraction=0.8, batch_size=500)


class ReadsScore(nn.Module):
    def forward(self, rows):
        return 5 * rows[:, 0]


def test_a_table_gives_a_rule_in_its_own_terms():
    report = run(ReadsScore(), people(), slices=True, thresholds="worst_slice_accuracy >= 0.5")
    (found,) = report.slices
    assert (found["name"], found["class"], found["accuracy"]["value"]) == ("Age ≥ 60 and Town = York", None, 0)
    assert found["examples"][0].startswith("t.csv:") and not found["ambiguous"]
    assert report.findings[0]["kind"] == "slice" and not report.passed
    assert "but only 0.0% of the time for samples with Age ≥ 60 and Town = York." in str(report)
    assert found["name"] in report.page.read_text() and found["name"] in Path("report/audit.csv").read_text()


def test_repeated_rows_of_a_person_do_not_narrow_the_interval():
    once, fivefold = (run(ReadsScore(), people(800, rows), slices=True).slices[0]["accuracy"] for rows in (1, 5))
    assert fivefold["count"] > 3 * once["count"] and fivefold["high"] > once["high"] / 2


def test_without_the_option_nothing_is_searched_and_a_threshold_fails():
    report = run(ReadsScore(), people(), thresholds="worst_slice_accuracy >= 0")
    assert report.slices == [] and not report.passed and "--slices" in report.figures["slices"]["skipped"]


def embeddings(seed, size=1500, share=0.15):
    """The first feature gives the class, but the wrong one in a cluster. Also returns who is in that."""
    random = torch.Generator().manual_seed(seed)
    labels, inside = torch.arange(size) % 2, torch.rand(size, generator=random) < share
    inputs = torch.randn(size, 8, generator=random) + 10 * inside[:, None] * (torch.arange(8) == 3)
    inputs[:, 0] += 10 * ((labels != inside).float() - 0.5)
    return DataLoader(TensorDataset(inputs, labels), 500), inside


def network(order=range(8), bias=0.0):
    """Its features are its inputs in `order`."""
    body, head = nn.Linear(8, 8, bias=False), nn.Linear(8, 1)
    body.weight.data = torch.eye(8)[list(order)]
    head.weight.data, head.bias.data = body.weight.data[:, :1].T.clone(), torch.tensor([bias])
    return nn.Sequential(body, head)


def test_stored_slices_are_measured_on_all_new_samples_with_the_original_features():
    original = network()
    run(original, embeddings(0)[0], slices=True, **CLEAN_ONLY)
    stored = [row for row in json.loads(Path("report/audit.json").read_text())["slices"]["rows"] if row["confirmed"]]
    data, inside = embeddings(1)
    says_yes = network(reversed(range(8)), bias=100.0)
    report = run(says_yes, data, baseline=original, slices=stored, **CLEAN_ONLY)
    (row,), worst = report.slices, report.summary["worst_slice_accuracy"]
    expected = data.dataset.tensors[1][inside].float().mean().item()
    assert row["accuracy"]["count"] == inside.sum() and row["accuracy"]["baseline"]["value"] == 0
    assert (
        worst["value"] == worst["difference"]["value"] == pytest.approx(expected) and worst["difference"]["low"] > 0.3
    )
    with pytest.raises(ValueError, match="another network's features"):
        run(says_yes, data, slices=stored, **CLEAN_ONLY)
    refitted = copy.deepcopy(original)
    refitted[1].bias.data += 100
    assert run(refitted, data, slices=stored, **CLEAN_ONLY).slices[0]["accuracy"]["value"] == pytest.approx(expected)


def test_a_given_slice_without_samples_fails_its_threshold():
    found = run(network(), embeddings(0)[0], slices=True, **CLEAN_ONLY).slices
    report = run(network(), embeddings(1, share=0)[0], slices=found, thresholds="worst_slice_accuracy >= 0")
    assert not report.passed and "have no samples here" in str(report)


def test_a_sound_model_has_no_slice_and_passes():
    report = run(network(), embeddings(0, share=0)[0], slices=True, thresholds="worst_slice_accuracy >= 0.99")
    assert report.slices == [] and report.passed


@pytest.mark.slow
def test_wide_features_are_narrowed_and_fewer_samples_searched():
    inputs = torch.zeros(1, 5000).expand(9000, -1)
    data = DataLoader(TensorDataset(inputs, torch.zeros(9000, dtype=torch.long)), 1000)
    model = nn.Linear(5000, 2)
    model.bias.data = torch.tensor([1.0, 0.0])
    section = run(model, data, checks=[], slices=True).figures["slices"]
    assert section["searched"] + section["measured"] == pytest.approx(2**24 / 2048, abs=2)


@pytest.mark.parametrize(
    "model, size, words", [(network(), 50, "at least 100 samples"), (ReadsScore(), 200, "ends in an nn.Linear")]
)
def test_what_cannot_be_searched_says_why(model, size, words):
    assert words in run(model, embeddings(0, size)[0], slices=True, **CLEAN_ONLY).figures["slices"]["skipped"]


@pytest.mark.parametrize("slices", ["yes", 1, [{"name": "a"}]])
def test_other_values_are_refused(slices):
    with pytest.raises(TypeError, match="`slices` must be"):
        run(network(), embeddings(0)[0], slices=slices)
