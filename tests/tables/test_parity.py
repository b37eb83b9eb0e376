"""The parity gaps against fairlearn, over batches and over ranks."""

import math

import pytest
import torch
from fairlearn import metrics as fairlearn
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust.callbacks import ParityEvaluation
from lightning_robust.metrics import AccuracyParity, DemographicParity, EqualisedOdds
from lightning_robust.metrics.functional import accuracy_parity, demographic_parity, equalised_odds
from tests.support import quiet_trainer, run_on_ranks

KEYS = ("demographic_parity", "equalised_odds", "accuracy_parity")


def samples(seed=0, classes=2, groups=3, size=61):
    """Scores, labels and groups, sorted by group, in which every group has every class."""
    generator = torch.Generator().manual_seed(seed)
    cells = torch.randint(groups * classes, (size - groups * classes,), generator=generator)
    cells = torch.cat([cells, torch.arange(groups * classes)]).sort().values
    return torch.randn(size, classes, generator=generator), cells % classes, cells // classes


def oracle(scores, target, groups):
    preds, target, by = scores.argmax(1).numpy(), target.numpy(), {"sensitive_features": groups.numpy()}
    classes = [1] if scores.shape[1] == 2 else range(scores.shape[1])
    against_rest = [((target == k).astype(int), (preds == k).astype(int)) for k in classes]
    return [
        max(fairlearn.demographic_parity_difference(*pair, **by) for pair in against_rest),
        max(fairlearn.equalized_odds_difference(*pair, **by) for pair in against_rest),
        fairlearn.accuracy_score_difference(target, preds, **by),
    ]


def gaps(preds, target, groups, num_groups, num_classes=2):
    return [
        demographic_parity(preds, target, groups, num_groups, num_classes).item(),
        equalised_odds(preds, target, groups, num_groups, num_classes).item(),
        accuracy_parity(preds, target, groups, num_groups).item(),
    ]


def accumulated(batches, num_groups=3, num_classes=2):
    metrics = [
        DemographicParity(num_groups, num_classes),
        EqualisedOdds(num_groups, num_classes),
        AccuracyParity(num_groups),
    ]
    for batch in batches:
        for metric in metrics:
            metric.update(*batch)
    return [metric.compute().item() for metric in metrics]


@settings(max_examples=8)
@given(st.integers(0, 1000), st.integers(2, 3), st.integers(2, 4), st.sampled_from([1, 7, 61]))
def test_gaps_equal_fairlearn_in_one_shot_and_in_batches(seed, classes, groups, batch_size):
    data = samples(seed, classes, groups)
    expected = pytest.approx(oracle(*data), abs=1e-6)
    assert gaps(*data, groups, classes) == expected
    assert gaps(data[0].argmax(1), *data[1:], groups + 1, classes + 1) == expected
    assert accumulated(zip(*(column.split(batch_size) for column in data), strict=True), groups, classes) == expected


def test_a_group_without_positives_has_no_true_positive_rate():
    preds, target, groups = torch.tensor([[1, 0, 0, 1, 0], [1, 0, 0, 0, 0], [0, 0, 0, 1, 1]])
    assert equalised_odds(preds, target, groups, 2) == 0.5


def test_one_group_has_no_gap():
    assert all(map(math.isnan, gaps(*samples(groups=1), 2)))


def test_nan_scores_do_not_pass_for_parity():
    scores, target, groups = samples()
    assert all(map(math.isnan, gaps(scores * torch.nan, target, groups, 3)[:2]))


@pytest.mark.parametrize(
    ("preds", "target", "groups", "message"),
    [
        ([0, 1], [0, 1], [0, 2], "group 2"),
        ([0, 1], [0, 2], [0, 1], "label 2"),
        ([0, 2], [0, 1], [0, 1], "prediction 2"),
        ([0, 1], [0, 1], [0], "one of each per sample"),
        ([0.3, 0.8], [0, 1], [0, 1], "neither labels nor scores"),
    ],
)
def test_bad_input_is_refused(preds, target, groups, message):
    with pytest.raises(ValueError, match=message):
        demographic_parity(torch.tensor(preds), torch.tensor(target), torch.tensor(groups), 2)


class Echo(LightningModule):
    """Somebody else's module, whose inputs are its logits."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return inputs * self.scale

    def validation_step(self, batch, batch_idx):
        pass

    test_step = validation_step


def logged(columns, stage="test", **options):
    trainer = quiet_trainer(callbacks=[ParityEvaluation()], **options)
    run = trainer.test if stage == "test" else trainer.validate
    figures = run(Echo(), DataLoader(TensorDataset(*columns), 8), verbose=False)[0]
    return [figures[f"{stage}/{key}"] for key in KEYS]


@pytest.mark.parametrize("stage", ["val", "test"])
def test_the_callback_logs_the_gaps_of_any_module(stage):
    data = samples(classes=3)
    assert logged(data, stage) == pytest.approx(oracle(*data), abs=1e-6)


def test_the_callback_logs_nan_without_groups_or_without_answers():
    scores, target, groups = samples()
    assert all(map(math.isnan, logged((scores, target)) + logged((scores * torch.nan, target, groups))))


def on_each_rank():
    data = samples()
    from_callback = logged(data, strategy="ddp", devices=2)
    own = (data[2] == 0) == (torch.distributed.get_rank() == 0)
    return from_callback, accumulated([[column[own] for column in data]])


def test_two_ranks_with_different_groups_and_padding_give_the_one_shot_value():
    expected = pytest.approx(oracle(*samples()), abs=1e-6)
    for from_callback, from_metrics in run_on_ranks(on_each_rank):
        assert from_callback == expected
        assert from_metrics == expected
