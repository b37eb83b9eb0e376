import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lightning_robust.evaluation import _extremes as E
from lightning_robust.evaluation import _proportions as P

RUNS = 400
# Three standard errors under 95% at this many runs.
LEAST_COVERAGE = 0.917


def hits(total, count):
    total, count = np.atleast_1d(total).astype(float), np.atleast_1d(count).astype(float)
    return P.Sums(np.broadcast_to(count, total.shape), total, total)


def differences(gained, lost, count):
    gained, lost = np.atleast_1d(gained).astype(float), np.atleast_1d(lost).astype(float)
    return P.Sums(np.full(gained.shape, float(count)), gained - lost, gained + lost, -1.0)


def coverage(draw, truth):
    generator = np.random.default_rng(0)
    return np.mean([(one := draw(generator)).low <= truth <= one.high for _ in range(RUNS)])


@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_a_proportion_has_the_exact_interval(pair):
    found, exact = P.overall(hits(*pair)), stats.binomtest(*pair).proportion_ci(method="exact")
    assert (found.value, found.low, found.high) == pytest.approx((pair[0] / pair[1], exact.low, exact.high), abs=1e-9)


def test_a_paired_difference_follows_bonett_and_price():
    up, down, count = 13 / 102, 4 / 102, 102
    reach = 1.959964 * math.sqrt((up + down - (up - down) ** 2) / count)
    found = P.overall(differences(12, 3, 100))
    assert (found.value, found.low, found.high) == pytest.approx((0.09, up - down - reach, up - down + reach))


@given(*[st.integers(0, 30)] * 4)
def test_the_lag_test_is_fishers(a, b, c, d):
    found = P.lag_p_values(hits(a, a + b), hits(c, c + d))[0]
    lags = (a + b) and (c + d) and a * (c + d) < c * (a + b)
    assert found == pytest.approx(stats.fisher_exact([[a, b], [c, d]], alternative="less").pvalue if lags else 1)


def test_empty_strata_are_undefined_and_skipped():
    sums = hits([3, 0, 1], [4, 0, 4])
    assert math.isnan(P.each(sums)[1].value) and math.isnan(P.each(sums)[1].low)
    assert (P.balanced(sums).value, E.worst(sums).value) == (0.5, 0.25)
    assert all(math.isnan(figure(hits([0], [0])).value) for figure in (P.overall, P.balanced, E.worst, E.disparity))


@pytest.mark.parametrize("rates", [[0.8] * 50, [0.5, 0.9, 0.95], [0.99] * 5])
def test_the_worst_of_many_is_covered(rates):
    assert coverage(lambda g: E.worst(hits(g.binomial(40, rates), 40)), min(rates)) >= LEAST_COVERAGE


@pytest.mark.parametrize(("classes", "count"), [(2, 30), (10, 45), (300, 1), (300, 2)])
def test_balanced_accuracy_is_covered_however_few_samples_a_class_has(classes, count):
    rates = np.linspace(0.3, 0.98, classes)
    assert coverage(lambda g: P.balanced(hits(g.binomial(count, rates), count)), rates.mean()) >= LEAST_COVERAGE


@pytest.mark.parametrize("lost", [[0.2, 0.2], [0.1, 0.3], [0.2] * 6, [0.05, 0.05, 0.3]])
def test_disparity_is_covered(lost):
    def draw(generator):
        outcomes = np.array([generator.multinomial(150, [rate, 0.05, 0.95 - rate]) for rate in lost])
        return E.disparity(differences(outcomes[:, 0], outcomes[:, 1], 150))

    assert coverage(draw, max(lost) - min(lost)) >= LEAST_COVERAGE


def test_a_ratio_is_covered():
    def draw(generator):
        scale = generator.gamma(4, size=200)
        scores = np.stack([scale * generator.exponential(0.01, 200), scale])
        return P.ratios(200, scores.sum(1), scores @ scores.T)[0]

    assert LEAST_COVERAGE <= coverage(draw, 0.01) < 0.99


def test_the_difference_of_two_ratios_is_paired():
    def draw(generator):
        scale, shared = generator.gamma(4, size=200), generator.exponential(0.01, 200)
        scores = np.stack([scale * shared * generator.uniform(1, 1.2, 200), scale, 3 * scale * shared, 3 * scale])
        return P.ratios(200, scores.sum(1), scores @ scores.T)

    assert LEAST_COVERAGE <= coverage(lambda g: draw(g)[2], 0.001) < 0.99
    first, second, change = draw(np.random.default_rng(0))
    assert first.low < second.high and change.low > 0


def paired_views(first, second, lowest):
    """The sums of two models' scores, ``(strata, samples)``, and of their difference."""
    parts = (first, lowest), (second, lowest), ((first - second) / (1 - lowest), -1.0)
    return [P.Sums(np.full(len(s), s.shape[1] * 1.0), s.sum(1), (s**2).sum(1), least) for s, least in parts]


def coupled_hits(generator, rates, count, coupling):
    """Two models' hits, which are decided by the same luck on a share `coupling` of the samples."""
    luck, own, tied = generator.random((3, len(rates[0]), count))
    draws = luck, np.where(tied < coupling, luck, own)
    return [(draw < np.array(rate)[:, None]) * 1.0 for draw, rate in zip(draws, rates, strict=True)]


@pytest.mark.parametrize("coupling", [0, 0.95])
@pytest.mark.parametrize(
    "rates", [([0.7] * 20, [0.7] * 20), ([0.7] * 20, [0.7] + [0.95] * 19), ([0.5, 0.9], [0.9, 0.6]), ([0.6], [0.5])]
)
def test_the_difference_of_two_worst_cases_is_covered(rates, coupling):
    def draw(generator):
        return E.worst_difference(*paired_views(*coupled_hits(generator, rates, 60, coupling), 0.0))

    assert coverage(draw, min(rates[0]) - min(rates[1])) >= LEAST_COVERAGE


@pytest.mark.parametrize("coupling", [0, 0.95])
@pytest.mark.parametrize(
    "lost", [([0.3] * 4, [0.3, 0.3, 0.3, 0.5]), ([0.2, 0.5], [0.45, 0.2]), ([0.0, 0.1, 0.3], [0.2, 0.1, 0.12])]
)
def test_the_difference_of_two_disparities_is_covered(lost, coupling):
    def draw(generator):
        gained = generator.random((len(lost[0]), 300)) < 0.1
        drops = [own - gained for own in coupled_hits(generator, lost, 300, coupling)]
        return E.disparity_difference(*paired_views(*drops, -1.0))

    first, second = (np.ptp(np.abs(np.array(rates) - 0.1)) for rates in lost)
    assert coverage(draw, first - second) >= LEAST_COVERAGE


@pytest.mark.parametrize(
    ("figure", "change", "lowest"), [(E.worst, E.worst_difference, 0.0), (E.disparity, E.disparity_difference, -1.0)]
)
def test_pairing_shows_a_change_of_an_extreme_that_two_intervals_would_hide(figure, change, lowest):
    rates = [0.33, 0.6], [0.3, 0.6]
    first, second = ((np.arange(1500) < 1500 * np.array(own)[:, None]) * 1.0 for own in rates)
    views = paired_views(first, second, lowest)
    paired, unpaired = change(*views), P.difference(*map(figure, views[:2]))
    assert abs(paired.value) == pytest.approx(0.03, abs=1e-3)
    assert paired.low * paired.high > 0 > unpaired.low * unpaired.high
