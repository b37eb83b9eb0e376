"""The trained models, and their data, on which `repair` is studied. Each is trained plainly, as a user's would be."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust import DPSGD, ERM, RobustModule
from lightning_robust.data import DemographicDataModule, LongTailedDataModule, SourceDataModule, sources
from lightning_robust.models import find_head
from lightning_robust.schedules import CosineDecay
from lightning_robust.workflows._trial import Trial

SPLITS = ("train", "val", "test")


@dataclass
class Case:
    """`options` are what a user would have to say. `hidden` is test data with groups that the repair never sees."""

    model: nn.Module
    data: Any
    network: str
    options: dict[str, Any] = field(default_factory=dict)
    hidden: Any = None


@dataclass
class Lab:
    """Datasets are under `root`. Trained models and frozen features are kept in `folder`."""

    root: Path
    folder: Path

    def fit(self, name: str, make: Callable[[], RobustModule], data: Any, epochs: int) -> Any:
        options = {"max_epochs": epochs, "limit_val_batches": 0}
        return Trial(make, data, options, folder=self.folder / "models" / name).fit()

    def erm(self, name: str, network: Any, data: Any, epochs: int, rate: float = 3e-3, **options: Any) -> Any:
        return self.fit(name, partial(ERM, network, learning_rate=rate, scheduler=CosineDecay, **options), data, epochs)

    def frozen(self, source: sources.Source, size: int) -> sources.Source:
        return sources.FrozenFeatures(
            source, model="resnet18", input_size=size, preprocessing="resize", cache_dir=self.folder / "features"
        )

    def faces(self, **options: Any) -> sources.Source:
        return sources.UTKFace(self.root / "UTKFace", **options)

    def celeba(self) -> sources.Source:
        return sources.CelebA(self.root / "celeba", size=112)


def celeba(lab: Lab) -> Case:
    data = DemographicDataModule(lab.frozen(lab.celeba(), 112))
    return Case(lab.erm("celeba", "linear", data, 15), data, "ResNet-18, pretrained, frozen")


def celeba_fine_tune(lab: Lab) -> Case:
    """The same model as one network, so that it can be trained further."""
    head = celeba(lab).model
    options = {"input_size": 112, "preprocessing": "resize"}
    model = ERM("resnet18", pretrained=True, freeze_backbone=True, model_options=options)
    model.build({**head.facts.known(), "input_shape": (3, 112, 112)})
    find_head(model.model).load_state_dict(find_head(head.model).state_dict())
    model.to(memory_format=torch.channels_last)
    return Case(model, DemographicDataModule(lab.celeba()), "ResNet-18, pretrained, frozen", {"effort": "fine_tune"})


def utkface_age_by_race(lab: Lab) -> Case:
    data = DemographicDataModule(lab.faces(target="age >= 40", group="race"), val_fraction=0.2)
    options = {"pretrained": True, "model_options": {"input_size": 64, "preprocessing": "resize"}}
    return Case(lab.erm("utkface", "resnet18", data, 1, 1e-3, **options), data, "ResNet-18, fine-tuned")


class _Shortcut(DemographicDataModule):
    """Training keeps a twentieth of the older women and of the younger men."""

    def select_training(self, train: sources.Split) -> sources.Split:
        is_rare = train.groups != train.targets
        return train.select((~is_rare | (is_rare.cumsum(0) % 20 == 0)).nonzero()[:, 0])


def utkface_hidden_sex(lab: Lab) -> Case:
    data = _Shortcut(lab.frozen(lab.faces(target="age >= 40", group="gender"), 64), val_fraction=0.2)
    data.setup()
    splits = {name: replace(getattr(data, f"{name}_set"), groups=None) for name in SPLITS}
    loaders = {name: DataLoader(split, 64, shuffle=name == "train") for name, split in splits.items()}
    model = lab.erm("shortcut", "linear", loaders, 15)
    return Case(model, loaders, "ResNet-18, pretrained, frozen", hidden=data.test_dataloader())


def utkface_noise(lab: Lab) -> Case:
    data = DemographicDataModule(lab.faces(size=32))
    return Case(lab.erm("faces", "cnn", data, 3), data, "CNN, from scratch", {"corruptions": ["gaussian_noise"]})


def adult(lab: Lab) -> Case:
    data = DemographicDataModule(sources.Adult(lab.root / "adult", group="sex"), batch_size=256)
    return Case(lab.erm("adult", "mlp", data, 5), data, "MLP, from scratch")


def adult_private(lab: Lab) -> Case:
    data = DemographicDataModule(sources.Adult(lab.root / "adult", group="sex"), batch_size=1024)
    make = partial(DPSGD, "linear", target_epsilon=1.0, learning_rate=0.03, scheduler=CosineDecay)
    return Case(lab.fit("adult-private", make, data, 10), data, "linear, private at ε = 1")


def dutch(lab: Lab) -> Case:
    data = DemographicDataModule(sources.Dutch(lab.root / "dutch", group="sex"), batch_size=256)
    return Case(lab.erm("dutch", "mlp", data, 5), data, "MLP, from scratch")


def cifar100_lt(lab: Lab) -> Case:
    source = lab.frozen(sources.ImageFolder(lab.root / "cifar100"), 96)
    data = LongTailedDataModule(source, imbalance_ratio=100, batch_size=256, eval_batch_size=1000)
    return Case(lab.erm("cifar100", "linear", data, 15, 0.01), data, "ResNet-18, pretrained, frozen")


def fashion_mnist_lt(lab: Lab) -> Case:
    source = sources.FashionMNIST(lab.root)
    data = LongTailedDataModule(source, imbalance_ratio=100, max_per_class=5000, batch_size=128, augmentation=False)
    return Case(lab.erm("fashion-lt", "mlp", data, 10), data, "MLP, from scratch")


def fashion_mnist_contrast(lab: Lab) -> Case:
    data = SourceDataModule(sources.FashionMNIST(lab.root), batch_size=256, augmentation=False)
    return Case(lab.erm("fashion", "mlp", data, 3), data, "MLP, from scratch", {"corruptions": ["contrast"]})


def usps(lab: Lab) -> Case:
    """Nothing to fix: a plain nn.Module with plain loaders, on pixels as a flat vector."""
    data = SourceDataModule(sources.ImageFolder(lab.root / "usps"), eval_transform=torch.flatten, augmentation=False)
    model = lab.erm("usps", "mlp", data, 15).model
    data.setup()
    return Case(model, {name: DataLoader(getattr(data, f"{name}_set"), 64) for name in SPLITS}, "MLP, from scratch")


def office_amazon(lab: Lab) -> Case:
    """Nothing to fix: ten everyday objects, which the pretrained features tell apart."""
    source = lab.frozen(sources.ImageFolder(lab.root / "office_caltech10" / "amazon"), 128)
    data = SourceDataModule(source, val_fraction=0.3, test_fraction=0.3)
    return Case(lab.erm("office", "linear", data, 30, 0.01), data, "ResNet-18, pretrained, frozen")


CASES = {
    case.__name__: case
    for case in (
        celeba,
        celeba_fine_tune,
        utkface_age_by_race,
        utkface_hidden_sex,
        utkface_noise,
        adult,
        adult_private,
        dutch,
        cifar100_lt,
        fashion_mnist_lt,
        fashion_mnist_contrast,
        usps,
        office_amazon,
    )
}
