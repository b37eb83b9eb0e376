"""The geometry of a classifier: the angles between its classes, and how far attacks move its features."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

_ROWS_AT_ONCE = 1024


def smallest_class_angle(class_vectors: Tensor) -> Tensor:
    """The smallest angle, in degrees, between two rows of a head's weight ``(K, D)``; NaN if a row is zero.

    The best that K classes can do is arccos(−1/(K − 1)), at the corners of a regular simplex.

    >>> smallest_class_angle(torch.tensor([[1.0, 0.0], [2.0, 2.0], [-1.0, 0.0]]))
    tensor(45.)
    """
    if class_vectors.ndim < 2 or len(class_vectors) < 2:
        raise ValueError(
            f"Got class vectors of shape {tuple(class_vectors.shape)}. Pass the head's weight: one row per "
            "class, for at least two classes."
        )
    rows = class_vectors.detach().flatten(1).float()
    units = rows / rows.norm(dim=1, keepdim=True)
    closest = []
    with torch.autocast(rows.device.type, enabled=False):
        for start in range(0, len(units), _ROWS_AT_ONCE):
            cosines = units[start : start + _ROWS_AT_ONCE] @ units.T
            cosines.diagonal(start).fill_(-torch.inf)
            closest.append(cosines.argmax(1))
    # The arccosine of a cosine near 1 has few digits left; this form keeps them.
    nearest = units[torch.cat(closest)]
    return (2 * torch.atan2((units - nearest).norm(dim=1), (units + nearest).norm(dim=1))).min().rad2deg()


def off_manifold_drift(clean_distances: Tensor, adversarial_distances: Tensor) -> Tensor:
    """mean d(adversarial) − mean d(clean) over the samples ``(N,)`` whose distances are both defined.

    The distances come from `MCAT.manifold_distance`.

    >>> off_manifold_drift(torch.tensor([0.1, 0.3]), torch.tensor([0.4, 0.5]))
    tensor(0.2500)
    """
    return _differences(clean_distances, adversarial_distances).nanmean()


class SmallestClassAngle(Metric):
    """The smallest angle, in degrees, between two class vectors of any head it was given.

    >>> SmallestClassAngle()(torch.eye(3))
    tensor(90.)
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    angle: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("angle", torch.tensor(torch.inf), dist_reduce_fx="min")

    def update(self, class_vectors: Tensor) -> None:
        self.angle = torch.minimum(self.angle, smallest_class_angle(class_vectors))

    def compute(self) -> Tensor:
        return torch.where(self.angle.isinf(), torch.nan, self.angle)


class OffManifoldDrift(Metric):
    """How much further from their class's manifold adversarial features lie than clean ones.

    >>> OffManifoldDrift()(torch.tensor([0.1, 0.3]), torch.tensor([0.4, 0.5]))
    tensor(0.2500)
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, clean_distances: Tensor, adversarial_distances: Tensor) -> None:
        differences = _differences(clean_distances, adversarial_distances)
        self.total += differences.nansum()
        self.count += (~differences.isnan()).sum()

    def compute(self) -> Tensor:
        return self.total / self.count


def _differences(clean_distances: Tensor, adversarial_distances: Tensor) -> Tensor:
    if clean_distances.ndim != 1 or clean_distances.shape != adversarial_distances.shape:
        raise ValueError(
            f"Got distances of shapes {tuple(clean_distances.shape)} and {tuple(adversarial_distances.shape)}. "
            "Pass one clean and one adversarial distance per sample."
        )
    return (adversarial_distances.float() - clean_distances.float()).detach()
