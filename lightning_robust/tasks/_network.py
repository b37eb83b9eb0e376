"""A network as a task calls it, for code that takes an nn.Module from one tensor to another."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_robust.tasks._base import Task

TOKEN_METHODS = "For text, use ERM, SAM, FairSAM, GroupDRO, Reweighing, PMH or DPSGD."


class TaskNetwork(nn.Module):
    """Returns the task's outputs. Given a batch's `inputs`, it takes only their `continuous_part`."""

    def __init__(self, network: Callable[..., Any], task: Task, inputs: Any = None) -> None:
        super().__init__()
        self.network, self.task, self.inputs = network, task, inputs

    def forward(self, part: Any) -> Tensor:
        return self.task.outputs(self.network, with_continuous_part(self.inputs, part))


def continuous_part(inputs: Any) -> Tensor:
    """The tensor among `inputs` that an attack moves."""
    return inputs[_continuous_key(inputs)] if isinstance(inputs, Mapping) else inputs


def with_continuous_part(inputs: Any, part: Tensor) -> Any:
    """`inputs` with `part` in place of their `continuous_part`."""
    return {**inputs, _continuous_key(inputs): part} if isinstance(inputs, Mapping) else part


def _continuous_key(inputs: Mapping[str, Any]) -> str:
    floats = (key for key, values in inputs.items() if isinstance(values, Tensor) and values.is_floating_point())
    keys = [key for key in floats if not key.endswith("mask")]
    if len(keys) != 1:
        raise TypeError(
            f"An attack moves one tensor of continuous inputs, and among {', '.join(inputs)} there are {len(keys)}. "
            + TOKEN_METHODS
        )
    return keys[0]
