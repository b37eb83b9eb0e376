"""Balanced Softmax (Ren et al., 2020)."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from lightning_robust._checks import number
from lightning_robust.losses._counts import CountedCriterion


class BalancedSoftmaxLoss(CountedCriterion):
    """Cross-entropy of z + τ·log n, so that the plain logits z suit a test set of equal classes.

    Logits are ``(B, K)``, labels ``(B,)`` or soft ``(B, K)``; the result is ``(B,)``.

    Args:
        class_counts: Training samples per class, n. A method fills them in from the data.
        prior_scale: τ. Above 1 favours the rare classes further; 0 is cross-entropy.
        discount: q. Weighs each loss by softmax(z)_y^q, without a gradient, so that hopeless samples count less.
            Try 0.5 in adversarial training. It can give up the hardest class, and towards 1 several.

    >>> import torch
    >>> BalancedSoftmaxLoss([3, 1])(torch.zeros(2, 2), torch.tensor([0, 1]))
    tensor([0.2877, 1.3863])
    """

    def __init__(
        self, class_counts: Sequence[int] | Tensor | None = None, *, prior_scale: float = 1.0, discount: float = 0.0
    ) -> None:
        super().__init__(class_counts)
        self.prior_scale = number("prior_scale", prior_scale, at_least=0)
        self.discount = number("discount", discount, at_least=0, below=1)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        losses = F.cross_entropy(self.with_prior(logits), target, reduction="none")
        if self.discount == 0:
            return losses
        return losses * (-self.discount * F.cross_entropy(logits.detach(), target, reduction="none")).exp()

    def with_prior(self, logits: Tensor) -> Tensor:
        """z + τ·log n, whose softmax is the distribution that this loss fits to the training labels."""
        return logits + self.prior_scale * self.counts.like(logits).log()
