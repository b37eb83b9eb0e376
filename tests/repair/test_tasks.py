"""`repair` beyond one class per sample, and beyond one tensor of inputs."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import ERM, RobustModule, repair
from lightning_robust.workflows.repair._multilabel import fit_thresholds
from tests.repair.support import biased, loaders, quick_repair
from tests.support import flat_weights

SPLITS = ("train", "val", "test")


def labelled(size, seed):
    """Each input tells one label. The last label is rare, and hard to see."""
    generator = torch.Generator().manual_seed(seed)
    target = (torch.rand(size, 3, generator=generator) < torch.tensor([0.5, 0.4, 0.1])).float()
    inputs = torch.randn(size, 3, generator=generator) + torch.tensor([4.0, 4.0, 2.5]) * (target - 0.5)
    return TensorDataset(inputs, target, torch.arange(size) % 2)


def measured(size, seed, scale=1.0):
    """The second input matters only in the small group, where it is also larger."""
    generator = torch.Generator().manual_seed(seed)
    group, inputs = (torch.arange(size) % 8 == 0).long(), torch.randn(size, 3, generator=generator)
    inputs[:, 1] *= 0.05 + group
    target = inputs[:, 0] + 2 * group * inputs[:, 1] + 0.3 * torch.randn(size, generator=generator)
    return TensorDataset(inputs, scale * target, group)


def splits(make, size=600, **options):
    return {split: DataLoader(make(size, seed, **options), 256) for seed, split in enumerate(SPLITS)}


def linear(weight, bias):
    model = nn.Sequential(nn.Linear(3, len(bias)))
    model[0].load_state_dict({"weight": torch.as_tensor(weight), "bias": torch.tensor(bias)})
    return model


def shy():
    return linear(torch.eye(3), [0.0, 0.0, -3.0])


def blind(scale=1.0):
    return linear([[scale, 0.0, 0.0]], [0.0])


@torch.no_grad()
def label_figures(model, loader):
    inputs, target, group = (own.numpy() for own in loader.dataset.tensors)
    given = model(torch.from_numpy(inputs)).numpy() > 0
    hits = given == target
    cells = [hits[(group == g) & (target[:, k] == t), k].mean() for g in (0, 1) for t in (0, 1) for k in range(3)]
    return {
        "macro_f1": metrics.f1_score(target, given, average="macro"),
        "accuracy": hits.mean(),
        "worst_group_accuracy": min(hits[group == g].mean() for g in (0, 1)),
        "worst_group_class_accuracy": min(cells),
    }


@torch.no_grad()
def error_figures(model, loader):
    inputs, target, group = loader.dataset.tensors
    predicted = model(inputs)[:, 0]
    return {
        "mae": metrics.mean_absolute_error(target, predicted),
        "rmse": metrics.mean_squared_error(target, predicted) ** 0.5,
        "worst_group_mae": max(metrics.mean_absolute_error(target[group == g], predicted[group == g]) for g in (0, 1)),
    }


def assert_figures_are_right(result, model, data, oracle):
    on_validation, before, after = oracle(model, data["val"]), *(oracle(m, data["test"]) for m in (model, result.model))
    assert result.trials[0]["figures"] == pytest.approx(
        {k: on_validation[k] for k in result.trials[0]["figures"]}, 1e-4
    )
    for name, value in after.items():
        figure = result.after.summary[name]
        assert (figure["baseline"]["value"], figure["value"]) == pytest.approx((before[name], value), 1e-4)


@pytest.mark.parametrize("objective", ["auto", "worst_group_accuracy", "worst_group_class_accuracy"])
def test_a_label_that_is_never_given(objective):
    model, data = shy(), splits(labelled, 1500)
    result = repair(model, data, task="multilabel", objective=objective, verbose=False)
    assert (result.verdict, result.objective) == ("repaired", objective.replace("auto", "macro_f1"))
    assert_figures_are_right(result, model, data, label_figures)
    saved = RobustModule.load_from_checkpoint(result.page.with_name("repaired.ckpt"), model=shy())
    assert saved.task.name == "multilabel" and torch.equal(flat_weights(saved), flat_weights(result.model))
    assert (
        'id="labels"' in result.page.read_text()
        and "task: multilabel" in result.page.with_name("repair.yaml").read_text()
    )


def test_thresholds_match_a_search_over_every_cut():
    logits, target, group = labelled(300, 0).tensors
    target[:, 0] = 0
    found = fit_thresholds(logits, target, group, "macro_f1", smoothing=0)
    assert found[0] == 0
    for label in (1, 2):
        precision, recall, _ = metrics.precision_recall_curve(target[:, label], logits[:, label])
        best = np.max(2 * precision * recall / (precision + recall + 1e-12))
        chosen = logits[:, label] > found[label]
        assert metrics.f1_score(target[:, label].numpy(), chosen.numpy()) == pytest.approx(best, abs=0.01)


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e5])
def test_a_group_with_a_larger_error_in_any_unit(scale):
    model, data = blind(scale), splits(measured, scale=scale)
    result = repair(model, data, task="regression", verbose=False)
    assert (result.verdict, result.objective) == ("repaired", "worst_group_mae")
    assert_figures_are_right(result, model, data, error_figures)
    # The noise alone has a mean absolute value of 0.24.
    assert result.after.summary["worst_group_mae"]["value"] < 0.32 * scale
    limit = float(result.figures["constraints"][0]["condition"].removeprefix("mae.difference <= "))
    assert limit == pytest.approx(0.05 * error_figures(model, data["val"])["mae"], 0.05)
    assert "points" not in result.figures["sentence"] + result.page.read_text() + str(result)


def test_whose_error_grew_is_worse_off():
    data = splits(measured, 2000)
    for loader in data.values():
        inputs, target, group = loader.dataset.tensors
        target.copy_(inputs[:, 0] + group + 0.1 * inputs[:, 2])
    options = {"task": "regression", "fixes": "equalising_offsets", "verbose": False}
    result = repair(blind(), data, constraints=[], **options)
    # Half-way between the groups, each is off by one half.
    assert result.model[0].bias.item() == pytest.approx(0.5, abs=0.03) and result.verdict == "repaired"
    assert [(row["name"], row["is_clear"]) for row in result.figures["worse_off"]] == [("group “0”", True)]
    assert repair(blind(), data, **options).model[0].bias.item() < 0.1


def test_a_group_that_is_only_noisier_is_left_alone():
    data = splits(measured)
    for seed, loader in enumerate(data.values()):
        inputs, target, group = loader.dataset.tensors
        noise = torch.randn(len(target), generator=torch.Generator().manual_seed(10 + seed))
        target.copy_(inputs[:, 0] + (0.3 + group) * noise)
    result = repair(blind(), data, task="regression", verbose=False)
    assert (result.verdict, result.objective) == ("unchanged", "worst_group_mae")


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_what_memorises_the_validation_data_gains_nothing_there(task):
    def noise(size, seed):
        generator = torch.Generator().manual_seed(seed)
        target = torch.randn(size, 2, generator=generator)
        return TensorDataset(
            torch.randn(size, 200, generator=generator), (target > 0).float() if task == "multilabel" else target
        )

    data, model = splits(noise, 100), nn.Sequential(nn.Linear(200, 2)).requires_grad_(False)
    model[0].weight.normal_(0, 0.01, generator=torch.Generator().manual_seed(9))
    objective = "accuracy" if task == "multilabel" else "mae"
    result = repair(model, {**data, "train": None}, task=task, objective=objective, verbose=False)
    scores = [trial["figures"][objective] for trial in result.trials]
    assert max(scores) < 0.65 if task == "multilabel" else min(scores) > 0.7


class Rescaled(nn.Sequential):
    def forward(self, inputs):
        return 3 * super().forward(inputs) + 5


def test_outputs_that_are_rescaled_after_the_head_get_a_layer_on_top():
    model, data = Rescaled(*blind(1 / 3)), splits(measured)
    result = repair(model, data, task="regression", objective="mae", verbose=False)
    assert result.verdict == "repaired" and result.after.summary["mae"]["value"] < 0.5
    assert_figures_are_right(result, model, data, error_figures)


def test_a_fix_of_your_own_is_scored_by_the_task():
    class Bolder:
        fits_on = "val"

        def apply(self, model, batches):
            model[0].bias.data[2] += 2
            return model

    data = splits(labelled)
    result = repair(shy(), data, task="multilabel", fixes=Bolder(), verbose=False)
    assert result.trials[1]["figures"]["macro_f1"] == pytest.approx(
        label_figures(result.model, data["val"])["macro_f1"]
    )


def test_a_binary_method_stays_one():
    result = quick_repair(ERM(biased(outputs=1), task="binary"), loaders())
    assert result.verdict == "repaired" and result.model(torch.zeros(5, 4)).shape == (5, 1)


class Named(nn.Sequential):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


@pytest.mark.parametrize("effort", ["head", pytest.param("fine_tune", marks=pytest.mark.slow)])
def test_inputs_that_are_a_mapping(effort):
    def named(loader):
        rows = [({"left": x[:1], "right": x[1:]}, y, g) for x, y, g in loader.dataset]
        return DataLoader(rows, 128)

    options = {"effort": effort, "fine_tune_steps": 5}
    result = quick_repair(Named(*biased()), {split: named(own) for split, own in loaders().items()}, **options)
    assert result.verdict == "repaired"
    assert torch.allclose(flat_weights(result.model), flat_weights(quick_repair(biased(), loaders(), **options).model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "segmentation"}, "serves the tasks multiclass, binary, multilabel and regression"),
        ({"task": "regression", "effort": "fine_tune"}, "Leave out `effort`"),
        ({"task": "regression", "objective": "accuracy"}, "worst_group_mae"),
        ({"task": "multilabel", "fixes": "car_head"}, "label_thresholds"),
        ({"task": "regression", "constraints": "accuracy >= 0.5"}, "names no figure"),
        ({}, "task="),
    ],
)
def test_what_does_not_suit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        repair(blind(), splits(measured, 50), verbose=False, **options)


def test_probabilities_are_not_taken_for_logits():
    with pytest.raises(ValueError, match="Remove the final sigmoid"):
        repair(nn.Sequential(*shy(), nn.Sigmoid()), splits(labelled, 50), task="multilabel", verbose=False)
