"""FairSAM and its baselines against loops over samples and groups."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_robust import ERM, FairReg, FairSAM, GroupDRO, GroupSAM, Reweighing
from lightning_robust.losses import fair_sample_weights, second_order_sharpness
from lightning_robust.penalties import GroupGapPenalty
from tests.support import blobs, flat_weights, loader, network, quiet_trainer, run_on_ranks

INPUTS, TARGET, _ = blobs(12).tensors
# Group 1 is absent, and the others differ in size.
GROUPS = torch.tensor([0, 0, 2, 0, 3, 2, 0, 0, 3, 0, 2, 0])
MEMBERS = [group == GROUPS for group in (0, 2, 3)]
sgd = partial(torch.optim.SGD, lr=1.0)


def step_of(method, *, steps=1, **options):
    module = method(network(), optimizer=sgd, **options)
    quiet_trainer(max_steps=steps).fit(module, DataLoader(TensorDataset(INPUTS, TARGET, GROUPS), 12))
    return flat_weights(network()) - flat_weights(module.model), module


def losses_of(model):
    return F.cross_entropy(model(INPUTS), TARGET, reduction="none")


def gradient(loss, model):
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()), retain_graph=True))


def moved(model, direction, rho):
    twin = copy.deepcopy(model)
    vector_to_parameters(flat_weights(model) + rho * direction / direction.norm(), twin.parameters())
    return twin


def fairsam_step(model, sharpness, uniform_share, rho):
    weights = torch.zeros(12)
    for own in MEMBERS:
        weights[own] = uniform_share / own.sum() + (1 - uniform_share) * sharpness[own] / sharpness[own].sum()
    twin = moved(model, gradient((weights * losses_of(model)).sum(), model), rho)
    return gradient(sum(losses_of(twin)[own].mean() for own in MEMBERS) / 3, twin)


def test_fairsam_step():
    model = network()
    sharpness = torch.stack([loss + 0.5 * gradient(loss, model[-1]).norm() for loss in losses_of(model)]).detach()
    assert_close(step_of(FairSAM, rho=0.5)[0], fairsam_step(model, sharpness, 0.5, 0.5))


def test_second_order_fairsam_step():
    class Watched(FairSAM):
        def training_loss(self, batch):
            self.stream = torch.get_rng_state()
            return super().training_loss(batch)

    step, module = step_of(Watched, rho=0.5, sharpness="second_order", probe_std=0.1)
    torch.set_rng_state(module.stream)
    model = network()
    probe = 0.1 * parameters_to_vector([torch.randn_like(weight) for weight in model.parameters()])
    ahead, behind = (losses_of(moved(model, sign * probe, probe.norm())) for sign in (1, -1))
    sharpness = ((ahead + behind - 2 * losses_of(model)) / (ahead - behind)).abs().detach()
    assert_close(step, fairsam_step(model, sharpness, 0.0, 0.5))


def test_second_order_sharpness_of_a_quadratic_has_its_closed_form():
    model, inputs = nn.Linear(5, 1, bias=False).double(), torch.randn(6, 5).double()
    found = second_order_sharpness(model, inputs, torch.zeros(6), criterion=lambda z, _: z[:, 0] ** 2, probe_std=0.1)
    probe = 0.1 * torch.randn_like(model.weight)
    assert_close(found, ((inputs @ probe.T) / (2 * model(inputs)))[:, 0].abs())


def test_second_order_passes_share_dropout_run_in_fp32_and_leave_no_trace():
    model = network(batch_norm=True, dropout=0.5)
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plain = second_order_sharpness(model, INPUTS, TARGET)
    with torch.autocast("cpu"):
        assert torch.equal(second_order_sharpness(model, INPUTS, TARGET), plain)
    # Masks that differed between passes would make the ratio about 1.
    assert 0 < plain.median() < 0.05
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), stream)


def test_second_order_fairsam_learns():
    module = FairSAM(network(), sharpness="second_order", learning_rate=0.03)
    trainer = quiet_trainer(max_epochs=4, precision="bf16-mixed")
    trainer.fit(module, loader())
    assert trainer.test(module, loader(seed=1), verbose=False)[0]["test/accuracy"] > 0.9


@given(st.lists(st.tuples(st.integers(0, 50), st.sampled_from([-3, 0, 1, 10**12])), min_size=1, max_size=20))
def test_sample_weights_sum_to_one_per_group_and_grow_with_sharpness(samples):
    sharpness, groups = torch.tensor(samples).T
    weights = fair_sample_weights(sharpness.float(), groups)
    for group in groups.unique():
        own = groups == group
        assert weights[own].sum().item() == pytest.approx(1)
        assert torch.equal(weights[own].argsort(stable=True), sharpness[own].argsort(stable=True))


@pytest.mark.parametrize("group", [None, 2, "3"])
def test_group_sam_step(group):
    model = network()
    losses = losses_of(model)
    own = max(MEMBERS, key=lambda own: losses[own].mean()) if group is None else int(group) == GROUPS
    twin = moved(model, gradient(losses[own].sum(), model), 0.5)
    expected = (gradient(losses_of(twin)[own].sum(), twin) + gradient(losses[~own].sum(), model)) / 12
    assert_close(step_of(GroupSAM, rho=0.5, group=group)[0], expected)


def test_group_sam_without_its_group_in_the_batch_is_erm():
    assert_close(step_of(GroupSAM, rho=0.5, group=1)[0], step_of(ERM)[0])


@pytest.mark.parametrize(("by", "cells", "count"), [("group", GROUPS, 4), ("group_and_label", GROUPS * 3 + TARGET, 12)])
def test_group_dro_steps(by, cells, count):
    model, weights = network(), torch.ones(count)
    for _ in range(3):
        losses = losses_of(model)
        means = torch.stack(
            [losses[cells == cell].mean() if cell in cells else torch.zeros(()) for cell in range(count)]
        )
        weights = F.normalize(weights * (0.3 * means.detach()).exp(), p=1, dim=0)
        vector_to_parameters(flat_weights(model) - gradient(weights @ means, model), model.parameters())
    _, module = step_of(GroupDRO, steps=3, step_size=0.3, by=by)
    assert_close(module.group_weights.flatten(), weights)
    assert_close(flat_weights(module.model), flat_weights(model))


def test_group_dro_with_a_head_wider_than_the_classes():
    module = GroupDRO(nn.Sequential(network(), nn.Linear(3, 10)), num_classes=3, by="group_and_label", step_size=1)
    quiet_trainer().fit(module, DataLoader(TensorDataset(INPUTS, TARGET, GROUPS), 12))
    occurs = (GROUPS * 3 + TARGET).bincount(minlength=12) > 0
    assert torch.equal(module.group_weights.flatten() > module.group_weights.min(), occurs)


def test_group_dro_takes_small_steps_in_true_half_precision():
    module = GroupDRO(network(), step_size=1e-3)
    quiet_trainer(precision="bf16-true").fit(module, DataLoader(TensorDataset(INPUTS, TARGET, GROUPS), 12))
    expected = step_of(GroupDRO, step_size=1e-3)[1].group_weights
    assert_close(module.group_weights, expected, rtol=0, atol=1e-5)


def group_dro_on_two_ranks():
    module = GroupDRO(network(), step_size=0.3, optimizer=sgd)
    data = Subset(TensorDataset(INPUTS, TARGET, GROUPS), range(12))
    quiet_trainer(strategy="ddp", devices=2, max_steps=3).fit(module, DataLoader(data, 6))
    return module.state_dict()


def test_group_dro_on_two_ranks_equals_one_process():
    expected = step_of(GroupDRO, steps=3, step_size=0.3)[1].state_dict()
    for state in run_on_ranks(group_dro_on_two_ranks):
        assert_close(state, expected)


def test_reweighing_step():
    def share(mask):
        return mask.float().mean()

    weights = torch.stack(
        [
            share(group == GROUPS) * share(label == TARGET) / share((group == GROUPS) & (label == TARGET))
            for group, label in zip(GROUPS, TARGET, strict=True)
        ]
    )
    model = network()
    assert_close(step_of(Reweighing)[0], gradient((weights * losses_of(model)).mean(), model))


@pytest.mark.parametrize("gap", ["probability", "probability_per_label", "loss"])
def test_fairreg_step(gap):
    model = network()
    losses, probabilities = losses_of(model), model(INPUTS).softmax(1)
    compared = {
        "loss": [[losses[own] for own in MEMBERS]],
        "probability": [[probabilities[own, k] for own in MEMBERS] for k in range(3)],
        "probability_per_label": [[probabilities[own & (k == TARGET), k] for own in MEMBERS] for k in range(3)],
    }[gap]
    means = [[values.mean() for values in row if len(values)] for row in compared]
    penalty = torch.stack([max(row) - min(row) for row in means if len(row) > 1]).mean()
    expected = gradient(losses.mean() + 2 * penalty, model)
    assert_close(step_of(FairReg, weight=2, gap=gap)[0], expected)
    assert_close(step_of(ERM, penalties=[GroupGapPenalty(weight=2, gap=gap)])[0], expected)


def test_gap_of_one_group_is_zero_with_a_zero_gradient():
    logits = torch.randn(12, 3, requires_grad=True)
    penalty = GroupGapPenalty()(logits, F.one_hot(TARGET).float(), torch.zeros(12))
    penalty.backward()
    assert penalty == 0 and not logits.grad.any()


@pytest.mark.parametrize("method", [FairSAM, GroupSAM])
def test_an_fp16_overflow_skips_the_step(method):
    module = method(network(), optimizer=sgd)
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**40))
    quiet_trainer(limit_train_batches=2, plugins=plugin).fit(module, loader())
    assert torch.equal(flat_weights(module.model), flat_weights(network()))


@pytest.mark.parametrize("method", [FairSAM, GroupSAM, GroupDRO, Reweighing, FairReg])
def test_data_without_groups_is_refused(method):
    with pytest.raises(ValueError, match=r"no groups.*\(inputs, target, group\)"):
        quiet_trainer().fit(method(network()), DataLoader(TensorDataset(INPUTS, TARGET), 4))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (FairSAM, {"rho": -1}, "rho"),
        (FairSAM, {"sharpness": "third"}, "first_order, second_order"),
        (GroupSAM, {"group": 4}, "from 0 to 3"),
        (GroupSAM, {"group": "old"}, "0, 1, 2, 3"),
        (GroupDRO, {"by": "label"}, "group_and_label"),
        (FairReg, {"gap": "odds"}, "probability_per_label"),
    ],
)
def test_bad_options_are_named(method, options, message):
    with pytest.raises(ValueError, match=message):
        step_of(method, **options)
