import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lightning_robust.reports import _proportions as P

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
    assert (P.balanced(sums).value, P.worst(sums).value) == (0.5, 0.25)
    assert all(math.isnan(figure(hits([0], [0])).value) for figure in (P.overall, P.balanced, P.worst, P.disparity))


@pytest.mark.parametrize("rates", [[0.8] * 50, [0.5, 0.9, 0.95], [0.99] * 5])
def test_the_worst_of_many_is_covered(rates):
    assert coverage(lambda g: P.worst(hits(g.binomial(40, rates), 40)), min(rates)) >= LEAST_COVERAGE


@pytest.mark.parametrize(("classes", "count"), [(2, 30), (10, 45), (300, 1), (300, 2)])
def test_balanced_accuracy_is_covered_however_few_samples_a_class_has(classes, count):
    rates = np.linspace(0.3, 0.98, classes)
    assert coverage(lambda g: P.balanced(hits(g.binomial(count, rates), count)), rates.mean()) >= LEAST_COVERAGE


@pytest.mark.parametrize("lost", [[0.2, 0.2], [0.1, 0.3], [0.2] * 6, [0.05, 0.05, 0.3]])
def test_disparity_is_covered(lost):
    def draw(generator):
        outcomes = np.array([generator.multinomial(150, [rate, 0.05, 0.95 - rate]) for rate in lost])
        return P.disparity(differences(outcomes[:, 0], outcomes[:, 1], 150))

    assert coverage(draw, max(lost) - min(lost)) >= LEAST_COVERAGE


def test_a_ratio_is_covered():
    def draw(generator):
        scale = generator.gamma(4, size=200)
        scores = np.stack([scale * generator.exponential(0.01, 200), scale])
        return P.ratio(200, scores.sum(1), scores @ scores.T)

    assert LEAST_COVERAGE <= coverage(draw, 0.01) < 0.99
