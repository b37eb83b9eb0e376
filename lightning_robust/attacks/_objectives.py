"""What attacks ascend: one value per sample, from logits ``(B, K)`` and labels ``(B,)`` or ``(B, K)``."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._labels import hard_labels, predicted_labels


def is_right(logits: Tensor, labels: Tensor) -> Tensor:
    return predicted_labels(logits) == labels


def two_logits(logit: Tensor) -> Tensor:
    """The logits of both classes, ``(B, 2)``, from that of class 1."""
    return F.pad(logit.reshape(-1, 1), (1, 0))


def margin(logits: Tensor, target: Tensor) -> Tensor:
    """How far the best wrong logit is above the right one."""
    own, others = _own_and_others(logits, hard_labels(target))
    return others.max(1).values - own


def log_odds_of_error(logits: Tensor, target: Tensor) -> Tensor:
    """log((1 − p_y)/p_y), of which cross-entropy is the softplus.

    The two gradients have the same direction, but this one does not round to zero on a confident network.
    """
    own, others = _own_and_others(logits, target)
    return others.logsumexp(1) - own


def soft_margin(logits: Tensor, target: Tensor) -> Tensor:
    """Has the gradient of :func:`log_odds_of_error` at less cost, for where the value itself is not needed.

    Soft labels have no such form, and get cross-entropy itself.
    """
    if target.ndim == 2:
        return F.cross_entropy(logits, target, reduction="none")
    column = target[:, None]
    slopes = logits.detach().scatter(1, column, -torch.inf).softmax(1).scatter_(1, column, -1)
    return (slopes * logits).sum(1)


def _own_and_others(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return logits.gather(1, labels[:, None])[:, 0], logits.scatter(1, labels[:, None], -torch.inf)
