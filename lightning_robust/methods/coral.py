"""Deep CORAL (Sun and Saenko, 2016)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_robust._passes import frozen_statistics
from lightning_robust.batch import Batch, unpack_inputs
from lightning_robust.methods._discovery import _is_indexed
from lightning_robust.methods._side_data import sampled_rows, through_transfer_hooks
from lightning_robust.methods.base import RobustModule
from lightning_robust.penalties._base import Step
from lightning_robust.penalties._domains import CoralPenalty, trained_features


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
        self, model: str | nn.Module = "auto", *, weight: float = 1.0, match_means: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(model, **kwargs)
        self.alignment = CoralPenalty(weight, match_means=match_means)
        self._second_domain: DataLoader | None = None

    def training_loss(self, batch: Batch) -> Tensor:
        with self.alignment.watch(self.model) as head_inputs:

            def aligned_loss(logits: Tensor, batch: Batch) -> Tensor:
                loss = self.task_loss(logits, batch)
                if self._second_domain is None:
                    seen = {"model": self.model, "logits": logits, "task_loss": loss, **batch._asdict()}
                    return loss + self.alignment.penalize(Step(**seen, watched=head_inputs))
                shifted = self._shifted_features(self._second_domain, len(logits))
                return loss + self.alignment(trained_features(head_inputs, logits), shifted)

            return self.objective(self.model, batch, task_loss=aligned_loss)

    def on_fit_start(self) -> None:
        loader = getattr(getattr(self.trainer, "datamodule", None), "shifted_dataloader", lambda: None)()
        if loader is not None and not (_is_indexed(loader) and len(sampled_rows(loader)) > 1):
            raise ValueError("`shifted_dataloader()` must return a DataLoader over at least two indexed samples.")
        self._second_domain, self.alignment._head = loader, self.head
        if loader is None:
            try:
                self.alignment.prepare(self.model, self.facts, head=self.head)
            except ValueError as error:
                raise ValueError(f"CORAL found no second domain. Use ShiftedDataModule, or groups. {error}") from None

    def on_fit_end(self) -> None:
        self._second_domain = None

    def _shifted_features(self, loader: DataLoader, count: int) -> Tensor:
        # Drawn from the step's own random stream, so that a resumed run sees the same samples.
        rows, dataset = sampled_rows(loader), loader.dataset
        drawn = [int(rows[index]) for index in torch.randint(len(rows), (count,)).tolist()]
        samples = dataset.__getitems__(drawn) if hasattr(dataset, "__getitems__") else [dataset[row] for row in drawn]
        batch = through_transfer_hooks(self, loader.collate_fn(samples))
        is_overridden = type(self).unpack_batch is not RobustModule.unpack_batch
        inputs = self.unpack_batch(batch).inputs if is_overridden else unpack_inputs(batch)
        with frozen_statistics(self.model), self.alignment.watch(self.model) as head_inputs:
            logits = self.model(inputs.to(self.dtype) if inputs.is_floating_point() else inputs)
        return trained_features(head_inputs, logits)
