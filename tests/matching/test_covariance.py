"""Covariances, water-filling, controls and the projection, against dense matrices."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch.testing import assert_close

from lightning_robust.nuisance import (
    CovarianceFile,
    DiagonalCovariance,
    IsotropicCovariance,
    LightingShift,
    LowRankCovariance,
    NuisanceProjection,
    isotropic_control,
    signal_control,
    water_fill,
    wrong_control,
)
from tests.matching.oracles import dense

KINDS = {
    "low rank": lambda: LowRankCovariance(torch.randn(5, 2)),
    "diagonal": lambda: DiagonalCovariance(torch.rand(5)),
    "isotropic": lambda: IsotropicCovariance(0.7),
    "sum": lambda: LowRankCovariance(torch.randn(5, 2)) + DiagonalCovariance(torch.rand(5)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_draws_and_trace_follow_the_matrix(kind):
    covariance = KINDS[kind]()
    draws = covariance.sample(100_000, 5)
    assert_close(draws.T @ draws / len(draws), dense(covariance, 5), atol=0.06, rtol=0.03)
    assert covariance.trace(5) == pytest.approx(dense(covariance, 5).trace().item())


@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("second", KINDS)
def test_any_two_add_scale_and_load_each_other(first, second):
    one, other = KINDS[first](), KINDS[second]()
    assert_close(dense(sum([one, 3 * other]), 5), dense(one, 5) + 3 * dense(other, 5))
    one.load_state_dict(other.state_dict())
    assert_close(dense(one, 5), dense(other, 5))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_gives_the_same_covariance(kind):
    covariance = KINDS[kind]()
    covariance.save("nested/sigma")
    assert_close(CovarianceFile("nested/sigma").state_dict(), covariance.state_dict(), rtol=0, atol=0)


def test_bad_files_are_named():
    LowRankCovariance(torch.randn(5, 2)).save("whole.npz")
    Path("cut.npz").write_bytes(Path("whole.npz").read_bytes()[:200])
    Path("empty.npz").touch()
    np.save("array.npy", np.eye(2))
    np.savez("objects.npz", format_version=1, factor=np.array([{}], dtype=object))
    np.savez("newer.npz", format_version=99)
    for name in ("cut.npz", "empty.npz", "array.npy", "objects.npz"):
        with pytest.raises(ValueError, match=f"Cannot read {name}"):
            CovarianceFile(name)
    with pytest.raises(ValueError, match="format 99"):
        CovarianceFile("newer.npz")
    with pytest.raises(FileNotFoundError, match="no covariance file"):
        CovarianceFile("missing.npz")


def test_a_matrix_is_factored():
    factor = torch.randn(6, 3)
    covariance = LowRankCovariance.from_matrix(factor @ factor.T)
    assert covariance.rank == 3
    assert_close(dense(covariance), factor @ factor.T)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LowRankCovariance.from_matrix(torch.tensor([[1.0, 2.0], [2.0, 1.0]])), "not positive semi-definite"),
        (lambda: LowRankCovariance.from_matrix(torch.tensor([[1.0, 0.5], [0.0, 1.0]])), "not symmetric"),
        (lambda: LowRankCovariance.from_matrix(torch.ones(2, 3)), "square"),
        (lambda: LowRankCovariance.from_matrix(torch.zeros(2, 2)), "all zero"),
        (lambda: DiagonalCovariance([1.0, -1.0]), "not positive semi-definite"),
        (lambda: LowRankCovariance(torch.ones(4)), "one flattened direction per column"),
        (lambda: LowRankCovariance([[float("nan")]]), "NaN"),
        (lambda: IsotropicCovariance(0), "above 0"),
        (lambda: DiagonalCovariance([1.0]) + DiagonalCovariance([1.0, 1.0]), "over 1 and 2 values"),
        (lambda: isotropic_control(IsotropicCovariance()), "nothing to control for"),
        (lambda: NuisanceProjection(IsotropicCovariance()), "nothing would be left"),
        (lambda: LightingShift()(torch.zeros(4, 16)), "needs images"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@given(st.integers(0, 10**6), st.floats(0.05, 20), st.floats(0.1, 10))
def test_water_filling_equals_the_numerical_optimum(seed, weight, trace):
    random = np.random.default_rng(seed)
    variances, sensitivities = random.lognormal(0, 1.5, 5), random.normal(size=5)

    def drift(allocation):
        return (variances * sensitivities**2 / (1 + weight * allocation) ** 2).sum()

    even = np.full(5, trace / 5)
    best = minimize(
        lambda allocation: np.log(drift(allocation)),
        even,
        bounds=[(0, None)] * 5,
        constraints={"type": "eq", "fun": lambda allocation: allocation.sum() - trace},
        tol=1e-13,
    )
    filled = water_fill(DiagonalCovariance(variances), weight, sensitivities=sensitivities, trace=trace).variances
    assert filled.numpy() == pytest.approx(best.x, abs=2e-3 * trace)


def test_water_filling_keeps_the_eigenvectors_and_the_trace():
    basis = torch.linalg.qr(torch.randn(6, 3)).Q
    variances = torch.tensor([9.0, 2.0, 1e-3])
    filled = water_fill(LowRankCovariance(basis * variances.sqrt()), 0.3)
    allocation = water_fill(DiagonalCovariance(variances), 0.3).variances
    assert filled.rank == 2
    assert filled.trace() == pytest.approx(11.001)
    assert_close(dense(filled), basis * allocation @ basis.T)


def test_water_filling_does_not_move_the_eigengap_to_its_own_cut():
    estimate = LowRankCovariance.from_matrix(torch.diag(torch.tensor([9.0, 2.0, 1e-3, 1e-4, 1e-4])), rank=3)
    assert len(estimate.spectrum) > 3 and len(water_fill(estimate, 0.3).spectrum) == 0


def test_controls_have_the_matched_trace_and_their_own_directions():
    matched = LowRankCovariance(3 * torch.eye(40)[:, :2])
    target = torch.arange(300) % 3
    inputs = torch.eye(40)[10 + target] + 0.01 * torch.randn(300, 40)
    signal, wrong = signal_control(matched, [(inputs, target)]), wrong_control(matched)
    for control in (signal, wrong, isotropic_control(matched)):
        assert control.trace(40) == pytest.approx(18)
    assert dense(signal).diag()[10:13].sum() > 17.9
    assert_close(wrong.eigenpairs()[0], torch.tensor([9.0, 9.0]))
    assert dense(wrong).diag()[:2].sum() < 4
    assert not torch.equal(wrong.factor, wrong_control(matched, seed=1).factor)


def test_the_wrong_control_of_a_full_diagonal_is_not_isotropic():
    variances = torch.arange(1.0, 13.0)
    shuffled = dense(wrong_control(DiagonalCovariance(variances))).diag()
    assert_close(shuffled.sort().values, variances)
    assert not torch.equal(shuffled, variances)


def test_the_projection_removes_the_range_and_nothing_else():
    covariance = LowRankCovariance(torch.randn(6, 2)) + DiagonalCovariance([0, 0, 0, 0, 0, 2.0])
    matrix, features = dense(covariance).double(), torch.randn(7, 2, 3)
    expected = features.flatten(1) @ (torch.eye(6) - matrix @ torch.linalg.pinv(matrix, rtol=1e-5)).float()
    assert_close(NuisanceProjection(covariance)(features), expected.view(7, 2, 3))


def test_lighting_has_its_stated_covariance_and_strength():
    shift, shape = LightingShift(strength=0.3, components=5), (3, 4, 6)
    changes = shift(torch.zeros(40_000, *shape)).flatten(1)
    assert_close(changes.T @ changes / len(changes), dense(shift.covariance(shape)), atol=0.005, rtol=0)
    assert changes.square().mean().sqrt().item() == pytest.approx(0.3, rel=0.01)
    assert len(shift.covariance(shape).eigenpairs()[0]) == 5
    assert LightingShift(clamp=True)(torch.rand(9, *shape)).aminmax() == (0, 1)
