"""The evaluation callbacks under tasks other than the default."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_robust import ERM
from lightning_robust.callbacks import CorruptionEvaluation, LongTailEvaluation, ParityEvaluation
from lightning_robust.corruptions import corrupt
from tests.support import quiet_trainer
from tests.tasks.problems import CONTINUOUS, problem


def enlarged(name):
    """Corruptions need larger images than the problem has."""
    data = problem(name)
    samples = [(F.interpolate(image[None], (12, 12))[0], *rest) for image, *rest in data.samples]
    if name == "segmentation":
        samples = [(image, image.argmax(0), group) for image, _, group in samples]
        return replace(data, samples=samples)
    return replace(data, samples=samples, network=nn.Sequential(nn.AdaptiveAvgPool2d((4, 6)), data.network))


def logged(data, callback, task=None):
    module = ERM(data.network, task=task or data.name)
    return quiet_trainer(callbacks=[callback]).test(module, data.loader(), verbose=False)[0]


@pytest.mark.parametrize("name", CONTINUOUS[1:])
def test_corrupted_figures_are_means_of_the_tasks_own(name):
    data, figures = enlarged(name), []
    for severity in (1, 5):
        images = corrupt(torch.stack([image for image, *_ in data.samples]), "brightness", severity)
        samples = [(image, *rest) for image, (_, *rest) in zip(images, data.samples, strict=True)]
        figures.append(replace(data, samples=samples).figures(data.network))
    found = logged(data, CorruptionEvaluation("brightness", [1, 5]))
    for key in figures[0]:
        assert found[f"test/corrupted_{key}"] == pytest.approx(np.mean([own[key] for own in figures]), rel=1e-4)
    assert found["test/corrupted_loss"] != found["test/loss"]


@pytest.mark.parametrize("make", [lambda: CorruptionEvaluation("contrast", 5), lambda: LongTailEvaluation([200, 10])])
def test_one_logit_scores_as_two(make):
    data = enlarged("binary")
    two = replace(data, network=nn.Sequential(data.network, nn.ConstantPad1d((1, 0), 0.0)))
    assert logged(data, make()) == pytest.approx(logged(two, make(), "multiclass"), nan_ok=True)


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("multilabel", ParityEvaluation, "one class per sample"),
        ("regression", LongTailEvaluation, "one class per sample"),
        ("regression", lambda: CorruptionEvaluation(reference="train"), "one class per sample"),
        ("causal_lm", CorruptionEvaluation, "also the answers"),
    ],
)
def test_what_does_not_apply_is_refused(name, make, message):
    with pytest.raises(ValueError, match=message):
        logged(problem(name), make())
