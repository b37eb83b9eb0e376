"""Readers of datasets as people download them."""

from lightning_robust.data.sources._adult import Adult
from lightning_robust.data.sources._base import Source, SourceData
from lightning_robust.data.sources._celeba import CelebA
from lightning_robust.data.sources._chexpert import CheXpert
from lightning_robust.data.sources._cifar import CIFAR10, CIFAR100
from lightning_robust.data.sources._digits import Digits
from lightning_robust.data.sources._dutch import Dutch
from lightning_robust.data.sources._fairface import FairFace
from lightning_robust.data.sources._features import FrozenFeatures
from lightning_robust.data.sources._folder import ImageFolder
from lightning_robust.data.sources._images import ImageFiles
from lightning_robust.data.sources._lfw import LFW
from lightning_robust.data.sources._lists import ImageList, ImageNetLT, INaturalist2018
from lightning_robust.data.sources._mnist import MNIST, FashionMNIST
from lightning_robust.data.sources._preferences import Preferences
from lightning_robust.data.sources._split import Split
from lightning_robust.data.sources._table import Table
from lightning_robust.data.sources._tiny_imagenet import TinyImageNet
from lightning_robust.data.sources._utkface import UTKFace

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "LFW",
    "MNIST",
    "Adult",
    "CelebA",
    "CheXpert",
    "Digits",
    "Dutch",
    "FairFace",
    "FashionMNIST",
    "FrozenFeatures",
    "INaturalist2018",
    "ImageFiles",
    "ImageFolder",
    "ImageList",
    "ImageNetLT",
    "Preferences",
    "Source",
    "SourceData",
    "Split",
    "Table",
    "TinyImageNet",
    "UTKFace",
]
