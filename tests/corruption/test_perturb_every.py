"""Perturbing on every k-th step, against the same method with its radius switched on and off by hand."""

import pytest
from lightning.pytorch import Callback
from torch.nn import functional as F
from torch.testing import assert_close

from lightning_robust import SAM, FairSAM
from tests.core.test_wrap import Mine
from tests.support import flat_weights, loader, network, quiet_trainer


class OwnStep(SAM):
    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


MAKERS = {
    "SAM": lambda **options: SAM(network(batch_norm=True), **options),
    "FairSAM": lambda **options: FairSAM(network(batch_norm=True), **options),
    "own step": lambda **options: OwnStep(network(batch_norm=True), **options),
    "wrap": lambda **options: SAM.wrap(Mine(dropout=0.0), **options),
}
# Three optimizer steps an epoch, so steps 0 and 4 are these batches.
PERTURBED = {(0, 0), (0, 1), (1, 2), (1, 3)}


class Switch(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        rho = 0.5 * ((trainer.current_epoch, batch_idx) in PERTURBED)
        if isinstance(module, Mine):
            SAM.wrap(module, rho=rho)
        else:
            module.rho = rho


def fit(module, epochs=2, ckpt_path=None, **options):
    quiet_trainer(max_epochs=epochs, accumulate_grad_batches=2, **options).fit(module, loader(), ckpt_path=ckpt_path)
    return module


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_only_every_kth_step_is_perturbed_across_a_resume(make):
    fit(make(rho=0.5, perturb_every=4), epochs=1).trainer.save_checkpoint("half.ckpt")
    resumed = fit(make(rho=0.5, perturb_every=4), ckpt_path="half.ckpt")
    assert_close(resumed.state_dict(), fit(make(), callbacks=[Switch()]).state_dict())
    assert (flat_weights(resumed) - flat_weights(fit(make(rho=0.5)))).abs().max() > 1e-4


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_the_steps_between_take_one_pass(make):
    module, passes = make(perturb_every=5), []
    next(module.children())[1].register_forward_hook(lambda layer, *_: passes.append(module.trainer.training))
    quiet_trainer(max_steps=10).fit(module, loader())
    assert 12 <= sum(passes) <= 13  # Set-up may try the network once.


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("value", [0, 2.5])
def test_it_is_a_whole_number_from_one(make, value):
    with pytest.raises((TypeError, ValueError), match="perturb_every"):
        make(perturb_every=value)
