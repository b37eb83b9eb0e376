"""The search finds what was planted, nothing where nothing was, and its slices survive being stored."""

import json

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest, fisher_exact

from lightning_robust.evaluation.slices import Outcomes, Slice, confirm_slices, find_slices, held_out_part, membership
from lightning_robust.evaluation.slices._slice import Condition, Rule


def table(random, size):
    return {
        "age": random.integers(18, 90, size).astype(float),
        "pay": np.where(random.random(size) < 0.1, np.nan, random.lognormal(10, 1, size)),
        "town": random.choice(["Bath", "Leeds", "York", "Hull"], size),
    }


def outcomes(random, labels, error_rates, **others):
    wrong = random.random(len(labels)) < error_rates
    return Outcomes(labels, np.where(wrong, (labels + 1) % (labels.max() + 1), labels), **others)


def confirmed(*args, **kwargs):
    return [result for result in find_slices(*args, **kwargs) if result.confirmed]


def overlap(first, second):
    return (first & second).sum() / (first | second).sum()


def test_a_planted_rule_is_named_in_the_tables_own_terms():
    random = np.random.default_rng(0)
    columns, labels = table(random, 6000), random.integers(0, 3, 6000)
    planted = (columns["age"] >= 60) & (columns["town"] == "York")
    seen = outcomes(random, labels, np.where(planted, 0.7, 0.05), confidence=random.uniform(0.5, 1, 6000))
    (result,) = confirmed(columns, seen)
    assert (str(result.slice), result.slice.label, result.ambiguous) == ("age ≥ 60 and town = York", None, False)
    measured = planted & held_out_part(seen)
    assert (result.inside.count, result.inside.value) == (
        measured.sum(),
        pytest.approx(1 - seen.errors[measured].mean()),
    )
    assert result.examples and (measured & seen.errors)[result.examples].all()


def test_a_column_that_is_mostly_zero_is_cut_at_zero():
    random = np.random.default_rng(0)
    gain, labels = (random.random(3000) < 0.1) * random.integers(114, 9999, 3000), random.integers(0, 2, 3000)
    (result,) = confirmed({"gain": gain}, outcomes(random, labels, np.where(gain > 0, 0.8, 0.05)))
    assert str(result.slice) == "gain > 0"


def test_a_second_slice_and_one_within_a_class_are_found():
    random = np.random.default_rng(1)
    columns, labels = table(random, 6000), random.integers(0, 2, 6000)
    planted = np.isnan(columns["pay"]) | ((columns["town"] == "Hull") & (labels == 1))
    found = confirmed(columns, outcomes(random, labels, np.where(planted, 0.6, 0.05)))
    assert {(str(one.slice), one.slice.label) for one in found} == {("pay is missing", None), ("town = Hull", 1)}


@pytest.mark.parametrize("classes, label", [(2, 1), (40, None)])
def test_a_planted_cluster_is_found_again_in_new_samples_after_storing(classes, label):
    random = np.random.default_rng(2)
    means, shift = random.normal(size=(classes, 24)), random.normal(size=24)

    def draw():
        labels, is_shifted = random.integers(0, classes, 2000), random.random(2000) < 0.15
        features = 5 + means[labels] + is_shifted[:, None] * 1.5 * shift + random.normal(size=(2000, 24))
        return features, labels, is_shifted & ((labels == label) | (label is None))

    features, labels, planted = draw()
    first, *_ = confirmed(features, outcomes(random, labels, np.where(planted, 0.6, 0.05)))
    stored = Slice.from_dict(json.loads(json.dumps(first.slice.to_dict())))
    features, labels, planted = draw()
    both = membership([first.slice, stored], features, labels)
    assert stored.label == label
    assert (both[:, 0] == both[:, 1]).all() and overlap(both[:, 1], planted) > 0.9


def test_a_column_that_only_marks_a_hard_class_is_no_slice():
    random = np.random.default_rng(3)
    columns = table(random, 6000)
    labels = (random.random(6000) < np.where(columns["town"] == "York", 0.9, 0.1)).astype(int)
    seen = outcomes(random, labels, np.where(labels == 1, 0.5, 0.05))
    assert not confirmed(columns, seen)
    (york,) = confirm_slices([Rule(None, (Condition("town", "=", "York"),))], columns, seen)
    assert york.inside.value < 0.6 and york.outside.value == pytest.approx(york.inside.value, abs=0.05)


def test_one_class_and_independent_samples_give_fishers_test_with_holms_correction():
    random = np.random.default_rng(4)
    columns, labels = table(random, 400), random.integers(0, 2, 400)
    seen = outcomes(random, labels, np.where(columns["age"] >= 60, 0.35, 0.2))
    rules = [Rule(1, (Condition("age", "≥", age),)) for age in (30.0, 60.0)]
    results, exact = confirm_slices(rules, columns, seen), []
    for result, inside in zip(results, membership(rules, columns, labels).T, strict=True):
        sides = inside, ~inside & (labels == 1)
        counts = [[(side & seen.errors).sum(), (side & ~seen.errors).sum()] for side in sides]
        exact.append(fisher_exact(counts, alternative="greater").pvalue)
        interval = binomtest(counts[0][1], inside.sum()).proportion_ci()
        assert (result.inside.low, result.inside.high) == pytest.approx(tuple(interval))
    assert sorted(result.p_value for result in results) == pytest.approx([2 * min(exact), max(2 * min(exact), *exact)])


def test_repeating_each_persons_row_adds_no_evidence():
    random = np.random.default_rng(5)
    columns, labels = table(random, 300), random.integers(0, 2, 300)
    seen = outcomes(random, labels, np.where(columns["age"] >= 60, 0.3, 0.2))
    rule, people = [Rule(None, (Condition("age", "≥", 60.0),))], np.arange(300).repeat(10)
    repeated = Outcomes(labels[people], seen.predictions[people], units=people * 7)
    (once,), (tenfold,) = (
        confirm_slices(rule, columns, seen),
        confirm_slices(rule, {"age": columns["age"][people]}, repeated),
    )
    assert (tenfold.inside.low, tenfold.inside.high) == pytest.approx((once.inside.low, once.inside.high), abs=0.005)
    assert once.p_value / 2 < tenfold.p_value < 2 * once.p_value
    assert set(held_out_part(repeated).reshape(300, 10).sum(1)) == {0, 10}


@pytest.mark.slow
def test_people_who_differ_by_chance_raise_few_alarms():
    alarms = {True: 0, False: 0}
    for seed in range(40):
        random, people = np.random.default_rng(seed), np.arange(150).repeat(10)
        columns = {name: values[people] for name, values in table(random, 150).items()}
        labels = random.integers(0, 2, 150)[people]
        seen = outcomes(random, labels, expit(random.normal(-2, 2, 150)[people] + labels))
        for is_told in alarms:
            alarms[is_told] += bool(
                confirmed(columns, Outcomes(labels, seen.predictions, units=people if is_told else None))
            )
    assert alarms[True] <= 3 and alarms[False] >= 30


def _best_possible(random, logits):
    labels = (random.random(len(logits)) < expit(logits)).astype(int)
    return Outcomes(labels, (logits > 0).astype(int), expit(abs(logits)))


def test_samples_near_the_boundary_are_called_ambiguous():
    random = np.random.default_rng(6)
    columns = table(random, 6000)
    found = confirmed(columns, _best_possible(random, (columns["age"] - 50) / 5))
    assert found and all(result.ambiguous for result in found)


def test_a_shortcut_is_not_called_ambiguous_although_the_model_is_calibrated():
    random = np.random.default_rng(7)
    columns = table(random, 6000) | {"score": random.normal(size=6000)}
    seen = _best_possible(random, 2 * columns["score"] - 4 * (columns["town"] == "York"))
    (york,) = confirm_slices([Rule(1, (Condition("town", "=", "York"),))], columns, seen)
    assert york.confirmed and not york.ambiguous


def test_the_direction_towards_the_other_class_is_no_slice():
    random = np.random.default_rng(8)
    labels, mixing = random.integers(0, 2, 4000), random.normal(size=(12, 12))
    sources = random.normal(size=(4000, 12)) + np.eye(12)[0] * (2 * labels[:, None] - 1)
    assert not confirmed(sources @ mixing, Outcomes(labels, (sources[:, 0] > 0).astype(int)))


@pytest.mark.parametrize("size", [0, 1, 30, 200])
@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
@pytest.mark.parametrize("error_rate", [0, 0.3, 1])
def test_samples_with_nothing_to_tell_them_apart_give_no_slice(size, value, error_rate):
    labels = np.arange(size) % 2
    seen = Outcomes(labels, np.where(np.random.default_rng(0).random(size) < error_rate, -1, labels))
    assert not find_slices(np.full((size, 3), value), seen)
    assert not find_slices({"x": np.full(size, value)}, seen)


def test_a_slice_refuses_samples_that_it_was_not_made_for():
    rule, labels = Rule(None, (Condition("age", "≥", 60.0),)), np.zeros(2, int)
    with pytest.raises(ValueError, match="needs a table with the column 'age'"):
        rule.members(np.zeros((2, 3)), labels)
    with pytest.raises(ValueError, match="now holds texts"):
        rule.members({"age": np.array(["old", "young"])}, labels)
    with pytest.raises(ValueError, match="has the format 2"):
        Slice.from_dict(rule.to_dict() | {"format_version": 2})
    with pytest.raises(ValueError, match="2 outcomes for"):
        find_slices(np.zeros((3, 3)), Outcomes(labels, labels))
