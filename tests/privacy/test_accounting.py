"""ε against an independent accountant, and the randomness that it assumes."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats

from lightning_robust.privacy import calibrate_noise, compute_epsilon, search_epsilon
from lightning_robust.privacy._accounting import Phase, default_delta, spent
from lightning_robust.privacy._randomness import Randomness
from lightning_robust.privacy._search import RunCount

SECRET_AND_SEEDED = [Randomness(), Randomness((0,))]


def event(library, rate, noise, steps):
    return library.SelfComposedDpEvent(library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise)), steps)


@pytest.mark.parametrize(
    ("phases", "delta"),
    [
        ([(0.125, 1.0, 24)], 1e-5),
        ([(0.01, 1.1, 2000)], 1e-6),
        ([(0.05, 20.0, 200)], 1e-5),
        ([(0.25, 0.7, 100)], 1e-8),
        ([(0.125, 1.0, 24), (0.25, 3.0, 11), (0.02, 0.8, 50)], 1e-5),
    ],
)
def test_epsilon_agrees_with_dp_accounting(phases, delta):
    library = pytest.importorskip("dp_accounting")
    accountant = library.pld.PLDAccountant(value_discretization_interval=1e-3 if phases[0][1] < 9 else 1e-4)
    for phase in phases:
        accountant.compose(event(library, *phase))
    reference = accountant.get_epsilon(delta)
    assert reference - 2e-3 <= spent([Phase(*phase) for phase in phases], delta).epsilon <= reference * 1.015


@pytest.mark.parametrize(
    ("noise", "steps", "delta", "slack"),
    [(2.0, 9, 1e-5, 1.01), (30.0, 1, 1e-5, 1.02), (0.4, 16, 1e-5, 1.01), (2.0, 9, 1e-14, 1.1), (0.05, 9, 1e-5, 1.1)],
)
def test_full_batches_are_never_below_the_gaussian_closed_form(noise, steps, delta, slack):
    mu = math.sqrt(steps) / noise

    def excess(eps):
        return stats.norm.cdf(mu / 2 - eps / mu) - math.exp(eps + stats.norm.logcdf(-mu / 2 - eps / mu)) - delta

    exact = optimize.brentq(excess, 0, 1e4)
    assert exact <= compute_epsilon(sample_rate=1, noise_multiplier=noise, steps=steps, delta=delta) <= exact * slack


@pytest.mark.parametrize("target", [0.1, 1, 8, 50])
def test_calibration_ends_just_under_the_target(target):
    run = {"sample_rate": 0.125, "steps": 40, "delta": 1e-5}
    noise = calibrate_noise(target_epsilon=target, **run)
    assert 0.99 * target <= compute_epsilon(noise_multiplier=noise, **run) <= target


def test_no_steps_no_noise_and_bad_input():
    run = {"sample_rate": 0.1, "delta": 1e-5}
    assert compute_epsilon(noise_multiplier=1, steps=0, **run) == 0
    assert compute_epsilon(noise_multiplier=0, steps=1, **run) == math.inf
    with pytest.raises(ValueError, match="Raise `target_epsilon`"):
        calibrate_noise(target_epsilon=1e-7, steps=10, **run)
    with pytest.raises(ValueError, match="sample_rate"):
        compute_epsilon(sample_rate=2, noise_multiplier=1, steps=1, delta=1e-5)


def test_default_delta():
    assert [default_delta(n) for n in (20, 100_000, 100_001, 10**6, 10**6 + 1)] == [1e-5, 1e-5, 1e-6, 1e-6, 1e-7]


@pytest.mark.parametrize(
    ("distribution", "shape", "known"), [("logarithmic", 0, 1.90), ("geometric", 1, 2.29), ("poisson", np.inf, 2.50)]
)
def test_search_cost(distribution, shape, known):
    ours = search_epsilon(sample_rate=0.1, noise_multiplier=8.5, steps=500, delta=1e-5, distribution=distribution)
    assert ours == pytest.approx(known, abs=0.01)
    library = pytest.importorskip("dp_accounting")
    search = library.dp_event.RepeatAndSelectDpEvent(event(library, 0.1, 8.5, 500), 10, shape)
    assert ours == pytest.approx(library.rdp.RdpAccountant().compose(search).get_epsilon(1e-5), abs=1e-3)


@pytest.mark.parametrize(
    ("distribution", "law"),
    [("logarithmic", stats.logser(0.851)), ("geometric", stats.geom(1 / 3)), ("poisson", stats.poisson(3))],
)
def test_the_number_of_runs_follows_its_law(distribution, law):
    assert law.mean() == pytest.approx(3, abs=0.01)
    counts = np.array([RunCount(3, distribution).draw(Randomness((seed,))) for seed in range(1500)])
    assert [np.mean(counts <= k) for k in range(8)] == pytest.approx(law.cdf(range(8)), abs=0.04)


@pytest.mark.parametrize("randomness", SECRET_AND_SEEDED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_is_normal_and_independent(randomness, dtype):
    values = torch.ones(2**18 + 1, dtype=dtype)
    randomness.add_noise(values, 3.0)
    normal = (values.double() - 1) / 3
    assert stats.kstest(normal, "norm").pvalue > 1e-8
    assert normal.std().item() == pytest.approx(1, abs=0.01)
    assert normal[-1] != 0
    for series in (normal, normal.square()):
        for lag in (1, 2**16, 2**17):
            assert torch.stack([series[:-lag], series[lag:]]).corrcoef()[0, 1].abs() < 0.02


def test_the_noise_is_not_cut_off_at_the_smallest_word(monkeypatch):
    monkeypatch.setattr(Randomness, "words", lambda _, count, dtype=torch.int64: torch.zeros(count, dtype=dtype))
    values = torch.zeros(2)
    Randomness().add_noise(values, 1.0)
    assert 11 < values.norm() < math.inf


@pytest.mark.parametrize("randomness", SECRET_AND_SEEDED)
def test_poisson_samples_take_each_record_independently(randomness):
    taken = torch.zeros(3000, 20)
    for step, row in enumerate(taken):
        row[randomness.at(step).poisson_sample(20, 0.2)] = 1
    assert (taken.T.cov() - 0.16 * torch.eye(20)).abs().max() < 0.03
    assert (taken.mean(0) - 0.2).abs().max() < 0.05


def test_the_whole_state_of_torchs_generator_is_replaced():
    Randomness().seed_torch(torch.device("cpu"))
    seed, drawn = torch.initial_seed(), torch.rand(2000)
    assert stats.kstest(drawn, "uniform").pvalue > 1e-8
    torch.manual_seed(seed)
    assert not torch.equal(drawn, torch.rand(2000))
