"""What the audited inputs are like, which decides the checks that apply to them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from lightning_robust.batch import is_text
from lightning_robust.corruptions._corrupt import check_shape

# Resizing can overshoot [0, 1] by a rounding error.
_SLACK = 1e-3


@dataclass(frozen=True)
class Inputs:
    """One sample's shape, and the range of all the values seen."""

    shape: tuple[int, ...] = ()
    is_float: bool = True
    low: float = math.inf
    high: float = -math.inf
    #: What they are, if not one tensor.
    other: Literal["text", "several tensors"] | None = None

    @staticmethod
    def of(inputs: Any) -> "Inputs":
        if not isinstance(inputs, Tensor):
            return Inputs(is_float=False, other="text" if is_text(inputs) else "several tensors")
        low, high = (float(end) for end in inputs.float().aminmax())
        if not math.isfinite(low + high):
            raise ValueError("The audited inputs hold NaN or infinite values. Remove or fill them first.")
        return Inputs(tuple(inputs.shape[1:]), inputs.is_floating_point(), low, high)

    def including(self, later: "Inputs") -> "Inputs":
        return replace(later, low=min(later.low, self.low), high=max(later.high, self.high))

    @property
    def are_pixels(self) -> bool:
        return len(self.shape) == 3 and self.low >= -_SLACK and self.high <= 1 + _SLACK

    @property
    def why_not_continuous(self) -> str | None:
        if self.other == "several tensors":
            return "The inputs are tokens or several tensors, and this needs one tensor of floats."
        return (
            None
            if self.is_float
            else f"The inputs are {self.other or 'integers'}, which cannot be changed by a little."
        )

    def why_not(self, modality: str) -> str | None:
        """Why the corruptions for `modality` cannot act on them."""
        if self.other == "several tensors":
            return "Corruptions need raw images, texts or waveforms, and the inputs are tokens or several tensors."
        if modality == "image" and not self.other:
            return self.why_not_images
        suits = {"text": self.other == "text", "audio": self.is_float and len(self.shape) == 1}.get(modality)
        return None if suits else f"These corruptions are for {modality} data, which the inputs are not."

    @property
    def why_not_images(self) -> str | None:
        try:
            check_shape(self.shape)
        except ValueError:
            return f"Corruptions are for grey or RGB images, and a sample has shape {self.shape}."
        if self.is_float and self.are_pixels:
            return None
        return (
            f"Corruptions need floats in [0, 1], and these images run from {self.low:.3g} to {self.high:.3g}. Give the "
            "loader's normalisation as `mean` and `std`."
        )
