"""Images sorted into a folder per class."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_robust.data.sources._base import Source, SourceData
from lightning_robust.data.sources._images import (
    ImageFiles,
    channel_count,
    find_files,
    height_and_width,
    is_hidden,
    is_image,
    unlabelled_images,
    upright_size,
    warn_of_skipped,
)
from lightning_robust.data.sources._split import Split

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_LAYOUT = "Arrange the images as <root>/<class>/<image> or <root>/train/<class>/<image>."
_LARGEST_DEFAULT_SIDE = 224
_FILES_MEASURED = 32


class ImageFolder(Source):
    """``root/<class>/*``, or ``root/train/<class>/*`` with optional ``val`` and ``test`` folders beside it.

    Classes are the training folders, sorted by name.

    Args:
        root: The folder.
        size: The side of a square, or (height, width). By default, images of one size up to 224 pixels keep
            it; others become squares of their typical shorter side, at most 224.
        channels: 3 for RGB, 1 for grey.
        mirror_keeps_label: False for digits, text and the like, so that the standard augmentation does not flip.
    """

    def __init__(
        self,
        root: str | Path,
        *,
        size: int | Sequence[int] | None = None,
        channels: int = 3,
        mirror_keeps_label: bool = True,
    ) -> None:
        self.root, self.size, self.channels = Path(root).expanduser(), size, channel_count(channels)
        self.mirror_keeps_label = mirror_keeps_label
        self._size = None if size is None else height_and_width(size)

    def load(self) -> SourceData:
        folders = _split_folders(self.root)
        found = {split: _labelled_images(folder) for split, folder in folders.items()}
        class_names = _subfolders(folders["train"])
        _check_classes(folders["train"], class_names, found["train"])
        if self._size is None:
            self._size = _typical_size(folders["train"], found["train"])
        labels = {name: label for label, name in enumerate(class_names)}
        splits = {}
        for split, names in found.items():
            folder, classes = folders[split], [name.partition("/")[0] for name in names]
            if unknown := sorted(set(classes) - labels.keys()):
                raise ValueError(
                    f"{folder} has the classes {unknown[:12]}, which have no training samples in "
                    f"{folders['train']}. Add training images for them, or rename or remove these folders."
                )
            files = ImageFiles([f"{folder}/{name}" for name in names], size=self._size, channels=self.channels)
            prefix = "" if folder == self.root else f"{folder.name}/"
            targets = torch.tensor([labels[name] for name in classes])
            splits[split] = Split(files, targets, names=[prefix + name for name in names])
        return SourceData(
            train=splits["train"], val=splits.get("val"), test=splits.get("test"), class_names=class_names
        )

    def load_unlabelled(self, path: Path) -> Split:
        if self._size is None:
            self.load()
        assert self._size is not None
        return unlabelled_images(path, size=self._size, channels=self.channels)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._size is None else {"size": list(self._size)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.size is None and "size" in state:
            self._size = height_and_width(state["size"])


def _subfolders(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if not is_hidden(path.name) and path.is_dir())


def _split_folders(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        cause = "is not a folder" if root.exists() else "does not exist"
        raise FileNotFoundError(f"The image folder {root.absolute()} {cause}. Correct `root`.")
    names = _subfolders(root)
    splits = {_SPLITS[name.lower()]: root / name for name in names if name.lower() in _SPLITS}
    others = [name for name in names if root / name not in splits.values()]
    # "train" is also a vehicle, so a name alone does not make a split.
    if not splits or (others and not ("train" in splits and _subfolders(splits["train"]))):
        return {"train": root}
    if "train" not in splits:
        raise ValueError(
            f"{root} holds {', '.join(names)} but no train folder. Add one, or point `root` at one of them."
        )
    warn_of_skipped(root, others, "not the train, val or test folder")
    return splits


def _labelled_images(folder: Path) -> list[str]:
    found = find_files(folder)
    images = [name for name in found if is_image(name)]
    labelled = [name for name in images if "/" in name]
    if not labelled:
        cause = "has images but no class folders" if images else "holds no images"
        raise ValueError(f"{folder.absolute()} {cause}. {_LAYOUT}")
    warn_of_skipped(folder, [name for name in images if "/" not in name], "outside any class folder")
    warn_of_skipped(folder, [name for name in found if "/" in name and not is_image(name)])
    return labelled


def _check_classes(folder: Path, class_names: list[str], images: list[str]) -> None:
    if empty := sorted(set(class_names) - {name.partition("/")[0] for name in images}):
        raise ValueError(
            f"The classes {empty[:12]} have no training samples: their folders in {folder} hold no images. "
            "Add images or remove the folders."
        )


def _typical_size(folder: Path, images: list[str]) -> tuple[int, int]:
    sizes = [upright_size(folder / name) for name in images[:: max(1, len(images) // _FILES_MEASURED)]]
    if len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_DEFAULT_SIDE:
        return sizes[0]
    side = min(_LARGEST_DEFAULT_SIDE, statistics.median_low(min(size) for size in sizes))
    return side, side
