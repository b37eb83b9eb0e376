import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_robust.sharpness import perturb
from tests.support import blobs, network

INPUTS, TARGET, _ = blobs(12).tensors


def loss_of(model):
    return F.cross_entropy(model(INPUTS).float(), TARGET)


def sam_gradient(model, rho):
    loss_of(perturb(model, loss_of(model), rho)).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@given(seed=st.integers(0, 1000), rho=st.floats(0, 2))
def test_equals_moving_the_weights_by_hand(seed, rho):
    model = network(seed=seed)
    moved = copy.deepcopy(model)
    loss_of(moved).backward()
    norm = sum(weight.grad.square().sum() for weight in moved.parameters()).sqrt()
    for weight in moved.parameters():
        weight.data += rho * weight.grad / norm
    moved.zero_grad()
    loss_of(moved).backward()
    assert_close(sam_gradient(model, rho), torch.cat([weight.grad.flatten() for weight in moved.parameters()]))


def test_autocast_does_not_hide_the_perturbation():
    with torch.autocast("cpu", torch.bfloat16):
        mixed = sam_gradient(network(), 1.0)
    exact, plain = sam_gradient(network(), 1.0), sam_gradient(network(), 0.0)
    assert (mixed - exact).norm() < 0.1 * (plain - exact).norm()


def test_tied_weights_move_together():
    layer = nn.Linear(16, 16)
    model = nn.Sequential(nn.Flatten(), layer, nn.Tanh(), nn.Linear(16, 16))
    model[3].weight = layer.weight
    moved = perturb(model, loss_of(model), 0.5)
    assert moved.run(lambda: model[3].weight is layer.weight and not isinstance(layer.weight, nn.Parameter))
    assert isinstance(layer.weight, nn.Parameter)


def test_a_zero_gradient_moves_nothing():
    model = network()
    assert torch.equal(perturb(model, 0 * loss_of(model), 0.5)(INPUTS), model(INPUTS))


def test_reentrant_activation_checkpointing_is_refused():
    model = network()
    logits = checkpoint(model[2:], model[:2](INPUTS), use_reentrant=True)
    with pytest.raises(ValueError, match="activation checkpointing"):
        perturb(model, F.cross_entropy(logits, TARGET), 0.1)
