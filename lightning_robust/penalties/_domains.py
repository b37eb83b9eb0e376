"""Penalties that make a network treat several domains alike: CORAL and IRMv1."""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number
from lightning_robust.facts import DataFacts
from lightning_robust.models._head import recording_inputs
from lightning_robust.penalties._base import Penalty, Step
from lightning_robust.penalties._features import feature_reader, mean_over_positions
from lightning_robust.tasks import Multiclass


class CoralPenalty(Penalty):
    """Deep CORAL (Sun and Saenko, 2016): weight·‖C₁ − C₂‖²_F / (4D²) between two domains' feature covariances.

    In a method's `penalties`, the domains are the batch's groups, and the result is the mean over their pairs.
    Features of tokens or pixels are averaged over each sample's positions, without padding.

    Args:
        weight: λ.
        match_means: Add the mean squared difference of the domains' mean features.

    >>> CoralPenalty()(torch.tensor([[1.0], [-1.0]]), torch.zeros(2, 1))
    tensor(1.)
    """

    def __init__(self, weight: float = 1.0, *, match_means: bool = False) -> None:
        super().__init__()
        self.weight = number("weight", weight, at_least=0)
        self.match_means = match_means
        self._head: str | None = None

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """From features ``(N, D)`` and ``(M, D)``. Zero if either has too few samples for a covariance."""
        first, second = first.flatten(1).float(), second.flatten(1).float()
        if first.shape[1] != second.shape[1]:
            raise ValueError(f"The domains have {first.shape[1]} and {second.shape[1]} features. Use one encoder.")
        if min(len(first), len(second)) < 2:
            return first.new_zeros(())
        with torch.autocast(first.device.type, enabled=False):
            distance = (_covariance(first) - _covariance(second)).square().mean() / 4
        if self.match_means:
            distance = distance + (first.mean(0) - second.mean(0)).square().mean()
        return self.weight * distance

    def prepare(self, model: nn.Module, facts: DataFacts, *, head: str | None = None) -> None:
        self._head = head
        _require_two_groups("CORAL", facts)

    def watch(self, model: nn.Module) -> Any:
        return recording_inputs(feature_reader(model, self._head))

    def penalize(self, step: Step) -> Tensor:
        features, groups = self._features(step, step.watched, step.logits, step.inputs), _groups("CORAL", step)
        # A pair of answers has two rows of features.
        groups = groups.repeat_interleave(len(features) // len(groups))
        pairs = list(combinations([features[groups == group] for group in groups.unique()], 2))
        return sum((self(*pair) / len(pairs) for pair in pairs), step.task_loss.new_zeros(()))

    def _features(self, step: Step, head_inputs: list[Tensor], logits: Tensor, inputs: Any) -> Tensor:
        """The head's input, or the logits if nothing before the head is trained."""
        is_trained = bool(head_inputs) and head_inputs[0].requires_grad
        features = mean_over_positions(head_inputs[0] if is_trained else logits, inputs)
        if step.task is None or isinstance(step.task, Multiclass) or features.ndim < 3:
            return features
        is_linear = is_trained and isinstance(feature_reader(step.model, self._head), nn.Linear)
        # Sequences, and whatever a linear layer reads, have their features last.
        return features.flatten(1, -2).mean(1) if is_linear or features.ndim == 3 else features.flatten(2).mean(2)


class InvariancePenalty(Penalty):
    """IRMv1 (Arjovsky et al., 2019): weight × the mean over groups of (∂/∂w cross-entropy(w·logits) at w = 1)².

    Args:
        weight: λ.
        warmup: The share of training that passes without the penalty.
    """

    def __init__(self, weight: float = 1.0, *, warmup: float = 0.2) -> None:
        super().__init__()
        self.weight = number("weight", weight, at_least=0)
        self.warmup = number("warmup", warmup, at_least=0, below=1)
        self._num_groups: int | None = None

    def forward(self, logits: Tensor, target: Tensor, groups: Tensor) -> Tensor:
        """From logits ``(B, K)``, labels or soft labels, and each sample's environment ``(B,)``."""
        logits = logits.float()
        labels = target if target.ndim == 2 else F.one_hot(target, logits.shape[1])
        slopes = ((logits.softmax(1) - labels) * logits).sum(1)
        members = F.one_hot(groups, self._num_groups or -1)
        sizes = members.sum(0)
        gradients = (members * slopes[:, None]).sum(0) / sizes.clamp(min=1)
        return self.weight * gradients.square().sum() / sizes.count_nonzero()

    def prepare(self, model: nn.Module, facts: DataFacts, *, head: str | None = None) -> None:
        self._num_groups = _require_two_groups("IRMv1", facts)

    def penalize(self, step: Step) -> Tensor:
        groups = _groups("IRMv1", step)
        return step.task_loss.new_zeros(()) if step.progress < self.warmup else self(step.logits, step.target, groups)


def _covariance(features: Tensor) -> Tensor:
    centred = features - features.mean(0)
    return centred.T @ centred / (len(features) - 1)


def _require_two_groups(name: str, facts: DataFacts) -> int:
    if facts.num_groups < 2:
        raise ValueError(f"{name} compares domains, and the data has one group. Give each domain its own group id.")
    return facts.num_groups


def _groups(name: str, step: Step) -> Tensor:
    if step.group is None:
        raise ValueError(f"{name} takes each sample's group for its domain. Yield batches of (inputs, target, group).")
    return step.group
