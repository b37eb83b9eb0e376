"""Corruptions against imagecorruptions-imaug, SAM's and FairSAM's steps against ERM's, and the memory of 19 × 5."""

import gc
import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import Figure, call_seconds, peak_megabytes, step_seconds
from lightning_robust import ERM, SAM, FairSAM
from lightning_robust.corruptions import CORRUPTIONS, corrupt
from lightning_robust.data import CorruptedDataModule

SHAPE = (3, 32, 32)


def run(device: torch.device) -> Iterator[Figure]:
    yield from against_the_fork(device, side=32, batch_size=128, peer_images=16)
    yield from against_the_fork(device, side=224, batch_size=8, peer_images=1, each_at_least=1)
    yield from steps(device)
    yield from memory(device)


def against_the_fork(
    device: torch.device, *, side: int, batch_size: int, peer_images: int, each_at_least: float | None = None
) -> Iterator[Figure]:
    """Time per uint8 image at severity 3 of ImageNet-C's table, the only one that the fork has."""
    import cv2
    import imagecorruptions

    cv2.setNumThreads(torch.get_num_threads())
    photo = np.array(Image.fromarray(load_sample_images().images[0]).resize((side, side)))
    images = torch.from_numpy(photo).permute(2, 0, 1).repeat(batch_size, 1, 1, 1).to(device)
    speedups = {}
    for name in CORRUPTIONS:
        calls = {
            "ours": partial(corrupt, images, name, 3, preset="imagenet", seed=0),
            "fork": lambda name=name: [imagecorruptions.corrupt(photo, 3, name) for _ in range(peer_images)],
        }
        seconds = call_seconds(calls, device, rounds=3)
        speedups[name] = (seconds["fork"] / peer_images) / (seconds["ours"] / batch_size)
    mean, slowest = statistics.geometric_mean(speedups.values()), min(speedups, key=speedups.get)
    yield Figure(f"Corruptions at {side} px, speed-up over the fork (geometric mean)", mean, at_least=5)
    yield Figure(f"Corruptions at {side} px, smallest speed-up ({slowest})", speedups[slowest], at_least=each_at_least)


def steps(device: torch.device) -> Iterator[Figure]:
    for network, batch_size in (("cnn", 128), ("resnet32", 32)):
        loader = DataLoader(random_images(8 * batch_size), batch_size)
        methods = {method.__name__: partial(method, network) for method in (ERM, SAM, FairSAM)}
        seconds = step_seconds(methods, loader, device, steps=4, rounds=3)
        for name in ("SAM", "FairSAM"):
            yield Figure(f"{name} step over an ERM step, {network}", seconds[name] / seconds["ERM"], at_most=2.1)
        methods |= {name: partial(methods[name], perturb_every=5) for name in ("SAM", "FairSAM")}
        seconds = step_seconds(methods, loader, device, steps=10, rounds=3, cycle=5)
        for name in ("SAM", "FairSAM"):
            ratio = seconds[name] / seconds["ERM"]
            yield Figure(f"{name} perturbing every fifth step, over ERM, {network}", ratio, at_most=1.25)


def memory(device: torch.device) -> Iterator[Figure]:
    watch = TensorWatch()
    evaluate_all(device, 3 * 64, watch)
    copies = (watch.held[-1] - watch.held[0]) / (2 * 64 * 4 * np.prod(SHAPE))
    yield Figure("Tensors kept while scoring 19 × 5 corruptions, in copies of the test set", copies, at_most=0.1)
    yield Figure("Peak memory of 19 × 5 corruptions, batches of 64", peak_megabytes(evaluate_all, device, 128), "MB")


class TensorWatch(Callback):
    """The bytes of all live tensors after each test batch."""

    def __init__(self) -> None:
        self.held: list[int] = []

    def on_test_batch_end(self, *_: object) -> None:
        gc.collect()
        storages = [value.untyped_storage() for value in gc.get_objects() if type(value) is torch.Tensor]
        self.held.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))


def evaluate_all(device: torch.device, size: int, *callbacks: Callback) -> None:
    data = CorruptedDataModule(LightningDataModule.from_datasets(None, None, random_images(size), batch_size=64), "all")
    quiet = {"logger": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator=device.type, devices=1, callbacks=[data.evaluation, *callbacks], **quiet)
    trainer.test(ERM("linear", num_classes=2), data, verbose=False)


def random_images(size: int) -> TensorDataset:
    return TensorDataset(torch.rand(size, *SHAPE), torch.randint(2, (size,)), torch.randint(2, (size,)))
