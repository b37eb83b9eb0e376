"""Cross-entropy reweighted by a class's rarity or a sample's difficulty."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_robust._checks import number
from lightning_robust.losses._base import Criterion
from lightning_robust.losses._counts import CountedCriterion


def class_balanced_weights(counts: Tensor, overlap: float) -> Tensor:
    """Weights ∝ (1 − b)/(1 − b^n) with a mean of 1 over the classes, for float counts n and b = `overlap`."""
    # Single precision cannot hold b = 0.9999 closely enough, but it can hold log b.
    log_overlap = math.log(overlap) if overlap else -math.inf
    weights = -1 / torch.expm1(counts * log_overlap)
    return weights / weights.mean()


class FocalLoss(Criterion):
    """(1 − p_y)^γ times the cross-entropy (Lin et al., 2017). Soft labels average it over the classes.

    Args:
        focus: γ. At 0 this is cross-entropy.

    >>> FocalLoss()(torch.zeros(1, 2), torch.tensor([0]))
    tensor([0.1733])
    """

    def __init__(self, *, focus: float = 2.0) -> None:
        super().__init__()
        self.focus = number("focus", focus, at_least=0)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return _focal_losses(logits, target, self.focus)


class ClassBalancedLoss(CountedCriterion):
    """Cross-entropy over the class's effective number of samples, (1 − b^n)/(1 − b) (Cui et al., 2019).

    The weights have a mean of 1 over the classes, so on long-tailed data most samples get far less than 1.

    Args:
        class_counts: Training samples per class, n. A method fills them in from the data.
        overlap: b. At 0 all classes weigh the same; towards 1 the weights approach 1/n.
        focus: γ of a focal loss in place of the cross-entropy.

    >>> ClassBalancedLoss([300, 100])(torch.zeros(2, 2), torch.tensor([0, 1]))
    tensor([0.3492, 1.0371])
    """

    def __init__(
        self, class_counts: Sequence[int] | Tensor | None = None, *, overlap: float = 0.9999, focus: float = 0.0
    ) -> None:
        super().__init__(class_counts)
        self.overlap = number("overlap", overlap, at_least=0, below=1)
        self.focus = number("focus", focus, at_least=0)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        weights = class_balanced_weights(self.counts.like(logits), self.overlap)
        if target.ndim == 1:
            return weights[target] * _focal_losses(logits, target, self.focus)
        return _focal_losses(logits, target * weights, self.focus)


def _focal_losses(logits: Tensor, target: Tensor, focus: float) -> Tensor:
    log_p = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    if target.ndim == 1:
        log_p = log_p.gather(1, target[:, None])
    # The floor keeps the gradient of a power below 1 finite where p rounds to 1.
    losses = -log_p * (-log_p.expm1()).clamp_min(1e-12) ** focus
    return losses[:, 0] if target.ndim == 1 else (target * losses).sum(1)
