"""FairReg's penalty on the gap between groups."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number, one_of
from lightning_robust._precision import at_least_fp32
from lightning_robust.facts import DataFacts
from lightning_robust.losses._sample_weights import group_slots
from lightning_robust.penalties._base import Penalty, Step

Gap = Literal["probability", "probability_per_label", "loss"]


class GroupGapPenalty(Penalty):
    """μ times the gap, largest minus smallest, between the means of the groups in a batch. 0 with only one group.

    Args:
        weight: μ.
        gap: What is compared. ``probability``: each class's predicted probability, averaged over classes
            (demographic parity). ``probability_per_label``: the probability of the true label among the samples
            with that label, averaged over the labels that two groups have (equalised odds). ``loss``: cross-entropy.

    >>> logits = torch.tensor([[0.9, 0.1], [0.6, 0.4]]).log()
    >>> GroupGapPenalty()(logits, torch.tensor([0, 0]), torch.tensor([0, 1]))
    tensor(0.3000)
    """

    def __init__(self, *, weight: float = 1.0, gap: Gap = "probability_per_label") -> None:
        super().__init__()
        self.weight = number("weight", weight, at_least=0)
        self.gap = one_of("gap", gap, ("probability", "probability_per_label", "loss"))

    def prepare(self, model: nn.Module, facts: DataFacts, *, head: str | None = None) -> None:
        _ = facts.num_groups  # Refuses data without groups.

    def penalize(self, step: Step) -> Tensor:
        if step.group is None:
            raise ValueError("GroupGapPenalty needs each sample's group. Yield batches of (inputs, target, group).")
        return self(step.logits, step.target, step.group)

    def forward(self, logits: Tensor, target: Tensor, groups: Tensor) -> Tensor:
        """The penalty for logits ``(B, K)``, labels ``(B,)`` or soft labels ``(B, K)``, and group ids ``(B,)``."""
        logits = at_least_fp32(logits)
        values = F.cross_entropy(logits, target, reduction="none")[:, None] if self.gap == "loss" else logits.softmax(1)
        members = torch.ones_like(values)
        if self.gap == "probability_per_label":
            members = (F.one_hot(target, logits.shape[1]) if target.ndim == 1 else target).to(values.dtype)
        slots = group_slots(groups, len(values))
        sums, sizes = (torch.zeros_like(values).index_add(0, slots, own) for own in (values * members, members))
        occurs = sizes > 0
        means, is_compared = sums / sizes.where(occurs, 1.0), occurs.sum(0) >= 2
        gaps = means.where(occurs, -torch.inf).amax(0) - means.where(occurs, torch.inf).amin(0)
        return self.weight * gaps.where(is_compared, 0.0).sum() / is_compared.sum().clamp(min=1)
