"""Δp and mean corruption error against scikit-learn and arithmetic."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score
from torch.testing import assert_close

from lightning_robust.metrics import CorruptedDegradationDisparity
from lightning_robust.metrics._group_scores import checked_outcomes, group_scores, resampled_weights
from lightning_robust.metrics.functional import (
    corrupted_degradation_disparity,
    degradation_by_group,
    degradation_disparity_interval,
    mean_corruption_error,
)
from tests.support import run_on_ranks

METRICS = ["accuracy", "balanced_accuracy", "auroc"]


def sample(seed, classes=3, groups=3, size=90):
    generator = torch.Generator().manual_seed(seed)
    target, group = torch.arange(size) % classes, torch.arange(size) // classes % groups
    # Whole numbers make ties.
    clean = torch.randint(4, (size, classes), generator=generator) + 2.0 * torch.eye(classes)[target]
    return clean, clean + torch.randint(4, (size, classes), generator=generator), target, group


def oracle(metric, logits, target):
    if metric == "auroc":
        scores = (logits[:, 1] - logits[:, 0]) if logits.shape[1] == 2 else logits.log_softmax(1)
        return roc_auc_score(target if scores.ndim == 1 else np.eye(logits.shape[1])[target], scores)
    if metric == "accuracy":
        return accuracy_score(target, logits.argmax(1))
    return recall_score(target.numpy(), logits.argmax(1).numpy(), labels=np.unique(target), average="macro")


@pytest.mark.parametrize("metric", METRICS)
@given(seed=st.integers(0, 999), classes=st.integers(2, 4), count=st.integers(2, 4))
def test_equals_scikit_learn(metric, seed, classes, count):
    clean, corrupted, target, groups = sample(seed, classes, count, size=91)
    drops = [
        oracle(metric, clean[own], target[own]) - oracle(metric, corrupted[own], target[own])
        for own in (groups == group for group in range(count))
    ]
    found = degradation_by_group(clean, corrupted, target, groups, count + 1, metric=metric)
    assert found.drops.tolist() == pytest.approx([*drops, np.nan], abs=1e-5, nan_ok=True)
    assert found.corrupted_sizes.tolist() == [*groups.bincount().tolist(), 0]
    assert found.disparity.item() == pytest.approx(np.ptp(np.abs(drops)), abs=1e-5)


@pytest.mark.parametrize("metric", METRICS)
def test_resampled_scores_are_those_of_the_repeated_samples(metric):
    logits, _, target, groups = sample(0)
    outcomes = checked_outcomes(logits, target, groups, 3, metric)
    weights = resampled_weights(outcomes, metric, 2, torch.Generator().manual_seed(0))
    rows = torch.arange(90).repeat_interleave(weights[1].long())
    assert torch.equal(groups[rows].bincount(), groups.bincount()) and len(rows.unique()) < 75
    expected = [oracle(metric, logits[own], target[own]) for own in (rows[groups[rows] == g] for g in range(3))]
    assert group_scores(outcomes, 3, metric, weights)[1, 0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("size", [1, 30])
def test_batches_sorted_by_group_give_the_one_shot_value(metric, size):
    data = sample(1)
    paired, unpaired = (CorruptedDegradationDisparity(3, metric=metric) for _ in range(2))
    for rows in data[3].argsort(stable=True).split(size):
        clean, corrupted, target, groups = (column[rows] for column in data)
        paired(clean, corrupted, target, groups)
        unpaired(clean, None, target, groups)
        unpaired(None, corrupted, target, groups)
    expected = corrupted_degradation_disparity(*data, 3, metric=metric)
    assert_close([paired.compute(), unpaired.compute()], [expected, expected])
    assert_close(paired.interval(), degradation_disparity_interval(*data, 3, metric=metric))


def test_training_reference_and_signed_drops():
    zeros, groups = torch.zeros(4, dtype=torch.long), torch.tensor([0, 0, 1, 1])
    training = {"clean_target": torch.zeros(6, dtype=torch.long), "clean_groups": torch.tensor([0, 0, 1, 1, 1, 1])}
    found = degradation_by_group(
        torch.tensor([0, 0, 0, 0, 0, 1]), torch.tensor([0, 1, 0, 0]), zeros, groups, 2, **training
    )
    assert found.drops.tolist() == [0.5, -0.25] and found.disparity == 0.25
    assert found.clean_sizes.tolist() == [2, 4]


def test_undefined_is_nan_and_a_nan_output_is_wrong():
    clean, corrupted, target, groups = sample(0)
    assert corrupted_degradation_disparity(clean, corrupted, target, groups * 0, 2).isnan()
    assert degradation_disparity_interval(clean, corrupted, target, groups * 0, 2).isnan().all()
    for metric in METRICS:
        assert not degradation_by_group(clean, corrupted * torch.nan, target, groups, 3, metric=metric).corrupted.any()


@pytest.mark.parametrize("drops", [(0.2, 0.2), (0.1, 0.3), (0.2,) * 5])
def test_interval_covers_the_truth_and_is_not_slack(drops):
    groups = torch.arange(200 * len(drops)) % len(drops)
    target, truth, covered = torch.zeros_like(groups), max(drops) - min(drops), 0
    for seed in range(100):
        wrong = (torch.rand(len(groups)) < torch.tensor(drops)[groups]).long()
        low, high = degradation_disparity_interval(
            target, wrong, target, groups, len(drops), confidence=0.8, resamples=100, seed=seed
        )
        covered += bool(low <= truth <= high)
    assert 68 <= covered <= 92


def test_pairing_narrows_the_interval():
    clean, _, target, groups = sample(0)
    assert degradation_disparity_interval(clean, clean, target, groups, 3).tolist() == [0, 0]
    apart = degradation_disparity_interval(clean, clean, target, groups, 3, clean_target=target, clean_groups=groups)
    assert apart[1] > 0.1


def update_on_rank():
    torch.distributed.init_process_group("gloo")
    clean, corrupted, target, groups = sample(2)
    metric = CorruptedDegradationDisparity(3, metric="auroc")
    metric.update(*((clean, None) if torch.distributed.get_rank() else (None, corrupted)), target, groups)
    return metric.compute(), metric.by_group().drops, metric.interval(resamples=20)


def test_ranks_with_different_halves_agree_with_one_process():
    expected = degradation_by_group(*sample(2), 3, metric="auroc")
    first, second = run_on_ranks(update_on_rank)
    assert_close(first, second)
    assert_close(first[:2], (expected.disparity, expected.drops))


def test_mean_corruption_error_is_a_mean_of_ratios_of_sums():
    errors, baseline = [[0.1, 0.2], [0.3, 0.5], [0.1, 0.1]], [[0.2, 0.8], [0.4, 0.4], [0, 0]]
    assert mean_corruption_error(errors, baseline).item() == pytest.approx((0.3 / 1.0 + 0.8 / 0.8) / 2)
    with pytest.raises(ValueError, match="percentages"):
        mean_corruption_error([30.0], [60.0])
    with pytest.raises(ValueError, match="same corruptions"):
        mean_corruption_error(errors, baseline[:2])


def test_bad_updates_are_named_and_change_nothing():
    clean, corrupted, target, groups = sample(0)
    metric = CorruptedDegradationDisparity(3, metric="auroc")
    for arguments, message in (
        ((None, None, target, groups), "at least one"),
        ((clean, corrupted[:5], target, groups), "one of each"),
        ((clean, corrupted, target, groups + 1), "group 3"),
        ((clean, corrupted, target + 1, groups), "label 3"),
        ((clean, target, target, groups), "needs scores"),
    ):
        with pytest.raises(ValueError, match=message):
            metric.update(*arguments)
    assert metric.by_group().clean_sizes.sum() == 0


def test_auroc_does_not_take_a_row_of_logits_that_sums_to_one_for_probabilities():
    logits, target = torch.tensor([[1.0, 0, 0], [3, 0, 0], [0, 3, 0], [0, 0, 3]]), torch.tensor([1, 0, 1, 2])
    groups = torch.zeros(4, dtype=torch.long)
    found = degradation_by_group(logits, logits.softmax(1), target, groups, 1, metric="auroc")
    assert found.clean == found.corrupted == 1
