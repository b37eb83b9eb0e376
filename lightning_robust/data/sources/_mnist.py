"""MNIST and Fashion-MNIST, from their IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from lightning_robust.data._local_files import damaged, local_path
from lightning_robust.data.sources._base import Source, SourceData
from lightning_robust.data.sources._download import download_files, where_to_put
from lightning_robust.data.sources._images import unlabelled_images
from lightning_robust.data.sources._split import Split

_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_MAX_BYTES = 2_000_000_000


class _IdxSource(Source):
    is_benchmark = True
    _name: ClassVar[str]
    _url: ClassVar[str]
    _checksums: ClassVar[tuple[str, ...]]
    _class_names: ClassVar[tuple[str, ...]]

    def __init__(self, root: str | Path = "data") -> None:
        self.root = local_path(root)

    def download(self) -> None:
        folder, missing = self._locate()
        checksums = dict(zip(_FILES, self._checksums, strict=True))
        download_files(self._name, self._url, {f"{name}.gz": checksums[name] for name in missing}, folder)

    def load(self) -> SourceData:
        folder, missing = self._locate()
        if missing:
            remedy = where_to_put([f"{name}.gz" for name in missing], folder, self._url)
            raise FileNotFoundError(f"Files of {self._name} are missing. {remedy}")
        paths = [_spellings(folder, name)[0] for name in _FILES]
        return SourceData(train=_read_pair(*paths[:2]), test=_read_pair(*paths[2:]), class_names=[*self._class_names])

    def load_unlabelled(self, path: Path) -> Split:
        """Images of light figures on a dark ground, scaled to 28×28."""
        return unlabelled_images(path, size=28, channels=1)

    def _locate(self) -> tuple[Path, list[str]]:
        """The folder that lacks the fewest files, and those it lacks."""
        folders = (self.root / self._name / "raw", self.root / self._name, self.root / "raw", self.root)
        lacking = {folder: [name for name in _FILES if not _spellings(folder, name)] for folder in folders}
        return min(lacking.items(), key=lambda item: len(item[1]))


class MNIST(_IdxSource):
    """70,000 handwritten digits of 28×28 grey pixels (LeCun, Cortes and Burges).

    Args:
        root: Holds the four IDX files, gzipped or not, directly or in ``MNIST/raw``, where they are downloaded.
    """

    mirror_keeps_label = False
    _name = "MNIST"
    _url = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    _checksums = (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    )
    _class_names = tuple("0123456789")


class FashionMNIST(_IdxSource):
    """70,000 articles of clothing of 28×28 grey pixels (Xiao, Rasul and Vollgraf).

    Args:
        root: Holds the four IDX files, gzipped or not, directly or in ``FashionMNIST/raw``, where they are downloaded.
    """

    _name = "FashionMNIST"
    _url = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    _checksums = (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    )
    _class_names = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )


def _spellings(folder: Path, name: str) -> list[Path]:
    # Some unpacking programs write train-images.idx3-ubyte.
    candidates = (name, name.replace("-idx", ".idx"), f"{name}.gz")
    return [folder / candidate for candidate in candidates if (folder / candidate).is_file()]


def _read_pair(images_path: Path, labels_path: Path) -> Split:
    images, labels = _read_idx(images_path, axes=3), _read_idx(labels_path, axes=1)
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} has {len(images):,} images, but {labels_path} has {len(labels):,} labels. "
            "Delete both and get them again."
        )
    return Split(images.unsqueeze(1), labels)


def _read_idx(path: Path, *, axes: int) -> Tensor:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"  # Browsers unpack a file and keep its name.
    try:
        with gzip.open(path) if is_gzipped else path.open("rb") as stream:
            if stream.read(4) != bytes([0, 0, 8, axes]):
                raise ValueError("it is not an IDX file of this kind")
            shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
            if not 0 < (size := math.prod(shape)) <= _MAX_BYTES:
                raise ValueError(f"it claims {size:,} bytes, and the limit is {_MAX_BYTES:,}")
            content = bytearray(stream.read(size + 1))
        if len(content) != size:
            raise ValueError("it is truncated" if len(content) < size else "it is longer than its header says")
    except (ValueError, EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise damaged(path, f"cannot be read: {error}") from None
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)
