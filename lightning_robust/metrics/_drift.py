"""How far features move when the inputs do. A collapsed encoder moves least, so read these beside accuracy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_robust._checks import whole_number

Features = Tensor | Sequence[Tensor]


def embedding_drift(clean: Tensor, shifted: Tensor) -> Tensor:
    """E‖φ(x′) − φ(x)‖², from the features ``(N, ...)`` of the same samples before and after a shift.

    >>> embedding_drift(torch.zeros(2, 3), torch.ones(2, 3))
    tensor(3.)
    """
    return squared_distances(clean, shifted).mean()


def trajectory_deviation_index(clean: Features, perturbed: Features) -> Tensor:
    """TDI: the mean over layers of E‖φ(x + δ) − φ(x)‖² / E‖φ(x)‖², for isotropic δ.

    Args:
        clean: One layer's features ``(N, ...)``, or a list with each layer's.
        perturbed: The same for the perturbed inputs.

    >>> trajectory_deviation_index(torch.full((2, 3), 2.0), torch.full((2, 3), 3.0))
    tensor(0.2500)
    """
    return mean_ratio(*layer_energies(clean, perturbed).sum(0))


def directional_drift(clean: Features, inside: Features, outside: Features) -> dict[str, Tensor]:
    """TDI for probes of equal norm ``inside`` and ``outside`` the nuisance's span, and their ``ratio``.

    Args:
        clean: One layer's features ``(N, ...)``, or a list with each layer's.
        inside: The same for inputs moved inside the span.
        outside: The same for inputs moved as far, at right angles to it.
    """
    return _directional(trajectory_deviation_index(clean, inside), trajectory_deviation_index(clean, outside))


class _DriftMetric(Metric):
    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    sums: Tensor

    def __init__(self, shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("sums", torch.zeros(*shape), dist_reduce_fx="sum")

    def _summed(self, clean: Features, moved: Features) -> Tensor:
        energies = layer_energies(clean, moved).sum(0)
        if energies.shape[1] != self.sums.shape[-1]:
            raise ValueError(f"Got features of {energies.shape[1]} layers. Set `num_layers` to that.")
        return energies


class EmbeddingDrift(_DriftMetric):
    """:func:`embedding_drift` over batches and ranks. Call ``update(clean, shifted)``."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__((2,), **kwargs)

    def update(self, clean: Tensor, shifted: Tensor) -> None:
        self.sums[0] += squared_distances(clean, shifted).sum()
        self.sums[1] += len(clean)

    def compute(self) -> Tensor:
        return self.sums[0] / self.sums[1]


class TrajectoryDeviationIndex(_DriftMetric):
    """:func:`trajectory_deviation_index` over batches and ranks. Call ``update(clean, perturbed)``."""

    def __init__(self, num_layers: int = 1, **kwargs: Any) -> None:
        super().__init__((2, whole_number("num_layers", num_layers)), **kwargs)

    def update(self, clean: Features, perturbed: Features) -> None:
        self.sums += self._summed(clean, perturbed)

    def compute(self) -> Tensor:
        return mean_ratio(*self.sums)


class DirectionalDrift(_DriftMetric):
    """:func:`directional_drift` over batches and ranks. Call ``update(clean, inside, outside)``."""

    def __init__(self, num_layers: int = 1, **kwargs: Any) -> None:
        super().__init__((2, 2, whole_number("num_layers", num_layers)), **kwargs)

    def update(self, clean: Features, inside: Features, outside: Features) -> None:
        self.sums += torch.stack([self._summed(clean, inside), self._summed(clean, outside)])

    def compute(self) -> dict[str, Tensor]:
        return _directional(mean_ratio(*self.sums[0]), mean_ratio(*self.sums[1]))


def squared_distances(clean: Tensor, moved: Tensor) -> Tensor:
    """``(N,)``."""
    if clean.shape != moved.shape or not clean.ndim:
        raise ValueError(
            f"Got features of shapes {tuple(clean.shape)} and {tuple(moved.shape)}. "
            "Pass the same samples, in the same order, before and after the change."
        )
    return (moved.detach().float() - clean.detach().float()).unsqueeze(-1).flatten(1).square().sum(1)


def layer_energies(clean: Features, moved: Features) -> Tensor:
    """``(N, 2, layers)``: each sample's squared movement and squared length."""
    before, after = ([part] if isinstance(part, Tensor) else list(part) for part in (clean, moved))
    if len(before) != len(after) or not before:
        raise ValueError(f"Got features of {len(before)} and {len(after)} layers. Pass the same layers for both.")
    layers = [
        torch.stack([squared_distances(old, new), squared_distances(old, torch.zeros_like(old))], 1)
        for old, new in zip(before, after, strict=True)
    ]
    return torch.stack(layers, 2)


def mean_ratio(movements: Tensor, lengths: Tensor) -> Tensor:
    """NaN if a layer is all zero, rather than a flattering 0."""
    return (movements / lengths.where(lengths > 0, torch.nan)).mean()


def _directional(inside: Tensor, outside: Tensor) -> dict[str, Tensor]:
    return {"inside": inside, "outside": outside, "ratio": inside / outside}
