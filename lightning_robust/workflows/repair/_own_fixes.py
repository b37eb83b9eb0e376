"""Fixes that users write."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from torch import Tensor, nn

from lightning_robust.batch import Batch
from lightning_robust.workflows._placement import copy_from_first_rank
from lightning_robust.workflows.audit import Evaluator
from lightning_robust.workflows.repair._last_layer import copy_of


@runtime_checkable
class Fix(Protocol):
    """A fix of your own for :func:`repair`, which tries it beside the built-in ones.

    Attributes:
        fits_on: The split that it reads. A fix on ``val`` is applied once per fold, so that it is never scored on
            what it saw, and once more to all of it. A private model gets no fix on ``train``.
    """

    fits_on: Literal["train", "val"]

    def apply(self, model: nn.Module, batches: Any) -> nn.Module:
        """The fixed model, with the same inputs and outputs.

        Args:
            model: A copy of the original, yours to change.
            batches: Yields ``(inputs, target, group)`` on the model's device, as often as you loop over it.
        """
        ...


def apply_fix(fix: Fix, evaluator: Evaluator, positions: Tensor | None = None) -> nn.Module:
    """`fix` on a copy of the evaluator's model, with its samples or those at `positions`."""
    fixed = fix.apply(copy_of(evaluator.subjects[0].module), _Batches(evaluator, positions))
    if not isinstance(fixed, nn.Module):
        raise TypeError(f"{type(fix).__name__}.apply returned a {type(fixed).__name__}. Return the fixed nn.Module.")
    copy_from_first_rank(fixed, evaluator.ranks)
    return fixed


@dataclass
class _Batches:
    evaluator: Evaluator
    positions: Tensor | None

    def __iter__(self) -> Iterator[Batch]:
        normalise = self.evaluator.settings.normalisation
        batches: Any = self.evaluator.data.batches(self.positions)
        if self.positions is not None and not self.evaluator.data.view.is_indexed:
            # A stream that shuffles has its samples at these positions only under the evaluator's seed.
            with self.evaluator.leaving_no_trace():
                batches = list(batches)
        for batch, _ in batches:
            yield batch if normalise is None else batch._replace(inputs=normalise(batch.inputs))
