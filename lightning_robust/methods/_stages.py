"""Methods that change course part of the way through one `fit`."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Unpack

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_robust._checks import number
from lightning_robust._distributed import world_size
from lightning_robust._passes import evaluation_mode
from lightning_robust.batch import Batch
from lightning_robust.methods._trainer_support import total_steps
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.models._head import find_heads
from lightning_robust.tasks import Multiclass


def training_length(trainer: Trainer) -> int:
    """The number of optimizer steps in the whole run, which a method with stages cannot do without."""
    if math.isinf(steps := total_steps(trainer)):
        raise ValueError(
            f"{type(trainer.lightning_module).__name__} changes course part of the way through training, so it "
            "needs to know the length. Set `max_steps`, or `max_epochs` with a dataloader that has a length."
        )
    return int(steps)


class HeadOptions(MethodOptions, total=False):
    """The keywords of `HeadRetraining`, for editors to offer in its subclasses."""

    head_fraction: float
    head_learning_rate: float | None


class HeadRetraining(RobustModule):
    """Trains the whole network, then the head alone on `head_loss` with a fresh optimizer state and rate.

    The stage follows from `global_step`, so a run resumes in either one with no state of its own.

    Args:
        model: A network or the name of one.
        head_fraction: The last part of the optimizer steps that is given to the head. At 0 this is :class:`ERM`;
            at 1 the head of a trained network is retrained.
        head_learning_rate: The rate from which the second stage decays along a cosine. By default the
            optimizer's own for GML, and a twentieth of it for LOS. `scheduler` and `criterion` apply to the
            first stage.
    """

    supported_tasks = (Multiclass,)

    # The default `head_learning_rate`, as a multiple of the optimizer's.
    _relative_head_rate: ClassVar[float] = 1.0

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        head_fraction: float = 0.1,
        head_learning_rate: float | None = None,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.head_fraction = number("head_fraction", head_fraction, at_least=0, at_most=1)
        self.head_learning_rate = (
            None if head_learning_rate is None else number("head_learning_rate", head_learning_rate, above=0)
        )
        self._head_steps = range(0)

    def head_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The task loss of the second stage."""
        raise NotImplementedError

    def prepare(self) -> None:
        if not any(weight.requires_grad for weight in self._head_weights()):
            raise ValueError(
                f"{type(self).__name__} retrains the network's head, which has no trainable weights. Unfreeze it, "
                "or name the last layer with `head=`."
            )

    def training_loss(self, batch: Batch) -> Tensor:
        if self.global_step not in self._head_steps:
            return self.objective(self.model, batch)
        backbone = self._backbone_weights()
        with evaluation_mode(self.model), _without_gradients(backbone):
            loss = self.objective(self.model, batch, task_loss=self.head_loss)
        # DDP waits for a gradient of every weight it was set up with. These zeros are dropped before the step.
        return loss + 0 * sum(weight.flatten()[:1].sum() for weight in backbone) if world_size() > 1 else loss

    def on_train_start(self) -> None:
        for schedule in self._schedules():
            if schedule.last_epoch < self.global_step:
                # Resumed in the second stage, whose rate the first one's schedule must not take for a user's.
                for group, rate in zip(schedule.optimizer.param_groups, schedule.get_last_lr(), strict=False):
                    group["lr"] = rate
        for group in self.trainer.optimizers[0].param_groups:
            group.pop("head_lr", None)
        super().on_train_start()
        total = training_length(self.trainer)
        self._head_steps = range(round((1 - self.head_fraction) * total), total)
        for schedule in self._schedules():
            self._size(schedule, self._head_steps.start)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self.global_step not in self._head_steps:
            return
        optimizer = self.trainer.optimizers[0]
        done = self._head_steps.index(self.global_step) / len(self._head_steps)
        if done == 0:
            # Momentum and step sizes were gathered under another loss.
            for weight in self._head_weights():
                optimizer.state.pop(weight, None)
        rate = self.head_learning_rate or self._relative_head_rate * (self.learning_rate or optimizer.defaults["lr"])
        for group in optimizer.param_groups:
            if group.get("head_lr"):
                # What a callback did to the rate lasts, also over a resume.
                group["head_scale"] = group.get("head_scale", 1.0) * group["lr"] / group["head_lr"]
            group["lr"] = group["head_lr"] = group.get("head_scale", 1.0) * rate * (1 + math.cos(math.pi * done)) / 2

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self.global_step in self._head_steps:
            # An optimizer skips a weight without a gradient, but applies decay and momentum to one with zeros.
            for weight in self._backbone_weights():
                weight.grad = None
        super().on_before_optimizer_step(optimizer)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if self.global_step <= self._head_steps.start:
            super().lr_scheduler_step(scheduler, metric)

    def on_train_end(self) -> None:
        if self.head_fraction and self.global_step <= self._head_steps.start:
            warnings.warn(
                f"Training ended after {self.global_step} steps, before {type(self).__name__} retrained the head. "
                "Resume it, train without early stopping, or raise `head_fraction`.",
                stacklevel=1,
            )

    def _head_weights(self) -> list[nn.Parameter]:
        return [weight for head in find_heads(self.model, self.head) for weight in head.parameters()]

    def _backbone_weights(self) -> list[nn.Parameter]:
        head = set(self._head_weights())
        return [weight for weight in self.model.parameters() if weight.requires_grad and weight not in head]


@contextmanager
def _without_gradients(weights: Sequence[Tensor]) -> Iterator[None]:
    for weight in weights:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)
