"""A subclass's `training_step` and `configure_optimizers`, written for Lightning's automatic loop."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from lightning_robust._lightning import attached_trainer
from lightning_robust.methods._overrides import STEP_CALLS
from lightning_robust.methods._replay import replayable
from lightning_robust.protocols import is_private


def run_own_step(module: Any, step: partial) -> Any:
    """Call a subclass's `training_step`, and train on the loss that it returns if it has taken no step itself."""
    if (trainer := attached_trainer(module)) is None or not trainer.training or module.automatic_optimization:
        return step()
    module._reached.difference_update(STEP_CALLS)
    replay, steps_before = replayable(module, *step.args[1:], **step.keywords), module.global_step
    output = step()
    loss = loss_in(output)
    is_manual = "manual_backward" in module._reached or module.global_step != steps_before
    if "training_step" in module._reached or (loss is None and not is_manual and not module._has_own_loss):
        return output
    if is_private(module):
        raise TypeError(
            f"The `training_step` of {type(module).__name__} bypasses the private step. Call "
            "`super().training_step`, and pass the loss of each record as `criterion`."
        )
    if is_manual:
        return output

    def repeat() -> Tensor:
        return loss_in(replay(partial(step.func, module)))

    module._has_own_loss, descended = True, loss
    if loss is not None and "objective" not in module._reached:
        descended = None if len(module.penalties) else module._from_scalar_loss(loss, repeat)
        if descended is None:
            raise TypeError(
                f"The `training_step` of {type(module).__name__} returns a loss of its own, to which the method or "
                "its penalties cannot be applied: only ERM and SAM without penalties work from that. Override "
                "`training_loss` or `task_loss` instead, or return `super().training_step(batch, batch_idx)`."
            )
    module._advance(trainer.fit_loop.batch_idx, partial(module._backward, descended))
    return {**output, "loss": loss.detach()} if isinstance(output, Mapping) and loss is not None else output


def run_own_optimizers(module: Any, configure: Callable[[], Any]) -> Any:
    """Call a subclass's `configure_optimizers`, and keep the ``monitor`` that Lightning drops in manual mode."""
    configured = configure()
    entries = [] if module.automatic_optimization else [configured]
    for entry in entries:
        if isinstance(entry, dict):
            module.scheduler_monitor = entry.pop("monitor", None) or module.scheduler_monitor
            entries.append(entry.get("lr_scheduler"))
        elif isinstance(entry, list | tuple):
            entries.extend(entry)
    return configured


def closure_of(loss: Tensor | None, optimizer: Any) -> Callable[[], Tensor | None]:
    """What an optimizer's `step` is given: the gradient is there already, and cannot be taken again."""
    losses = [loss]

    def closure() -> Tensor | None:
        if not losses:
            raise ValueError(
                f"{type(optimizer).__name__} evaluates the loss several times in a step, and a method takes one "
                "gradient per step. Use another optimizer, such as AdamW or SGD."
            )
        return losses.pop()

    return closure


def loss_in(output: Any) -> Any:
    """The loss to descend in what a `training_step` returned, or None."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.requires_grad else None
