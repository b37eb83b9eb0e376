import csv
import inspect
import json
import math
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningDataModule
from scipy import stats

from lightning_robust import DPSGD, ERM, SAM, compare
from lightning_robust.cli import main
from lightning_robust.config._fingerprint import fingerprint, is_later_default
from lightning_robust.reports import Comparison
from lightning_robust.workflows.compare._plots import pareto_front
from tests.compatibility.record import NAMES
from tests.support import flat_weights, loader, network

FAST = {"max_epochs": 1}


class Blobs(LightningDataModule):
    train_dataloader = staticmethod(partial(loader, 48, shuffle=True))
    val_dataloader = staticmethod(partial(loader, 24, seed=1))
    test_dataloader = staticmethod(partial(loader, 24, seed=2))


class Counted(ERM):
    """Counts its fits, and can be told to stop one as Ctrl-C would."""

    fits, interrupt_at = 0, None

    def on_fit_start(self):
        Counted.fits += 1
        if Counted.fits == Counted.interrupt_at:
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def reset_count():
    Counted.fits, Counted.interrupt_at = 0, None


def test_intervals_and_paired_differences_match_scipy():
    result = compare({"plain": ERM, "sharp": partial(SAM, rho=2.0), "same": ERM}, Blobs, trainer=FAST, seeds=3)
    plain, sharp = ([*result.values(name, "loss").values()] for name in ("plain", "sharp"))
    assert len(set(plain)) == 3
    assert result.estimate("plain", "loss")[1:3] == pytest.approx(stats.ttest_1samp(plain, 0).confidence_interval())
    assert result.difference("sharp", "loss")[1:3] == pytest.approx(stats.ttest_rel(sharp, plain).confidence_interval())
    assert result.difference("same", "loss") == (0, 0, 0, 3)
    assert Comparison.load("runs/compare/results.json").to_dict() == result.to_dict()
    assert all(Path(f"runs/compare/{name}.png").read_bytes()[1:4] == b"PNG" for name in ("results", "tradeoff"))


def test_resumes_without_redoing_runs_and_notices_changed_settings():
    def run(rate):
        return compare({"a": lambda: Counted(learning_rate=rate)}, Blobs(), trainer=FAST, seeds=3)

    Counted.interrupt_at = 2
    with pytest.raises(SystemExit):
        run(0.01)
    first = run(0.01)
    assert Counted.fits == 4
    assert run(0.01).runs == first.runs and Counted.fits == 4
    assert run(0.02).values("a", "loss") != first.values("a", "loss") and Counted.fits == 7


def test_candidates_are_chosen_on_validation_data_and_not_trained_twice():
    entry = {"model": Counted, "candidates": [{"learning_rate": 1e-6}, {"learning_rate": 0.02}]}
    result = compare({"tuned": entry}, Blobs, trainer=FAST, seeds=2, select="loss")
    assert [trial["chosen"] for trial in result.tuning["tuned"]] == [False, True]
    assert Counted.fits == 3
    assert len(list(Path().rglob("test.json"))) == 2
    untuned = compare({"fixed": partial(ERM, learning_rate=0.02)}, Blobs, trainer=FAST, seeds=2, output_dir="other")
    assert untuned.values("fixed", "loss") == result.values("tuned", "loss")


def test_the_command_survives_a_failing_run_and_keeps_labels_as_text(capsys):
    label = "=1+1 [red]$x^$ \x1b[2J"
    Path("sam.yaml").write_text("model: {class_path: SAM, init_args: {rho: 0.5}}")
    methods = {
        "broken": {"class_path": "SAM", "init_args": {"rho": -1}},
        label: {"class_path": "ERM", "data": {"imbalance_ratio": 2}},
        "sam": "sam.yaml",
    }
    config = {"methods": methods, "shared": {"model": "linear"}, "baseline": "sam", "seeds": 1}
    Path("study.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    assert main(["compare", "-c", "study.yaml", "--data=LongTailedDataModule", "--trainer.max_epochs=1"]) == 1
    shown = capsys.readouterr()
    assert "[red]" in shown.out and "\x1b[2J" not in shown.out + shown.err
    assert "error: broken, seed 0: ValueError: `rho` is -1" in shown.err
    with Path("runs/compare/runs.csv").open() as file:
        assert [row["method"] for row in csv.DictReader(file)] == [f"'{label}", "sam"]
    summary = json.loads(Path("runs/compare/results.json").read_text(), parse_constant=pytest.fail)["summary"]
    assert summary["broken"]["accuracy"]["mean"] is None
    assert summary["sam"]["accuracy"]["low"] is None and math.isfinite(summary["sam"]["accuracy"]["mean"])


def test_a_metric_of_failed_runs_does_not_hide_their_error():
    options = {"trainer": FAST, "seeds": 1, "metrics": ["accuracy", "epsilon"]}
    result = compare({"plain": ERM, "private": partial(DPSGD, target_epsilon=-1)}, Blobs, **options)
    assert "target_epsilon" in result.failures[0]["error"] and "plain" in str(result)
    with pytest.raises(ValueError, match="`metrics` is 'epsilon'"):
        compare({"plain": ERM}, Blobs, **options)


def test_a_study_in_which_nothing_runs_keeps_the_old_tables():
    compare(["ERM"], Blobs, trainer=FAST, seeds=1)
    before = Path("runs/compare/results.json").read_bytes()
    assert compare(["Nonesuch"], Blobs, trainer=FAST, seeds=1).failures
    assert Path("runs/compare/results.json").read_bytes() == before


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        (["ERM"], {"baseline": "SAM"}, "Choose one of: ERM"),
        (["ERM"], {"seeds": [1, 1]}, "none twice"),
        (["ERM", "ERM"], {}, "same name"),
        ({"a": ERM()}, {}, "new module"),
        ({"a": {"class_path": "SAM", "rho": 1}}, {}, "init_args"),
    ],
)
def test_bad_studies_are_refused_before_any_run(methods, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(methods, Blobs, **options)
    assert not Path("runs").exists()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, unique=True))
def test_pareto_front_equals_a_sweep(points):
    front = []
    for point in sorted(points, reverse=True):
        if not front or point[1] > front[-1][1]:
            front.append(point)
    assert [points[index] for index in pareto_front(points)] == front[::-1]


def test_no_run_starts_from_another_runs_training():
    shared = network()
    before = flat_weights(shared).clone()
    copied = compare({"a": ERM, "b": ERM}, Blobs(), shared={"model": shared}, trainer=FAST, seeds=1)
    assert copied.values("a", "loss") == copied.values("b", "loss") != {}
    assert flat_weights(shared).equal(before)
    reused = compare({"reused": lambda: ERM(shared)}, Blobs(), trainer=FAST, seeds=2)
    assert len(reused.runs) == 1 and "an earlier run has trained" in reused.failures[0]["error"]


def test_settings_kept_as_hyperparameters_or_arrays_name_the_run():
    class Own(Blobs):
        def __init__(self, noise, cell=0.0):
            super().__init__()
            self.save_hyperparameters("noise")
            self.table = np.full((2, 2), cell)

    assert fingerprint(Own(0.1)) == fingerprint(Own(0.1))
    assert len({fingerprint(Own(0.1)), fingerprint(Own(0.2)), fingerprint(Own(0.1, 1.0))}) == 3


def test_an_argument_added_to_a_released_class_does_not_rename_stored_runs():
    unlisted = {}
    for name, recorded in json.loads(NAMES.read_text()).items():
        is_result = name.startswith(("reports.", "lightning-robust "))
        if recorded and not is_result and inspect.isclass(cls := resolve_name(f"lightning_robust.{name}")):
            released = {parameter.partition("=")[0] for parameter in recorded}
            for key, parameter in inspect.signature(cls.__init__).parameters.items():
                is_listed = is_later_default(name, key, parameter.default)
                if key not in released and parameter.default is not parameter.empty and not is_listed:
                    unlisted[f"{name}.{key}"] = parameter.default
    assert unlisted == {}, "add these to LATER_ARGUMENTS"
    choices = ({}, {"preprocessing": "auto"}, {"preprocessing": "published"})
    unset, default, other = (fingerprint({"class_path": "TimmClassifier", "init_args": given}) for given in choices)
    assert unset == default != other
