"""A user's loss or penalty that makes its buffers in `prepare` comes back from a checkpoint."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_robust import ERM, compare
from lightning_robust.penalties import Penalty
from tests.cli.test_compare import FAST, Blobs
from tests.support import loader, quiet_trainer


class PriorLoss(nn.Module):
    def prepare(self, facts):
        self.register_buffer("counts", facts.class_counts.float())

    def forward(self, logits, target):
        return F.cross_entropy(logits + self.counts.log(), target, reduction="none")


class ResizedLoss(PriorLoss):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.empty(0))


class CountsSteps(Penalty):
    def prepare(self, model, facts, head=None):
        self.register_buffer("steps", torch.zeros(facts.num_classes))

    def penalize(self, step):
        self.steps += 1
        return step.logits.sum() * 0


@pytest.mark.parametrize("loss", [PriorLoss, ResizedLoss])
def test_buffers_made_in_prepare_are_restored(loss):
    def parts():
        return {"criterion": loss(), "penalties": [CountsSteps()]}

    data, trainer = loader(), quiet_trainer(max_epochs=1)
    trainer.fit(trained := ERM("linear", **parts()), data)
    trainer.save_checkpoint("a.ckpt")
    tested, copied = ERM("linear", **parts()), ERM("linear", **parts())
    quiet_trainer().test(tested, data, ckpt_path="a.ckpt", verbose=False)
    copied.load_state_dict(trained.state_dict())
    for module in (ERM.load_from_checkpoint("a.ckpt", **parts()), tested, copied):
        assert module.criterion.counts.tolist() == data.dataset.tensors[1].bincount().tolist()
        assert set(module.penalties[0].steps.tolist()) == {len(data)}


@pytest.mark.slow
def test_such_a_loss_is_tuned_and_then_tested_by_compare():
    entry = {"model": lambda **given: ERM(criterion=PriorLoss(), **given), "candidates": [{"learning_rate": 0.01}]}
    assert compare({"mine": entry}, Blobs, trainer=FAST, seeds=1).failures == []
