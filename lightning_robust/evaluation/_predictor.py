"""A model as the probes call it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.batch import count_samples
from lightning_robust.facts import DataFacts
from lightning_robust.models._activations import first_tensor, recording_outputs
from lightning_robust.models._head import find_head, recording_inputs
from lightning_robust.tasks import Multiclass, Task


class Predictor(nn.Module):
    """Maps inputs to the outputs of a task, and to the features on the way.

    Args:
        module: Any nn.Module. One of this library's methods brings its own task, network and head.
        task: What it predicts. By default the method's own, else one class per sample.
        precision: Makes the context of each forward pass, such as autocast.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        task: Task | None = None,
        precision: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        super().__init__()
        self.module: Any = module
        self.is_method = isinstance(getattr(module, "facts", None), DataFacts) and hasattr(module, "record")
        own = getattr(module, "task", None)
        self.task: Task = task or (own if isinstance(own, Task) else Multiclass())
        self._precision, self.training = precision, module.training

    @property
    def network(self) -> nn.Module:
        """A method keeps its network in `model`, and may hold layers of its own beside it."""
        return self.module.model if self.is_method else self.module

    @property
    def head(self) -> nn.Module | None:
        """The last layer, if there is one whose input can be recorded."""
        name = getattr(self.module, "head", None)
        try:
            head = find_head(self.network, name if isinstance(name, str) else None)
        except ValueError:
            if isinstance(name, str):
                raise
            return None
        return None if isinstance(head, torch.jit.ScriptModule) else head

    @property
    def trains_only_head(self) -> bool:
        """A network frozen as a whole is taken to have been trained as a whole."""
        weights, head = list(self.network.parameters()), self.head
        trained = [weight for weight in weights if weight.requires_grad] or weights
        return head is not None and set(trained) <= set(head.parameters())

    def forward(self, inputs: Any) -> Tensor:
        return self.task.outputs(self.call, inputs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """What the module returns, before the task reads it."""
        with self._precision():
            returned = self.module(*args, **kwargs)
        # A network may squeeze away the batch axis of a single sample.
        is_squeezed = isinstance(returned, Tensor) and returned.ndim == 1 and len(returned) > 1
        return returned[None] if is_squeezed and args and len(args[0]) == 1 else returned

    def with_features(self, inputs: Tensor, layers: Sequence[str] = ()) -> tuple[Any, list[Tensor]]:
        """What the module returns, and the outputs of `layers`; by default the head's input, if there is one."""
        if layers:
            names = [self.layer_name(name) for name in layers]
            with recording_outputs(self.module, names) as outputs:
                returned = self.call(inputs)
            return returned, [outputs[name] for name in names]
        if (head := self.head) is None:
            return self.call(inputs), []
        with recording_inputs(head) as seen:
            returned = self.call(inputs)
        return returned, [first_tensor(last) for last in seen[-1:] if len(last) == count_samples(inputs)]

    def layer_name(self, name: str) -> str:
        """Names may leave out the `model.` under which a method keeps its network."""
        known = dict(self.module.named_modules())
        return next((full for full in (name, f"model.{name}", f"model.backbone.{name}") if full in known), name)
