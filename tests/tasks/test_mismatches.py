"""Data or a network of one task, under another, gets an error that names the task to pass."""

from itertools import permutations

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust import ERM, AdversarialTraining
from lightning_robust.attacks import PGD
from lightning_robust.losses import FocalLoss
from lightning_robust.penalties import GroupGapPenalty
from tests.support import loader, network, quiet_trainer
from tests.tasks.problems import NAMES, problem

ALL = ("multiclass", *NAMES)
# Zeros and ones are numbers too, so only a DataModule's word tells these from a regression.
LEGITIMATE = {("binary", "regression"), ("multilabel", "regression")}


def pieces(name):
    return (network(), loader()) if name == "multiclass" else (problem(name).network, problem(name).loader())


@pytest.mark.parametrize(("right", "given"), [pair for pair in permutations(ALL, 2) if pair not in LEGITIMATE])
def test_the_error_names_the_right_task(right, given):
    model, data = pieces(right)
    with pytest.raises(ValueError, match=f"task='{right}'"):
        quiet_trainer(max_steps=1).fit(ERM(model, task=given), data)


@pytest.mark.parametrize(("right", "given"), [*sorted(LEGITIMATE), ("regression", "multiclass")])
def test_a_datamodule_says_which_task_it_is_for(right, given):
    class Declared(LightningDataModule):
        task = right
        train_dataloader = problem(right).loader

    with pytest.raises(ValueError, match=f"Pass task='{right}'"):
        quiet_trainer().fit(ERM("linear", task=given), Declared())


def test_a_checkpoint_is_not_read_as_another_task():
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(ERM("linear", task="multilabel"), problem("multilabel").loader())
    trainer.save_checkpoint("a.ckpt")
    with pytest.raises(ValueError, match="task='multilabel'"):
        ERM.load_from_checkpoint("a.ckpt", task="regression")


@pytest.mark.parametrize(
    ("make", "task", "message"),
    [
        (lambda: ERM(task="multilabel", criterion=FocalLoss()), "multilabel", "multiclass task only"),
        (lambda: ERM(task="binary", penalties=[GroupGapPenalty()]), "binary", "two logits"),
        (lambda: ERM(nn.Conv2d(3, 2, 1), task="segmentation"), "segmentation", r"ignore_index=2\b"),
        (lambda: ERM("mlp", task="causal_lm"), "causal_lm", "nn.Module"),
        (lambda: AdversarialTraining(task="regression", attack=PGD(loss="margin")), "regression", "margin"),
        (lambda: AdversarialTraining(problem("preference").network, task="preference"), "preference", "ERM, SAM"),
    ],
)
def test_what_does_not_go_with_a_task_is_refused(make, task, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quiet_trainer().fit(make(), problem(task).loader())


def test_a_missing_target_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        quiet_trainer().fit(ERM("linear", task="regression"), DataLoader([(torch.ones(3), torch.nan)]))
