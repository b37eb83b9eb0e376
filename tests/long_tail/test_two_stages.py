import copy
import math
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F
from torch.testing import assert_close

from lightning_robust import GML, LDAM, LOS, ConCutMix
from lightning_robust.batch import Batch
from lightning_robust.schedules import CosineDecay
from tests.support import loader, network, quiet_trainer, run_on_ranks

COUNTS = torch.tensor([48.0, 32.0, 16.0])
sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)


class History(Callback):
    """The network's state before each step, and the rate of that step."""

    def __init__(self):
        self.states, self.rates = [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.states.append(copy.deepcopy(module.model.state_dict()))
        self.rates.append(optimizer.param_groups[0]["lr"])


def train_in_stages(method, devices=1):
    module = method(network(batch_norm=True), head_fraction=0.5, optimizer=sgd, scheduler=CosineDecay)
    options = {"strategy": "ddp", "devices": devices} if devices > 1 else {}
    quiet_trainer(max_steps=8, max_epochs=-1, callbacks=[history := History()], **options).fit(module, loader())
    assert module.model.training and all(weight.requires_grad for weight in module.parameters())
    return history.states[4], module.model.state_dict(), history.rates


@pytest.mark.parametrize("method", [LOS, GML])
@pytest.mark.parametrize("devices", [1, 2])
def test_only_the_head_moves_in_the_second_stage(method, devices):
    results = run_on_ranks(train_in_stages, method, 2, timeout=60) if devices > 1 else [train_in_stages(method)]
    for before, after, _ in results:
        assert [name for name in before if not torch.equal(before[name], after[name])] == ["5.weight", "5.bias"]
        assert after["2.num_batches_tracked"] == 4
        assert not torch.equal(after["1.weight"], network()[1].weight)


@pytest.mark.parametrize(("method", "head_rate"), [(LOS, 0.005), (GML, 0.1)])
def test_each_stage_has_a_whole_decay_of_its_own(method, head_rate):
    cosine = [(1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    assert train_in_stages(method)[2] == pytest.approx([rate * part for rate in (0.1, head_rate) for part in cosine])


@pytest.mark.parametrize("method", [LOS, GML])
def test_resume_is_exact_before_at_and_after_the_change(method):
    def make(seed):
        return method(network(batch_norm=True, dropout=0.2, seed=seed), head_fraction=0.5, scheduler=CosineDecay)

    whole, saving = make(0), ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)
    options = {"max_epochs": 4, "accumulate_grad_batches": 2}
    quiet_trainer(callbacks=[saving], enable_checkpointing=True, **options).fit(whole, loader(48, shuffle=True))
    for epoch in range(3):
        quiet_trainer(**options).fit(
            resumed := make(1), loader(48, shuffle=True), ckpt_path=f"saved/epoch={epoch}.ckpt"
        )
        assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def los_loss(logits, target):
    return -((0.02 * F.one_hot(target, 3) + 0.98 / 3) * logits.log_softmax(1)).sum(1).mean()


def gml_loss(logits, target):
    p = COUNTS * logits.exp() / (COUNTS * logits.exp()).sum(1, keepdim=True)
    return -torch.stack([p[target == c, c].mean().log() for c in target.unique()]).mean()


@pytest.mark.parametrize(("method", "naive"), [(LOS, los_loss), (GML, gml_loss)])
def test_the_second_stage_starts_afresh_on_its_own_loss(method, naive):
    module = method(network(), head_fraction=0.5, head_learning_rate=0.3, optimizer=partial(sgd, weight_decay=0))
    quiet_trainer(max_steps=2, callbacks=[history := History()]).fit(module, loader())
    (reference := network()).load_state_dict(history.states[1])
    inputs, target, _ = list(loader())[1]
    naive(reference(inputs), target).backward()
    assert_close(module.model[5].weight, reference[5].weight - 0.3 * reference[5].weight.grad)


def fitted(module):
    quiet_trainer(max_steps=5).fit(module, loader())
    return module


def test_gml_skips_missing_classes_and_survives_a_hopeless_one():
    module, target = fitted(GML(network(), head_fraction=0.5)), torch.tensor([0, 0, 2])
    logits = torch.randn(3, 3, requires_grad=True)
    for labels in (target, F.one_hot(target).float()):
        assert_close(module.head_loss(logits, Batch(logits, labels)), gml_loss(logits, target))
    hopeless = module.head_loss(logits - 500 * torch.eye(3)[2], Batch(logits, target))
    assert hopeless > 200 and torch.autograd.grad(hopeless, logits)[0].isfinite().all()


@pytest.mark.parametrize("progress", [0.79, 0.8])
def test_ldam_has_margins_throughout_and_weights_in_the_last_fifth(progress, monkeypatch):
    module = fitted(LDAM(network()))
    monkeypatch.setattr(LDAM, "progress", progress)
    logits, target = 30 * torch.rand(7, 3), torch.tensor([0, 0, 0, 1, 1, 2, 0])
    shifted = logits.clone()
    for row, label in enumerate(target):
        shifted[row, label] -= 30 * 0.5 * (16 / COUNTS[label]) ** 0.25
    weights = (1 - 0.9999) / (1 - 0.9999 ** COUNTS.double()) if progress == 0.8 else torch.ones(3)
    assert_close(module.task_loss(logits, Batch(logits, target)), F.cross_entropy(shifted, target, weights.float()))
    assert module(100 * torch.rand(4, 1, 4, 4)).abs().max() <= 30


@pytest.mark.parametrize("method", [LOS, GML, LDAM, ConCutMix])
def test_training_without_an_end_is_refused(method):
    with pytest.raises(ValueError, match="needs to know the length"):
        quiet_trainer(max_epochs=-1, max_time={"seconds": 5}).fit(method(network()), loader())


def test_stopping_before_the_second_stage_is_announced():
    class Stop(Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.should_stop = True

    with pytest.warns(UserWarning, match="before LOS retrained the head"):
        quiet_trainer(max_epochs=3, callbacks=[Stop()]).fit(LOS(network()), loader())


def test_a_frozen_head_is_refused():
    model = network()
    model[5].requires_grad_(False)
    with pytest.raises(ValueError, match="no trainable weights"):
        fitted(GML(model))
