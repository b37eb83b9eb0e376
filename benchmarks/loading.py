"""An epoch of data loading, against torchvision's datasets with the same augmentation."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.harness import Figure, call_seconds
from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import ImageFolder

IMAGES, BATCH_SIZE = 2048, 128


def run(device: torch.device) -> Iterator[Figure]:
    cpu = torch.device("cpu")
    augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    with tempfile.TemporaryDirectory() as root:
        for index, pixels in enumerate(torch.randint(256, (IMAGES, 32, 32, 3), dtype=torch.uint8).numpy()):
            Path(root, str(index % 8)).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(Path(root, str(index % 8), f"{index}.jpg"))

        def new_loader() -> DataLoader:
            data = SourceDataModule(ImageFolder(root), batch_size=BATCH_SIZE, val_fraction=0, test_fraction=0)
            data.setup()
            return data.train_dataloader()

        ours = new_loader()
        theirs = DataLoader(datasets.ImageFolder(root, transforms.Compose(augment)), BATCH_SIZE, shuffle=True)
        calls = {"first": lambda: list(new_loader()), "later": lambda: list(ours), "torchvision": lambda: list(theirs)}
        seconds = call_seconds(calls, cpu, rounds=3)
    for epoch, name in (("first", "first epoch with set-up"), ("later", "later epochs")):
        speed_up = seconds["torchvision"] / seconds[epoch]
        yield Figure(f"Augmented folder of 32 px images, {name}: speed over torchvision", speed_up)
    yield Figure("Augmented 32 px images from memory, one thread", IMAGES / seconds["later"], "images/s")
