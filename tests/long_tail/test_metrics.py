import math
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningDataModule, LightningModule
from sklearn.metrics import confusion_matrix, recall_score
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import DPSGD, ERM, RobustModule
from lightning_robust.callbacks import LongTailEvaluation
from lightning_robust.metrics import ShotAccuracy, WeightedConfusionNorm, WorstClassGap
from lightning_robust.metrics.functional import (
    shot_accuracy,
    weighted_confusion_norm,
    worst_class_accuracy,
    worst_class_gap,
)
from tests.support import loader, quiet_trainer, run_on_ranks

COUNTS = [20, 500, 19, 101, 100, 3]


def guesses(size, classes=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    target = torch.arange(size) % classes
    wrong = torch.randint(classes, (size,), generator=generator)
    return torch.where(torch.rand(size, generator=generator) < 0.5, target, wrong), target


def test_shots_divide_at_100_and_20_samples():
    preds, target = guesses(200)
    recalls = recall_score(target, preds, average=None)
    wanted = {"many": recalls[[1, 3]].mean(), "medium": recalls[[0, 4]].mean(), "few": recalls[[2, 5]].mean()}
    assert shot_accuracy(preds, target, COUNTS) == pytest.approx(wanted)


def test_an_empty_bucket_is_undefined_and_thirds_by_rank_fill_it():
    preds, target = guesses(200, 10)
    counts = [int(5000 * 100 ** (-k / 9)) for k in range(10)]
    recalls = recall_score(target, preds, average=None)
    assert shot_accuracy(preds, target, counts)["few"].isnan()
    thirds = shot_accuracy(preds, target, counts, by="rank")
    assert list(thirds.values()) == pytest.approx([recalls[:3].mean(), recalls[3:7].mean(), recalls[7:].mean()])


@given(classes=st.sampled_from([2, 5, 150]), size=st.integers(1, 400), offset=st.sampled_from([0.0, 0.2]))
def test_confusion_norm_equals_an_svd(classes, size, offset):
    preds, target = guesses(size, classes)
    counts = np.arange(1, classes + 1)
    errors = confusion_matrix(target, preds, labels=range(classes), normalize="true").T * (1 - np.eye(classes))
    wanted = np.linalg.norm(errors / np.sqrt(counts / counts.sum() + offset), 2)
    assert weighted_confusion_norm(preds, target, counts, frequency_offset=offset) == pytest.approx(wanted, rel=2e-4)


def test_the_gap_is_that_of_the_worst_test_class_and_ties_share_it():
    target = torch.tensor([0, 0, 1, 1, 2, 2])
    train = torch.tensor([1, 1, 1, 0, 2, 2])
    assert worst_class_gap(torch.tensor([0, 0, 1, 0, 0, 0]), target, train, target, 4) == 1.0
    assert worst_class_gap(torch.tensor([0, 0, 0, 0, 0, 0]), target, train, target, 4) == 0.75
    assert worst_class_gap(torch.tensor([0, 0, 1, 1, 0, 0]), target, train[:4], target[:4], 4).isnan()


def test_a_nan_score_leaves_the_norm_undefined():
    assert weighted_confusion_norm(torch.tensor([[math.nan, 0.0], [0.0, 1.0]]), torch.tensor([0, 1]), [2, 1]).isnan()


def streamed(rows):
    (preds, target), train = guesses(30), guesses(30, seed=1)
    shots, norm, gap = ShotAccuracy(COUNTS), WeightedConfusionNorm(COUNTS), WorstClassGap(6)
    for row in rows:
        for metric in (shots, norm, gap):
            metric.update(preds[[row]], target[[row]])
        gap.update(train[0][[row]], train[1][[row]], train=True)
    return [pickle.loads(pickle.dumps(metric)).compute() for metric in (shots, norm, gap)]


def streamed_on_rank():
    dist.init_process_group("gloo")
    return streamed([range(7), range(7, 30), range(0)][dist.get_rank()])


def test_classes_equal_their_functions_in_batches_of_one_and_on_uneven_ranks():
    test, train = guesses(30), guesses(30, seed=1)
    wanted = [shot_accuracy(*test, COUNTS), weighted_confusion_norm(*test, COUNTS), worst_class_gap(*test, *train, 6)]
    for found in (streamed(range(30)), *run_on_ranks(streamed_on_rank, ranks=3, timeout=60)):
        assert_close(found, wanted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shot_accuracy(*guesses(12), COUNTS, by="size"), "count, rank"),
        (lambda: shot_accuracy(*guesses(12), [5, 5]), "out of range"),
        (lambda: weighted_confusion_norm(torch.tensor([2]), torch.tensor([0]), [5, 5]), "prediction 2"),
        (lambda: WeightedConfusionNorm([5, 0], frequency_offset=0), "infinite weight"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class Echo(LightningModule):
    """Somebody else's module, whose inputs are its logits."""

    def forward(self, inputs):
        return inputs

    def test_step(self, *_):
        pass


class Guesses(LightningDataModule):
    class_counts = COUNTS

    def train_dataloader(self):
        return self.test_dataloader(seed=1)

    def test_dataloader(self, seed=0):
        preds, target = guesses(31, seed=seed)
        return DataLoader(TensorDataset(torch.eye(6)[preds], target), 4)


def evaluate(devices):
    options = {"strategy": "ddp", "devices": devices} if devices > 1 else {}
    trainer = quiet_trainer(callbacks=[LongTailEvaluation(train_gap=True)], **options)
    return trainer.test(Echo(), Guesses(), verbose=False)[0]


def test_the_callback_scores_any_module_on_one_rank_or_two():
    test, train = guesses(31), guesses(31, seed=1)
    recalls, train_recalls = (recall_score(target, preds, average=None) for preds, target in (test, train))
    trained = train_recalls[recalls == recalls.min()].mean()
    buckets = {"many_shot": [1, 3], "medium_shot": [0, 4], "few_shot": [2, 5]}
    buckets.update(head=[1, 3], middle=[0, 4], tail=[2, 5])
    wanted = {f"test/{name}_accuracy": recalls[classes].mean() for name, classes in buckets.items()}
    wanted["test/worst_tenth_accuracy"] = worst_class_accuracy(*test, len(COUNTS)).item()
    wanted["test/confusion_norm"] = weighted_confusion_norm(*test, COUNTS).item()
    wanted.update({"test/worst_class_train_accuracy": trained, "test/worst_class_gap": trained - recalls.min()})
    for logged in (evaluate(1), *run_on_ranks(evaluate, 2, timeout=60)):
        assert logged == pytest.approx(wanted, abs=1e-6)


def test_counts_found_in_fit_serve_a_later_test():
    trainer = quiet_trainer(callbacks=[LongTailEvaluation()])
    trainer.fit(ERM("mlp"), loader(), loader(12))
    assert trainer.callback_metrics["val/many_shot_accuracy"].isnan()
    trainer.save_checkpoint("a.ckpt")
    module = RobustModule.load_from_checkpoint("a.ckpt")
    (scores,) = quiet_trainer(callbacks=[LongTailEvaluation()]).test(module, loader(12), verbose=False)
    assert scores["test/few_shot_accuracy"] == scores["test/tail_accuracy"] >= 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "class_counts="),
        ({"class_counts": [5, 5]}, "counts for 2 classes"),
        ({"class_counts": COUNTS, "train_gap": True}, "`train_gap` needs the training set"),
    ],
)
def test_the_callback_says_what_it_lacks(options, message):
    with pytest.raises(ValueError, match=message):
        quiet_trainer(callbacks=[LongTailEvaluation(**options)]).test(Echo(), Guesses().test_dataloader())


@pytest.mark.parametrize("options", [{}, {"class_counts": COUNTS, "train_gap": True}])
def test_the_callback_reads_nothing_private(options):
    module = DPSGD("linear", noise_multiplier=1.0)
    with pytest.raises(ValueError, match="private"):
        quiet_trainer(callbacks=[LongTailEvaluation(**options)]).fit(module, loader())
