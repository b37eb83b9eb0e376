"""Images named in text files, one ``path label`` to a line."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import torch

from lightning_robust.data._local_files import describe_bad_download, local_path
from lightning_robust.data.sources._base import Source, SourceData
from lightning_robust.data.sources._images import (
    ImageFiles,
    channel_count,
    height_and_width,
    unlabelled_images,
)
from lightning_robust.data.sources._split import Split
from lightning_robust.data.tables._text import opened

MAX_LIST_BYTES = 2_000_000_000
MAX_CLASSES = 1_000_000


class ImageList(Source):
    """Text files whose lines read ``relative/path.jpg 7``, with classes numbered from 0.

    Classes take the names of the training images' folders if each has its own, else their numbers.

    Args:
        root: The folder that the images' and the lists' paths start from.
        train: The list of training images.
        val: The list of validation images, if there is one.
        test: The list of test images, if there is one.
        size: The side of a square, or (height, width).
        channels: 3 for RGB, 1 for grey.
    """

    _where_from: ClassVar[str] = "Correct `root` or the list's path."

    def __init__(
        self,
        root: str | Path,
        *,
        train: str | Path = "train.txt",
        val: str | Path | None = None,
        test: str | Path | None = None,
        size: int | Sequence[int] = 224,
        channels: int = 3,
    ) -> None:
        self.root, self.train, self.val, self.test = local_path(root), train, val, test
        self.size, self.channels = height_and_width(size), channel_count(channels)

    def load(self) -> SourceData:
        train = self._read(self.train, MAX_CLASSES)
        class_names = _class_names(train)
        val, test = (None if name is None else self._read(name, len(class_names)) for name in (self.val, self.test))
        for name, split, others in ((self.val, val, [train]), (self.test, test, [train, val])):
            listed = set(split.names or ()) if split else set()
            if shared := [path for other in others if other for path in other.names or () if path in listed]:
                warnings.warn(
                    f"{len(shared):,} images in {name} are in another list too, such as {shared[0]!r}. "
                    "Scores on them are not held out.",
                    stacklevel=2,
                )
        return SourceData(train=train, val=val, test=test, class_names=class_names)

    def load_unlabelled(self, path: Path) -> Split:
        return unlabelled_images(path, size=self.size, channels=self.channels)

    def _read(self, name: str | Path, num_classes: int) -> Split:
        path = self.root / local_path(name)
        if not path.is_file():
            raise FileNotFoundError(f"The list {path.absolute()} is missing. {self._where_from}")
        names, labels = [], []
        for number, line in numbered_lines(path):
            fields = line.rsplit(None, 1)
            if len(fields) != 2 or not (fields[1].isdecimal() and len(fields[1]) < 20):
                raise ValueError(f"{path}, line {number}: expected a path and a class number, found {line[:100]!r}.")
            if (label := int(fields[1])) >= num_classes:
                limit = "the limit" if num_classes == MAX_CLASSES else "the last class of the training list"
                raise ValueError(f"{path}, line {number}: the class {label} is above {num_classes - 1}, {limit}.")
            names.append(fields[0].replace("\\", "/"))
            labels.append(label)
        files = ImageFiles(self._paths(names), size=self.size, channels=self.channels)
        files.check_present()
        return Split(files, torch.tensor(labels), names=names)

    def _paths(self, names: list[str]) -> list[str]:
        return [name if name.startswith("/") or name[1:3] == ":/" else f"{self.root}/{name}" for name in names]


class ImageNetLT(ImageList):
    """The long-tailed subset of ImageNet (Liu et al.), which is used as it is.

    Args:
        root: Holds ImageNet's ``train`` and ``val`` folders, and ``ImageNet_LT_{train,val,test}.txt``.
        size: The side of a square, or (height, width).
    """

    is_benchmark = True
    _where_from = (
        "Put ImageNet_LT_train.txt, ImageNet_LT_val.txt and ImageNet_LT_test.txt, from the authors of Large-Scale "
        "Long-Tailed Recognition in an Open World, beside the train and val folders from image-net.org."
    )

    def __init__(self, root: str | Path, *, size: int | Sequence[int] = 224) -> None:
        train, val, test = (f"ImageNet_LT_{split}.txt" for split in ("train", "val", "test"))
        super().__init__(root, train=train, val=val, test=test, size=size)

    def _paths(self, names: list[str]) -> list[str]:
        # The test list expects class folders, but ImageNet's validation archive unpacks without them.
        if names[0].startswith("val/") and (self.root / "val" / Path(names[0]).name).is_file():
            names = [f"val/{name.rpartition('/')[2]}" for name in names]
        return super()._paths(names)


class INaturalist2018(ImageList):
    """The 8,142 species of iNaturalist 2018 (Van Horn et al.). Its validation list is the test set.

    Args:
        root: Holds the ``train_val2018`` folder, and ``iNaturalist18_{train,val}.txt``.
        size: The side of a square, or (height, width).
    """

    is_benchmark = True
    _where_from = (
        "Put iNaturalist18_train.txt and iNaturalist18_val.txt, whose lines read `train_val2018/... 7`, beside "
        "the train_val2018 folder from github.com/visipedia/inat_comp."
    )

    def __init__(self, root: str | Path, *, size: int | Sequence[int] = 224) -> None:
        super().__init__(root, train="iNaturalist18_train.txt", test="iNaturalist18_val.txt", size=size)


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The stripped lines of a text file that are not blank; there is at least one."""
    if path.stat().st_size > MAX_LIST_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_LIST_BYTES:,} bytes for a list.")
    if cause := describe_bad_download(path):
        raise ValueError(f"{path} {cause}. Get it again.")
    with opened(path) as file:
        for number, text in enumerate(file, 1):
            if line := text.lstrip("\ufeff").strip():
                yield number, line


def _class_names(train: Split) -> list[str]:
    count = int(train.targets.max()) + 1
    folders = (name.rpartition("/")[0].rpartition("/")[2] for name in train.names or ())
    pairs = sorted(set(zip(train.targets.tolist(), folders, strict=True)))
    names = [folder for _, folder in pairs]
    is_one_to_one = [label for label, _ in pairs] == list(range(count)) and len(set(names)) == count and all(names)
    return names if is_one_to_one else [str(label) for label in range(count)]
