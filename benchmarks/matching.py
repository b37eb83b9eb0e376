"""The cost of a PMH step, and the memory of an estimate on large images."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import Figure, peak_megabytes, step_seconds
from lightning_robust import ERM, PMH
from lightning_robust.nuisance import EigengapWarning, LightingShift, PairEstimator

NETWORKS = {"mlp": ((1, 28, 28), 128, 30), "cnn": ((1, 28, 28), 128, 8), "resnet32": ((3, 32, 32), 32, 3)}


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


def estimate(device: torch.device, count: int) -> None:
    # White noise has full rank, so nothing can be dropped for free.
    pairs = (torch.rand(2, 64, 3, 224, 224, device=device).unbind() for _ in range(count // 64))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EigengapWarning)
        PairEstimator(rank=64).estimate(pairs)
