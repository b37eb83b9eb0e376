"""Tiny ImageNet, as Stanford's CS231n publishes it."""

import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import ClassVar

import torch

from lightning_robust.data._local_files import damaged, local_path
from lightning_robust.data.sources._base import Source, SourceData
from lightning_robust.data.sources._download import download_files, where_to_put
from lightning_robust.data.sources._images import ImageFiles, find_images, unlabelled_images
from lightning_robust.data.sources._lists import numbered_lines
from lightning_robust.data.sources._split import Split

_FOLDER = "tiny-imagenet-200"
_ARCHIVE = f"{_FOLDER}.zip"
_MAX_UNPACKED_BYTES = 4_000_000_000
_SIDE = 64


class TinyImageNet(Source):
    """200 ImageNet classes at 64×64 pixels, sorted by WordNet id. Its validation images are the test set.

    Args:
        root: The folder ``tiny-imagenet-200``, or the one above it, where the archive is downloaded and unpacked.
    """

    is_benchmark = True
    _url: ClassVar[str] = "http://cs231n.stanford.edu/"
    _checksum: ClassVar[str] = "90528d7ca1a48142e341f4ef8d21d0de"

    def __init__(self, root: str | Path = "data") -> None:
        self.root = local_path(root)

    def download(self) -> None:
        if not self._folder().is_dir():
            download_files("Tiny ImageNet", self._url, {_ARCHIVE: self._checksum}, self.root)
            _unpack(self.root / _ARCHIVE, self._folder())

    def load(self) -> SourceData:
        folder = self._folder()
        annotations = folder / "val" / "val_annotations.txt"
        for path in (folder / "wnids.txt", folder / "train", annotations):
            if not path.exists():
                remedy = where_to_put([_ARCHIVE], folder.parent, self._url)
                raise FileNotFoundError(f"{path} is missing. {remedy} Unpack it there.")
        class_names = sorted({line for _, line in numbered_lines(folder / "wnids.txt")})
        labels = {name: label for label, name in enumerate(class_names)}
        train = {f"train/{name}": labels.get(name.partition("/")[0], -1) for name in find_images(folder / "train")}
        if stray := [name for name, label in train.items() if label < 0]:
            raise ValueError(
                f"{folder / stray[0]} is in no class of wnids.txt. Remove it, or unpack the archive again."
            )
        test = {}
        for number, line in numbered_lines(annotations):
            name, wnid, *_ = (*line.split(), "")
            if wnid not in labels:
                raise ValueError(
                    f"{annotations}, line {number}: expected a file and a class of wnids.txt, found {line[:100]!r}."
                )
            test[f"val/images/{name}"] = labels[wnid]
        return SourceData(train=_split(folder, train), test=_split(folder, test), class_names=class_names)

    def load_unlabelled(self, path: Path) -> Split:
        return unlabelled_images(path, size=_SIDE)

    def _folder(self) -> Path:
        return self.root if (self.root / "wnids.txt").is_file() else self.root / _FOLDER


def _split(folder: Path, labels: dict[str, int]) -> Split:
    files = ImageFiles([f"{folder}/{name}" for name in labels], size=_SIDE)
    files.check_present()
    return Split(files, torch.tensor(list(labels.values())), names=list(labels))


def _unpack(path: Path, folder: Path) -> None:
    """`folder` appears only when it is whole."""
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as draft:
            members = [member for member in archive.infolist() if member.filename.startswith(f"{_FOLDER}/")]
            if not members or sum(member.file_size for member in members) > _MAX_UNPACKED_BYTES:
                raise damaged(path, "is not the Tiny ImageNet archive")
            archive.extractall(draft, members)
            Path(draft, _FOLDER).rename(folder)
    except (zipfile.BadZipFile, EOFError, zlib.error):
        raise damaged(path) from None
