"""The theory's claims in the linear-Gaussian model, with the library's penalty in the objective."""

import pytest
import torch
from torch.testing import assert_close

from lightning_robust.nuisance import LowRankCovariance, NuisanceProjection, water_fill
from lightning_robust.penalties import MatchingPenalty
from tests.matching.oracles import planted

SIZE = 6
BASIS = planted(SIZE, SIZE).double()
# The label leans on every direction, and the first three are nuisance at deployment.
TRUTH = BASIS.sum(1)
VARIANCES = torch.tensor([8.0, 1.0, 0.2])
WEIGHTS = [1.0, 1e2, 1e4, 1e6]


def covariance(variances):
    return LowRankCovariance(BASIS[:, : len(variances)] * torch.as_tensor(variances).sqrt())


def fitted(penalised, weight):
    """The minimiser of E(wᵀx − y)² plus the penalty, for x ~ N(0, I): one Newton step, as both are quadratic."""
    penalty = MatchingPenalty(penalised, weight, probes="all")

    def objective(weights):
        return (weights - TRUTH).square().sum() + penalty(lambda rows: rows @ weights, torch.ones(1, SIZE).double())

    start = torch.zeros(SIZE).double()
    slope = torch.autograd.functional.jacobian(objective, start)
    return -torch.linalg.solve(torch.autograd.functional.hessian(objective, start), slope)


def drift(penalised, weight):
    return ((fitted(penalised, weight) @ BASIS[:, :3]).square() * VARIANCES).sum().item()


@pytest.mark.parametrize("weight", WEIGHTS)
def test_matched_drift_goes_to_zero_at_the_predicted_rate(weight):
    expected = (VARIANCES.double() / (1 + weight * VARIANCES.double()) ** 2).sum().item()
    assert drift(covariance(VARIANCES), weight) == pytest.approx(expected, rel=0.02, abs=1e-11)


@pytest.mark.parametrize("weight", WEIGHTS)
def test_a_missed_direction_leaves_a_floor(weight):
    assert drift(covariance(VARIANCES[:2]), weight) >= 0.2 * (1 - 1e-5)


def test_a_wrong_allocation_inside_the_right_range_fades():
    excess = [drift(covariance(VARIANCES.flip(0)), weight) - drift(covariance(VARIANCES), weight) for weight in WEIGHTS]
    assert excess == sorted(excess, reverse=True)
    assert excess[0] > 1 and abs(excess[-1]) < 1e-8


@pytest.mark.parametrize("weight", [0.1, 3.0])
def test_water_filling_beats_other_allocations_of_its_trace(weight):
    best = drift(water_fill(covariance(VARIANCES), weight), weight)
    for shares in (VARIANCES, torch.ones(3), *torch.rand(5, 3)):
        assert best < drift(covariance(shares / shares.sum() * VARIANCES.sum()), weight)


def test_the_projection_is_the_limit_of_a_large_weight():
    projected = NuisanceProjection(covariance(VARIANCES))(TRUTH[None])[0]
    assert_close(fitted(covariance(VARIANCES), 1e6), projected, atol=1e-4, rtol=0)
