"""A cosine head that starts from the class means."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_robust import CAR, DPSGD, ERM, LDAM, RobustModule, SelfDistillation
from lightning_robust.models import BiasOnly, CosineHead, find_head
from tests.support import blobs, flat_weights, loader, network, quiet_trainer, run_on_ranks

STILL = partial(torch.optim.SGD, lr=0.0)


def class_means(size=96):
    inputs, target, _ = blobs(size).tensors
    features = F.normalize(network(batch_norm=True)[:-1].eval()(inputs)).detach()
    return F.normalize(torch.stack([features[target == label].mean(0) for label in range(3)]))


def started(method=CAR, size=96, devices=1, **options):
    module = method(network(batch_norm=True, dropout=0.5), optimizer=STILL, **{"cosine_head": True, **options})
    trainer = quiet_trainer(max_steps=1, devices=devices, strategy="ddp" if devices > 1 else "auto")
    trainer.fit(module, loader(size, shuffle=True))
    return module


@pytest.mark.parametrize(
    ("method", "options", "scale"),
    [(CAR, {}, 25), (CAR, {"adapter": BiasOnly(), "cosine_head": 10}, 10), (LDAM, {"scale": 7}, 7)],
)
def test_the_head_starts_at_the_mean_unit_features(method, options, scale):
    head = started(method, **options).model[-1]
    assert isinstance(head, CosineHead) and head.scale == scale and head.weight.requires_grad
    torch.testing.assert_close(head.weight.detach(), class_means())


@pytest.mark.filterwarnings("ignore:Training ended")
def test_a_student_starts_from_them_too():
    torch.testing.assert_close(started(SelfDistillation).teacher[-1].weight, class_means())


def _on_two_ranks():
    return started(size=33, devices=2).model[-1].weight.detach()


def test_ranks_share_the_pass_and_count_each_sample_once():
    for weight in run_on_ranks(_on_two_ranks):
        torch.testing.assert_close(weight, class_means(33))


def test_it_is_not_redone():
    module, trainer = CAR("mlp", cosine_head=True, learning_rate=0.05), quiet_trainer()
    trainer.fit(module, loader())
    trainer.save_checkpoint("first.ckpt")
    weights = flat_weights(module)
    resumed = CAR("mlp", cosine_head=True)
    quiet_trainer().fit(resumed, loader(), ckpt_path="first.ckpt")
    assert torch.equal(flat_weights(resumed), weights)
    for later in (RobustModule.load_from_checkpoint("first.ckpt"), module, ERM.from_module(module)):
        later.learning_rate = 0.0
        (trainer := quiet_trainer()).fit(later, loader())
        trainer.save_checkpoint("later.ckpt")
        loaded = RobustModule.load_from_checkpoint("later.ckpt")
        assert torch.equal(flat_weights(loaded), weights) and isinstance(find_head(loaded.model), CosineHead)


def test_a_class_without_samples_keeps_its_direction():
    module = ERM(network(), cosine_head=True, optimizer=STILL)
    with pytest.warns(UserWarning, match="no training samples"):
        quiet_trainer().fit(module, DataLoader(Subset(blobs(), [0, 1]), 2))
    torch.testing.assert_close(module.model[-1].weight[2], F.normalize(network()[-1].weight)[2])


def test_refusals():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield from blobs()

    with pytest.raises(ValueError, match="no privacy budget would cover"):
        DPSGD(target_epsilon=1, cosine_head=True)
    with pytest.raises(ValueError, match="multiclass"):
        ERM(task="regression", cosine_head=True)
    with pytest.raises(ValueError, match="may never end"):
        quiet_trainer(max_steps=1).fit(ERM(network(), cosine_head=True), DataLoader(Endless(), 4))
