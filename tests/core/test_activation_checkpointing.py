"""A step with activation checkpointing is the step without it."""

from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_robust import SAM, AdversarialTraining, FairSAM, GroupSAM
from lightning_robust.models import build_model
from lightning_robust.sharpness import perturb
from tests.support import blobs, loader, quiet_trainer

SGD = partial(torch.optim.SGD, lr=0.3)


class Network(nn.Module):
    """Its checkpointed part reads a weight outside any layer, draws dropout and keeps statistics."""

    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant, self.mixing = reentrant, nn.Parameter(torch.randn(8, 16) / 4)
        self.block = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8), nn.Tanh())
        self.head = nn.Linear(8, 3)

    def forward(self, images):
        def part(inputs):
            return self.block(F.linear(inputs.flatten(1), self.mixing).tanh())

        return self.head(
            part(images) if self.reentrant is None else checkpoint(part, images, use_reentrant=self.reentrant)
        )


class Own(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return SGD(self.parameters())


METHODS = {
    "SAM": partial(SAM, rho=0.5, optimizer=SGD),
    "FairSAM": partial(FairSAM, rho=0.5, optimizer=SGD),
    "GroupSAM": partial(GroupSAM, rho=0.5, optimizer=SGD),
    "AWP": partial(AdversarialTraining, weight_perturbation=0.1, optimizer=SGD),
    "wrap": lambda network: SAM.wrap(Own(network), rho=0.5),
}


def trained(method, network, **options):
    torch.manual_seed(1)
    quiet_trainer(max_steps=2, **options).fit(METHODS[method](network), loader(32))
    return network.state_dict()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("method", METHODS)
def test_weights_and_statistics_are_those_without_it(method, precision):
    plain, recomputed = (trained(method, Network(mode), precision=precision) for mode in (None, False))
    torch.testing.assert_close(recomputed, plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_network_turns_it_on_by_an_option(name):
    states = []
    for recomputes in (False, True):
        torch.manual_seed(0)
        network = build_model(name, (1, 4, 4), 3, activation_checkpointing=recomputes)
        assert network.backbone.grad_checkpointing == recomputes
        states.append(trained("SAM", network))
    torch.testing.assert_close(*states)


def test_the_reentrant_kind_is_refused_even_where_the_inner_gradient_would_pass_it_by():
    network, (images, target, _) = Network(True), blobs(8).tensors
    perturbed = perturb(network, F.cross_entropy(network(images.requires_grad_()), target), 0.1)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        perturbed(images)
