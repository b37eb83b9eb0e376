"""The cost of a PMH step, and the memory of an estimate on large images."""

import math
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import Figure, peak_megabytes, step_seconds
from lightning_robust import ERM, PMH
from lightning_robust.nuisance import (
    DomainEstimator,
    EigengapWarning,
    LightingShift,
    LowRankCovariance,
    PairEstimator,
    signal_control,
)

NETWORKS = {"mlp": ((1, 28, 28), 128, 30), "cnn": ((1, 28, 28), 128, 8), "resnet32": ((3, 32, 32), 32, 3)}
CLASSES, IMAGE = 1000, (3, 224, 224)


def run(device: torch.device) -> Iterator[Figure]:
    for name, (shape, batch_size, steps) in NETWORKS.items():
        size = batch_size * (steps + 1)
        loader = DataLoader(TensorDataset(torch.rand(size, *shape), torch.arange(size) % 10), batch_size)
        modules = {
            "ERM": partial(ERM, name),
            # Without a warm-up, so that every step pays for the penalty.
            "PMH": partial(PMH, name, covariance=LightingShift().covariance(shape), warmup=0.0, ramp=0.0),
        }
        seconds = step_seconds(modules, loader, device, steps=steps)
        yield Figure(f"PMH step ÷ ERM step, {name}", seconds["PMH"] / seconds["ERM"], at_most=2.2)
    for count in (384, 1152):
        peak = peak_megabytes(estimate, device, count)
        yield Figure(f"Estimating rank 64 on {count:,} images of 3×224×224", peak, "MB", at_most=2000)
    yield from class_mean_figures(device)


def class_mean_figures(device: torch.device) -> Iterator[Figure]:
    megabytes = CLASSES * math.prod(IMAGE) * 4 / 1e6
    for name, work, domains in (("DomainEstimator", compare_domains, 2), ("signal_control", separate_classes, 1)):
        ratio = peak_megabytes(work, device) / (domains * megabytes)
        yield Figure(f"{name}'s memory ÷ its class means, {CLASSES:,} classes of 3×224×224", ratio, at_most=2)


def one_image_per_class(device: torch.device) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return ((torch.rand(len(labels), *IMAGE, device=device), labels) for labels in torch.arange(CLASSES).split(20))


def compare_domains(device: torch.device) -> None:
    DomainEstimator(rank=8).estimate(one_image_per_class(device), one_image_per_class(device))


def separate_classes(device: torch.device) -> None:
    signal_control(LowRankCovariance(torch.randn(math.prod(IMAGE), 8)), one_image_per_class(device))


def estimate(device: torch.device, count: int) -> None:
    # White noise has full rank, so nothing can be dropped for free.
    pairs = (torch.rand(2, 64, 3, 224, 224, device=device).unbind() for _ in range(count // 64))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EigengapWarning)
        PairEstimator(rank=64).estimate(pairs)
