"""MCAT's geometric alignment: class vectors at the corners of a regular simplex."""

import warnings

import torch
from torch import Tensor, nn

from lightning_robust._checks import number
from lightning_robust.facts import DataFacts
from lightning_robust.models import find_head
from lightning_robust.penalties._base import Penalty, Step


class SimplexGeometryPenalty(Penalty):
    """β·‖ŴŴᵀ − T‖²_F over the head's unit rows Ŵ, where T has 1 on the diagonal and −1/(K − 1) elsewhere.

    Alone, call it with the head's weight ``(K, D)``.

    Args:
        weight: β, on the sum over all K² entries.

    >>> SimplexGeometryPenalty(weight=1.0)(torch.eye(2))
    tensor(2.)
    """

    def __init__(self, weight: float = 3e-3) -> None:
        super().__init__()
        self.weight = number("weight", weight, at_least=0)
        self._head: str | None = None
        self._has_warned = False

    def prepare(self, model: nn.Module, facts: DataFacts, *, head: str | None = None) -> None:
        self._head = head
        self._check(class_vectors(model, head))

    def penalize(self, step: Step) -> Tensor:
        return self(class_vectors(step.model, self._head))

    def forward(self, vectors: Tensor) -> Tensor:
        self._check(vectors)
        rows = vectors.flatten(1).to(torch.promote_types(vectors.dtype, torch.float32))
        (classes, features), off_diagonal = rows.shape, -1 / (len(rows) - 1)
        lengths = rows.norm(dim=1, keepdim=True)
        # A head that starts at zero has no direction, and dividing by a tiny length would blow up its gradient.
        units = rows / torch.where(lengths > 0, lengths, torch.inf)
        with torch.autocast(rows.device.type, enabled=False):
            if classes <= features + 1:
                ideal = rows.new_full((classes, classes), off_diagonal).fill_diagonal_(1)
                return self.weight * (units @ units.T - ideal).square().sum()
            # The same sum, expanded so that it needs a D×D matrix instead of a K×K one.
            overlap = (1 - off_diagonal) * units.square().sum() + off_diagonal * units.sum(0).square().sum()
            return self.weight * ((units.T @ units).square().sum() - 2 * overlap + classes * (1 - off_diagonal))

    def _check(self, vectors: Tensor) -> None:
        if vectors.ndim < 2 or len(vectors) < 2:
            raise ValueError(
                f"Got class vectors of shape {tuple(vectors.shape)}. Pass the head's weight: one row per class, "
                "for at least two classes."
            )
        classes, features = len(vectors), vectors.shape[1:].numel()
        if features < classes - 1 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"A simplex of {classes} classes needs at least {classes - 1} features, and the head has "
                f"{features}. The penalty still spreads the classes, but cannot reach zero. Widen the last layer "
                "for an exact simplex.",
                stacklevel=2,
            )


def class_vectors(model: nn.Module, head: str | None) -> Tensor:
    """The weight of the head, one row per class."""
    layer = find_head(model, head)
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim < 2:
        raise ValueError(
            f"The network's head, a {type(layer).__name__}, has no weight with one row per class. "
            "Name its last linear layer with `head=`."
        )
    return weight
