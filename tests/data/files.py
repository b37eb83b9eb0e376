"""Tiny datasets, in memory and in their publishers' layouts."""

import gzip
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from lightning_robust.data.sources import Source, SourceData, Split


class Counted(Source):
    """`counts[k]` samples of class k, each filled with its own row number over the total."""

    def __init__(self, counts, *, shape=(2,), groups=None, units=None, names=None, group_names=None):
        self.counts, self.shape, self.groups, self.units = counts, shape, groups, units
        self.names, self.group_names, self.loads = names, group_names, 0

    def load(self):
        self.loads += 1
        targets = torch.arange(len(self.counts)).repeat_interleave(torch.tensor(self.counts))
        values = torch.arange(len(targets)) / max(1, len(targets))
        inputs = values.view(-1, *[1] * len(self.shape)).expand(-1, *self.shape)
        return SourceData(
            train=Split(inputs, targets, self.groups, self.units),
            class_names=self.names or [f"c{k}" for k in range(len(self.counts))],
            group_names=self.group_names,
        )


def ready(datamodule):
    datamodule.prepare_data()
    datamodule.setup()
    return datamodule


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def save_image(path, image=(200, 100, 50), size=(8, 8), **options):
    """`image` is a PIL image, an array or one colour."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(image, tuple):
        image = Image.new("RGB", size, image)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def write_folder(root, counts, size=(8, 8)):
    for label, (name, count) in enumerate(counts.items()):
        for index in range(count):
            save_image(Path(root, name, f"{index}.png"), (80 * label, index, 0), size)


def write_mnist(folder, *, gzipped=False):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 40), ("t10k", 10)):
        arrays = {"images-idx3": noise(count, 28, 28, seed=count), "labels-idx1": np.arange(count, dtype=np.uint8) % 10}
        for kind, array in arrays.items():
            content = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
            name = f"{split}-{kind}-ubyte{'.gz' if gzipped else ''}"
            (folder / name).write_bytes(gzip.compress(content) if gzipped else content)


def write_cifar(root, classes):
    """Writes the archive into `root`, and its content into ``unpacked``."""
    name, label = ("cifar-10-batches-py", "label") if classes == 10 else ("cifar-100-python", "fine_label")
    batches = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if classes == 10 else ["train", "test"]
    folder = Path("unpacked", name)
    folder.mkdir(parents=True)
    for seed, batch in enumerate(batches):
        content = {"data": noise(classes, 3072, seed=seed), f"{label}s": list(range(classes))[::-1]}
        (folder / batch).write_bytes(pickle.dumps(content, protocol=2))
    meta = {f"{label}_names": [f"thing {k}" for k in range(classes)]}
    (folder / ("batches.meta" if classes == 10 else "meta")).write_bytes(pickle.dumps(meta, protocol=2))
    Path(root).mkdir(exist_ok=True)
    with tarfile.open(Path(root, f"cifar-{classes}-python.tar.gz"), "w:gz") as archive:
        archive.add(folder, name)
    return folder


def write_tiny_imagenet(root):
    folder = Path(root, "tiny-imagenet-200")
    for wnid in ("n02", "n01"):
        save_image(folder / f"train/{wnid}/images/{wnid}_0.JPEG", size=(64, 64))
        save_image(folder / f"train/{wnid}/images/{wnid}_1.JPEG", noise(64, 64))
        (folder / f"train/{wnid}/{wnid}_boxes.txt").write_text("")
    for index in range(2):
        save_image(folder / f"val/images/val_{index}.JPEG", size=(64, 64))
    (folder / "wnids.txt").write_text("n02\nn01\n")
    (folder / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t0\t9\t9\nval_1.JPEG\tn01\t0\t0\t9\t9\n")
    return folder
