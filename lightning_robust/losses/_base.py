"""What every criterion has in common."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.loss import _Loss

from lightning_robust._checks import number
from lightning_robust.facts import DataFacts

LossFunction = Callable[[Tensor, Tensor], Tensor]


class Criterion(nn.Module):
    """Base of this library's criteria. Any callable that returns one loss per sample works as well."""

    def prepare(self, facts: DataFacts) -> None:
        """Called by a method before training, to fill in what was not given, such as class counts."""


class CrossEntropyLoss(Criterion):
    """Cross-entropy per sample; the default criterion.

    >>> import torch
    >>> CrossEntropyLoss()(torch.zeros(1, 2), torch.tensor([0]))
    tensor([0.6931])
    """

    def __init__(self, *, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.label_smoothing = number("label_smoothing", label_smoothing, at_least=0, at_most=1)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits, target, reduction="none", label_smoothing=self.label_smoothing)


def per_sample_losses(criterion: LossFunction, logits: Tensor, target: Tensor) -> Tensor:
    """Call `criterion`, and refuse a result that is not one loss per sample.

    torch's own losses give one for each label, value or pixel, and those are averaged.
    """
    if isinstance(criterion, _Loss) and logits.shape[1:] == (1,):
        target = target.reshape(logits.shape).to(torch.promote_types(logits.dtype, torch.float32))
    losses = criterion(logits, target)
    if isinstance(criterion, _Loss) and losses.ndim > 1 and losses.shape == target.shape:
        losses = losses.flatten(1).mean(1)
    if not isinstance(losses, Tensor) or losses.shape != logits.shape[:1]:
        shape = tuple(getattr(losses, "shape", ()))
        raise ValueError(
            f"The criterion returned {f'shape {shape}' if shape else 'a scalar'}, but must return one loss per "
            f"sample, shape ({len(logits)},). Build it with reduction='none'."
        )
    return losses
