"""ε against an independent accountant, and the randomness that it assumes."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, stats

from lightning_robust.privacy import calibrate_noise, compute_epsilon, search_epsilon
from lightning_robust.privacy._accounting import default_delta, spent
from lightning_robust.privacy._numerical import _mean_loss
from lightning_robust.privacy._randomness import NoiseDrawnAhead, Randomness
from lightning_robust.privacy._renyi import Phase, renyi_curve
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
    [
        (2.0, 9, 1e-5, 1.01),
        (30.0, 1, 1e-5, 1.02),
        (0.4, 16, 1e-5, 1.01),
        (2.0, 9, 1e-14, 1.1),
        (0.05, 9, 1e-5, 1.1),
        (3162.0, 10**7, 1e-10, 1.003),
        (1e4, 10**9, 1e-8, 1.003),
        (1e5, 10**7, 1e-10, 1.02),
        (3162.0, 10**7, 1e-12, 1.1),
    ],
)
def test_full_batches_are_never_below_the_gaussian_closed_form(noise, steps, delta, slack):
    mu = math.sqrt(steps) / noise

    def excess(eps):
        return stats.norm.cdf(mu / 2 - eps / mu) - math.exp(eps + stats.norm.logcdf(-mu / 2 - eps / mu)) - delta

    exact = optimize.brentq(excess, 0, 1e4)
    assert exact <= compute_epsilon(sample_rate=1, noise_multiplier=noise, steps=steps, delta=delta) <= exact * slack


@pytest.mark.parametrize(("steps", "delta"), [(10**4, 1e-10), (10**5, 1e-9), (10**7, 1e-10), (10**9, 1e-6)])
def test_nearly_full_batches_are_never_below_the_closed_form_either(steps, delta):
    run = {"noise_multiplier": math.sqrt(steps), "steps": steps, "delta": delta}
    full = optimize.brentq(
        lambda eps: stats.norm.sf(eps - 0.5) - math.exp(eps) * stats.norm.sf(eps + 0.5) - delta, 0, 20
    )
    assert full * (1 - 1e-6) <= compute_epsilon(sample_rate=1 - 1e-9, **run) <= full * 1.1


@pytest.mark.parametrize(("rate", "noise"), [(1e-6, 0.5), (0.01, 1.1), (0.9, 0.2), (1e-4, 30.0)])
def test_a_steps_mean_loss_is_exact_enough_to_repeat_a_billion_times(rate, noise):
    def term(x):
        excess = rate * math.expm1((x - 0.5 / noise) / noise)
        return stats.norm.pdf(x) * ((1 + excess) * math.log1p(excess) - excess)

    assert _mean_loss(rate, noise) == pytest.approx(
        integrate.quad(term, -12, 20, epsabs=0, epsrel=1e-9)[0], rel=1e-8, abs=0
    )


@pytest.mark.parametrize(("rate", "noise"), [(1e-9, 1.0), (1e-7, 0.7), (1e-6, 100.0), (1e-3, 1e5)])
def test_renyi_costs_below_the_rounding_error_still_count(rate, noise):
    orders = np.array([1.5, 2, 2.5, 3])
    leading_term = orders / 2 * rate**2 * math.expm1(noise**-2)
    assert (renyi_curve([Phase(rate, noise, 1)], orders) >= 0.999 * leading_term).all()


def test_epsilon_grows_at_a_tiny_rate_over_very_many_steps():
    run = {"sample_rate": 1e-6, "noise_multiplier": 0.5, "delta": 1e-9}
    figures = [compute_epsilon(steps=steps, **run) for steps in (10**6, 10**7, 3 * 10**7, 10**10)]
    assert figures == sorted(set(figures))
    assert figures[0] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_epsilon_never_falls_as_steps_are_added(seed):
    draw = np.random.default_rng(seed).uniform
    run = {"sample_rate": min(1, 10 ** draw(-7, 0.5)), "noise_multiplier": 10 ** draw(-0.4, 1.5)}
    run["delta"] = 10 ** draw(-11, -7)
    # Single steps, at several scales and across the end of the numerical accountant's range.
    starts = [int(10 ** draw(low, low + 2)) for low in (0, 2, 7, 10)] + [int(run["delta"] * 2**47) - 64]
    counts = sorted({max(0, start + extra) for start in starts for extra in (0, 1, 2)})
    for account in (compute_epsilon, search_epsilon):
        figures = [account(steps=max(1, steps), **run) for steps in counts]
        assert figures == sorted(figures)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "noise", "steps", "delta"), [(1e-4, 0.7, 10**5, 1e-9), (1e-5, 0.6, 10**6, 1e-8)])
def test_long_runs_lie_between_the_bounds_of_dp_accounting(rate, noise, steps, delta):
    library = pytest.importorskip("dp_accounting")
    one = library.pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=1e-4
    )
    reference = one.self_compose(steps).get_epsilon_for_delta(delta)
    renyi = library.rdp.RdpAccountant().compose(event(library, rate, noise, steps)).get_epsilon(delta)
    assert (
        reference
        <= compute_epsilon(sample_rate=rate, noise_multiplier=noise, steps=steps, delta=delta)
        <= renyi * 1.001
    )


def test_calibration_for_a_very_long_run_gives_at_least_the_exact_noise():
    noise = calibrate_noise(target_epsilon=6.3, sample_rate=1, steps=10**7, delta=1e-10)
    mu = math.sqrt(10**7) / noise
    assert 5e-11 < stats.norm.cdf(mu / 2 - 6.3 / mu) - math.exp(6.3) * stats.norm.cdf(-mu / 2 - 6.3 / mu) <= 1e-10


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
@pytest.mark.parametrize("ahead", [False, True])
def test_noise_is_normal_and_independent(randomness, dtype, ahead):
    values = torch.ones(2**18 + 1, dtype=dtype)
    (NoiseDrawnAhead(randomness, len(values), dtype) if ahead else randomness).add_noise(values, 3.0)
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
