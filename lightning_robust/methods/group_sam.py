"""SAM for the disadvantaged group alone, a baseline of FairSAM."""

from typing import Unpack

import torch
from torch import Tensor, nn

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust.batch import Batch
from lightning_robust.losses._sample_weights import group_totals
from lightning_robust.methods._grouped import GroupedModule
from lightning_robust.methods._sharded_perturbation import backward_sharded
from lightning_robust.methods.base import MethodOptions


class GroupSAM(GroupedModule):
    """One group's loss shapes the perturbation and is taken at it. The other samples take a plain gradient.

    Args:
        model: A network or the name of one.
        rho: The radius ρ of the ball of weights. At 0 this is :class:`ERM`.
        group: The disadvantaged group's number or name. By default each batch's group with the highest mean loss.
    """

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        rho: float = 0.05,
        group: int | str | None = None,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.rho = number("rho", rho, at_least=0)
        self.group = group if group is None or isinstance(group, str) else whole_number("group", group, at_least=0)

    def prepare(self) -> None:
        super().prepare()
        self._group_id = None
        if isinstance(self.group, str):
            self._group_id = self.facts.group_names.index(one_of("group", self.group, self.facts.group_names))
        elif self.group is not None:
            self._group_id = whole_number("group", self.group, at_least=0, at_most=self._num_groups - 1)

    def training_loss(self, batch: Batch) -> Tensor:
        plain = chosen = torch.empty(0)

        def group_loss(logits: Tensor, batch: Batch) -> Tensor:
            nonlocal plain, chosen
            plain = self._joined(self.sample_losses(logits, batch.target))
            chosen = self._disadvantaged(plain.detach(), self._joined(self._groups(batch)))
            return (plain * chosen).sum() / chosen.sum().clamp(min=1)

        def mixed_loss(logits: Tensor, batch: Batch) -> Tensor:
            return torch.where(chosen, self._joined(self.sample_losses(logits, batch.target)), plain).mean()

        ascent = self.objective(self.model, batch, update=False, task_loss=group_loss)
        if self._is_sharded:
            # The weights are about to move in place, so the plain part is descended now.
            others = (plain * ~chosen).mean() / self.trainer.accumulate_grad_batches
            backward_sharded(self.model, others, retain_graph=True)
            plain = plain.detach()
        perturbed = self._perturbed(ascent, self.rho, retain_graph=True)
        return self.objective(perturbed, batch, task_loss=mixed_loss)

    def _disadvantaged(self, losses: Tensor, groups: Tensor) -> Tensor:
        if self._group_id is not None:
            return groups == self._group_id
        means = group_totals(losses.float(), groups) / group_totals(torch.ones_like(groups), groups)
        return groups == groups.gather(0, means.argmax(0, keepdim=True))
