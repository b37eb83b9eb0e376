import itertools
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lightning_robust import metrics
from lightning_robust.metrics import functional
from tests.support import run_on_ranks

COUNTS = [40, 3, 90, 7, 20, 60]


@given(st.lists(st.tuples(*[st.integers(0, 5)] * 3), min_size=1, max_size=40), st.integers(1, 9))
def test_robust_accuracies_equal_a_count_by_hand(rows, batch_size):
    rows = rows + [(y, y, y) for _, _, y in rows[::2]]
    hits = {k: [a == b == k for a, b, y in rows if y == k] for k in {y for _, _, y in rows}}
    rates = {k: sum(outcomes) / len(outcomes) for k, outcomes in hits.items()}
    tail = [rates[k] for k in (1, 3) if k in rates]
    expected = [sum(rates.values()) / len(rates), sum(tail) / len(tail) if tail else math.nan]
    table = torch.tensor(rows)
    streamed = [metrics.BalancedRobustAccuracy(6), metrics.TailRobustAccuracy(COUNTS)]
    for metric, batch in itertools.product(streamed, table.split(batch_size)):
        metric.update(*batch.T)
    at_once = [functional.balanced_robust_accuracy(*table.T, 6), functional.tail_robust_accuracy(*table.T, COUNTS)]
    for found in (at_once, [pickle.loads(pickle.dumps(metric)).compute() for metric in streamed]):
        assert [float(value) for value in found] == pytest.approx(expected, nan_ok=True)


def test_nan_scores_are_never_robust():
    right, broken, target = torch.tensor([[1.0, 0.0]]), torch.tensor([[torch.nan, 0.0]]), torch.tensor([0])
    assert functional.balanced_robust_accuracy(right, right, target, 2) == 1
    assert functional.balanced_robust_accuracy(right, broken, target, 2) == 0
    assert functional.balanced_robust_accuracy(broken, right, target, 2) == 0


@given(st.integers(2, 7), st.integers(2, 5), st.integers(0, 99))
def test_smallest_angle_equals_a_search_over_pairs(classes, features, seed):
    vectors = torch.randn(classes, features, generator=torch.Generator().manual_seed(seed))
    pairs = itertools.combinations(vectors.double(), 2)
    expected = min(math.degrees(math.acos(a @ b / (a.norm() * b.norm()))) for a, b in pairs)
    assert functional.smallest_class_angle(vectors).item() == pytest.approx(expected, abs=1e-3)


def test_smallest_angle_of_a_simplex_of_many_classes_and_of_no_direction():
    assert functional.smallest_class_angle(torch.eye(10) - 0.1).item() == pytest.approx(96.379, abs=1e-3)
    many = torch.randn(1100, 32)
    many[1090] = 3 * many[1050]
    assert functional.smallest_class_angle(many) < 1e-3
    assert functional.smallest_class_angle(torch.tensor([[1.0, 0], [0, 1], [0, 0]])).isnan()


def test_drift_skips_undefined_distances():
    clean, adversarial = torch.tensor([0.1, torch.nan, 0.2]), torch.tensor([0.5, 0.9, 0.4])
    metric = metrics.OffManifoldDrift()
    for row in range(3):
        metric.update(clean[row : row + 1], adversarial[row : row + 1])
    assert_close([metric.compute(), functional.off_manifold_drift(clean, adversarial)], [torch.tensor(0.3)] * 2)
    assert functional.off_manifold_drift(clean[1:2], adversarial[1:2]).isnan()


def metrics_on_ranks():
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    robust, drift, angle = metrics.BalancedRobustAccuracy(2), metrics.OffManifoldDrift(), metrics.SmallestClassAngle()
    target = torch.full((1 + 2 * rank,), rank)
    robust.update(target, torch.ones_like(target), target)
    drift.update(torch.zeros(len(target)), target.float())
    angle.update(torch.tensor([[1.0, 0.0], [rank, 1.0]]))
    return [metric.compute().item() for metric in (robust, drift, angle)]


def test_ranks_pool_their_samples():
    assert run_on_ranks(metrics_on_ranks) == [pytest.approx([0.5, 0.75, 45])] * 2


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match="one of each"):
        functional.balanced_robust_accuracy(torch.zeros(2), torch.zeros(1), torch.zeros(2), 2)
    with pytest.raises(ValueError, match="one clean and one adversarial"):
        functional.off_manifold_drift(torch.zeros(2), torch.zeros(1))
    with pytest.raises(ValueError, match="one row per"):
        functional.smallest_class_angle(torch.ones(3))
