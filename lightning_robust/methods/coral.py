"""Deep CORAL (Sun and Saenko, 2016)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from lightning_robust._lightning import through_transfer_hooks
from lightning_robust._passes import frozen_statistics
from lightning_robust.batch import Batch, map_inputs
from lightning_robust.evaluation import LoaderView
from lightning_robust.facts import DataFacts
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.penalties._base import Penalty, Step
from lightning_robust.penalties._domains import CoralPenalty


class CORAL(RobustModule):
    """Descend the loss plus the distance between the feature covariances of two domains.

    The second domain is the DataModule's ``shifted_dataloader()``, whose labels are never read. Data without one
    must have groups, which are then the domains.

    Args:
        model: A network or the name of one.
        weight: λ. At 0 this is :class:`ERM`.
        match_means: Align the domains' mean features too.
    """

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        weight: float = 1.0,
        match_means: bool = False,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.alignment = _Alignment(weight, match_means=match_means)

    def own_penalties(self) -> Sequence[Penalty]:
        return (self.alignment,)

    def training_loss(self, batch: Batch) -> Tensor:
        return self.objective(self.model, batch)

    def on_fit_start(self) -> None:
        self.alignment.draw_shifted = None
        loader = getattr(getattr(self.trainer, "datamodule", None), "shifted_dataloader", lambda: None)()
        if loader is None:
            try:
                CoralPenalty.prepare(self.alignment, self.model, self.facts, head=self.head)
            except ValueError as error:
                raise ValueError(f"CORAL found no second domain. Use ShiftedDataModule, or groups. {error}") from None
        elif (view := LoaderView(loader)).is_indexed and (size := len(view.positions)) > 1:
            self.alignment.draw_shifted = partial(self._shifted_inputs, view, size)
        else:
            raise ValueError("`shifted_dataloader()` must return a DataLoader over at least two indexed samples.")

    def on_fit_end(self) -> None:
        self.alignment.draw_shifted = None

    def _shifted_inputs(self, view: LoaderView, size: int, count: int) -> Any:
        # Drawn from the step's own random stream, so that a resumed run sees the same samples.
        batch = through_transfer_hooks(self, view.collate(torch.randint(size, (count,))))
        return map_inputs(lambda x: x.to(self.dtype) if x.is_floating_point() else x, self.unpack_inputs(batch))


class _Alignment(CoralPenalty):
    """Aligns a batch with as many inputs from `draw_shifted`, or without that, the batch's groups with each other."""

    draw_shifted: Callable[[int], Any] | None = None

    def prepare(self, model: nn.Module, facts: DataFacts, *, head: str | None = None) -> None:
        # Whether groups are needed shows only once any checkpoint has restored the DataModule.
        self._head = head

    def penalize(self, step: Step) -> Tensor:
        if self.draw_shifted is None:
            return super().penalize(step)
        inputs = self.draw_shifted(len(step.logits))
        with frozen_statistics(step.model), self.watch(step.model) as head_inputs:
            logits = step.outputs(inputs)
        own = self._features(step, step.watched, step.logits, step.inputs)
        return self(own, self._features(step, head_inputs, logits, inputs))
