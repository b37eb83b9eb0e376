"""FairSAM: Fair Classification on Corrupted Image Data Through Sharpness-Aware Minimization."""

from typing import Literal, Unpack

from torch import Tensor, nn

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust.batch import Batch
from lightning_robust.losses._last_layer import last_layer_gradient_norms, recording_layers
from lightning_robust.losses._sample_weights import (
    fair_sample_weights,
    first_order_sharpness,
    mean_of_group_means,
    second_order_sharpness,
)
from lightning_robust.methods._grouped import GroupedModule
from lightning_robust.methods.base import MethodOptions
from lightning_robust.models._head import find_head, recording_inputs
from lightning_robust.tasks import Multiclass
from lightning_robust.tasks._network import TaskNetwork


class FairSAM(GroupedModule):
    """SAM whose perturbation, and whose descent, give every group the same say. Trains on clean images.

    Within a group, sharper samples weigh more in the perturbation. The descent follows the mean of the
    groups' mean losses. A group that is missing from a batch is skipped.

    Args:
        model: A network or the name of one.
        rho: The radius ρ of the ball of weights.
        sharpness: ``first_order`` is free. ``second_order`` costs three more forward passes, in fp32.
        probe_std: The standard deviation, per weight, of the second-order estimate's random probe.
        perturb_every: Perturb on every k-th optimizer step only. The steps between are ordinary ones, at half the cost.
    """

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        rho: float = 0.05,
        sharpness: Literal["first_order", "second_order"] = "first_order",
        probe_std: float = 1e-3,
        perturb_every: int = 1,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.rho = number("rho", rho, at_least=0)
        self.sharpness = one_of("sharpness", sharpness, ("first_order", "second_order"))
        self.probe_std = number("probe_std", probe_std, above=0)
        self.perturb_every = whole_number("perturb_every", perturb_every)

    def training_loss(self, batch: Batch) -> Tensor:
        if self.global_step % self.perturb_every:
            return self.objective(self.model, batch)
        if self.sharpness == "second_order":
            ascent = self._second_order_ascent(batch)
        elif isinstance(self.task, Multiclass):
            ascent = self._first_order_ascent(batch)
        else:
            ascent = self._last_layer_ascent(batch)
        return self.objective(self._perturbed(ascent, self.rho), batch)

    def task_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        losses = self.sample_losses(logits, batch.target)
        return mean_of_group_means(self._joined(losses), self._joined(self._groups(batch)))

    def _fair_mean(self, losses: Tensor, sharpness: Tensor, batch: Batch) -> Tensor:
        weights = fair_sample_weights(self._joined(sharpness), self._joined(self._groups(batch)))
        return _weighted_mean(self._joined(losses), weights)

    def _first_order_ascent(self, batch: Batch) -> Tensor:
        head = find_head(self.model, self.head)
        has_bias = getattr(head, "bias", None) is not None

        def weighted_loss(logits: Tensor, batch: Batch) -> Tensor:
            if not seen:
                raise ValueError("FairSAM reads the input of the head, which was never called. Name it with `head=`.")
            losses = self.sample_losses(logits, batch.target)
            sharpness = first_order_sharpness(losses, logits, seen[-1], self.rho, bias=has_bias)
            return self._fair_mean(losses, sharpness, batch)

        with recording_inputs(head) as seen:
            return self.objective(self.model, batch, update=False, task_loss=weighted_loss)

    def _last_layer_ascent(self, batch: Batch) -> Tensor:
        """The first-order estimate where the last layer may see many rows of a sample: tokens, pixels or answers."""

        def weighted_loss(logits: Tensor, batch: Batch) -> Tensor:
            losses = self.sample_losses(logits, batch.target)
            sharpness = losses.detach() + self.rho * last_layer_gradient_norms(losses, calls)
            return self._fair_mean(losses, sharpness, batch)

        with recording_layers(self.model if self.head is None else find_head(self.model, self.head)) as calls:
            return self.objective(self.model, batch, update=False, task_loss=weighted_loss)

    def _second_order_ascent(self, batch: Batch) -> Tensor:
        def weighted_loss(logits: Tensor, batch: Batch) -> Tensor:
            return _weighted_mean(self.sample_losses(logits, batch.target), weights)

        sharpness = second_order_sharpness(
            TaskNetwork(self.model, self.task),
            batch.inputs,
            batch.target,
            criterion=self._checked_losses,
            probe_std=self.probe_std,
        )
        weights = fair_sample_weights(sharpness, self._groups(batch), uniform_share=0.0)
        return self.objective(self.model, batch, update=False, task_loss=weighted_loss)

    def _checked_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        self._checked(logits, target)
        return self.sample_losses(logits, target)


def _weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    # Dividing keeps the direction of the gradient, and the loss on the scale that the penalties expect.
    return (weights * losses).sum() / weights.sum()
