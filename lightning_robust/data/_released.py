"""The released files of CIFAR-10-C, CIFAR-100-C and ImageNet-C, matched to the clean test samples."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from lightning_robust._labels import hard_labels
from lightning_robust.batch import Batch, unpack_batch
from lightning_robust.corruptions._suite import Suite
from lightning_robust.data._local_files import describe_bad_download, local_path
from lightning_robust.data.sources._images import find_images, read_image

_LAYOUTS = (
    "It must hold labels.npy and <corruption>.npy as CIFAR-10-C and CIFAR-100-C do, or "
    "<corruption>/<severity>/<class>/ with images as ImageNet-C does."
)


class ReleasedSuite(Suite):
    """Reads the images that `generated` would make from the files under `root`. Call `match` first."""

    is_released = True

    def __init__(self, root: str | Path, generated: Suite) -> None:
        if None in generated.levels:
            raise ValueError("The released files have no groups, so `group_severities` does not apply. Leave it out.")
        super().__init__(generated.corruptions, generated.levels, None, "auto", generated.seed)  # type: ignore[arg-type]
        self.root = local_path(root)
        self._files: list[str] = []
        self._labels: Tensor | None = None
        self._label_of_folder: dict[str, int] = {}

    def match(self, clean: Any) -> None:
        """Check the files, and find each sample of the dataset `clean` among them."""
        if not self.root.is_dir():
            raise FileNotFoundError(f"There is no folder {self.root}. {_LAYOUTS}")
        self._label_of_folder = {}
        if any(self.root.glob("*.npy")):
            self._match_arrays(len(clean))
        else:
            self._match_folders(clean)

    def origin(self, shape: Sequence[int]) -> str:
        return "released"

    def images(self, batch: Batch, positions: Tensor, name: str, level: int | None) -> Tensor:
        assert level is not None
        if self._labels is None and not self._files:
            raise ValueError(f"The files in {self.root} are not matched to the test set yet. Call `setup` first.")
        target = hard_labels(unpack_batch(batch[:2]).target)
        if not self._labels_agree(positions, target.cpu()):
            raise ValueError(
                f"The labels in {self.root} are not those of the test set. Wrap the benchmark's own clean test set, "
                "in its published order and without shuffling."
            )
        if self._files:
            paths = [self.root / name / str(level) / self._files[position] for position in positions.tolist()]
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                images = list(pool.map(lambda path: read_image(path, None, batch.inputs.shape[1]), paths))
        else:
            array = self._array(name)
            images = list(array[(level - 1) * (len(array) // 5) + positions.numpy()].transpose(0, 3, 1, 2))
        if wrong := next((image.shape for image in images if image.shape != batch.inputs.shape[1:]), None):
            raise ValueError(
                f"The images in {self.root} have shape {wrong} and the clean ones {tuple(batch.inputs.shape[1:])}. "
                "Released images are never resized, so load the clean test set at their size."
            )
        pixels = torch.from_numpy(np.stack(images)).to(batch.inputs.device)
        return (pixels / 255).to(batch.inputs.dtype) if batch.inputs.is_floating_point() else pixels

    def _labels_agree(self, positions: Tensor, target: Tensor) -> bool:
        if self._labels is not None:
            return torch.equal(self._labels[positions], target)
        # Files paired by name have no labels, but a shuffled loader shows as two labels for one class folder.
        folders = (self._files[position].rpartition("/")[0] for position in positions.tolist())
        pairs = zip(folders, target.tolist(), strict=True)
        return all(not folder or self._label_of_folder.setdefault(folder, label) == label for folder, label in pairs)

    def _match_arrays(self, count: int) -> None:
        for name in self.corruptions:
            array = self._array(name)
            if array.dtype != np.uint8 or array.ndim != 4 or len(array) != 5 * count:
                raise ValueError(
                    f"{self.root / name}.npy holds {array.dtype} of shape {array.shape}, not five severities of the "
                    f"{count:,} test images as uint8. Wrap the benchmark's whole clean test set."
                )
        labels = self._array("labels")
        if labels.shape not in ((count,), (5 * count,)):
            raise ValueError(f"{self.root / 'labels.npy'} has shape {labels.shape}, not ({5 * count},). Replace it.")
        self._labels = torch.from_numpy(labels[:count].astype(np.int64))

    def _match_folders(self, clean: Any) -> None:
        folders = [self.root / name / str(level) for name in self.corruptions for level in self.levels]
        if missing := next((folder for folder in folders if not folder.is_dir()), None):
            raise FileNotFoundError(f"There is no folder {missing}. Check {self.root}. {_LAYOUTS}")
        files = find_images(folders[0])
        by_stem = {PurePath(file).stem: file for file in files}
        stems = [PurePath(name).stem for name in _sample_names(clean)]
        if stems and len(by_stem) == len(files) and all(stem in by_stem for stem in stems):
            self._files, self._labels = [by_stem[stem] for stem in stems], None
            return
        if len(files) != len(clean):
            raise ValueError(
                f"{folders[0]} has {len(files):,} images and the test set {len(clean):,}, and their file names do "
                "not match. Wrap the benchmark's own clean test set."
            )
        # Without names, both must come class by class in sorted order, which `images` checks by the labels.
        files.sort(key=lambda file: PurePath(file).parts)
        labels = np.unique([PurePath(file).parts[0] for file in files], return_inverse=True)[1]
        self._files, self._labels = files, torch.from_numpy(labels).long()

    def _array(self, name: str) -> np.ndarray:
        path = self.root / f"{name}.npy"
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}. Check {self.root}. {_LAYOUTS}")
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            cause = describe_bad_download(path) or "is incomplete, or not a NumPy array"
            raise ValueError(f"{path} {cause}. Download it again.") from error


def _sample_names(dataset: Any) -> list[str]:
    if isinstance(dataset, Subset):
        whole = _sample_names(dataset.dataset)
        return [whole[row] for row in dataset.indices] if whole else []
    if callable(names := getattr(dataset, "sample_names", None)):
        return names()
    return [str(sample[0]) for sample in getattr(dataset, "imgs", ())]
