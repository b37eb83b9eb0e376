"""Hits and totals per class or group: the state behind every accuracy metric."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_robust._checks import indices_in_range
from lightning_robust._labels import is_unanswered


def as_labels(preds: Tensor) -> Tensor:
    """Labels ``(N,)`` from labels ``(N,)`` or scores ``(N, K)``."""
    if preds.ndim == 2 and preds.shape[1] > 1:
        return preds.argmax(1)
    if preds.ndim != 1 or (preds.is_floating_point() and not preds.eq(preds.round()).all()):
        raise ValueError(
            f"Predictions of shape {tuple(preds.shape)} and type {preds.dtype} are neither labels nor scores. "
            "Pass integer labels (N,), or one score per class (N, K)."
        )
    return preds.long()


def tally(preds: Tensor, target: Tensor, buckets: Tensor, count: int, kind: str) -> Tensor:
    """``(2, count)``: hits and totals per bucket. `kind` is ``label`` or ``group``."""
    labels = as_labels(preds)
    if not labels.shape == target.shape == buckets.shape:
        raise ValueError(
            f"Got {len(labels)} predictions, labels of shape {tuple(target.shape)} and {kind}s of shape "
            f"{tuple(buckets.shape)}. Pass one of each per sample."
        )
    buckets = buckets.long()
    indices_in_range(kind, buckets, count)
    hits = (labels == target) & ~is_unanswered(preds)
    counts = torch.zeros(2, count, dtype=torch.long, device=buckets.device)
    return counts.index_add_(1, buckets, torch.stack([hits.long(), torch.ones_like(buckets)]))


def rates(counts: Tensor) -> Tensor:
    """Hits over totals; NaN for an empty bucket."""
    return counts[0] / counts[1]


def nanmin(values: Tensor) -> Tensor:
    """The smallest defined value; NaN if there is none."""
    defined = values[~values.isnan()]
    return defined.min() if len(defined) else values.new_tensor(torch.nan)


class TallyMetric(Metric):
    """A metric whose state is one :func:`tally`."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    counts: Tensor

    def __init__(self, buckets: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("counts", torch.zeros(2, buckets, dtype=torch.long), dist_reduce_fx="sum")
