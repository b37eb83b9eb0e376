"""The protocol through which a method calls its penalties."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_robust.batch import call_network
from lightning_robust.facts import DataFacts
from lightning_robust.tasks import Task


@dataclass(frozen=True, kw_only=True)
class Step:
    """One forward pass of training, as a penalty sees it.

    Attributes:
        model: The network, holding the weights of this pass (the perturbed ones in SAM's second pass).
        inputs: What the network was given (adversarial examples in adversarial training).
        target: Labels ``(B,)``, or soft labels ``(B, K)``.
        group: Group ids ``(B,)``, or None.
        logits: ``(B, K)``.
        task_loss: The scalar loss before penalties.
        progress: The fraction of training done; 1 if training has no set end.
        update: False in an extra pass, in which a penalty must not change its state or talk to other ranks.
        watched: What this penalty's `watch` yielded.
        task: What is predicted, if a method took the step.
    """

    model: nn.Module
    inputs: Any
    target: Tensor
    group: Tensor | None = None
    logits: Tensor
    task_loss: Tensor
    progress: float = 1.0
    update: bool = True
    watched: Any = None
    task: Task | None = None

    def outputs(self, inputs: Any) -> Any:
        """What `logits` would be for other `inputs`."""
        return call_network(self.model, inputs) if self.task is None else self.task.outputs(self.model, inputs)


class Penalty(nn.Module):
    """Subclass this and write `penalize`. Keep state in buffers, and it is checkpointed.

    >>> class LogitNorm(Penalty):
    ...     def penalize(self, step):
    ...         return 1e-3 * step.logits.square().mean()
    """

    def prepare(self, model: nn.Module, facts: DataFacts, *, head: str | None = None) -> None:
        """Called before training and before a checkpoint is restored. `head` is the method's argument."""

    def watch(self, model: nn.Module) -> AbstractContextManager[Any]:
        """Entered around the forward pass, to record activations. What it yields becomes `Step.watched`."""
        return nullcontext()

    def penalize(self, step: Step) -> Tensor:
        """The scalar to add to the loss, weight included."""
        raise NotImplementedError(f"{type(self).__name__} must define `penalize(step)`.")
