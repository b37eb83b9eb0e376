import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.intervals import SCENARIOS, Scenario, simulate
from lightning_robust.evaluation import Tally
from lightning_robust.evaluation._comparisons import Comparison
from lightning_robust.evaluation._scores import Scores, mean_figure, paired, worst_mean_figure
from lightning_robust.evaluation._subsets import stratified_subset
from lightning_robust.evaluation._tally import merge


def views(*hits, **columns):
    return paired([{"hit": own, "position": np.arange(len(own)), **columns} for own in hits], lambda own: own["hit"])


@given(st.lists(st.integers(0, 9), max_size=12))
def test_tallies_merge_in_the_order_of_the_positions(sizes):
    positions = torch.randperm(sum(sizes) + 1)
    batches = [{"position": own, "twice": 2.0 * own[:, None]} for own in positions.split([*sizes, 1])]
    merged = merge(Tally(batches[rank::2]).columns() for rank in range(2))
    assert merged["twice"][:, 0].tolist() == [2 * position for position in range(len(positions))]


def test_copies_of_a_sample_tell_no_more_than_the_sample():
    hits = np.arange(200) < 160
    once, tenfold = mean_figure(views(hits)), mean_figure(views(hits.repeat(10), unit=np.arange(200).repeat(10)))
    assert tenfold == pytest.approx({**once, "count": 2000})


def test_the_design_effect_is_that_of_the_cluster_robust_variance():
    generator, units = np.random.default_rng(0), np.arange(4000).repeat(5)
    hits = generator.random(20_000) < generator.beta(2, 2, 4000)[units]
    # Units of m samples with a correlation of ρ have 1 + (m − 1)ρ, and here ρ = 1/(2 + 2 + 1).
    effect = Scores(hits * 1.0, 0.0, np.ones(20_000), units).design_effect(np.zeros_like(units), np.ones(1))
    assert effect == pytest.approx(1.8, rel=0.05)


def test_a_gap_within_class_is_mantel_and_haenszels():
    cells = [(0, 0, 30, 27), (0, 1, 10, 4), (1, 0, 10, 10), (1, 1, 40, 24), (1, 2, 9, 0)]
    rows = np.array([(side, label, index < right) for side, label, size, right in cells for index in range(size)])
    found = Comparison(views(rows[:, 2])[0], rows[:, 0] == 0, within=rows[:, 1])
    assert found.gap == pytest.approx((7.5 * 0.1 + 8 * 0.2) / 15.5) and found.rest.count == 50


@pytest.mark.slow
@pytest.mark.parametrize("name", list(SCENARIOS)[1:3])
def test_related_samples_raise_no_false_alarms_and_are_covered(name):
    alarms, coverage = simulate(SCENARIOS[name], 40)
    # 34 of 40 is more than three standard errors under 95%.
    assert alarms <= 0.05 and min(coverage.values()) >= 0.85


def test_the_simulation_fails_an_audit_that_ignores_the_units():
    alarms, coverage = simulate(Scenario(100, one_class_each=True), 10, with_units=False)
    assert alarms > 0.5 and coverage["accuracy"] < 0.85


def worst_tenth(generator, rates, count):
    luck, target = generator.random(len(rates[0]) * count), np.arange(len(rates[0])).repeat(count)
    return worst_mean_figure(views(*(luck < own[target] for own in rates)), target, len(rates[0]), len(rates[0]) // 10)


@pytest.mark.parametrize("rates", [np.full(40, 0.5), np.linspace(0.05, 0.9, 40), np.r_[[0.3] * 4, [0.95] * 36]])
def test_the_worst_tenth_and_its_difference_are_covered(rates):
    generator, other = np.random.default_rng(0), rates[::-1] * 0.9
    figures, truth = [worst_tenth(generator, (rates, other), 30) for _ in range(100)], np.sort(rates)[:4].mean()
    assert sum(own["low"] <= truth <= own["high"] for own in figures) >= 93
    assert sum(own["difference"]["low"] <= 0.1 * truth <= own["difference"]["high"] for own in figures) >= 93


def test_a_clear_gain_of_the_worst_tenth_can_be_shown():
    before = np.r_[[0.02] * 10, np.linspace(0.08, 0.9, 90)]
    after = np.r_[[0.14] * 10, np.linspace(0.2, 0.8, 90)]
    assert worst_tenth(np.random.default_rng(0), (after, before), 100)["difference"]["low"] > 0


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.integers(1, 60)), min_size=1), st.integers(1, 99))
def test_a_subset_has_its_size_and_every_pair_that_there_is_room_for(cells, size):
    target, groups = torch.tensor([cell[:2] for cell in cells for _ in range(cell[2])]).T
    positions, weights = stratified_subset(target, groups, size, seed=size)
    assert len(positions.unique()) == min(size, len(target)) and weights.min() >= 1
    if len((pairs := target * 4 + groups).unique()) <= size:
        assert pairs[positions].bincount(weights).tolist() == pytest.approx(pairs.bincount().tolist())


def test_a_subset_is_unbiased_where_the_order_goes_with_the_score():
    target, values = torch.tensor([0] * 90 + [1] * 10), torch.arange(100.0)
    drawn = [stratified_subset(target, None, 12, seed) for seed in range(400)]
    assert np.mean([(values[rows] * weights).sum() / 100 for rows, weights in drawn]) == pytest.approx(49.5, abs=1.2)
