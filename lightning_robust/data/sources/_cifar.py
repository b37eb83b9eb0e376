"""CIFAR-10 and CIFAR-100, from the publisher's Python version."""

import io
import pickle
import tarfile
import zlib
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from lightning_robust.data._local_files import damaged, local_path
from lightning_robust.data.sources._base import Source, SourceData
from lightning_robust.data.sources._download import download_files, where_to_put
from lightning_robust.data.sources._images import unlabelled_images
from lightning_robust.data.sources._split import Split

_MAX_FILE_BYTES = 1_000_000_000


class _CifarSource(Source):
    is_benchmark = True
    _url: ClassVar[str] = "https://www.cs.toronto.edu/~kriz/"
    _archive: ClassVar[str]
    _checksum: ClassVar[str]
    _folder: ClassVar[str]
    # The training batches, then the test batch, then the class names.
    _files: ClassVar[tuple[str, ...]]
    _label: ClassVar[str]

    def __init__(self, root: str | Path = "data") -> None:
        self.root = local_path(root)

    def download(self) -> None:
        if self._unpacked() is None:
            download_files(type(self).__name__, self._url, {self._archive: self._checksum}, self.root)

    def load(self) -> SourceData:
        folder = self._unpacked()
        origin = folder or self.root / self._archive
        contents = self._read_archive(origin) if folder is None else {n: _read_file(folder / n) for n in self._files}
        *train, test, meta = (_unpickle(origin / name, contents.pop(name)) for name in self._files)
        try:
            names = [_as_text(name) for name in meta[f"{self._label}_names"]]
            return SourceData(train=self._split(train), test=self._split([test]), class_names=names)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{origin} does not hold {type(self).__name__} ({error!r}). Get it again.") from None

    def load_unlabelled(self, path: Path) -> Split:
        return unlabelled_images(path, size=32)

    def _unpacked(self) -> Path | None:
        folders = (self.root / self._folder, self.root)
        return next((folder for folder in folders if all((folder / name).is_file() for name in self._files)), None)

    def _read_archive(self, path: Path) -> dict[str, bytes]:
        if not path.is_file():
            raise FileNotFoundError(
                f"Files of {type(self).__name__} are missing. {where_to_put([self._archive], self.root, self._url)} "
                "For a copy made of image files, use ImageFolder."
            )
        contents = {}
        try:
            with tarfile.open(path) as archive:
                for member in archive:
                    _check_size(path / member.name, member.size)
                    name = member.name.rpartition("/")[2]
                    if name in self._files and member.isfile() and (file := archive.extractfile(member)):
                        contents[name] = file.read()
        except (tarfile.TarError, EOFError, OSError, zlib.error):
            raise damaged(path) from None
        if missing := [name for name in self._files if name not in contents]:
            raise damaged(path, f"lacks {', '.join(missing)}")
        return contents

    def _split(self, batches: list[dict[str, Any]]) -> Split:
        pixels = np.concatenate([batch["data"] for batch in batches], dtype=np.uint8).reshape(-1, 3, 32, 32)
        labels = np.concatenate([batch[f"{self._label}s"] for batch in batches])
        return Split(torch.from_numpy(pixels), torch.from_numpy(labels))


class CIFAR10(_CifarSource):
    """60,000 colour images of 32×32 pixels in 10 classes (Krizhevsky).

    Args:
        root: Holds ``cifar-10-python.tar.gz``, which is downloaded there, or the folder it unpacks to.
    """

    _archive = "cifar-10-python.tar.gz"
    _checksum = "c58f30108f718f92721af3b95e74349a"
    _folder = "cifar-10-batches-py"
    _files = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta")
    _label = "label"


class CIFAR100(_CifarSource):
    """60,000 colour images of 32×32 pixels in 100 classes (Krizhevsky).

    Args:
        root: Holds ``cifar-100-python.tar.gz``, which is downloaded there, or the folder it unpacks to.
    """

    _archive = "cifar-100-python.tar.gz"
    _checksum = "eb9058c3a382ffc7106e4002c42a8d85"
    _folder = "cifar-100-python"
    _files = ("train", "test", "meta")
    _label = "fine_label"


class _ArrayUnpickler(pickle.Unpickler):
    """The publisher's format is pickle. This reader builds arrays and plain values, and nothing else."""

    _ALLOWED: ClassVar = {
        ("_codecs", "encode"),
        ("numpy", "dtype"),
        ("numpy", "ndarray"),
        ("numpy.core.multiarray", "_reconstruct"),
        ("numpy._core.multiarray", "_reconstruct"),
        ("numpy._core.numeric", "_frombuffer"),
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not data")
        return super().find_class(module, name)


def _unpickle(path: Path, content: bytes) -> dict[str, Any]:
    try:
        values = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        return {_as_text(key): value for key, value in values.items()}
    except (pickle.UnpicklingError, EOFError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise damaged(path, f"cannot be read: {error}") from None


def _read_file(path: Path) -> bytes:
    _check_size(path, path.stat().st_size)
    return path.read_bytes()


def _check_size(path: Path, size: int) -> None:
    if size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, above the limit of {_MAX_FILE_BYTES:,}. It is no part of CIFAR.")


def _as_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
