import copy
import csv
import json
import math
import random
import tracemalloc
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from lightning_robust import DPSGD, ERM, audit
from lightning_robust.corruptions import corrupt
from lightning_robust.data import CorruptedDataModule, LongTailedDataModule
from lightning_robust.metrics import functional as metrics
from lightning_robust.models import build_model
from lightning_robust.workflows.audit import Evaluator
from tests.audit.models import CLEAN_ONLY, Blobs, RowReader, Told, run, told_loader
from tests.support import blobs, loader, network, quiet_trainer

FEW = {"corruptions": ["gaussian_noise", "fog"], "attack_budgets": [0.1, 0.3]}


def values(rows, key="accuracy"):
    return [row[key]["value"] for row in rows]


def test_clean_figures_equal_a_count_by_hand():
    target, groups = torch.randint(4, (300,)), torch.randint(3, (300,))
    predicted = torch.where(torch.rand(300) < 0.7, target, torch.randint(4, (300,)))
    hits = (predicted == target).double()
    figures = run(Told(4), told_loader(predicted, target, groups)).figures
    by_class, by_group = (
        [hits[target == k].mean().item() for k in range(4)],
        [hits[groups == g].mean().item() for g in range(3)],
    )
    assert values(figures["classes"]["rows"]) == pytest.approx(by_class)
    assert values(figures["groups"]["rows"]) == pytest.approx(by_group)
    for cell in figures["groups"]["by_class"]:
        rows = (groups == int(cell["group"])) & (target == int(cell["class"]))
        assert (cell["accuracy"]["value"], cell["accuracy"]["count"]) == pytest.approx(
            (hits[rows].mean().item(), int(rows.sum()))
        )
    for row in figures["confusions"]["rows"]:
        taken = predicted[target == int(row["label"])] == int(row["predicted"])
        assert (row["mistakes"], row["rate"]["value"]) == pytest.approx(
            (int(taken.sum()), taken.double().mean().item())
        )
    headline = [
        figures["summary"][f"{name}accuracy"]["value"] for name in ("", "balanced_", "worst_class_", "worst_group_")
    ]
    assert headline == pytest.approx([hits.mean().item(), sum(by_class) / 4, min(by_class), min(by_group)])


def test_corruption_figures_equal_those_of_the_metrics():
    model, (images, target, groups) = RowReader([0.0, 1.0, -1.2]), blobs(96).tensors
    row = run(model, loader(96), corruptions="contrast", severity=4, attack_budgets=[]).figures["corruptions"]["rows"][
        0
    ]
    clean, corrupted = model(images).argmax(1), model(corrupt(images, "contrast", 4, seed=0)).argmax(1)
    expected = metrics.corrupted_degradation_disparity(clean, corrupted, target, groups, 2)
    assert expected > 0 and row["degradation_disparity"]["value"] == pytest.approx(float(expected), abs=1e-6)
    assert values(row["groups"]) == pytest.approx(
        [(corrupted == target)[groups == g].double().mean().item() for g in (0, 1)]
    )


def test_robust_accuracy_equals_the_closed_form_of_a_linear_model():
    model, inputs = nn.Linear(6, 2), 3 * torch.randn(200, 6)
    target = model(inputs).argmax(1)
    margins = (model(inputs)[:, 0] - model(inputs)[:, 1]).abs()
    reach = (model.weight[0] - model.weight[1]).abs().sum()
    data = DataLoader(TensorDataset(inputs, target), 64)
    rows = run(model, data, attack_budgets=[1.0, "1/4"], class_counts=[100, 5]).figures["attacks"]["rows"]
    assert [row["budget"] for row in rows] == [0, 0.25, 1]
    holds = [(margins > budget * reach).double() for budget in (0, 0.25, 1)]
    assert values(rows, "all") == pytest.approx([own.mean().item() for own in holds])
    assert values(rows, "tail") == pytest.approx([own[target == 1].mean().item() for own in holds])


def test_the_attack_finds_nearly_every_weak_sample_of_a_linear_model_with_many_classes():
    torch.manual_seed(0)
    model, inputs = nn.Linear(30, 20), torch.randn(400, 30)
    logits = model(inputs)
    target = logits.argmax(1)
    reach = (model.weight[target, None] - model.weight).abs().sum(2)
    exact = (logits.amax(1, keepdim=True) - logits >= 0.04 * reach).all(1).double().mean().item()
    found = run(model, [(inputs, target)], attack_budgets=0.04).summary["robust_accuracy"]["value"]
    assert exact <= found <= exact + 0.02


def test_budgets_on_normalised_images_are_not_passed_off_as_pixels():
    report = run(RowReader(), [(torch.randn(8, 1, 4, 4), torch.arange(8) % 3)], attack_budgets="8/255")
    assert "budgets are in those units" in str(report) and "Attack: 8/255" in str(report)


def test_masked_gradients_do_not_pass_as_robustness():
    class Rounded(RowReader):
        def forward(self, images):
            return super().forward((images * 255).round() / 255)

    report = run(Rounded(), loader(), corruptions=[])
    assert report.summary["accuracy"]["value"] == 1 and report.summary["robust_accuracy"]["value"] == 0
    assert "no usable gradient on 96 samples" in report.page.read_text()
    assert "cannot show" in report.findings[0]["title"]


def test_drift_of_an_identity_encoder_is_the_noise_over_the_energy():
    figure = run(RowReader(), loader(600), **CLEAN_ONLY).summary["tdi"]
    expected = 16 * 0.01**2 / blobs(600).tensors[0].square().sum((1, 2, 3)).mean()
    assert figure["low"] < expected < figure["high"] < 1.1 * expected


def test_differences_are_paired():
    target = torch.arange(400) % 2
    first = torch.where(torch.arange(400) < 200, target, 1 - target)
    second = torch.where(torch.arange(400) < 180, target, 1 - target)
    data = told_loader(torch.stack([first, second], 1), target)
    report = run(Told(2), data, baseline=Told(2, column=1), thresholds="accuracy.difference.low > 0")
    figure = report.summary["accuracy"]
    assert (figure["baseline"]["value"], figure["difference"]["value"]) == pytest.approx((0.45, 0.05))
    # The two intervals overlap, and only the pairing shows that the first model is better.
    assert figure["low"] < figure["baseline"]["high"] and report.passed
    assert values(report.figures["confusions"]["rows"], "rate") == [0.5, 0.5]
    assert report.figures["confusions"]["rows"][0]["rate"]["difference"]["value"] == pytest.approx(-0.05)


def test_a_baseline_without_features_leaves_the_models_tdi_defined():
    inputs = torch.randn(40, 2)
    tdi = run(nn.Linear(2, 2), [(inputs, inputs.argmax(1))], baseline=nn.Identity()).summary["tdi"]
    assert tdi["low"] > 0 and math.isnan(tdi["baseline"]["value"]) and math.isnan(tdi["difference"]["value"])


def test_a_model_that_is_evenly_worse_than_its_baseline_is_called_so():
    target = torch.arange(200) % 2
    data = told_loader(torch.stack([torch.arange(200) // 2 % 2, target], 1), target)
    report = run(Told(2), data, baseline=Told(2, column=1))
    assert not report.findings and "below the baseline’s: −50.0 points" in str(report)


def test_a_model_does_not_differ_from_itself():
    model = RowReader([0.0, 1.5, 0.0])
    summary = run(model, Blobs(), baseline=copy.deepcopy(model), **FEW).summary
    assert [figure["difference"]["value"] for figure in summary.values()] == [0] * len(summary)


def test_batch_size_shuffling_and_drop_last_change_nothing():
    model = RowReader([0.0, 1.5, 0.0])
    first = run(model, loader(50, 50), max_samples=40, **FEW).summary
    second = run(model, loader(50, 7, shuffle=True, drop_last=True), max_samples=40, **FEW).summary
    for name, figure in first.items():
        assert second[name] == pytest.approx(figure, rel=1e-4, nan_ok=True)


class Stream(IterableDataset):
    def __init__(self, size, classes=2):
        self.size, self.classes = size, classes

    def __iter__(self):
        for start in range(0, self.size, 100):
            labels = torch.full((100,), start * self.classes // self.size)
            yield labels[:, None].float(), labels


@pytest.mark.parametrize("streams", [False, True])
def test_a_subset_of_sorted_data_is_drawn_evenly(streams):
    target = torch.arange(2000) // 1000
    data = DataLoader(Stream(2000), None) if streams else told_loader(target, target)
    figures = run(Told(2), data, max_samples=200).figures
    counts = [row["accuracy"]["count"] for row in figures["classes"]["rows"]]
    assert sum(counts) == 200 and min(counts) > 75 and figures["data"]["available"] == 2000


def test_a_sampler_decides_which_samples_count():
    data = told_loader([0, 0, 1, 1], [0, 1, 1, 0], sampler=SubsetRandomSampler([0, 2]))
    figure = run(Told(2), data).summary["accuracy"]
    assert (figure["value"], figure["count"]) == (1, 2)


def test_memory_holds_a_few_numbers_per_sample():
    class Watched(Told):
        calls = 0

        def forward(self, inputs):
            self.calls += 1
            if self.calls == 10:
                tracemalloc.start()
            if self.calls == 100:
                self.growth = tracemalloc.get_traced_memory()[0]
                tracemalloc.stop()
            return super().forward(inputs).roll(1, 1)

    run(model := Watched(2), DataLoader(Stream(10_000), None), quick=True)
    # Four bytes of Python objects or arrays for each of the 9,000 samples in between would break this limit.
    assert model.growth < 36_000
    # That does not see tensors, in which the audit keeps a few numbers per sample however many classes there are.
    (kept,) = Evaluator(Told(50), DataLoader(Stream(1000), None)).measure("classes").clean
    assert sum(column.nbytes for column in kept.values()) <= 40 * 1000


def test_the_model_and_the_random_streams_are_left_alone():
    model = network(batch_norm=True, dropout=0.5)
    model[1].eval()
    model[-1].bias.requires_grad_(False)
    before, streams = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    with torch.inference_mode():
        run(model, Blobs(), **FEW)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert [layer.training for layer in model] == [True, False, True, True, True, True]
    assert [weight.requires_grad for weight in model.parameters()] == [True] * 5 + [False]
    assert all(weight.grad is None for weight in model.parameters()) and not model[-1]._forward_pre_hooks
    assert torch.equal(torch.get_rng_state(), streams[0]) and random.getstate() == streams[1]


class Foreign(LightningModule):
    def __init__(self):
        super().__init__()
        self.reader = RowReader()

    def forward(self, images):
        return type("Output", (), {"logits": self.reader(images.mul_(2))})


@pytest.mark.parametrize("make", [Foreign, lambda: RowReader().bfloat16(), lambda: RowReader().double()])
def test_other_kinds_of_model(make):
    figures = run(make(), Blobs(), **FEW).figures
    assert [row["training_count"] for row in figures["classes"]["rows"]] == [48, 32, 16]
    assert values(figures["attacks"]["rows"], "all")[:2] == [1, 1] and figures["summary"]["tdi"]["value"] > 0


def test_one_logit_is_a_binary_classifier():
    inputs = torch.randn(40, 1)
    report = run(nn.Flatten(0), DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), 13))
    assert report.summary["accuracy"]["value"] == 1 and math.isnan(report.summary["tdi"]["value"])


def test_a_datamodules_batch_hooks_run_as_in_testing():
    class Flipped(Blobs):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch if self.trainer.training else [1 - batch[0], *batch[1:]]

    data = Flipped()
    assert run(RowReader(), data, **CLEAN_ONLY).summary["accuracy"]["value"] == 0 and data.trainer is None


def test_a_lightning_modules_own_batch_hooks_run_too():
    class Inverting(LightningModule):
        def __init__(self):
            super().__init__()
            self.reader = RowReader()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch if self.trainer.training else [1 - batch[0], *batch[1:]]

        def forward(self, images):
            return {"logits": self.reader(1 - images)}

    model = Inverting()
    assert run(model, Blobs(), **CLEAN_ONLY).summary["accuracy"]["value"] == 1 and model._trainer is None
    with pytest.raises(ValueError, match="prepare batches differently"):
        run(RowReader(), Blobs(), baseline=model)


def test_a_corrupted_datamodule_is_audited_on_its_clean_data():
    model, plain = build_model("mlp", (1, 8, 8), 10), LongTailedDataModule()
    wrapped = CorruptedDataModule(LongTailedDataModule(), corruptions=["fog"], severities=[5])
    assert run(model, wrapped, **CLEAN_ONLY).figures["classes"] == run(model, plain, **CLEAN_ONLY).figures["classes"]


@pytest.mark.parametrize(
    ("inputs", "reasons"),
    [
        (torch.randn(8, 16), {"corruptions": "shape (16,)", "attacks": "attack_budgets", "groups": "no groups"}),
        (torch.randn(8, 1, 4, 4), {"corruptions": "normalisation", "attacks": "attack_budgets"}),
        (torch.randint(9, (8, 16)), {"attacks": "integers", "drift": "integers", "privacy": "no privacy"}),
    ],
)
def test_a_section_that_does_not_apply_says_why(inputs, reasons):
    model = network() if inputs.is_floating_point() else nn.EmbeddingBag(9, 3)
    report = run(model, DataLoader(TensorDataset(inputs, torch.arange(8) % 3), 4))
    for section, words in reasons.items():
        assert words in report.figures[section]["skipped"] and words in report.page.read_text()
        assert "`" not in report.page.read_text()


def test_nan_outputs_are_mistakes_and_absent_classes_are_undefined():
    class Broken(Told):
        def forward(self, inputs):
            return super().forward(inputs).masked_fill(inputs < 0.5, torch.nan)

    report = run(Broken(3), told_loader([0, 0, 1, 1], [0, 0, 1, 1]))
    assert values(report.figures["classes"]["rows"]) == pytest.approx([0, 1, math.nan], nan_ok=True)
    assert "NaN for 2 samples" in str(report) and "1 of 3 classes have no samples" in str(report)
    assert json.loads(Path("report/audit.json").read_text())["classes"]["rows"][2]["accuracy"]["value"] is None


def test_intersections_are_also_shown_by_attribute():
    names = ["young & north", "young & south", "old & north", "old & south"]
    data = told_loader([0, 1, 0, 0], [0, 0, 0, 0], [0, 1, 2, 3])
    rows = run(Told(2), data, group_names=names).figures["groups"]["by_attribute"]
    assert {row["name"]: row["accuracy"]["value"] for row in rows} == {"young": 0.5, "old": 1, "north": 1, "south": 0.5}


@pytest.mark.parametrize(
    ("threshold", "passes"),
    [
        ("accuracy ≥ 0.75", True),
        ("accuracy>0.75", False),
        ("accuracy.low >= 70%", False),
        ("worst_class_accuracy <= 1/2", True),
        ("worst_group_accuracy >= 0", False),
        ("robust_accuracy <= 1", False),
        ("epsilon <= 100", False),
    ],
)
def test_thresholds_pass_only_on_a_measured_figure(threshold, passes):
    report = run(Told(2), told_loader([0, 0, 1, 0], [0, 0, 1, 1]), thresholds=[threshold, "accuracy > 0"])
    assert report.passed is passes and ("FAILED" in str(report)) is not passes


@pytest.mark.filterwarnings("ignore:.*insecure_seed")
@pytest.mark.parametrize("seed", [None, 0])
def test_a_private_model_shows_its_statement_and_no_training_counts(seed):
    module = DPSGD(RowReader([0.0, 0.0, -9.0]), target_epsilon=2.0, insecure_seed=seed)
    quiet_trainer().fit(module, Blobs())
    report = run(module, Blobs(), thresholds="epsilon <= 2", **CLEAN_ONLY)
    assert report.figures["privacy"] == module.privacy_statement() and report.passed is (seed is None)
    assert {row["training_count"] for row in report.figures["classes"]["rows"]} == {None}
    assert ("does not hold" in report.page.read_text()) is (seed is not None)
    assert [finding["method"] for finding in report.findings] == ["DPSGD"]


def test_a_terminal_shows_progress(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    audit(RowReader(), loader(), "report", **FEW)
    bars = capsys.readouterr().err
    assert "Corruptions" in bars and "96/96" in bars


def test_data_whose_labels_mean_something_else_is_refused():
    module, data = ERM(RowReader()), Blobs()
    data.class_names = ["a", "b", "c"]
    quiet_trainer(max_steps=1).fit(module, data)
    data.class_names = ["b", "a", "c"]
    with pytest.raises(ValueError, match="same order"):
        run(module, data)


def test_names_stay_text_in_the_terminal_the_table_and_the_configs(capsys):
    names = ["=1+1\x1b[2J\nmodel: 1", "[bold]b"]
    audit(Told(2), told_loader([1] * 80, [0, 1] * 40), "report", class_names=names, name="\x1b[31m")
    assert "\x1b" not in (printed := capsys.readouterr().out) and "=1+1\\x1b[2J" in printed
    with Path("report/audit.csv").open(newline="") as file:
        rows = {(row["figure"], row["of"]): row for row in csv.DictReader(file)}
    assert float(rows["classes.accuracy", f"'{names[0]}"]["value"]) == 0
    assert "\nmodel: 1" not in Path("report/fix-class.yaml").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "resnet18"}, "Pass an nn.Module"),
        ({"model": ERM()}, "no weights yet"),
        ({"model": nn.Identity()}, "returns logits"),
        ({"model": LightningModule()}, "Give it a `forward`"),
        (
            {
                "model": nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()),
                "data": [(torch.randn(4, 2), torch.arange(4) % 2)],
            },
            "final sigmoid",
        ),
        ({"baseline": nn.Sequential(nn.Flatten(), nn.Linear(16, 5))}, "baseline has 5 classes"),
        ({"data": iter(loader())}, "several times"),
        ({"data": [(torch.rand(2, 5), torch.tensor([0, 1]))]}, "fails on samples of shape"),
        ({"data": []}, "no samples"),
        ({"data": loader(sampler=WeightedRandomSampler([1] * 96, 96))}, "replacement"),
        ({"data": [(torch.rand(2, 1, 4, 4), torch.tensor([0, 3]))]}, "label 3"),
        ({"data": [(torch.full((2, 1, 4, 4), torch.nan), torch.tensor([0, 1]))]}, "NaN"),
        ({"data": [(torch.rand(2, 1, 4, 4), torch.tensor([0, 1]), torch.tensor([0, 10**9]))]}, "at most 1,000 groups"),
        ({"data": Blobs(), "split": "val"}, "no `val_dataloader`"),
        ({"class_names": ["a"]}, "`class_names` has 1"),
        ({"class_counts": [1, 2, -3]}, "whole numbers"),
        ({"group_names": ["only"]}, "group 1"),
        ({"thresholds": "accuracy"}, "Cannot read"),
        ({"thresholds": "worst_grup >= 0.7"}, "one of: worst_group_accuracy"),
        ({"thresholds": "accuracy >= 70"}, "not 70"),
        ({"thresholds": "accuracy.difference >= 0"}, "`baseline`"),
        ({"corruptions": ["rain"]}, "gaussian_noise"),
        ({"attack_budgets": [8]}, "8/255"),
        ({"severity": 6}, "1 to 5"),
    ],
)
def test_bad_input_is_refused_and_the_earlier_report_kept(change, message):
    Path("report").mkdir()
    Path("report/audit.html").write_text("earlier")
    with pytest.raises((ValueError, TypeError), match=message):
        run(**{"model": RowReader(), "data": loader(), **change})
    assert Path("report/audit.html").read_text() == "earlier"
