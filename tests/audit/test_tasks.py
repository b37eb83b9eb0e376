"""Audits of tasks other than multiclass."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks._task_intervals import Case, simulate_task
from lightning_robust import ERM, audit
from lightning_robust.batch import Batch
from lightning_robust.data import LongTailedDataModule
from lightning_robust.tasks import Task
from lightning_robust.workflows.audit import Evaluator, judge
from lightning_robust.workflows.audit.checks import Drift
from tests.tasks.problems import NAMES, problem

CLEAN = ["classes", "groups"]


def run(model, data, tmp_path, **options):
    return audit(model, data, tmp_path, **{"checks": CLEAN, "verbose": False, **options})


def given(outputs, target, groups=None):
    """A loader whose inputs are the outputs, for an nn.Identity."""
    return DataLoader(TensorDataset(outputs, target, *([] if groups is None else [groups])), 500)


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def logged(module, loader):
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False)
    return {key.split("/")[-1]: value for key, value in trainer.test(module, loader, verbose=False)[0].items()}


@pytest.mark.parametrize("name", NAMES)
def test_figures_are_those_of_scikit_learn_and_of_test(name, tmp_path):
    own = problem(name)
    baseline = copy.deepcopy(own.network)
    for weight in baseline.parameters():
        weight.data += 0.3 * draw(*weight.shape)
    module = ERM(own.network, task=name)
    tested, expected, other = logged(module, own.loader()), own.figures(own.network), own.figures(baseline)
    options = {"checks": "all", "quick": True, "corruptions": ["contrast"], "attack_budgets": 0.05}
    report = run(module, own.loader(), tmp_path, baseline=baseline, **options)
    for key in set(tested) - {"loss"}:
        figure = report.summary[key]
        assert figure["value"] == pytest.approx(tested[key], abs=1e-5)
        assert figure["value"] == pytest.approx(expected[key], abs=1e-5)
        assert figure["difference"]["value"] == pytest.approx(expected[key] - other[key], abs=1e-5)
        assert all(part["low"] <= part["value"] <= part["high"] for part in (figure, figure["difference"]))
    assert [row["name"] for row in report.figures["groups"]["rows"]] == ["0", "1", "2"]
    assert ("Skipped confusions" in str(report)) == (name != "binary")
    assert json.loads((tmp_path / "audit.json").read_text())["data"]["task"] == name


def test_a_group_with_a_larger_error_and_one_with_a_bias_are_named(tmp_path):
    groups, target = torch.arange(1500) % 3, 50 + 10 * draw(1500)
    error = draw(1500, seed=1) * torch.tensor([2.0, 6.0, 2.0])[groups] - 1.5 * (groups == 2)
    gates = ["mae <= 5", "worst_group_mae <= 3"]
    options = {"task": "regression", "group_names": ["a", "<b>", "c"], "thresholds": gates}
    report = run(nn.Identity(), given(target + error, target, groups), tmp_path, **options)
    found = {own["kind"]: own for own in report.findings if own["section"] == "groups"}
    assert "higher for group “<b>”" in found["group"]["title"]
    assert "for group “c”" in found["bias"]["title"] and "too low" in found["bias"]["title"]
    assert [gate["passed"] for gate in report.figures["thresholds"]] == [True, False]
    assert report.figures["next_step"] == "repair(model, data, task='regression')"
    assert report.remedy("group", nn.Linear(1, 1)).task.name == "regression"
    mae, page = f"{error.abs().mean():.2f}", report.page.read_text()
    assert str(report).startswith(f"The model’s mean absolute error is {mae}, but")
    assert f'<b class="">{mae}</b>' in page and "%</b>" not in page and "“<b>”" not in page


def test_a_weak_label_and_one_missed_in_a_group_are_named(tmp_path):
    groups, target = torch.arange(2000) % 2, (draw(2000, 4) > 0.5).float()
    logits = (2 * target - 1) * torch.tensor([3.0, 0.2, 3.0, 3.0]) + draw(2000, 4, seed=1)
    logits[:, 3] -= 2.5 * groups
    data = given(logits, target, groups)
    report = run(nn.Identity(), data, tmp_path, task="multilabel", class_names=list("wxyz"))
    titles = {own["kind"]: own["title"] for own in report.findings}
    assert titles["class"].startswith("Label “x”")
    assert titles["intersection"].startswith("Label “z” is missed") and titles["intersection"].endswith("“1”")
    rows = report.figures["classes"]["rows"]
    assert [row["f1"]["value"] for row in rows] == pytest.approx(metrics.f1_score(target, logits > 0, average=None))
    assert any("lower in F1 than" in finding["title"] for finding in report.findings)


def test_a_rare_class_is_named_and_an_absent_one_fails_its_threshold(tmp_path):
    masks = torch.bucketize(draw(120, 6, 6), torch.tensor([0.0, 1.5]))
    logits = 4 * nn.functional.one_hot(masks, 4).movedim(-1, 1) + draw(120, 4, 6, 6, seed=1)
    logits[:, 2:] -= torch.tensor([4.0, 50.0]).view(2, 1, 1)
    report = run(nn.Identity(), given(logits, masks), tmp_path, task="segmentation", thresholds="mean_iou >= 0.1")
    assert report.findings[0]["title"].startswith("Class “2”") and report.figures["next_step"] is None
    assert not report.passed and "“3”" in report.figures["thresholds"][0]["objection"]


def test_nan_outputs_and_missing_groups_fail_thresholds(tmp_path):
    target, groups = draw(60), torch.arange(60) % 2
    options = {"task": "regression", "thresholds": "worst_group_mae <= 100"}
    assert run(nn.Identity(), given(target + 1, target, groups), tmp_path, **options).passed
    assert not run(nn.Identity(), given(target + 1, target), tmp_path, **options).passed
    assert not run(
        nn.Identity(), given(target + 1, target, groups), tmp_path, group_names=list("abc"), **options
    ).passed
    broken = run(nn.Threshold(0, math.nan), given(target, target, groups), tmp_path, **options)
    assert not broken.passed and math.isnan(broken.summary["worst_group_mae"]["value"])


def test_subsets_are_weighted_and_units_widen_intervals(tmp_path):
    groups = (torch.arange(3000) < 30).long()
    data = given(1 + 99.0 * groups, torch.zeros(3000), groups)
    report = run(nn.Identity(), data, tmp_path, task="regression", max_samples=200)
    assert report.summary["mae"]["value"] == pytest.approx(1.99)
    data, widths = given(draw(40).repeat_interleave(25), torch.zeros(1000)), []
    for units in (None, torch.arange(1000) // 25):
        data.dataset.units = units
        figure = run(nn.Identity(), data, tmp_path, task="regression").summary["mae"]
        widths.append(figure["high"] - figure["low"])
    assert widths[1] > 4 * widths[0]


def test_weighted_average_precision_with_ties_is_that_of_scikit_learn():
    groups, target = (torch.arange(900) < 40).long(), (draw(900, 3) > 0.5).float()
    data = given((target + draw(900, 3, seed=1)).round(), target, groups)
    measurement = Evaluator(nn.Identity(), data, task="multilabel", max_samples=200).measure(CLEAN)
    table = measurement.clean[0]
    expected = metrics.average_precision_score(table["target"], table["logits"], sample_weight=table["weight"])
    assert np.ptp(table["weight"]) and judge(measurement).summary["mean_average_precision"]["value"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("name", ["binary", "multilabel", "regression"])
def test_outputs_stand_in_for_the_clean_pass(name):
    own = problem(name)
    evaluator = Evaluator(own.network, own.loader(100), task=name, quick=True)
    ((batch, _),) = evaluator.data.batches()
    outputs = [Batch(evaluator.subjects[0](batch.inputs).detach(), batch.target, batch.group)]
    summary = judge(evaluator.measure(CLEAN, outputs=outputs)).summary
    for key, value in own.figures(own.network).items():
        assert key == "loss" or summary[key]["value"] == pytest.approx(value, abs=1e-5)


class Pinball(Task):
    def losses(self, outputs, target):
        return torch.maximum(0.9 * (target - outputs[:, 0]), 0.1 * (outputs[:, 0] - target))

    def scores(self, outputs, target):
        return {"loss": self.losses(outputs, target), "weight": (outputs[:, 0] >= target).float()}

    def summarise(self, columns):
        worst = min(columns["weight"][columns["group"] == group].mean() for group in columns["group"].unique())
        return {"loss": columns["loss"].mean(), "covered": columns["weight"].mean(), "worst_group_covered": worst}


def test_a_task_of_your_own(tmp_path):
    groups, target = torch.arange(600) % 2, draw(600)
    outputs = 1.3 - 2.0 * groups
    report = run(
        nn.Identity(), given(outputs[:, None], target, groups), tmp_path, task=Pinball(), thresholds="covered >= 0.5"
    )
    assert report.passed and report.figures["next_step"] is None
    assert report.summary["loss"]["value"] == pytest.approx(metrics.mean_pinball_loss(target, outputs, alpha=0.9))
    worst = report.summary["worst_group_covered"]
    assert worst["low"] < worst["value"] == pytest.approx((outputs >= target)[1::2].float().mean().item())
    assert report.findings[0]["values"]["groups"] == [1]


def test_a_mismatch_names_the_task(tmp_path):
    own = problem("regression")
    with pytest.raises(ValueError, match="task='regression'"):
        run(ERM(own.network, task="regression"), own.loader(), tmp_path, task="multilabel")
    with pytest.raises(ValueError, match="sigmoid"):
        run(nn.Sigmoid(), given(draw(20, 3), (draw(20, 3) > 0).float()), tmp_path, task="multilabel")


def test_a_gate_under_attack_fails_without_gradients(tmp_path):
    class Rounded(nn.Module):
        def forward(self, inputs):
            return inputs.round()

    options = {"task": "regression", "checks": "attacks", "attack_budgets": 0.25, "thresholds": "robust_mae <= 9"}
    data = given(draw(30, 1), draw(30, 1) + 1)
    report = run(nn.Identity(), data, tmp_path, **options)
    assert report.passed and report.summary["robust_mae"]["value"] == pytest.approx(1.25)
    assert not run(Rounded(), data, tmp_path, **options).passed


def test_a_plain_module_has_no_record_of_its_split(tmp_path):
    report = run(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), LongTailedDataModule(), tmp_path)
    assert "cannot tell whether these samples were trained on" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "task", "corruptions"),
    [
        ("bert", "multiclass", {"typos", "letter_case"}),
        ("bert", "multilabel", {"none", "typos", "letter_case"}),
        ("wav2vec2", "multiclass", {"white_noise", "gain"}),
        ("gpt", "causal_lm", set()),
        ("bert", "preference", set()),
    ],
)
def test_raw_texts_and_waveforms(kind, task, corruptions, tmp_path):
    pytest.importorskip("transformers")
    from tests.hugging_face import tiny

    module, data = ERM(tiny.saved(kind, tmp_path / "model"), task=task, pretrained=True), tiny.loader(kind, task)
    Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False).fit(module, data)
    options = {"corruptions": "audio"} if kind == "wav2vec2" else {}
    report = run(module, data, tmp_path / "audit", checks="all", max_samples=6, **options)
    for key, value in logged(module, data).items():
        assert key == "loss" or report.summary[key]["value"] == pytest.approx(value, rel=1e-4)
    assert {row["name"] for row in report.figures["corruptions"].get("rows", ())} == corruptions
    assert run(module, data, tmp_path / "audit", max_samples=4).figures["data"]["samples"] == 4


@pytest.mark.slow
def test_intervals_cover_skewed_errors():
    alarms, coverage = simulate_task(Case("regression", 500), 150)
    assert alarms <= 0.05 and min(coverage.values()) >= 0.9


def test_noise_as_loud_as_a_quiet_clip_is_not_called_faint(tmp_path):
    torch.manual_seed(0)
    model, clips = nn.Linear(200, 2, bias=False), 0.005 * torch.randn(100, 200)
    data = DataLoader(TensorDataset(clips, model(clips).argmax(1)), 50)
    assert not run(model, data, tmp_path, checks=["drift"], corruptions="audio").findings
    asked = run(model, data, tmp_path, checks=[Drift(noise_std=0.01)], corruptions="audio")
    assert [finding["kind"] for finding in asked.findings] == ["drift"]
