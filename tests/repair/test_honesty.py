"""Ways in which a repair could choose by, or report, figures that are not those of the model that it returns."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Sampler, TensorDataset, WeightedRandomSampler

from lightning_robust import DPSGD, ERM, repair
from lightning_robust.data import DemographicDataModule
from lightning_robust.data.sources import Table
from lightning_robust.methods import _user_datasets
from lightning_robust.workflows.repair import _run
from tests.repair.support import biased, loaders, quick_repair, shortcut, worst_cell
from tests.repair.test_repair import CELL, Memorise, Squashed, fragile_images
from tests.support import flat_weights, quiet_trainer


def notes(result):
    return " ".join(result.figures["notes"])


class DropTheShortcut:
    fits_on = "train"

    def apply(self, model, batches):
        model[0].weight.data[1] = 0
        return model


def test_a_changed_network_is_scored_in_eval_mode_and_learns_no_statistics_from_validation():
    first, last = biased()
    model, data = nn.Sequential(first, nn.BatchNorm1d(4), nn.Dropout(0.5), last), loaders()
    result = quick_repair(model, data, fixes=DropTheShortcut())
    assert result.model.training and not result.model[1].running_mean.any()
    assert result.trials[1]["figures"][CELL] == pytest.approx(worst_cell(result.model.eval(), data["val"]))


class Shuffling(DataLoader):
    """A class of its own is read as a stream."""


@pytest.mark.parametrize("val", [lambda own: DataLoader(own, 1), lambda own: Shuffling(own, 32, shuffle=True)])
def test_no_fold_is_scored_by_a_fit_that_saw_it(val):
    data = {**loaders(), "val": val(shortcut(80, 1, 0.5))}
    unchanged, memorised = quick_repair(biased(), data, objective=CELL, fixes=Memorise()).trials
    assert memorised["figures"] == unchanged["figures"]


def test_features_are_not_reused_after_a_change_that_the_first_batch_misses(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    tokens = torch.arange(400) // 100
    data = {split: DataLoader(TensorDataset(tokens, tokens % 2), 50) for split in ("val", "test")}
    model, options = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 2)), {"objective": "accuracy"}
    model[0].weight.data[:], model[1].weight.data[:], model[1].bias.data[:] = torch.eye(2).repeat(2, 1), torch.eye(2), 0
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_run, "measure_pair", interrupted)
        quick_repair(model, data, **options)
    model[0].weight.data[3] *= -1
    assert quick_repair(model, data, **options).trials[0]["figures"]["accuracy"] == 0.75


class FirstRows(Sampler):
    def __iter__(self):
        return iter(torch.randperm(600).tolist())

    def __len__(self):
        return 600


@pytest.mark.parametrize("sampler", [FirstRows(), WeightedRandomSampler((torch.arange(1400) < 600).float(), 50)])
def test_rows_that_the_training_sampler_holds_out_are_not_fitted_on(sampler):
    data = loaders()
    whole = ConcatDataset([data["train"].dataset, data["test"].dataset])
    result = quick_repair(biased(), {**data, "train": DataLoader(whole, 128, sampler=sampler)})
    assert result.verdict == "repaired" and result.trials == quick_repair(biased(), data).trials


def test_validation_data_that_training_only_watched_can_be_halved():
    data, module = loaders(test=0), ERM(biased(), learning_rate=1e-6)
    quiet_trainer().fit(module, data["train"], data["val"])
    assert quick_repair(module, data).verdict == "repaired"
    assert quick_repair(module, {"val": data["train"]}, objective=CELL).verdict != "repaired"


def test_validation_data_that_was_trained_on_is_named():
    data = loaders()
    assert "Validation data: The model was trained on 600" in notes(
        quick_repair(biased(), {**data, "val": data["train"]})
    )


@pytest.mark.parametrize(("keep_overlap", "verdict"), [(False, "repaired"), (True, "unproven")])
def test_a_datamodule_that_keeps_training_samples_in_its_test_set_proves_nothing(keep_overlap, verdict):
    inputs, target, group = shortcut(2400, 0, 0.5).tensors
    rows = [",".join(map(str, row)) for row in torch.column_stack([inputs, target, group]).tolist()]
    for name, part in (("train.csv", rows[:1600]), ("test.csv", rows[1200:])):
        Path(name).write_text("\n".join(["a,b,c,d,y,g", *part]))
    source = Table("train.csv", test_path="test.csv", target="y", group="g", features=list("abcd"))
    result = quick_repair(biased(), DemographicDataModule(source, val_fraction=0.3, keep_overlap=keep_overlap))
    assert result.verdict == verdict


def test_a_private_models_training_samples_are_not_even_fingerprinted(monkeypatch):
    data, module, read = loaders(), DPSGD(biased(), target_epsilon=1.0, learning_rate=1e-6), []
    quiet_trainer().fit(module, data["train"])
    fingerprints = _user_datasets._fingerprints
    monkeypatch.setattr(_user_datasets, "_fingerprints", lambda own, rows: read.append(own) or fingerprints(own, rows))
    assert quick_repair(module, data, fixes="held_out_head").verdict == "repaired"
    assert read and data["train"].dataset not in read


def test_slices_keep_their_members_where_the_head_cannot_be_refitted():
    data = {split: DataLoader(shortcut(2500, seed, 0.8), 512) for seed, split in enumerate(("train", "val", "test"))}
    hidden = {split: DataLoader(TensorDataset(*own.dataset.tensors[:2]), 512) for split, own in data.items()}
    options = {"objective": "worst_slice_accuracy", "fixes": DropTheShortcut()}
    plain, squashed = (quick_repair(model, hidden, **options) for model in (biased(2.5), Squashed(*biased(2.5))))
    assert squashed.verdict == "repaired"
    assert [own["figures"] for own in squashed.trials] == [own["figures"] for own in plain.trials]


def test_naming_an_attack_does_not_lift_the_constraint_from_a_clean_objective():
    result = quick_repair(biased(), loaders(), attack_budget=0.1)
    assert result.objective == CELL
    assert [own["condition"] for own in result.figures["constraints"]] == ["balanced_accuracy.difference >= -0.02"]


def test_corruptions_that_cannot_be_applied_are_not_passed_over():
    with pytest.raises(ValueError, match="`mean` and `std`"):
        quick_repair(*fragile_images(0.5, 0.25), corruptions="gaussian_noise")
    result = quick_repair(*fragile_images(0.5, 0.25))
    assert result.verdict == "unchanged" and "`mean` and `std`" in notes(result)


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        body, self.head = biased()
        self.body = body

    def forward(self, inputs):
        self.features = self.body(inputs)
        return self.head(self.features)


def test_a_head_that_is_defined_first_is_found_in_a_network_that_keeps_its_activations():
    model = HeadFirst()
    model(torch.zeros(1, 4))
    result = quick_repair(model, loaders())
    assert type(result.model) is HeadFirst
    assert torch.equal(flat_weights(result.model.head), flat_weights(quick_repair(biased(), loaders()).model[1]))
    assert "called 'body'" in notes(quick_repair(model, loaders(), head="body"))


def test_no_earlier_verdict_is_left_beside_a_new_model(monkeypatch):
    quick_repair(biased(), loaders())
    monkeypatch.setattr(_run, "render_page", None)
    with pytest.raises(TypeError):
        quick_repair(biased(), loaders(test=12))
    assert not Path("runs/repair/repair.json").exists() and not Path("runs/repair/repair.html").exists()


def test_the_config_names_the_fixes_that_it_cannot_hold():
    repair(biased(), loaders(), fixes=["balanced_head", DropTheShortcut()], verbose=False)
    assert "also tried DropTheShortcut" in Path("runs/repair/repair.yaml").read_text()
