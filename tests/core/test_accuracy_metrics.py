import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import recall_score

from lightning_robust.metrics import (
    BalancedAccuracy,
    WorstClassAccuracy,
    WorstGroupAccuracy,
    WorstGroupClassAccuracy,
    functional,
)
from tests.support import run_on_ranks

samples = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=30)


def metrics():
    return BalancedAccuracy(5), WorstClassAccuracy(5), WorstGroupAccuracy(3)


def feed(batches):
    balanced, worst_class, worst_group = metrics()
    for preds, target, groups in batches:
        balanced.update(preds, target)
        worst_class.update(preds, target)
        worst_group.update(preds, target, groups)
    return [pickle.loads(pickle.dumps(metric)).compute().item() for metric in (balanced, worst_class, worst_group)]


def expected(rows):
    preds, target, _ = zip(*rows, strict=True)
    recalls = recall_score(target, preds, labels=sorted(set(target)), average=None)
    by_group = [[p == t for p, t, g in rows if g == group] for group in {row[2] for row in rows}]
    return pytest.approx([recalls.mean(), recalls.min(), min(sum(hits) / len(hits) for hits in by_group)])


@given(samples, st.integers(1, 30))
def test_any_batching_and_the_functions_give_the_naive_value(rows, batch_size):
    columns = torch.tensor(sorted(rows, key=lambda row: row[2])).T
    assert feed(columns.split(batch_size, dim=1)) == expected(rows)
    scores, target, groups = torch.eye(5)[columns[0]], *columns[1:]
    assert [
        functional.balanced_accuracy(scores, target, 5).item(),
        functional.worst_class_accuracy(scores, target, 5).item(),
        functional.worst_group_accuracy(scores, target, groups, 3).item(),
    ] == expected(rows)


ROWS = [(0, 0, 0), (1, 1, 1), (1, 2, 0), (2, 2, 1), (3, 3, 0), (0, 1, 2), (1, 1, 2)]


def on_a_rank():
    torch.distributed.init_process_group("gloo")
    return feed([torch.tensor(ROWS[torch.distributed.get_rank() :: 2]).T])


def test_ranks_agree():
    assert run_on_ranks(on_a_rank) == [expected(ROWS)] * 2


def test_absent_classes_are_skipped_and_nothing_is_undefined():
    preds, target = torch.tensor([0, 1, 1, 2]), torch.tensor([0, 1, 1, 1])
    assert BalancedAccuracy(4)(preds, target).item() == pytest.approx(5 / 6)
    assert WorstClassAccuracy(4)(preds, target).item() == pytest.approx(2 / 3)
    assert WorstClassAccuracy(4, worst=3)(preds, target).item() == pytest.approx(5 / 6)
    assert torch.tensor(feed([torch.zeros(3, 0, dtype=torch.long)])).isnan().all()


def test_nan_scores_are_wrong_and_bad_labels_are_refused():
    assert functional.balanced_accuracy(torch.full((1, 2), torch.nan), torch.tensor([0]), 2) == 0
    with pytest.raises(ValueError, match="label 4, out of range"):
        functional.balanced_accuracy(torch.tensor([0]), torch.tensor([4]), 4)
    with pytest.raises(ValueError, match="neither labels nor scores"):
        functional.balanced_accuracy(torch.tensor([0.7]), torch.tensor([1]), 2)


@given(samples, st.integers(1, 30))
def test_the_worst_pair_of_group_and_class_is_the_worst_recall_within_a_group(rows, batch_size):
    preds, target, groups = columns = torch.tensor(rows).T
    recalls = [
        recall_score(
            target[own].tolist(), preds[own].tolist(), labels=target[own].unique().tolist(), average=None
        ).min()
        for own in (groups == group for group in groups.unique())
    ]
    metric = WorstGroupClassAccuracy(3, 5)
    for batch in columns.split(batch_size, dim=1):
        metric.update(*batch)
    found = metric.compute().item(), functional.worst_group_class_accuracy(*columns, 3, 5).item()
    assert found == pytest.approx([min(recalls)] * 2)
