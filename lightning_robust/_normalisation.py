"""Going between pixels and the normalised images that a loader serves and its model expects."""

from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from lightning_robust._checks import number
from lightning_robust._precision import at_least_fp32


class Normalisation:
    """``(pixels − mean) / std``, with one value of each or one per channel."""

    def __init__(self, mean: float | Sequence[float] | None, std: float | Sequence[float] | None) -> None:
        if mean is None or std is None:
            raise ValueError("Only one of `mean` and `std` is given. Give both, as in the loader's Normalize.")
        self.mean = [number("mean", value) for value in _listed(mean)]
        self.std = [number("std", value, above=0) for value in _listed(std)]

    def __call__(self, pixels: Tensor) -> Tensor:
        mean, std = self._like(pixels)
        return (pixels - mean) / std

    def undo(self, images: Tensor) -> Tensor:
        """The pixels behind normalised `images`. Refuses images that these values cannot have made."""
        channels = {len(self.mean), len(self.std)} - {1}
        if images.ndim != 4 or not images.is_floating_point() or channels - {images.shape[1]}:
            raise ValueError(
                f"`mean` has {len(self.mean)} values and `std` {len(self.std)}, but a sample is {images.dtype} of "
                f"shape {tuple(images.shape[1:])}. They are for float images, (channels, height, width): give one "
                "value, or one per channel."
            )
        slack = max(1e-3, 2 * torch.finfo(images.dtype).eps)
        mean, std = self._like(images := at_least_fp32(images))
        pixels = images * std + mean
        low, high = (float(end) for end in pixels.aminmax())
        if low < -slack or high > 1 + slack:
            raise ValueError(
                f"Undoing `mean` and `std` gives values from {low:.3g} to {high:.3g}, which are not pixels in [0, 1]. "
                "Give the values that the loader normalises with, for pixels in [0, 1]."
            )
        return pixels.clamp(0, 1)

    def _like(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return images.new_tensor(self.mean).view(-1, 1, 1), images.new_tensor(self.std).view(-1, 1, 1)


def _listed(values: object) -> list:
    if isinstance(values, Real | str):
        return [values]
    return torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
