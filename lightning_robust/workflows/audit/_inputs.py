"""What the audited inputs are like, which decides the checks that apply to them."""

import math
from dataclasses import dataclass

from torch import Tensor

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

    def including(self, inputs: Tensor) -> "Inputs":
        low, high = (float(end) for end in inputs.float().aminmax())
        if not math.isfinite(low + high):
            raise ValueError("The audited inputs hold NaN or infinite values. Remove or fill them first.")
        return Inputs(tuple(inputs.shape[1:]), inputs.is_floating_point(), min(low, self.low), max(high, self.high))

    @property
    def are_pixels(self) -> bool:
        return len(self.shape) == 3 and self.low >= -_SLACK and self.high <= 1 + _SLACK

    @property
    def why_not_continuous(self) -> str | None:
        return None if self.is_float else "The inputs are integers, which cannot be changed by a little."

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
