"""The slow, obvious way to clip, and a way to see what a fit drew."""

import torch
from lightning.pytorch import Callback
from torch.nn import functional as F
from torch.testing import assert_close

from lightning_robust.privacy import ConstantClipping, clipped_gradients
from lightning_robust.privacy._gradients import ClippedSum


def one_at_a_time(model, inputs, target, criterion=None):
    """Each record's whole gradient, ``(B, n)``."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    rows = weights[0].new_empty(len(inputs), sum(weight.numel() for weight in weights))
    for row, record, label in zip(rows, inputs.split(1), target.split(1), strict=True):
        loss = (criterion or F.cross_entropy)(model(record.clone()), label).sum()
        row.copy_(flat(torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)))
    return rows


def flat(tensors):
    return torch.cat([tensor.to_dense().flatten() for tensor in tensors])


def assert_equals_the_loop(model, inputs, *, general=(), target=None, criterion=None):
    """In float64, at a bound that clips about half the records. `general` lists who may take the slow route."""
    model = model.double()
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    target = torch.arange(len(inputs)) % 2 if target is None else target
    rows = one_at_a_time(model, inputs, target, criterion)
    norms = rows.norm(dim=1)
    clipping = ConstantClipping(max(1e-6, norms.mean().item()))
    sums, measured = clipped_gradients(model, inputs, target, clipping, criterion)
    assert_close(measured, norms, rtol=1e-9, atol=1e-12)
    error = flat(sums.values()).addmv_(rows.T, norms.clamp(min=clipping.bound).reciprocal(), alpha=-1)
    assert error.norm() < 1e-8
    assert all(weight.grad is None for weight in model.parameters())
    if general is not None:
        assert ClippedSum(model, clipping, criterion).plan(inputs, target).general == set(general)


class Watch(Callback):
    """Keeps each batch, and each step's gradient and clip bound."""

    def __init__(self):
        self.batches, self.gradients, self.bounds = [], [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(batch)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append(flat(weight.grad for weight in module.model.parameters() if weight.requires_grad))
        self.bounds.append(float(module.clipping.bound))
