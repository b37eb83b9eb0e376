"""Drift metrics and their callback."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from torch import nn
from torch.testing import assert_close

from lightning_robust import ERM
from lightning_robust.callbacks import DriftEvaluation
from lightning_robust.metrics import DirectionalDrift, EmbeddingDrift, TrajectoryDeviationIndex
from lightning_robust.metrics.functional import directional_drift, embedding_drift, trajectory_deviation_index
from lightning_robust.nuisance import LowRankCovariance
from tests.support import blobs, loader, network, quiet_trainer, run_on_ranks


def naive_tdi(clean, moved):
    ratios = [
        sum(float((after - before).norm() ** 2) for before, after in zip(old, new, strict=True))
        / sum(float(before.norm() ** 2) for before in old)
        for old, new in zip(clean, moved, strict=True)
    ]
    return sum(ratios) / len(ratios)


@given(st.integers(1, 12))
def test_batches_of_any_size_give_the_one_shot_value(size):
    clean, inside, outside = ([torch.randn(12, 3), 5 * torch.randn(12, 2, 2)] for _ in range(3))
    tdi, directional, embedding = TrajectoryDeviationIndex(2), DirectionalDrift(2), EmbeddingDrift()
    for rows in torch.arange(12).split(size):
        parts = [[layer[rows] for layer in features] for features in (clean, inside, outside)]
        tdi.update(*parts[:2])
        directional.update(*parts)
        embedding.update(parts[0][1], parts[1][1])
    near, far = naive_tdi(clean, inside), naive_tdi(clean, outside)
    for found in (pickle.loads(pickle.dumps(tdi)).compute(), trajectory_deviation_index(clean, inside)):
        assert found.item() == pytest.approx(near, rel=1e-5)
    for found in (directional.compute(), directional_drift(clean, inside, outside)):
        assert found == pytest.approx({"inside": near, "outside": far, "ratio": near / far}, rel=1e-5)
    for found in (embedding.compute(), embedding_drift(clean[1], inside[1])):
        assert_close(found, (clean[1] - inside[1]).square().sum() / 12)


def test_dead_features_are_undefined_and_mismatches_refused():
    assert trajectory_deviation_index(torch.zeros(2, 3), torch.ones(2, 3)).isnan()
    with pytest.raises(ValueError, match="same samples"):
        embedding_drift(torch.zeros(2, 3), torch.zeros(1, 3))
    with pytest.raises(ValueError, match="num_layers"):
        TrajectoryDeviationIndex(2).update(torch.ones(2, 3), torch.ones(2, 3))


def evaluate(model, callback, data, **options):
    return quiet_trainer(callbacks=[callback], **options).test(ERM(model), data, verbose=False)[0]


def test_the_callback_matches_a_linear_encoder():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 8, bias=False), nn.Linear(8, 3))
    weight, inputs = model[1].weight.detach(), blobs(1500).tensors[0].flatten(1)
    weight[:, :2] *= 0.1
    scores = evaluate(model, DriftEvaluation(LowRankCovariance(3 * torch.eye(16)[:, :2])), loader(1500, 500))
    per_unit = 1e-4 / (inputs @ weight.T).square().sum(1).mean()
    expected = {
        "test/tdi": per_unit * weight.square().sum(),
        "test/embedding_drift": 9 * weight[:, :2].square().sum(),
        "test/inside_drift": per_unit * weight[:, :2].square().sum() * 16 / 2,
        "test/outside_drift": per_unit * weight[:, 2:].square().sum() * 16 / 14,
    }
    assert_close({key: torch.tensor(scores[key]) for key in expected}, expected, rtol=0.08, atol=0)


def scores_of(batch_size, **options):
    return evaluate(network(dropout=0.5), DriftEvaluation(layers=["1", "3"]), loader(15, batch_size), **options)


def on_a_rank():
    metric = EmbeddingDrift()
    scores = scores_of(4, strategy="ddp", devices=2)
    rank = torch.distributed.get_rank()
    metric.update(torch.zeros(1 + 2 * rank, 1), torch.full((1 + 2 * rank, 1), 2.0 * rank))
    return scores["test/tdi"], metric.compute().item()


def test_the_figures_do_not_depend_on_batch_size_precision_or_ranks():
    whole = scores_of(15)
    assert math.isnan(whole["test/inside_drift"])
    assert scores_of(2, precision="bf16-mixed")["test/tdi"] == pytest.approx(whole["test/tdi"], rel=1e-3)
    assert run_on_ranks(on_a_rank) == [(pytest.approx(whole["test/tdi"], rel=1e-3), 3.0)] * 2


def test_an_unknown_layer_is_refused_before_training():
    with pytest.raises(ValueError, match="no layer named 'hidden'"):
        quiet_trainer(callbacks=[DriftEvaluation(layers=["hidden"])]).fit(ERM(network()), loader())


class Doubling(LightningModule):
    def forward(self, inputs):
        return 2 * inputs

    def test_step(self, batch):
        pass


def test_a_module_without_linear_layers_is_followed_at_its_output():
    (scores,) = quiet_trainer(callbacks=[DriftEvaluation()]).test(Doubling(), loader(200, 100), verbose=False)
    assert scores["test/embedding_drift"] == pytest.approx(4 * 16 * 1e-4, rel=0.1)


def test_a_head_on_frozen_features_is_followed_at_its_logits():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 8).requires_grad_(False), nn.Linear(8, 3))
    found = evaluate(model, DriftEvaluation(), loader(1500, 500))["test/embedding_drift"]
    assert found == pytest.approx(1e-4 * (model[2].weight @ model[1].weight).square().sum().item(), rel=0.1)


@pytest.mark.parametrize(("broadcast", "gain"), [("independent", 4), ("shared", 16)])
def test_a_covariance_of_one_position_is_spread_over_the_sequence(broadcast, gain):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    nn.init.ones_(model[1].weight)
    callback = DriftEvaluation(LowRankCovariance(torch.eye(4)[:, :1]), broadcast=broadcast)
    assert evaluate(model, callback, loader(1500, 500))["test/embedding_drift"] == pytest.approx(3 * gain, rel=0.12)
