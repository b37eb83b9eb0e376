"""Poisson batches from the user's own data, or a refusal."""

from collections import UserDict
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.plugins import MixedPrecision
from torch.utils import data as D

from lightning_robust import DPSGD, ERM
from lightning_robust.data import LongTailedDataModule, ShiftedDataModule
from lightning_robust.losses import BalancedSoftmaxLoss
from lightning_robust.penalties import Penalty
from lightning_robust.privacy import compute_epsilon
from tests.privacy.fits import drawn, fit, numbered, private
from tests.support import flat_weights, network

pytestmark = pytest.mark.filterwarnings("ignore:`insecure_seed`")
RECORDS = numbered().dataset


def test_an_ordinary_loader_is_poisson_sampled_at_the_accounted_rate():
    module = private()
    batches = drawn(fit(module, numbered(256, 32, shuffle=True), max_steps=120))
    sizes = torch.tensor([len(batch) for batch in batches]).float()
    visits = torch.tensor([record for batch in batches for record in batch]).bincount(minlength=256).float()
    assert sizes.mean().item() == pytest.approx(32, abs=3)
    assert 10 < sizes.var() < 60
    assert 7 < visits.var() < 22
    assert module.epsilon == compute_epsilon(sample_rate=1 / 8, noise_multiplier=1, steps=120, delta=1e-5)


@pytest.mark.parametrize(
    "collate", [None, lambda samples: D.default_collate(samples), lambda samples: UserDict(D.default_collate(samples))]
)
def test_an_empty_draw_of_dict_batches_is_a_counted_step_of_noise(collate):
    records = [{"image": inputs, "label": label, "name": "a.png"} for inputs, label, _ in numbered(20).dataset]
    module = private(sample_rate=0.02, insecure_seed=0)
    watch = fit(module, D.DataLoader(records, 4, collate_fn=collate), max_steps=12)
    assert watch.batches[0]["image"].shape == (0, 1, 4, 4)
    assert all(len(batch["name"]) == len(batch["label"]) for batch in watch.batches)
    assert any(len(batch["label"]) for batch in watch.batches)
    assert watch.gradients[0].std().item() == pytest.approx(1 / 0.4, rel=0.3)
    assert module.privacy_statement()["steps"] == 12


def test_a_subset_sampler_workers_and_a_limit_on_batches():
    module = private()
    loader = D.DataLoader(RECORDS, 4, sampler=D.SubsetRandomSampler(range(40, 60)), num_workers=1)
    batches = drawn(fit(module, loader, max_epochs=2, accumulate_grad_batches=2, limit_train_batches=3))
    assert len(batches) == 6
    assert all(40 <= record < 60 for batch in batches for record in batch)
    assert module.ledger.phases == [(0.4, 1.0, 4)]


def test_joined_subsets_and_a_list_as_sampler():
    joined = D.Subset(RECORDS, [5, 6]) + D.Subset(RECORDS, [1, 2, 5])
    assert drawn(fit(private(), D.DataLoader(joined, 4, sampler=[0, 1, 3]))) == [[5, 6, 2]]


def test_the_trainer_serves_ordinary_batches_to_the_next_module():
    watch = fit(private(), max_epochs=1)
    watch.trainer.fit_loop.max_epochs, watch.trainer.callbacks = 2, []
    watch.trainer.fit(ERM(network()), loader := numbered())
    assert watch.trainer.train_dataloader is loader


class Stream(D.IterableDataset):
    def __iter__(self):
        return iter(RECORDS)


def mix(batch, probability=0.3):
    inputs, *rest = batch
    return [0.7 * inputs + 0.3 * inputs.roll(1, 0) if torch.rand(()) < probability else inputs, *rest]


class Selection(D.Subset):
    pass


class Hooked(LightningDataModule):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def train_dataloader(self):
        return numbered()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self.hook(batch) if self.trainer.training else batch


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: D.DataLoader(Stream(), 8), "cannot be Poisson-sampled"),
        (lambda: list(numbered()), "cannot be Poisson-sampled"),
        (lambda: {"a": numbered(), "b": numbered()}, "cannot be Poisson-sampled"),
        (lambda: D.DataLoader(RECORDS, batch_sampler=[[0, 1], [2, 3]]), "cannot be Poisson-sampled"),
        (lambda: D.DataLoader(RECORDS, 8, sampler=D.WeightedRandomSampler([1] * 64, 64)), "how often records come"),
        (lambda: D.DataLoader(RECORDS, 8, sampler=D.RandomSampler(RECORDS, True)), "how often records come"),
        (lambda: D.DataLoader(RECORDS, 8, sampler=D.RandomSampler(range(9))), "how often records come"),
        (lambda: D.DataLoader(D.Subset(RECORDS, [0, 1, 63, -1]), 2), "lists a record twice"),
        (lambda: D.DataLoader(RECORDS + D.Subset(RECORDS, [7]), 8), "lists a record twice"),
        (lambda: D.DataLoader(Selection(RECORDS, [0, 1, 1]), 2), "lists a record twice"),
        (lambda: numbered(collate_fn=lambda samples: mix(D.default_collate(samples))), "couples records"),
        (lambda: Hooked(mix), "couples records"),
        (lambda: Hooked(lambda batch: [torch.cat([column, column]) for column in batch]), "not as one row"),
        (lambda: Hooked(lambda batch: [column[:4] for column in batch]), "dropped or mixed"),
    ],
)
def test_data_that_cannot_be_sampled_by_record_is_refused_and_gets_no_epsilon(data, message):
    module = private(sample_rate=0.9, num_classes=3)
    with pytest.raises(ValueError, match=message):
        fit(module, data())
    assert module.ledger.steps == 0
    assert torch.equal(flat_weights(module.model), flat_weights(network()))


@pytest.mark.parametrize(
    ("options", "message"), [({"mixing": "mixup"}, "couples records"), ({"sampling": "class_balanced"}, "how often")]
)
def test_the_datamodules_mixing_and_balanced_sampling_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(private("linear"), LongTailedDataModule(**options))


def test_training_on_a_record_and_its_shifted_copy_is_refused():
    with pytest.raises(ValueError, match="changed copy"):
        fit(private("linear"), ShiftedDataModule(train_on_shifted=True))


class MixesInPlace(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0].lerp_(batch[0].roll(1, 0), 0.3)


class MixesInTheStep(DPSGD):
    def training_step(self, batch, batch_idx):
        return super().training_step(mix(batch, probability=1), batch_idx)


@pytest.mark.parametrize(("method", "callbacks"), [(DPSGD, [MixesInPlace()]), (MixesInTheStep, [])])
def test_a_batch_that_is_edited_after_the_checks_is_refused(method, callbacks):
    module = method(network(), noise_multiplier=1, sample_rate=0.9)
    with pytest.raises(ValueError, match="batch was changed"):
        fit(module, callbacks=callbacks)
    assert module.ledger.steps == 0


def test_a_hook_that_starts_to_mix_in_a_later_epoch_is_refused_then():
    module = private()
    with pytest.raises(ValueError, match="couples records"):
        fit(module, Hooked(lambda batch: mix(batch) if module.current_epoch else batch), max_epochs=2)
    assert module.ledger.steps == 8


def test_a_hook_that_treats_each_record_alone_is_accepted():
    module = private()
    fit(module, Hooked(lambda batch: [batch[0] + 0.1 * torch.randn_like(batch[0]), *batch[1:]]))
    assert module.ledger.steps == 8


def test_a_hook_that_fails_without_rows_still_takes_empty_steps():
    module = private(torch.nn.Linear(16, 3), noise_multiplier=0, sample_rate=1e-6, insecure_seed=0, num_classes=3)
    watch = fit(module, Hooked(lambda batch: [batch[0].view(len(batch[0]), -1), *batch[1:]]), max_steps=3)
    assert module.ledger.steps == 3
    assert not torch.stack(watch.gradients).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"overfit_batches": 2}, "overfit_batches"),
        (lambda: {"reload_dataloaders_every_n_epochs": 1}, "reload_dataloaders"),
        (lambda: {"callbacks": [LearningRateFinder()]}, "LearningRateFinder"),
        (lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))}, "fp16"),
    ],
)
def test_trainer_settings_that_would_void_the_guarantee_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(private(), **options())


def test_class_counts_must_be_given_as_public_ones():
    with pytest.raises(ValueError, match="Class counts are private"):
        fit(private(criterion=BalancedSoftmaxLoss()))
    assert fit(private(criterion=BalancedSoftmaxLoss([3, 2, 1]))).trainer.global_step == 8


class OwnLoss(DPSGD):
    def training_loss(self, batch):
        return self(batch.inputs).sum()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(OwnLoss, noise_multiplier=1), "as `criterion`"),
        (DPSGD, "needs a privacy budget"),
        (partial(private, penalties=[Penalty()]), "couples records"),
        (partial(private, target_epsilon=0), "target_epsilon"),
        (partial(private, noise_multiplier=-1), "noise_multiplier"),
        (partial(private, target_delta=1), "target_delta"),
        (partial(private, max_physical_batch_size=0), "max_physical_batch_size"),
        (partial(private, clipping=1.0), "ConstantClipping"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
