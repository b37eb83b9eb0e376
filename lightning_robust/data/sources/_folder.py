"""Images sorted into a folder per class."""

import re
import statistics
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from lightning_robust._checks import one_of
from lightning_robust._files import valid_text
from lightning_robust.data._local_files import local_path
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
from lightning_robust.data.tables._sheet import listing, natural_order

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

    Classes are the training folders, in the order that `class_order` gives.

    The validation folder may also be called ``valid`` or ``validation``. Held-out folders may lack some classes. Hidden
    files are ignored, and any other file that is skipped causes a warning. `ImageFiles` lists the formats.

    Args:
        root: The folder.
        size: The side of a square, or (height, width). By default, images of one size up to 224 pixels keep
            it; others become squares of their typical shorter side, at most 224.
        channels: 3 for RGB, 1 for grey.
        mirror_keeps_label: False for digits, text and the like, so that the standard augmentation does not flip.
        class_order: ``text`` sorts names as torchvision does, with ``10`` before ``2``; ``numeric`` sorts the
            numbers in them by size. By default as text, with a warning if the folders are numbered and the two
            differ. A checkpoint keeps the order that it was trained with.
    """

    def __init__(
        self,
        root: str | Path,
        *,
        size: int | Sequence[int] | None = None,
        channels: int = 3,
        mirror_keeps_label: bool = True,
        class_order: Literal["text", "numeric"] | None = None,
    ) -> None:
        self.root, self.size, self.channels = local_path(root), size, channel_count(channels)
        self.mirror_keeps_label = mirror_keeps_label
        self._size = None if size is None else height_and_width(size)
        self.class_order = None if class_order is None else one_of("class_order", class_order, ("text", "numeric"))
        self._order = self.class_order

    def load(self) -> SourceData:
        folders = _split_folders(self.root)
        found = {split: _labelled_images(folder) for split, folder in folders.items()}
        class_names = _ordered_classes(folders["train"], self._order)
        _check_classes(folders["train"], class_names, found["train"])
        if self._size is None:
            self._size = _typical_size(folders["train"], found["train"])
        labels = {name: label for label, name in enumerate(class_names)}
        splits: dict[str, Any] = {}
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
            splits[split] = Split(files, targets, names=[valid_text(prefix + name) for name in names])
        return SourceData(**splits, class_names=list(map(valid_text, class_names)))

    def load_unlabelled(self, path: Path) -> Split:
        if self._size is None:
            self.load()
        assert self._size is not None
        return unlabelled_images(path, size=self._size, channels=self.channels)

    def state_dict(self) -> dict[str, Any]:
        if self._size is None:
            return {}
        return {"size": list(self._size)} | ({"class_order": "numeric"} if self._order == "numeric" else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.size is None and "size" in state:
            self._size = height_and_width(state["size"])
        if state:
            self._order = state.get("class_order", "text")


def _ordered_classes(folder: Path, order: str | None) -> list[str]:
    as_text = _subfolders(folder)
    by_number = sorted(as_text, key=natural_order)
    if order is None and as_text != by_number and all(re.search(r"\d", name) for name in as_text):
        label, name = next((label, name) for label, name in enumerate(as_text) if name != by_number[label])
        warnings.warn(
            f"The class folders in {folder} are numbered but sorted as text, so label {label} is {name!r} and not "
            f"{by_number[label]!r}. A model that was trained in the order of the numbers would be scored against the "
            "wrong labels. Set `class_order` to 'numeric' for that order, or to 'text' to keep this one.",
            stacklevel=3,
        )
    return by_number if order == "numeric" else as_text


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
    below = [set(_subfolders(folder / name)) for name in class_names[:10]]
    if len(below) > 1 and len(shared := set.intersection(*below)) > 1:
        warnings.warn(
            f"The classes of {folder} are {listing(class_names, 5)}, and each has the folders "
            f"{listing(sorted(shared), 5)}. If those are the classes, point `root` one level down, or name the upper "
            "folders train, val and test.",
            stacklevel=3,
        )


def _typical_size(folder: Path, images: list[str]) -> tuple[int, int]:
    sizes = [upright_size(folder / name) for name in images[:: max(1, len(images) // _FILES_MEASURED)]]
    if len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_DEFAULT_SIDE:
        return sizes[0]
    side = min(_LARGEST_DEFAULT_SIDE, statistics.median_low(min(size) for size in sizes))
    return side, side
