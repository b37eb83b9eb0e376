"""`repair` from Python: what it takes, what it returns, and what its verdict means."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from lightning_robust import DPSGD, ERM, RobustModule, audit, repair
from lightning_robust.workflows.repair import _run
from tests.repair.support import biased, loaders, quick_repair, shortcut, worst_cell
from tests.support import flat_weights, quiet_trainer

CELL = "worst_group_class_accuracy"


class Watched(TensorDataset):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_it_finds_fixes_and_proves_a_shortcut(capsys):
    model, data = biased(), loaders()
    weights, state = flat_weights(model), torch.get_rng_state()
    result = repair(model, data)
    assert (result.verdict, result.objective) == ("repaired", CELL)
    # The best that the first input allows is Φ(1.5) = 93%.
    assert worst_cell(model, data["test"]) < 0.55 and worst_cell(result.model, data["test"]) > 0.85
    assert result.before.summary[CELL]["value"] == pytest.approx(worst_cell(model, data["test"]))
    own = audit(result.model, data["test"], baseline=model, checks=["classes", "groups"], verbose=False).summary
    assert result.after.summary[CELL] == own[CELL]
    assert torch.equal(flat_weights(model), weights) and torch.equal(torch.get_rng_state(), state) and model.training
    assert type(result.model) is nn.Sequential and torch.equal(result.model[0].weight, model[0].weight)
    assert result.trials[0]["fix"] == "no_change" and sum(trial["chosen"] for trial in result.trials) == 1
    assert json.loads(result.page.with_name("repair.json").read_text())["verdict"] == "repaired"
    assert "REPAIRED" in capsys.readouterr().out
    model.load_state_dict(torch.load(result.page.with_name("repaired.pt")))
    assert torch.equal(flat_weights(model), flat_weights(result.model))


def test_a_sound_model_is_unchanged_and_leaves_no_earlier_model_behind():
    quick_repair(biased(), loaders())
    result = quick_repair(model := biased(0.0), loaders())
    assert (result.verdict, result.objective, result.trials) == ("unchanged", None, [])
    assert result.model is not model and torch.equal(flat_weights(result.model), flat_weights(model))
    assert not list(Path("runs/repair").glob("repaired.*"))
    assert "as `objective`" in str(result)
    named = quick_repair(model, loaders(), objective="accuracy")
    assert named.verdict == "unchanged" and named.trials and "as `objective`" not in str(named)


def test_a_class_far_behind_is_tried_though_too_small_for_a_finding():
    model = biased(0.0)
    model[1].bias.data[1] = -2.3
    data = {split: DataLoader(TensorDataset(*own.dataset.tensors[:2]), 128) for split, own in loaders(val=14).items()}
    result = quick_repair(model, data)
    assert result.figures["findings"] == []
    assert (result.verdict, result.objective) == ("repaired", "worst_class_accuracy")


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_checking_a_repaired_model_again_does_not_delete_it(from_checkpoint):
    model = quick_repair(biased(), loaders()).model
    saved = {path: path.read_bytes() for path in Path("runs/repair").glob("repaired.*")}
    if from_checkpoint:
        model = RobustModule.load_from_checkpoint("runs/repair/repaired.ckpt", model=biased())
    assert quick_repair(model, loaders()).verdict == "unchanged"
    assert len(saved) == 2 and all(path.read_bytes() == content for path, content in saved.items())


def test_the_test_data_chooses_nothing_and_is_read_once():
    data = loaders()
    first = quick_repair(biased(), data)
    inputs, target, group = shortcut(3000, 9, 0.5).tensors
    # Here the group is the class, so the shortcut is right and the repair harms.
    data["test"] = DataLoader(test := Watched(inputs, torch.where(torch.rand(3000) < 0.98, group, target), group), 50)
    second = quick_repair(biased(), data)
    assert torch.equal(flat_weights(first.model), flat_weights(second.model)) and first.trials == second.trials
    assert (first.verdict, second.verdict) == ("repaired", "unproven")
    assert "does not hold" in second.figures["sentence"]
    assert test.reads < 1.1 * len(test)


def test_too_few_test_samples_prove_nothing():
    result = quick_repair(biased(), loaders(test=12))
    assert result.verdict == "unproven" and result.after.summary[CELL]["difference"]["low"] <= 0


def test_test_samples_that_were_fitted_on_prove_nothing():
    data = loaders()
    result = quick_repair(biased(), {**data, "test": data["val"]})
    assert result.verdict == "unproven" and "not held out" in result.figures["sentence"]


def test_a_constraint_holds_the_fix_back():
    natural = {split: DataLoader(shortcut(3000, seed, 0.9), 512) for seed, split in enumerate(("train", "val", "test"))}
    free = quick_repair(biased(), natural, constraints=[])
    bound = quick_repair(biased(), natural, constraints="accuracy.difference >= -0.005")
    costs = [own.after.summary["accuracy"]["difference"]["value"] for own in (free, bound)]
    assert costs[0] < -0.005 <= costs[1] and free.verdict == bound.verdict == "repaired"
    assert quick_repair(biased(), natural, constraints="accuracy >= 0.999").verdict == "unchanged"


class Output(nn.Sequential):
    def forward(self, inputs):
        return SimpleNamespace(logits=super().forward(inputs))


class Squashed(nn.Sequential):
    def forward(self, inputs):
        return (super().forward(inputs) / 9).tanh()


@pytest.mark.parametrize(
    "make",
    [
        lambda: biased(bias=False),
        lambda: Output(*biased(bias=False)),
        lambda: nn.Sequential(*biased(), nn.LogSoftmax(1)),
        lambda: nn.Sequential(*biased(), nn.Softmax(1)),
        lambda: biased(outputs=1),
        lambda: nn.Sequential(*biased(outputs=1), nn.Flatten(0)),
    ],
)
def test_any_kind_of_head_keeps_its_outputs(make):
    model, data, inputs = make(), loaders(), torch.randn(3, 4)
    result = quick_repair(model, data)
    assert result.verdict == "repaired"
    assert result.after.summary[CELL]["value"] == pytest.approx(worst_cell(result.model, data["test"]))
    before, after = model(inputs), result.model(inputs)
    assert (
        type(before) is type(after) and getattr(before, "logits", before).shape == getattr(after, "logits", after).shape
    )
    loaded = RobustModule.load_from_checkpoint("runs/repair/repaired.ckpt", model=make())
    assert torch.equal(flat_weights(loaded.model), flat_weights(result.model))


@pytest.mark.parametrize("outputs", [1, 2])
def test_without_a_linear_head_the_logits_are_remapped(outputs):
    model, data = Squashed(*biased(0.0, outputs)), loaders()
    model[1].bias.data[-1] = -1.5
    result = quick_repair(model, data)
    assert result.verdict == "repaired" and any("`head=`" in note for note in result.figures["notes"])
    assert worst_cell(result.model, data["test"]) == pytest.approx(result.after.summary[CELL]["value"])
    assert worst_cell(result.model, data["test"]) > 0.85


def test_one_probability_is_refused():
    with pytest.raises(ValueError, match="final sigmoid"):
        quick_repair(nn.Sequential(*biased(outputs=1), nn.Sigmoid()), loaders())


@pytest.mark.parametrize(("missing", "note"), [("train", "no training"), ("val", "no validation"), ("test", "no test")])
def test_a_missing_split_is_named_and_the_rest_is_done(missing, note):
    result = repair(biased(), loaders(**{missing: 0}), fixes=["balanced_head", "held_out_head"], verbose=False)
    assert result.verdict == "repaired" and any(note in own for own in result.figures["notes"])
    sizes = result.figures["data"]["validation_samples"], result.figures["data"]["samples"]
    assert sum(sizes) == {"train": 1400, "val": 800, "test": 600}[missing]


def test_too_little_validation_data_is_not_fitted_on():
    result = repair(biased(), loaders(val=4), objective=CELL, verbose=False)
    assert len(result.trials) > 1 and not any("val" in trial["fitted_on"] for trial in result.trials)
    assert any("too few validation samples" in note for note in result.figures["notes"])


def test_a_resampled_training_loader_serves():
    data = loaders()
    data["train"] = DataLoader(data["train"].dataset, 64, sampler=WeightedRandomSampler(torch.ones(600), 100))
    assert quick_repair(biased(), data).trials == quick_repair(biased(), loaders()).trials


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"train": loaders()["train"]}}, "Add a validation or a test split"),
        ({"data": {"valid": None}}, "'train', 'val' and 'test'"),
        ({"data": list(loaders().values())}, "which is which"),
        ({"objective": "worst"}, "Choose one of"),
        ({"objective": "corrupted_accuracy"}, "cannot be measured"),
        ({"fixes": "magic"}, "Choose one of"),
        ({"constraints": "accuracy > 70"}, "is a fraction"),
        ({"head": "nowhere"}, "no layer named"),
    ],
)
def test_bad_arguments_name_the_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        quick_repair(biased(), **{"data": loaders(), **options})


def test_a_file_of_the_users_is_not_replaced():
    Path("repaired.pt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"repaired\.pt"):
        quick_repair(biased(), loaders(), output_dir=".")
    assert Path("repaired.pt").read_text() == "mine"


class Memory(nn.Module):
    def __init__(self, model, inputs, target):
        super().__init__()
        self.model, self.inputs, self.target = model, inputs, target

    def forward(self, inputs):
        distance, nearest = (inputs[:, None] - self.inputs).abs().sum(2).min(1)
        return self.model(inputs) + 99 * (distance == 0)[:, None] * nn.functional.one_hot(self.target[nearest], 2)


class Memorise:
    fits_on = "val"

    def apply(self, model, batches):
        inputs, target, _ = map(torch.cat, zip(*batches, strict=True))
        return Memory(model, inputs, target)


class DropTheShortcut:
    fits_on = "train"

    def apply(self, model, batches):
        assert sum(len(target) for _, target, _ in batches) == 600
        model[0].weight.data[1] = 0
        return model


def test_a_users_fix_is_tried_and_cross_fitted():
    result = quick_repair(model := biased(), loaders(), fixes=[Memorise(), DropTheShortcut()])
    unchanged, memorised, dropped = result.trials
    assert memorised["figures"] == unchanged["figures"]
    assert dropped["chosen"] and result.verdict == "repaired" and model[0].weight[1, 1] == 1


def test_a_private_model_reads_no_training_data_and_says_what_was_read():
    data, module = loaders(), DPSGD(biased(), target_epsilon=1.0, learning_rate=1e-6)
    quiet_trainer().fit(module, data["train"])
    data["train"] = DataLoader(train := Watched(*data["train"].dataset.tensors), 64)
    result = repair(module, data, effort="fine_tune", fixes=["auto", DropTheShortcut()], verbose=False)
    assert result.verdict == "repaired" and train.reads == 0
    assert {split for trial in result.trials for split in trial["fitted_on"]} == {"val"}
    loaded = RobustModule.load_from_checkpoint("runs/repair/repaired.ckpt", model=biased())
    statement = loaded.privacy_statement()
    assert statement["epsilon"] == module.epsilon and "600 validation samples without noise" in statement["caveats"][-1]
    assert module.privacy_statement()["caveats"] == []


def test_an_interrupted_run_resumes(monkeypatch):
    seen, model, data = [], biased(), loaders()
    model[0].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    whole, cost = quick_repair(model, data, output_dir="whole"), sum(seen)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_run, "measure_pair", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        quick_repair(model, data)
    seen.clear()
    assert quick_repair(model, data).trials == whole.trials
    # All but the first batch of the training and of the validation data.
    assert sum(seen) == cost - 2 * (600 - 128)
    assert not Path("runs/repair/.repair-work").exists()


def test_slices_stand_in_for_missing_groups():
    data = {split: DataLoader(shortcut(2500, seed, 0.8), 512) for seed, split in enumerate(("train", "val", "test"))}
    hidden = {split: DataLoader(TensorDataset(*own.dataset.tensors[:2]), 512) for split, own in data.items()}
    result = quick_repair(biased(2.5), hidden)
    assert (result.verdict, result.objective) == ("repaired", "worst_slice_accuracy")
    assert worst_cell(result.model, data["test"]) > worst_cell(biased(2.5), data["test"]) + 0.3


@pytest.mark.slow
def test_fine_tuning_reaches_what_the_head_cannot():
    model, data = biased(0.3), loaders()
    # The head sees only the sum of the two inputs.
    model[0].weight.data[:] = torch.tensor([[0.2, 0.3, 0, 0], *[[0.0] * 4] * 3])
    module = ERM(model, freeze_backbone=True).build({"num_classes": 2})
    head, tuned = (quick_repair(module, data, effort=effort) for effort in ("head", "fine_tune"))
    assert worst_cell(head.model, data["test"]) < 0.6 and worst_cell(tuned.model, data["test"]) > 0.8
    assert tuned.verdict == "repaired" and "GroupDRO" in tuned.figures["fix"]["settings"]["methods"]
    assert [weight.requires_grad for weight in tuned.model.parameters()] == [False, False, True, True]


@pytest.mark.parametrize(("classes", "methods"), [(10, ["CAR", "Balanced Softmax"]), (11, ["Balanced Softmax"])])
def test_fine_tuning_leaves_car_out_of_a_long_tail_of_many_classes(classes, methods):
    def split(counts):
        target = torch.arange(classes).repeat_interleave(torch.tensor(counts))
        return DataLoader(
            TensorDataset(torch.eye(classes)[target] + 0.1 * torch.randn(len(target), classes), target), 64
        )

    model = nn.Linear(classes, classes)
    model.weight.data, model.bias.data = torch.eye(classes), -2 * torch.eye(classes)[-1]
    data = {"train": split([40] * (classes - 1) + [4]), "val": split([30] * classes), "test": split([30] * classes)}
    result = quick_repair(model, data, fixes="fine_tune", fine_tune_steps=2)
    assert result.trials[1]["settings"]["methods"] == methods


def fragile_images(mean=0.0, std=1.0):
    """One pixel tells the class faintly and exactly, and half of the image tells it strongly."""

    def split(seed):
        generator = torch.Generator().manual_seed(seed)
        target = torch.randint(2, (400,), generator=generator)
        images = 0.4 + 0.05 * torch.rand(400, 1, 8, 8, generator=generator)
        images[:, 0, 4:] += 0.3 * target.view(-1, 1, 1)
        images[:, 0, 0, 0] = 0.49 + 0.02 * target
        return DataLoader(TensorDataset((images - mean) / std, target), 100)

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    model[1].weight.data.zero_()[1, 0], model[1].bias.data[:] = std, torch.tensor([0, mean - 0.5])
    return model, {name: split(seed) for seed, name in enumerate(("train", "val", "test"))}


def test_a_corruption_is_repaired_also_behind_a_normalising_loader():
    options = {"corruptions": "gaussian_noise", "fixes": "matched_head"}
    plain = quick_repair(*fragile_images(), **options)
    normalised = quick_repair(*fragile_images(0.5, 0.25), mean=0.5, std=0.25, **options)
    for result in (plain, normalised):
        figure = result.after.summary[result.objective]
        assert (result.verdict, result.objective) == ("repaired", "corrupted_accuracy")
        assert figure["baseline"]["value"] < 0.65 and figure["value"] > 0.95
    assert normalised.before.summary["corrupted_accuracy"] == plain.before.summary["corrupted_accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "objective", "method"),
    [
        ({"attack_budget": "8/255"}, "robust_accuracy", "AdversarialTraining"),
        ({"corruptions": "gaussian_noise"}, "corrupted_accuracy", "PMH"),
    ],
)
def test_fine_tuning_uses_the_method_of_the_finding(options, objective, method):
    model, data = fragile_images()
    result = quick_repair(copy.deepcopy(model), data, fixes="fine_tune", fine_tune_steps=150, **options)
    assert (result.verdict, result.objective) == ("repaired", objective)
    assert method in result.figures["fix"]["settings"]["methods"]
    assert result.after.summary[objective]["difference"]["value"] > 0.3


def test_no_head_is_fitted_against_an_attack():
    result = repair(*fragile_images(), objective="robust_accuracy", verbose=False)
    assert result.verdict == "unchanged" and len(result.trials) == 1
    assert any("fine_tune" in note for note in result.figures["notes"])
