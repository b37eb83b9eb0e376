"""A task of the user's own, written against the public contract alone."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import CAR, ERM, SAM, GroupDRO, RobustModule
from lightning_robust.losses import BalancedSoftmaxLoss
from lightning_robust.tasks import Task
from tests.support import quiet_trainer


class Regression(Task):
    def __init__(self, power=2):
        self.power = power

    def losses(self, outputs, target):
        return (outputs - target).abs().pow(self.power).mean(1)

    def scores(self, outputs, target):
        return {"loss": self.losses(outputs, target), "error": (outputs - target).abs().mean(1)}

    def summarise(self, columns):
        errors, groups = columns["error"], columns["group"]
        worst = max(errors[groups == group].mean() for group in groups.unique())
        return {"loss": columns["loss"].mean(), "mae": errors.mean(), "worst_group_mae": worst}


def problem(outputs=2):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(48, 3, generator=generator)
    return inputs, inputs @ torch.randn(3, outputs, generator=generator) - 1, torch.arange(48) % 2


def data(outputs=2):
    return DataLoader(TensorDataset(*problem(outputs)), 16)


@pytest.mark.parametrize(("method", "outputs"), [(ERM, 1), (SAM, 2), (GroupDRO, 2)])
def test_it_trains_scores_predicts_and_reloads(method, outputs):
    inputs, target, groups = problem(outputs)
    module, trainer = method("linear", task=Regression(), optimizer=partial(SGD, lr=0.2)), quiet_trainer(max_epochs=8)
    trainer.fit(module, data(outputs), data(outputs))
    assert set(trainer.callback_metrics) >= {"val/loss", "val/mae", "val/worst_group_mae"}
    trainer.save_checkpoint("a.ckpt")

    loaded = RobustModule.load_from_checkpoint("a.ckpt")
    predicted = torch.cat(quiet_trainer().predict(loaded, DataLoader(inputs, 16)))
    assert_close(predicted, module(inputs))
    errors = (predicted - target).abs()
    assert errors.mean() < 0.1
    assert quiet_trainer().test(loaded, data(outputs), verbose=False)[0] == pytest.approx(
        {
            "test/loss": errors.square().mean().item(),
            "test/mae": errors.mean().item(),
            "test/worst_group_mae": max(errors[groups == group].mean().item() for group in (0, 1)),
        },
        rel=1e-4,
    )


def test_a_step_descends_the_tasks_loss_and_its_arguments_are_stored():
    (inputs, target, _), network = problem(), nn.Linear(3, 2)
    (gradient,) = torch.autograd.grad(nn.functional.l1_loss(network(inputs[:16]), target[:16]), network.weight)
    expected, trainer = network.weight.detach() - 0.1 * gradient, quiet_trainer(max_steps=1)
    trainer.fit(ERM(network, task=Regression(power=1), optimizer=partial(SGD, lr=0.1)), data())
    assert_close(network.weight, expected)
    trainer.save_checkpoint("a.ckpt")
    assert ERM.load_from_checkpoint("a.ckpt", model=network).task.power == 1
    with pytest.raises(ValueError, match=r"trained for the task Regression.*task="):
        quiet_trainer().predict(ERM(network), data(), ckpt_path="a.ckpt")


def test_a_task_that_would_come_back_changed_is_asked_for_again():
    class Halved(Regression):
        def __init__(self, power=4):
            super().__init__(power / 2)

    trainer = quiet_trainer()
    trainer.fit(ERM("linear", task=Halved()), data())
    trainer.save_checkpoint("a.ckpt")
    with pytest.raises(ValueError, match=r"task=\.\.\."):
        ERM.load_from_checkpoint("a.ckpt")
    assert ERM.load_from_checkpoint("a.ckpt", task=Halved()).task.power == 2


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: CAR("linear", task=Regression()), ValueError, r"CAR serves Multiclass only.*ERM.*SAM"),
        (lambda: ERM("linear", task=Regression(), criterion=BalancedSoftmaxLoss()), ValueError, "has no classes"),
        (lambda: GroupDRO("linear", task=Regression(), by="group_and_label"), ValueError, "has no classes"),
        (lambda: ERM(task="ranking"), ValueError, "multiclass"),
        (lambda: ERM(task=Regression), TypeError, "instance"),
    ],
)
def test_what_needs_classes_refuses_it(make, error, message):
    with pytest.raises(error, match=message):
        quiet_trainer().fit(make(), data())
