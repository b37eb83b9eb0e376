"""How far an answer's state moves with its style, against how far apart different contents lie."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

_ROWS_AT_ONCE = 1024


def style_tdi(states: Tensor, content: Tensor) -> Tensor:
    """Style TDI: the mean distance between states of one content ÷ the mean distance between contents' centroids.

    States are scaled to unit length first. Lower is better. It is NaN without two contents and a rewrite.

    Args:
        states: ``(N, D)``, one per answer in each of its styles.
        content: ``(N,)``, an integer that all styles of one answer share.

    >>> style_tdi(torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]]), torch.tensor([0, 0, 1, 1]))
    tensor(1.)
    """
    _check(states, content)
    unit = F.normalize(states.detach().cpu().double())
    labels, order = content.cpu().sort()
    groups = unit[order].split(labels.unique(return_counts=True)[1].tolist())
    if len(groups) < 2 or not (within := [_mean_distance(own) for own in groups if len(own) > 1]):
        return torch.tensor(torch.nan, device=states.device)
    between = _mean_distance(torch.stack([own.mean(0) for own in groups]))
    return (torch.stack(within).mean() / between.where(between > 0, torch.nan)).float().to(states.device)


class StyleTDI(Metric):
    """:func:`style_tdi` over batches and ranks. Call ``update(states, content)``. It keeps every state."""

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    states: list[Tensor]
    content: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("states", [], dist_reduce_fx="cat")
        self.add_state("content", [], dist_reduce_fx="cat")

    def update(self, states: Tensor, content: Tensor) -> None:
        _check(states, content)
        self.states.append(states.detach().float())
        self.content.append(content)

    def compute(self) -> Tensor:
        if not len(self.states):
            return torch.tensor(torch.nan, device=self.device)
        return style_tdi(dim_zero_cat(self.states), dim_zero_cat(self.content))


def _mean_distance(points: Tensor) -> Tensor:
    """Over all pairs of different rows."""
    totals = [
        torch.cdist(part, points, compute_mode="donot_use_mm_for_euclid_dist").sum()
        for part in points.split(_ROWS_AT_ONCE)
    ]
    return torch.stack(totals).sum() / (len(points) * (len(points) - 1))


def _check(states: Tensor, content: Tensor) -> None:
    if states.ndim != 2 or content.shape != states.shape[:1] or content.is_floating_point():
        raise ValueError(
            f"Got states of shape {tuple(states.shape)} and content of shape {tuple(content.shape)}. Pass (N, D) "
            "states, and one integer for each."
        )
