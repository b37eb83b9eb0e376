"""Rules that bound what one record adds to a sum of gradients."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from lightning_robust._checks import number

# Inside these limits a bound, its square and its inverse are all ordinary fp32 numbers.
_SMALLEST_BOUND, _LARGEST_BOUND = 1e-12, 1e12


class Clipping(nn.Module):
    """Base of the rules. The guarantee rests on ``weights(norms) * norms <= sensitivity``.

    Attributes:
        bound: The current clip bound C; NaN for a rule that has none.
        normalize: Whether clipped gradients are divided by C, so that their norm is at most 1.
    """

    bound: Tensor | float
    normalize: bool = True

    @property
    def sensitivity(self) -> Tensor | float:
        """The most that one record can move the clipped sum."""
        return 1.0 if self.normalize else self.bound

    def weights(self, norms: Tensor) -> Tensor:
        """The factor ``(B,)`` for each record's gradient, from that record's own norm alone."""
        return self.sensitivity / norms.clamp(min=self.bound)


class ConstantClipping(Clipping):
    """g / max(C, ‖g‖) with a fixed C.

    Args:
        bound: C.
        normalize: False gives g·min(1, C/‖g‖), as in Abadi et al. and Opacus.

    >>> ConstantClipping(2.0).weights(torch.tensor([1.0, 4.0]))
    tensor([0.5000, 0.2500])
    """

    def __init__(self, bound: float = 1.0, *, normalize: bool = True) -> None:
        super().__init__()
        self.bound = number("bound", bound, at_least=_SMALLEST_BOUND, at_most=_LARGEST_BOUND)
        self.normalize = normalize


class AutomaticClipping(Clipping):
    """AUTO (Bu et al., 2023): g / (‖g‖ + `stability`), which has no bound to tune."""

    bound = math.nan

    def __init__(self, *, stability: float = 0.01) -> None:
        super().__init__()
        self.stability = number("stability", stability, at_least=_SMALLEST_BOUND)

    def weights(self, norms: Tensor) -> Tensor:
        return 1 / (norms + self.stability)


class BoundedAdaptiveClipping(Clipping):
    """C follows a noisy count of large gradients, but never falls below a floor.

    After each step C ← max(C_LB, C·exp(η·(b̃ − γ))), where b̃ is the noisy share of records with ‖g‖ > τ·C.

    Args:
        lower_bound: The floor C_LB. At 0 this is unbounded adaptive clipping.
        initial_bound: C₀. It is raised to the floor if it lies below.
        target_fraction: γ, the share of records that should exceed τ·C.
        threshold: τ.
        adaptation_rate: η.
        count_noise_ratio: The count's noise multiplier over the gradient's.
        normalize: False leaves clipped gradients at norm C, as in Andrew et al.
    """

    bound: Tensor

    def __init__(
        self,
        lower_bound: float = 0.1,
        *,
        initial_bound: float = 1.0,
        target_fraction: float = 0.5,
        threshold: float = 2.5,
        adaptation_rate: float = 0.2,
        count_noise_ratio: float = 10.0,
        normalize: bool = True,
    ) -> None:
        super().__init__()
        self.lower_bound = number("lower_bound", lower_bound, at_least=0, at_most=_LARGEST_BOUND)
        self.initial_bound = number("initial_bound", initial_bound, at_least=_SMALLEST_BOUND, at_most=_LARGEST_BOUND)
        self.target_fraction = number("target_fraction", target_fraction, at_least=0, at_most=1)
        self.threshold = number("threshold", threshold, above=0)
        self.adaptation_rate = number("adaptation_rate", adaptation_rate, at_least=0)
        self.count_noise_ratio = number("count_noise_ratio", count_noise_ratio, above=0)
        self.normalize = normalize
        self.register_buffer("bound", torch.tensor(max(self.initial_bound, self.lower_bound), dtype=torch.float32))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # In half precision, a small step would round back to the old bound.
        exact = self.bound
        super()._apply(fn, recurse)
        if self.bound.dtype.itemsize < 4:
            self.bound = exact.to(self.bound.device)
        return self

    def count(self, norms: Tensor) -> Tensor:
        """How many `norms` exceed τ·C. A record with a non-finite gradient is not counted."""
        return ((norms > self.threshold * self.bound) & norms.isfinite()).sum()

    def split_noise(self, noise_multiplier: float) -> tuple[float, float]:
        """σ_grad and σ_count, which together are one Gaussian mechanism: σ⁻² = σ_grad⁻² + σ_count⁻²."""
        for_gradient = noise_multiplier * math.hypot(1, 1 / self.count_noise_ratio)
        return for_gradient, for_gradient * self.count_noise_ratio

    def update(self, fraction: Tensor) -> None:
        """Move C, given the noisy count over the expected batch size."""
        moved = self.bound * torch.exp(self.adaptation_rate * (fraction.clamp(0, 1) - self.target_fraction))
        self.bound.copy_(moved.clamp(max(self.lower_bound, _SMALLEST_BOUND), _LARGEST_BOUND))


def clipping_rule(clipping: Clipping | None) -> Clipping:
    """`clipping`, or the default rule."""
    if clipping is not None and not isinstance(clipping, Clipping):
        raise TypeError(f"`clipping` is a {type(clipping).__name__}. Pass a rule such as ConstantClipping(1.0).")
    return BoundedAdaptiveClipping() if clipping is None else clipping
