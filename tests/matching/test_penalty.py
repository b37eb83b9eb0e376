"""The matching penalty against Jacobians written out in full."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_robust import ERM, PMH, SAM
from lightning_robust.batch import Batch
from lightning_robust.nuisance import DiagonalCovariance, IsotropicCovariance, LowRankCovariance
from lightning_robust.penalties import MatchingPenalty
from lightning_robust.penalties._replay import _BatchMoments, _pooled
from tests.matching.oracles import dense
from tests.support import blobs, loader, network, quiet_trainer, run_on_ranks


def jacobian_trace(function, inputs, matrix):
    jacobians = torch.stack([torch.autograd.functional.jacobian(function, row, create_graph=True) for row in inputs])
    jacobians = jacobians.reshape(len(inputs), -1, len(matrix))
    return torch.einsum("bij,jk,bik->", jacobians, matrix.to(jacobians), jacobians) / len(inputs)


def gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("probes", "tolerance"), [("all", 1e-5), (1, 0.06), (3, 0.06)])
def test_a_linear_encoder_gives_the_trace(exact, probes, tolerance):
    encoder, covariance = nn.Linear(5, 3), LowRankCovariance(torch.randn(5, 2)) + IsotropicCovariance(0.3)
    penalty = MatchingPenalty(covariance, 0.3, exact=exact, probes=probes, step=0.5)
    expected = 0.3 * (encoder.weight.T @ encoder.weight @ dense(covariance)).trace()
    assert_close(penalty(encoder, torch.randn(8000, 5)), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("options", [{"exact": True}, {"step": 1e-6}])
@pytest.mark.parametrize("normalize", [False, True])
def test_value_and_gradient_over_layers_from_an_injected_layer(options, normalize):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    inputs, covariance = torch.randn(6, 3).double(), LowRankCovariance(torch.randn(4, 2))
    penalty = MatchingPenalty(
        covariance, 1, probes="all", layers=["2", "3"], inject_at="0", normalize=normalize, **options
    )
    finish = (lambda features: F.normalize(features, dim=0)) if normalize else (lambda features: features)
    traces = [
        jacobian_trace(lambda row, end=end: finish(model[1:end](row)), model[0](inputs), dense(covariance))
        for end in (3, 4)
    ]
    found, expected = penalty(model, inputs), sum(traces) / 2
    assert_close(found, expected, rtol=1e-4, atol=0)
    assert_close(gradients(found, model), gradients(expected, model), rtol=1e-3, atol=1e-5)


class NormThenRelu(nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs).relu()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
def test_both_passes_share_dropout_and_batch_statistics(exact, options):
    first, norm, last = nn.Linear(3, 6), NormThenRelu(6, **options), nn.Linear(6, 2)
    model, inputs, direction = nn.Sequential(first, norm, nn.Dropout(0.5), last), torch.randn(16, 3), torch.randn(3)
    before = deepcopy(model.state_dict())
    torch.manual_seed(1)
    mask = F.dropout(torch.ones(16, 6), 0.5)
    variance, mean = torch.var_mean(first(inputs), 0, correction=0)

    def as_one_function(rows):
        standard = (first(rows) - mean) / (variance + norm.eps).sqrt()
        return last((standard * norm.weight + norm.bias if norm.affine else standard).relu() * mask)

    change = as_one_function(inputs + direction) - as_one_function(inputs)
    if exact:
        change = torch.autograd.functional.jvp(as_one_function, inputs, direction.expand(16, 3), create_graph=True)[1]
    expected = change.square().sum(1).mean()
    torch.manual_seed(1)
    found = MatchingPenalty(LowRankCovariance(direction[:, None]), 1, probes="all", exact=exact)(model, inputs)
    assert_close(found, expected)
    assert_close(gradients(found, model), gradients(expected, model), atol=1e-4, rtol=1e-4)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert norm.training and not norm._forward_pre_hooks


def pooled_on_a_rank(inputs):
    torch.distributed.init_process_group("gloo")
    own = inputs.split([2, 5])[torch.distributed.get_rank()].clone().requires_grad_()
    mean, variance = _pooled(*_BatchMoments.apply(own), len(own), None)
    return variance.detach(), torch.autograd.grad((mean * variance).sum() / 2, own)[0]


def test_synchronised_statistics_are_those_of_the_joined_batch():
    inputs = torch.randn(7, 3)
    (variance, first), (_, second) = run_on_ranks(pooled_on_a_rank, inputs)
    expected, mean = torch.var_mean(inputs.requires_grad_(), 0, correction=0)
    assert_close(variance, expected)
    assert_close(torch.cat([first, second]), torch.autograd.grad((mean * expected).sum(), inputs)[0])


def test_the_exact_penalty_runs_through_attention():
    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, activation="gelu", batch_first=True).double()
    inputs, covariance = torch.randn(2, 3, 4).double(), LowRankCovariance(torch.randn(12, 2))
    found = MatchingPenalty(covariance, 1, probes="all", exact=True)(model, inputs)
    assert_close(found, jacobian_trace(model, inputs, dense(covariance)), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("broadcast", "between"), [("independent", torch.eye(3)), ("shared", torch.ones(3, 3))])
@pytest.mark.parametrize(("probes", "tolerance"), [("all", 1e-5), (1, 0.06)])
def test_a_covariance_of_one_position_spreads_over_a_sequence(broadcast, between, probes, tolerance):
    encoder, covariance = nn.Sequential(nn.Flatten(), nn.Linear(6, 2)), LowRankCovariance(torch.randn(2, 1))
    weight = encoder[1].weight
    found = MatchingPenalty(covariance, 1, probes=probes, broadcast=broadcast)(encoder, torch.randn(8000, 3, 2))
    assert_close(found, (weight @ torch.kron(between, dense(covariance)) @ weight.T).trace(), rtol=tolerance, atol=0)


def test_the_cap_scales_the_gradient_rather_than_cutting_it():
    encoder, inputs = nn.Linear(2, 2), torch.randn(4, 2)
    penalty = MatchingPenalty(DiagonalCovariance([50.0, 20.0]), probes="all")
    free, task_loss = penalty(encoder, inputs), torch.tensor(0.1, requires_grad=True)
    capped = penalty(encoder, inputs, task_loss=task_loss)
    assert capped.item() == pytest.approx(0.03)
    assert_close(penalty(encoder, inputs, task_loss=torch.tensor(1e4)), free)
    assert_close(gradients(capped, encoder)[0], gradients(free, encoder)[0] * 0.03 / free.detach())


@pytest.mark.parametrize(
    ("ramp", "progress", "share"),
    [(0.4, 0.0, 0), (0.4, 0.2, 0), (0.4, 0.3, 0.25), (0.4, 0.9, 1), (0, 0.1, 0), (0, 0.2, 1)],
)
def test_the_penalty_ramps_in_after_the_warm_up(ramp, progress, share):
    penalty = MatchingPenalty(DiagonalCovariance([1.0]), 2, probes="all", warmup=0.2, ramp=ramp)
    assert penalty(nn.Identity(), torch.zeros(3, 1), progress=progress).item() == pytest.approx(2 * share)


def test_in_a_method_it_follows_the_features_with_one_more_pass():
    model, covariance, calls = network(), LowRankCovariance(torch.randn(16, 1)), []
    module = ERM(model, penalties=[MatchingPenalty(covariance, 2, probes="all", cap=None)])
    inputs, target, _ = blobs(12).tensors
    drift = (model[:-1](inputs + covariance.factor.view(1, 4, 4)) - model[:-1](inputs)).square().sum(1).mean()
    expected = F.cross_entropy(model(inputs), target) + 2 * drift
    model.register_forward_hook(lambda *_: calls.append(1))
    assert_close(module.training_loss(Batch(inputs, target)), expected)
    assert len(calls) == 2


def test_a_linear_model_is_penalised_on_its_logits():
    model, covariance = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), LowRankCovariance(torch.randn(16, 1))
    module = ERM(model, penalties=[MatchingPenalty(covariance, 1, probes="all", cap=None)])
    inputs, target, _ = blobs(12).tensors
    expected = F.cross_entropy(model(inputs), target) + (model[1].weight @ covariance.factor).square().sum()
    assert_close(module.training_loss(Batch(inputs, target)), expected)


def test_it_combines_with_sam_and_batch_norm():
    covariance, drifts = LowRankCovariance(torch.eye(16)[:, -4:]), []
    for weight in (0.0, 1.0):
        model = network(batch_norm=True, dropout=0.1)
        module = SAM(model, penalties=[MatchingPenalty(covariance, weight)], learning_rate=0.03)
        quiet_trainer(max_epochs=6).fit(module, loader())
        assert model[2].num_batches_tracked == 36
        drifts.append(MatchingPenalty(covariance, probes="all")(model[:-1].eval(), blobs().tensors[0]))
    assert drifts[1] < drifts[0] / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": DiagonalCovariance(torch.ones(7))}, r"over 7 values.*\(1, 4, 4\), which have 16"),
        ({"covariance": DiagonalCovariance(torch.ones(4))}, "set `broadcast`"),
        ({"covariance": DiagonalCovariance(torch.ones(16)), "inject_at": "1"}, "which have 12"),
        ({"layers": ["hidden"]}, "no layer named 'hidden'"),
        ({"inject_at": "embedding"}, "no layer named 'embedding'"),
        ({"inject_at": "3", "layers": ["1"]}, "runs before the nuisance enters"),
        ({"inject_at": "3", "layers": ["3"]}, "by the nuisance itself"),
        ({"inject_at": "5"}, "after the head has read the features"),
        ({"covariance": LowRankCovariance(torch.ones(16, 1025)), "probes": "all"}, "1025 passes"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(options, message):
    trainer = quiet_trainer()
    with pytest.raises(ValueError, match=message):
        trainer.fit(ERM(network(), penalties=[MatchingPenalty(warmup=0.9, **options)]), loader())
    assert trainer.global_step == 0


def test_bad_arguments():
    with pytest.raises(TypeError, match="from_matrix"):
        MatchingPenalty(torch.eye(3))
    with pytest.raises(TypeError, match="inject_at"):
        MatchingPenalty()(nn.Embedding(4, 2), torch.zeros(3, dtype=torch.long))
    with pytest.raises(ValueError, match="above the limit"):
        MatchingPenalty(probes="all")(nn.Identity(), torch.zeros(1, 10**6))


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda ctx, inputs: 2 * inputs)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def test_a_missing_derivative_shows_during_the_warm_up():
    with pytest.raises(ValueError, match="exact=False"):
        MatchingPenalty(exact=True)(Opaque.apply, torch.ones(2, 3), progress=0.0)


def test_matching_on_frozen_layers_warns():
    with pytest.warns(UserWarning, match="has no effect"):
        quiet_trainer(max_steps=1).fit(PMH(network(), freeze_backbone=True, layers=["3"]), loader())


class Checkpointed(nn.Module):
    def __init__(self, reentrant, *, batch_norm=False):
        super().__init__()
        self.reentrant, self.inner = reentrant, network(batch_norm=batch_norm, dropout=0.3)

    def features(self, inputs):
        hidden, block = self.inner[:1](inputs).requires_grad_(), self.inner[1:5]
        return block(hidden) if self.reentrant is None else checkpoint(block, hidden, use_reentrant=self.reentrant)

    def forward(self, inputs):
        return self.inner[5](self.features(inputs))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("batch_norm", "options"),
    [
        (True, {}),
        (False, {"exact": True}),
        (False, {"inject_at": "inner.1"}),
        (False, {"inject_at": "inner.1", "control": "augmentation"}),
    ],
)
def test_checkpointing_that_would_be_wrong_is_refused_in_the_first_step(reentrant, batch_norm, options):
    trainer = quiet_trainer()
    with pytest.raises(ValueError, match="activation checkpointing"):
        trainer.fit(PMH(Checkpointed(reentrant, batch_norm=batch_norm), warmup=0.9, **options), loader())
    assert trainer.global_step == 0


def test_other_checkpointing_leaves_the_gradient_as_it_is():
    def gradient(reentrant, **options):
        model = Checkpointed(reentrant)
        torch.manual_seed(0)
        MatchingPenalty(**options)(model, blobs(8).tensors[0]).backward()
        return model.inner[1].weight.grad

    assert_close([gradient(False), gradient(True)], [gradient(None)] * 2)
    assert_close(gradient(False, layers=["inner.3"]), gradient(None, layers=["inner.3"]))
    with pytest.raises(ValueError, match="use_reentrant=False"):
        gradient(True, layers=["inner.3"])


def test_a_method_of_a_module_shares_its_statistics_and_a_function_that_hides_them_is_refused():
    model, inputs = Checkpointed(None, batch_norm=True), blobs(8).tensors[0]
    penalty, values = MatchingPenalty(LowRankCovariance(torch.ones(16, 1)), probes="all"), []
    for encoder in (model.features, model.inner[:5]):
        torch.manual_seed(0)
        values.append(penalty(encoder, inputs))
    assert_close(*values)
    with pytest.raises(ValueError, match="calls BatchNorm"):
        penalty(lambda rows: model(rows), inputs)
    assert model.inner[2].num_batches_tracked == 0
