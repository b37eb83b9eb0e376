"""Augmentation, sampling and what a Trainer does with the DataModules."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import Callback
from torch.nn import functional as F
from torch.utils.data import RandomSampler
from torchvision import transforms
from torchvision.transforms import v2

from lightning_robust import ERM
from lightning_robust.data import LongTailedDataModule, SourceDataModule
from lightning_robust.data._augmentation import CropAndFlip
from lightning_robust.data.sources import ImageFolder, Source, SourceData, Split
from tests.data.files import Counted, ready, save_image, write_folder
from tests.support import flat_weights, network, quiet_trainer, run_on_ranks

WHOLE = {"val_fraction": 0, "test_fraction": 0}


class Pictures(Source):
    def load(self):
        pixels = torch.randint(256, (24, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        return SourceData(train=Split(pixels, torch.arange(24) % 2, torch.arange(24) % 3), class_names=["a", "b"])


class Centred(Counted):
    """Learns a mean, as a table's encoder does."""

    mean = None

    def load(self):
        data = super().load()
        return SourceData(train=data.train.transformed(lambda x: x - (self.mean or 0)), class_names=data.class_names)

    def fit(self, train):
        self.mean = self.mean or train.inputs[train.rows].mean().item()

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class Seen(Callback):
    def __init__(self):
        self.epochs = []

    def on_train_epoch_start(self, *_):
        self.epochs.append([])

    def on_train_batch_start(self, trainer, module, batch, index):
        self.epochs[-1].append(batch)


def everything(loader):
    return [torch.cat(column) for column in zip(*loader, strict=True)]


def in_order(loader):
    return loader.dataset.batch(torch.arange(len(loader.dataset)))[0]


@pytest.mark.parametrize("flip", [False, True])
def test_each_image_gets_its_own_crop_and_flip(flip):
    image = torch.rand(3, 16, 24)
    padded = F.pad(image, (3, 3, 2, 2))
    crops = [padded[:, top : top + 16, left : left + 24] for top in range(5) for left in range(7)]
    possible = torch.stack(crops + [crop.flip(2) for crop in crops] * flip)
    augmented = CropAndFlip(flip=flip)(image.expand(800, -1, -1, -1))
    assert augmented.is_contiguous()
    assert {x.numpy().tobytes() for x in augmented} == {x.numpy().tobytes() for x in possible}


@pytest.mark.parametrize(
    ("source", "augmentation", "changes"),
    [(Pictures(), True, True), (Pictures(), False, False), (Pictures(), None, False), (Counted([9, 9]), True, False)],
)
def test_only_training_images_are_augmented(source, augmentation, changes):
    data = ready(SourceDataModule(source, augmentation=augmentation))
    loader = data.train_dataloader()
    assert type(loader.sampler) is RandomSampler
    assert torch.equal(in_order(loader), in_order(loader)) != changes
    assert loader.collate_fn(loader.dataset.__getitems__([]))[0].shape == (0, *data.input_shape)
    for loader in (data.plain_train_dataloader(), data.val_dataloader(), data.test_dataloader()):
        assert torch.equal(everything(loader)[0], everything(loader)[0])


@pytest.mark.parametrize(
    "augmentation",
    [
        v2.RandomRotation(30),
        [v2.RandomCrop(16, padding=2), v2.RandAugment()],
        transforms.RandAugment(),
        transforms.Compose([transforms.ColorJitter(0.5), transforms.ToTensor(), transforms.RandomErasing()]),
        v2.JPEG((10, 90)),
        lambda image: image * torch.rand(()),
    ],
)
def test_any_transform_replaces_the_standard_one(augmentation):
    dataset = ready(SourceDataModule(Pictures(), augmentation=augmentation)).train_dataloader().dataset
    copies = dataset.batch(torch.zeros(6, dtype=torch.long))[0]
    assert (copies.shape, copies.dtype) == ((6, 3, 16, 16), torch.float32)
    assert copies.min() >= 0 and 0.5 < copies.max() <= 1
    assert len(copies.unique(dim=0)) > 1
    assert dataset.batch(torch.zeros(0, dtype=torch.long))[0].shape == (0, 3, 16, 16)


def test_transforms_come_from_yaml_and_survive_saving_it():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(SourceDataModule, "data")
    config = """
    data:
      class_path: LongTailedDataModule
      init_args:
        class_order: 3
        augmentation:
          - {class_path: torchvision.transforms.v2.RandomResizedCrop, init_args: {size: 6}}
          - class_path: torchvision.transforms.v2.RandomHorizontalFlip
        eval_transform: {class_path: torchvision.transforms.v2.CenterCrop, init_args: {size: 6}}
    """
    saved = parser.dump(parser.parse_string(config))
    data = ready(parser.instantiate(parser.parse_string(saved)).data)
    assert data.input_shape == data.train_dataloader().dataset[0][0].shape == data.test_set[0][0].shape == (1, 6, 6)


@pytest.mark.parametrize(
    ("augmentation", "message"),
    [
        (v2.Compose([v2.Normalize([0.5], [0.5])]), "Normalize"),
        (v2.RandomCrop(8), "eval_transform"),
        ("strong", "Give a transform"),
        (v2.RandomCrop, "Give a transform"),
    ],
)
def test_unusable_transforms_are_refused(augmentation, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ready(SourceDataModule(Pictures(), augmentation=augmentation))


@pytest.mark.parametrize("mixing", ["mixup", "cutmix", "both"])
def test_mixed_labels_follow_the_mixed_pixels(mixing):
    source = Counted([1, 1, 1, 1], shape=(1, 8, 8), groups=[0, 1, 0, 1])
    loader = ready(SourceDataModule(source, mixing=mixing, augmentation=False, **WHOLE)).train_dataloader()
    images, labels = everything([batch for _ in range(5) for batch in loader])
    assert loader.collate_fn.couples_records
    assert labels.max(1).values.min() < 1
    assert torch.allclose(images.mean((1, 2, 3)), labels @ (torch.arange(4) / 4), atol=1e-6)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ("class_balanced", [1 / 2, 1 / 4, 0, 1 / 4]),
        ("group_balanced", [9 / 19, 1 / 38, 0, 1 / 2]),
        ("group_class_balanced", [1 / 3, 1 / 3, 0, 1 / 3]),
    ],
)
def test_balanced_sampling(sampling, expected):
    source = Counted([3600, 400], groups=[0] * 3800 + [1] * 200)
    data = ready(SourceDataModule(source, sampling=sampling, **WHOLE))
    _, targets, groups = everything(data.train_dataloader())
    assert len(targets) == 4000
    assert ((2 * groups + targets).bincount() / 4000).tolist() == pytest.approx(expected, abs=0.025)


def train_on_two_ranks():
    seen = Seen()
    source = Counted([900] * 3, shape=(16,))
    data = LongTailedDataModule(source, imbalance_ratio=100, sampling="class_balanced", batch_size=100, **WHOLE)
    quiet_trainer(strategy="ddp", devices=2, max_epochs=2, callbacks=[seen]).fit(ERM(network()), data)
    # 66 samples leave each rank a last batch of one.
    odd = SourceDataModule(Counted([22] * 3, shape=(16,)), batch_size=16, **WHOLE)
    quiet_trainer(strategy="ddp", devices=2).fit(ERM(network(batch_norm=True)), odd)
    return data.train_set.rows, [everything(epoch) for epoch in seen.epochs]


def test_ranks_share_the_subset_and_draw_their_own_balanced_samples():
    (rows, epochs), (other_rows, other_epochs) = run_on_ranks(train_on_two_ranks)
    assert torch.equal(rows, other_rows)
    for _, targets in epochs + other_epochs:
        assert len(targets) == 500
        assert (targets.bincount() / 500).tolist() == pytest.approx([1 / 3] * 3, abs=0.07)
    assert len({inputs.numpy().tobytes() for inputs, _ in epochs + other_epochs}) == 4


@pytest.mark.parametrize("options", [{}, {"sampling": "class_balanced", "mixing": "both"}, {"num_workers": 1}])
def test_resuming_is_exact(options):
    def fit(epochs, seed, checkpoint=None):
        torch.manual_seed(seed)
        module, trainer = ERM("linear"), quiet_trainer(max_epochs=epochs)
        trainer.fit(module, SourceDataModule(Pictures(), batch_size=8, **WHOLE, **options), ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        return flat_weights(module)

    straight = fit(3, seed=0)
    fit(1, seed=0)
    assert torch.equal(fit(3, seed=5, checkpoint="last.ckpt"), straight)


def test_a_last_batch_of_one_is_left_out_and_no_hold_out_means_no_validation():
    data, seen = SourceDataModule(Counted([11] * 3, shape=(16,)), batch_size=16, **WHOLE), Seen()
    module, trainer = ERM(network(batch_norm=True)), quiet_trainer(callbacks=[seen], num_sanity_val_steps=2)
    trainer.fit(module, data)
    assert [len(batch[1]) for batch in seen.epochs[0]] == [16, 16]
    assert not any(key.startswith("val/") for key in trainer.callback_metrics)
    with pytest.raises(ValueError, match="no validation samples"):
        trainer.validate(module, data)
    with pytest.raises(ValueError, match="no test samples"):
        trainer.test(module, data)


def test_defaults_learn_the_digits():
    module, data, trainer = ERM("mlp", learning_rate=0.01), LongTailedDataModule(), quiet_trainer(max_epochs=8)
    trainer.fit(module, data)
    (scores,) = trainer.test(module, data, verbose=False)
    assert scores["test/balanced_accuracy"] > 0.7
    assert scores["test/worst_group_accuracy"] > 0.6
    assert torch.cat(trainer.predict(module, data)).shape == (len(data.test_set), 10)


def test_predicting_new_images_needs_only_the_checkpoint():
    write_folder("root", {"a": 5, "b": 5}, size=(12, 10))
    save_image("new/x.png", size=(40, 40))
    module, trainer = ERM("linear"), quiet_trainer()
    trainer.fit(module, SourceDataModule(ImageFolder("root")))
    trainer.save_checkpoint("last.ckpt")
    (expected,) = trainer.predict(module, SourceDataModule(ImageFolder("root"), predict_path="new"))
    shutil.rmtree("root")
    data = SourceDataModule(ImageFolder("root"), predict_path=Path("new"))
    (restored,) = quiet_trainer().predict(ERM("linear"), data, ckpt_path="last.ckpt")
    assert torch.equal(restored, expected)
    assert data.predict_dataloader().dataset.sample_names() == ["x.png"]


def test_a_restored_state_wins_over_setup_and_reaches_the_test_source():
    trained = ready(SourceDataModule(Centred([90, 10])))
    data = ready(SourceDataModule(Centred([5, 5]), test_source=Centred([1, 1])))
    assert data.source.mean != trained.source.mean
    data.load_state_dict(trained.state_dict())
    assert data.test_set[0][0][0] == pytest.approx(-trained.source.mean)


def test_loaders_can_be_sent_to_spawned_processes():
    write_folder("root", {"a": 5, "b": 5}, size=(16, 16))
    data = ready(SourceDataModule(ImageFolder("root"), mixing="both", test_source=ImageFolder("root", size=9)))
    copy = pickle.loads(pickle.dumps(data))
    assert torch.equal(in_order(copy.test_dataloader()), in_order(data.test_dataloader()))
    assert next(iter(pickle.loads(pickle.dumps(data.train_dataloader()))))[1].shape == (6, 2)
