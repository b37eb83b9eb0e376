"""Changes in the middle of a private fit either take effect or are refused."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from lightning_robust import DPSGD
from lightning_robust.privacy import ConstantClipping
from tests.privacy.fits import fit, private, sgd
from tests.privacy.oracles import one_at_a_time
from tests.support import flat_weights, network

pytestmark = pytest.mark.filterwarnings("ignore:`insecure_seed`")


class AtBatch(Callback):
    def __init__(self, index, change):
        self.index, self.change = index, change

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self.index:
            self.change(module)


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model[1])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model[1], optimizer, lr=0.1)


def new_rate(module):
    module.trainer.optimizers[0].param_groups[0]["lr"] = 0.5


def new_optimizer(module):
    module.trainer.optimizers = [sgd(module.parameters(), lr=0.5)]


def freeze(module):
    module.model[1].requires_grad_(False)


def thaw(module):
    module.model[1].requires_grad_(True)


@pytest.mark.parametrize("change", [new_rate, new_optimizer, freeze, thaw, Thaw])
def test_each_step_clips_and_moves_what_is_trainable_then(change):
    module = private(noise_multiplier=0, clipping=ConstantClipping(0.5), insecure_seed=0)
    module.model[1].requires_grad_(change is not thaw)
    callback, first = (Thaw(), 8) if change is Thaw else (AtBatch(3, change), 3)
    watch, plain = fit(module, max_epochs=2, max_steps=11, callbacks=[callback]), network()
    for step, (inputs, target, _) in enumerate(watch.batches):
        is_changed = step >= first
        plain[1].requires_grad_({freeze: not is_changed, thaw: is_changed, Thaw: is_changed}.get(change, True))
        rows, trained = one_at_a_time(plain, inputs, target), [w for w in plain.parameters() if w.requires_grad]
        mean = (rows / rows.norm(dim=1, keepdim=True).clamp(min=0.5)).sum(0) / 8
        rate = 0.5 if is_changed and change in (new_rate, new_optimizer) else 0.1
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(trained) - rate * mean, trained)
    assert_close(flat_weights(module.model), flat_weights(plain))
    assert module.ledger.steps == module.trainer.global_step == 11


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (freeze, "between the batches of one private step"),
        (lambda module: setattr(module, "clipping", ConstantClipping()), "between the batches of one private step"),
        (lambda module: setattr(module, "noise_multiplier", 9.0), "changed during the fit"),
        (lambda module: setattr(module, "target_epsilon", 0.1), "changed during the fit"),
    ],
)
def test_a_change_that_a_step_cannot_follow_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        fit(module := private(), accumulate_grad_batches=2, callbacks=[AtBatch(3, change)])
    assert module.ledger.steps == 1


def test_noise_covers_the_largest_bound_that_a_step_clipped_at():
    model, clipping = nn.Sequential(nn.Flatten(), nn.Linear(16, 4000)), ConstantClipping(5.0, normalize=False)
    module = private(model, clipping=clipping, criterion=lambda logits, _: 0 * logits[:, 0])
    lower = AtBatch(1, lambda _: setattr(clipping, "bound", 0.1))
    (gradient,) = fit(module, max_steps=1, accumulate_grad_batches=2, callbacks=[lower]).gradients
    assert 16 * gradient.std().item() == pytest.approx(5.0, rel=0.02)


def test_a_step_outside_the_mechanism_is_refused_before_it_moves_a_weight():
    class Bypass(DPSGD):
        def training_step(self, batch, batch_idx):
            self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
            self.optimizers().step()

    with pytest.raises(ValueError, match="outside the private step"):
        fit(module := Bypass(network(), noise_multiplier=1.0))
    assert torch.equal(flat_weights(module.model), flat_weights(network()))
