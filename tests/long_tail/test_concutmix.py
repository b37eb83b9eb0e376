import copy
import math

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from lightning_robust import ConCutMix, SelfDistillation
from lightning_robust.batch import Batch
from lightning_robust.methods._contrastive import balanced_contrastive_loss, random_view
from lightning_robust.penalties import ConfusionSpectralPenalty
from tests.support import blobs, flat_weights, loader, network, quiet_trainer, run_on_ranks

COUNTS = [90, 9, 1]


def flat_images():
    """Every pixel of an image tells its class."""
    target = torch.arange(3).repeat_interleave(torch.tensor(COUNTS))
    return TensorDataset((target / 2).view(-1, 1, 1, 1).repeat(1, 1, 4, 4), target)


def fitted(data=None, **options):
    module = ConCutMix(network(), **options)
    quiet_trainer(max_steps=1).fit(module, DataLoader(flat_images(), 8) if data is None else data)
    return module


def naive_contrast(embeddings, labels, prototypes, temperature=0.1):
    keys, key_labels = F.normalize(torch.cat([embeddings, prototypes])), [*labels.tolist(), *range(len(prototypes))]
    losses = []
    for i, own in enumerate(labels.tolist()):
        by_class = [
            torch.stack([keys[i] @ keys[j] / temperature for j, k in enumerate(key_labels) if k == c and j != i])
            for c in range(len(prototypes))
        ]
        losses.append(sum(scores.exp().mean() for scores in by_class).log() - by_class[own].mean())
    return torch.stack(losses).mean()


def naive_label(by_area, embedding, prototypes, nearest):
    closeness = torch.stack([1 / (embedding - prototype).norm() for prototype in prototypes])
    closeness[closeness.argsort()[:-nearest]] = 0
    share = 20 / 255 * math.log(by_area @ torch.tensor(COUNTS).float()) / sum(map(math.log, COUNTS))
    return (1 - share) * by_area + share * closeness / closeness.sum()


def test_the_contrastive_term_averages_each_class():
    arguments = torch.randn(6, 5), torch.tensor([0, 0, 0, 0, 2, 3]), torch.randn(4, 5)
    assert_close(balanced_contrastive_loss(*arguments, 0.1), naive_contrast(*arguments))


def test_the_whole_loss_follows_its_definition_before_and_after_semantic_labels():
    module = ConCutMix(network(), mix_probability=1.0, semantic_classes=2, view=lambda images: 0.9 - images / 2)
    inputs, target = flat_images()[[0, 1, 2, 90, 91, 99]]
    shown, mixes = [], []
    module.model[0].register_forward_pre_hook(lambda _, arguments: shown.append(arguments[0]))

    class Compare(Callback):
        def on_train_batch_start(self, trainer, *_):
            shown.clear()
            found, weights = module.training_loss(Batch(inputs, target)), list(module.parameters())
            mixed = shown[0]
            # Every pixel tells its class, so the picture itself gives the labels by area.
            labels = F.one_hot((2 * mixed).long().flatten(1), 3).float().mean(1)
            mixes.append(bool(labels.max(1).values.min() < 1))
            features = module.model[:-1](torch.cat([mixed, 0.9 - inputs / 2, 0.9 - inputs / 2]))
            embeddings = module.projectors["features"](features)
            prototypes = module.projectors["classes"](module.model[5].weight)
            if trainer.global_step >= 3:
                labels = torch.stack([naive_label(labels[i], embeddings[i], prototypes, 2) for i in range(6)]).detach()
            adjusted = module(mixed) + 0.9 * (torch.tensor(COUNTS) / 100).log()
            contrast = naive_contrast(embeddings[6:], target.repeat(2), prototypes)
            wanted = 2 * F.cross_entropy(adjusted, labels) + 0.6 * contrast
            assert_close(found, wanted)
            assert_close(
                torch.autograd.grad(found, weights), torch.autograd.grad(wanted, weights), rtol=1e-3, atol=1e-4
            )

    quiet_trainer(max_steps=5, callbacks=[Compare()]).fit(module, DataLoader(flat_images(), 8))
    assert any(mixes[:3]) and any(mixes[3:])


def test_labels_match_the_pasted_area_and_every_class_is_pasted_alike():
    module = fitted()
    inputs, target = flat_images()[:50]
    pasted = torch.zeros(3)
    for _ in range(30):
        mixed = module._mixed(Batch(inputs, target))
        assert_close(mixed.target, F.one_hot((2 * mixed.inputs).long().flatten(1), 3).float().mean(1))
        pasted += module._draws.draw(50).target.bincount(minlength=3)
    assert not inputs.any()
    assert (pasted / pasted.sum()).tolist() == pytest.approx([1 / 3] * 3, abs=0.04)


def test_about_half_of_the_batches_are_mixed():
    class Kinds(ConfusionSpectralPenalty):
        def penalize(self, step):
            is_soft.append(step.target.ndim == 2)
            return super().penalize(step)

    is_soft = []
    quiet_trainer().fit(ConCutMix(network(), penalties=[Kinds()]), loader(96, 2))
    assert 0.3 < sum(is_soft) / 48 < 0.7


def test_samples_that_the_sampler_leaves_out_are_never_pasted():
    data = blobs(12)
    module = fitted(DataLoader(data, 3, sampler=SubsetRandomSampler([3, 4, 8])))
    drawn = module._draws.draw(60).inputs
    assert torch.equal(drawn.unique(dim=0), data.tensors[0][[3, 4, 8]].unique(dim=0))


def test_views_differ_by_image_and_keep_the_range():
    images = torch.rand(1, 3, 8, 8).repeat(16, 1, 1, 1)
    views = random_view(images)
    assert len(views.unique(dim=0)) == 16 and views.shape == images.shape
    assert images.min() <= views.min() and views.max() <= images.max()


def test_the_module_can_be_copied_while_it_trains():
    class Copy(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.copy = copy.deepcopy(module)

    module = ConCutMix(network(), mix_probability=1.0)
    quiet_trainer(max_steps=1, callbacks=[copying := Copy()]).fit(module, loader())
    assert torch.equal(flat_weights(copying.copy), flat_weights(module))


def with_car_on_rank():
    module = ConCutMix(network(batch_norm=True), penalties=[ConfusionSpectralPenalty()], learning_rate=0.03)
    trainer = quiet_trainer(strategy="ddp", devices=2, max_epochs=6)
    trainer.fit(module, loader(), loader(seed=1))
    return module.state_dict(), trainer.callback_metrics["val/balanced_accuracy"]


def test_with_car_it_learns_on_ranks_that_mix_at_different_steps():
    first, second = run_on_ranks(with_car_on_rank, timeout=60)
    assert_close(first, second, rtol=0, atol=0)
    assert first[1] > 0.9


class Stream(IterableDataset):
    def __iter__(self):
        return iter([blobs(6)[row] for row in range(6)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TensorDataset(torch.rand(6, 16), torch.arange(6) % 3), "pastes boxes into images"),
        (TensorDataset(torch.rand(3, 1, 4, 4), torch.eye(3)), "Turn off MixUp"),
        (Stream(), "class-balanced draw needs"),
    ],
)
def test_unsuitable_data_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        fitted(DataLoader(data, 3))


class ScaledOnDevice(LightningDataModule):
    def train_dataloader(self):
        inputs, target, _ = blobs().tensors
        return DataLoader(TensorDataset(255 * inputs, target), 16)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] / 255, batch[1]


@pytest.mark.parametrize("method", [ConCutMix, SelfDistillation])
def test_balanced_draws_pass_through_the_transfer_hooks(method):
    model, brightest = network(), []
    model.register_forward_pre_hook(lambda layer, args: brightest.append(args[0].max()) if layer.training else None)
    quiet_trainer(max_epochs=4).fit(method(model), ScaledOnDevice())
    assert max(brightest) <= 1
