"""The DataModule with a second domain, and the baselines that read it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from lightning_robust import CORAL, ERM, PMH, IRMv1
from lightning_robust.data import ShiftedDataModule
from lightning_robust.data.sources import Digits, ImageFolder
from lightning_robust.nuisance import DomainEstimator, PairEstimator
from lightning_robust.penalties import CoralPenalty, InvariancePenalty
from tests.support import flat_weights, loader, network, quiet_trainer


def ready(*args, **options):
    data = ShiftedDataModule(*args, **options)
    data.setup()
    return data


def stacked(batches, column=0):
    return torch.cat([batch[column] for batch in batches])


def folder(root, classes, *, side, per_class=10):
    """Images whose grey level is 20 × their class's number, plus their own."""
    for name in classes:
        Path(root, name).mkdir(parents=True)
        for index in range(per_class):
            Image.fromarray(np.full((side, side), 20 * int(name) + index, np.uint8)).save(f"{root}/{name}/{index}.png")
    return ImageFolder(root, channels=1)


def test_a_samples_shift_depends_on_nothing_but_the_sample():
    data = ready(batch_size=64)
    state = torch.get_rng_state()
    shifted = data.shifted_test_set.batch(torch.arange(40))[0]
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(stacked(ready(batch_size=7, num_workers=1).test_dataloader()["shifted"])[:40], shifted)
    assert torch.equal(data.shifted_test_set.batch(torch.arange(1, 40, 2))[0], shifted[1::2])
    changes = (shifted - data.test_set.batch(torch.arange(40))[0]).flatten(1)
    assert torch.linalg.matrix_rank(changes, rtol=1e-4) == 8


def test_pairs_are_training_samples_with_and_without_the_shift():
    data = ready(shift=torch.neg, shifted_samples=30)
    original, shifted = (stacked(data.paired_dataloader(), column) for column in (0, 1))
    training = data.train_set.batch(torch.arange(len(data.train_set)))[0]
    assert len(original) == 30 and torch.equal(shifted, -original)
    assert (original.flatten(1)[:, None] == training.flatten(1)).all(2).any(1).all()


def test_both_domains_are_scored():
    (clean, shifted) = quiet_trainer().test(ERM(), ShiftedDataModule(shift=torch.clone), verbose=False)
    scores = clean | shifted
    assert scores["test/shifted_accuracy"] == scores["test/accuracy"]


def test_a_second_source_is_resized_matched_by_name_and_divided():
    data = ready(Digits(), shifted_source=folder("second", ["3", "7"], side=12))
    parts = [data.shifted_train_set, data.shifted_val_set, data.shifted_test_set]
    inputs, target = (stacked([part.batch(torch.arange(len(part))) for part in parts], column) for column in (0, 1))
    levels = (inputs.mean((1, 2, 3)) * 255).round().long()
    assert inputs.shape == (20, 1, 8, 8) and all(map(len, parts))
    assert torch.equal(levels // 20, target) and len(levels.unique()) == 20
    with pytest.raises(ValueError, match="have no pairs"):
        quiet_trainer().fit(PMH(covariance=PairEstimator()), data)


def test_unlabelled_files_serve_coral_and_are_refused_for_alignment():
    source = folder("first", ["1", "2"], side=4)
    folder("new", ["5"], side=4)
    for data in (ready(source, shifted_path="new"), ready(source, labelled=False)):
        assert stacked(data.shifted_dataloader(), 1).eq(-1).all()
        quiet_trainer().fit(CORAL(), data)
        with pytest.raises(ValueError, match="contain the signal"):
            quiet_trainer().fit(PMH(covariance=DomainEstimator()), data)


def test_training_on_both_domains_makes_them_the_groups():
    data = ready(shift=lambda inputs: inputs - 2, shifted_samples=100, train_on_shifted=True)
    batches = list(data.train_dataloader())
    assert torch.equal(stacked(batches).mean((1, 2, 3)) < 0, stacked(batches, 2) == 1)
    assert data.group_class_counts.sum(1).tolist() == [len(data.train_set) - 100, 100]
    assert torch.equal(data.train_set[-1][1], data.shifted_train_set[-1][1])
    quiet_trainer(max_steps=2).fit(IRMv1(warmup=0), data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shift": torch.neg, "shifted_source": Digits()}, "Give one of"),
        ({"labelled": False, "train_on_shifted": True}, "needs the second domain's labels"),
        ({"train_on_shifted": True, "augmentation": torch.neg, "eval_transform": torch.neg}, "on top of"),
        ({"shift": nn.AvgPool2d(2)}, r"shape \(1, 4, 4\), not"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ready(**options)


def test_coral_is_its_formula():
    first, second = torch.randn(9, 4), 2 * torch.randn(6, 4) + 1
    expected = np.linalg.norm(np.cov(first.numpy().T) - np.cov(second.numpy().T)) ** 2 / (4 * 4**2)
    means = float((first.mean(0) - second.mean(0)).norm() ** 2 / 4)
    assert CoralPenalty(3)(first, second).item() == pytest.approx(3 * expected)
    assert CoralPenalty(match_means=True)(first, second).item() == pytest.approx(expected + means)
    assert CoralPenalty()(first[:1], second) == 0


def test_coral_aligns_the_second_domain_without_its_labels():
    modules, distances = [CORAL(weight=weight, learning_rate=0.01) for weight in (0.0, 30.0, 30.0)], []
    for module, labelled in zip(modules, (True, True, False), strict=True):
        torch.manual_seed(0)
        data = ShiftedDataModule(shift=lambda inputs: 3 * inputs, labelled=labelled)
        quiet_trainer(max_steps=15, limit_val_batches=0).fit(module, data)
        inputs = stacked(data.val_dataloader()["clean"])
        distances.append(CoralPenalty()(module.model[:-1](inputs), module.model[:-1](3 * inputs)))
    assert distances[1] < distances[0] / 10
    assert torch.equal(flat_weights(modules[1].model), flat_weights(modules[2].model))


@pytest.mark.parametrize("soft", [False, True])
def test_irm_is_the_squared_gradient_of_a_dummy_scale(soft):
    logits, groups = torch.randn(12, 3, requires_grad=True), torch.tensor([0, 2, 2] * 4)
    target, scale = (
        torch.rand(12, 3).softmax(1) if soft else torch.randint(3, (12,)),
        torch.ones((), requires_grad=True),
    )
    losses = [F.cross_entropy(scale * logits[groups == group], target[groups == group]) for group in (0, 2)]
    expected = sum(torch.autograd.grad(loss, scale, create_graph=True)[0] ** 2 for loss in losses) / 2
    found = InvariancePenalty()(logits, target, groups)
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("method", [CORAL, IRMv1])
def test_groups_are_the_domains_or_the_data_is_refused(method):
    modules = method(network(), weight=50.0), ERM(network())
    for module in modules:
        quiet_trainer().fit(module, loader())
    assert not torch.allclose(*(flat_weights(module.model) for module in modules))
    with pytest.raises(ValueError, match="no groups"):
        quiet_trainer().fit(method(network()), [batch[:2] for batch in loader()])
