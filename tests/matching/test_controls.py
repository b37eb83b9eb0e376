"""The command that tries to falsify matching."""

import json
from functools import partial
from pathlib import Path

import pytest
import yaml

from lightning_robust import ERM, PMH
from lightning_robust.cli import main
from lightning_robust.data import ShiftedDataModule
from lightning_robust.nuisance import AugmentationEstimator, IsotropicEstimator
from lightning_robust.reports import Comparison, ControlsReport, controls
from lightning_robust.workflows._controls import judge
from tests.support import network


def report(metric="shifted_accuracy", **changes):
    scores = {"ERM": [0.3, 0.31, 0.32], "matched": [0.8, 0.82, 0.81], "isotropic": [0.5, 0.51, 0.5]}
    scores |= {"wrong-W": [0.49, 0.51, 0.51], "signal-W": [0.1, 0.12, 0.11], **changes}
    runs = [
        {"method": method, "seed": seed, "scores": {metric: value}}
        for method, values in scores.items()
        for seed, value in enumerate(values)
    ]
    comparison = Comparison(methods=list(scores), baseline="ERM", stage="test", runs=runs)
    return ControlsReport(
        comparison=comparison, metric=metric, predictions=judge(comparison, metric, 0.05), eigengap=None
    )


@pytest.mark.parametrize(
    ("changes", "outcomes", "verdict"),
    [
        ({}, "held held held held held", "held"),
        ({"isotropic": [0.9, 0.91, 0.92]}, "held missed held missed held", "missed"),
        ({"wrong-W": [0.3, 0.9, 0.5]}, "held held undecided undecided held", "undecided"),
        ({"signal-W": [0.4, 0.42, 0.41]}, "held held held held missed", "held"),
        ({"matched": [0.8]}, "undecided undecided undecided held held", "undecided"),
        ({"isotropic": []}, "held undecided held undecided held", "undecided"),
        ({"metric": "shifted_loss"}, "missed missed missed held missed", "missed"),
    ],
)
def test_a_prediction_holds_only_if_its_whole_interval_does(changes, outcomes, verdict):
    found = report(**changes)
    assert [prediction.outcome for prediction in found.predictions] == outcomes.split()
    assert found.verdict == verdict


def test_the_command_runs_every_arm_and_writes_the_verdict(capsys):
    arguments = {"covariance": {"class_path": "AugmentationEstimator"}, "learning_rate": 0.01, "model": "linear"}
    config = {
        "model": {"class_path": "PMH", "init_args": arguments},
        "data": {"class_path": "ShiftedDataModule", "init_args": {"batch_size": 128}},
        "trainer": {"max_epochs": 6, "limit_val_batches": 0},
        "seeds": 2,
        "candidates": [{"weight": 0.0}, {"weight": 1.0, "cap": None}],
        "others": {"plain": "ERM"},
    }
    Path("study.yaml").write_text(yaml.safe_dump(config))
    assert not main(["controls", "--config", "study.yaml"])
    comparison, stored = Comparison.load("runs/controls/results.json"), Path("runs/controls/controls.json")
    written = json.loads(stored.read_text())
    assert comparison.methods == ["ERM", "matched", "augmentation", "isotropic", "wrong-W", "signal-W", "plain"]
    assert comparison.values("ERM", "shifted_accuracy") == comparison.values("plain", "shifted_accuracy")
    assert all(comparison.difference("matched", "shifted_accuracy", arm).mean > 0.05 for arm in ("ERM", "wrong-W"))
    assert [trial["chosen"] for trial in written["tuning"]["matched"]] == [False, True]
    assert (written["eigengap"]["rank"], written["eigengap"]["verdict"]) == (8, "good")
    assert Path("runs/controls/spectrum.png").exists()
    assert "matched beats wrong-W" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (PMH, {}, "nothing to control for"),
        (partial(PMH, covariance=IsotropicEstimator()), {}, "nothing to control for"),
        (ERM, {}, "must describe a PMH"),
        (partial(PMH, network(), covariance=AugmentationEstimator()), {}, "needs a new network"),
        (partial(PMH, covariance=AugmentationEstimator()), {"others": {"ERM": ERM}}, "one of the arms"),
    ],
)
def test_what_cannot_be_controlled_is_refused_before_any_run(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        controls(model, ShiftedDataModule, **options)
    assert not Path("runs").exists()


def test_other_methods_get_a_network_that_was_given_by_position():
    matched = partial(PMH, "linear", covariance=AugmentationEstimator(max_samples=64))
    others = {"same": ERM, "own": partial(ERM, "mlp")}
    options = {"trainer": {"max_steps": 2, "limit_val_batches": 0}, "seeds": 1, "progress": False}
    comparison = controls(matched, ShiftedDataModule(), others=others, **options).comparison
    assert not comparison.failures
    assert comparison.values("ERM", "loss") == comparison.values("same", "loss") != comparison.values("own", "loss")
