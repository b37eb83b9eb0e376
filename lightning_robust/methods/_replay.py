"""Running a user's `training_step` a second time, as if the first had not happened, and leaving no trace."""

import copy
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_robust.methods._random_streams import random_rewinder

_TORCHS_OWN = frozenset(vars(nn.Module()))


def replayable(module: Any, *args: Any, **kwargs: Any) -> Callable[[Callable[..., Any]], Any]:
    """Call this before a step that takes these arguments. The result runs that step again, once.

    The replay draws the same random numbers and logs nothing. It works on copies, taken now, of the batch and of
    each layer's buffers and attributes: so BatchNorm, metrics, counters, lists of outputs and a teacher's moving
    average see the batch once.
    """
    rewind, memo = random_rewinder(module.device), dict[int, Any]()
    # A step may scale its inputs in place, or pop the labels.
    args, kwargs = apply_to_collection((args, kwargs), Tensor, Tensor.clone, allow_frozen=True)
    earlier = []
    for layer in module.modules():
        own = {name: value for name, value in vars(layer).items() if name not in _TORCHS_OWN}
        earlier.append((vars(layer), vars(layer) | _copied(own, memo)))
        earlier.append((layer._buffers, _copied(dict(layer._buffers.items()), memo)))
    averages = [(weight, weight.data.clone()) for weight in _possible_averages(module)]

    def replay(step: Callable[..., Any]) -> Any:
        with ExitStack() as undo:

            def substitute(slots: Any, values: dict[str, Any]) -> None:
                undo.callback(_fill, slots, dict(slots.items()))
                _fill(slots, values)

            undo.callback(random_rewinder(module.device))
            rewind()
            for slots, values in earlier:
                substitute(slots, values)
            for weight, values in averages:
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = values
            # `log_dict` goes through `log`.
            substitute(vars(module), vars(module) | {"log": _ignore, "print": _ignore})
            for logger in module.loggers:
                substitute(vars(logger), vars(logger) | {"log_metrics": _ignore})
            return step(*args, **kwargs)

    return replay


def _possible_averages(module: Any) -> list[nn.Parameter]:
    """The weights that no optimizer moves, and that are shaped like one that it does. A frozen base may be huge."""
    held = (weight for own in module.trainer.optimizers for group in own.param_groups for weight in group["params"])
    stepped = {weight for weight in held if weight.requires_grad and not is_lazy(weight)}
    shapes = {weight.shape for weight in stepped}
    others = (weight for weight in module.parameters() if weight not in stepped and not is_lazy(weight))
    return [weight for weight in others if weight.shape in shapes]


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """Enough of a copy that the usual changes to `value` do not reach it. What was shared stays shared."""
    if isinstance(value, Tensor):
        if id(value) not in memo:
            is_weight = isinstance(value, nn.Parameter) or is_lazy(value) or value.requires_grad
            memo[id(value)] = value if is_weight else value.clone()
        return memo[id(value)]
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            if (new := _copied(item, memo)) is not item:
                copied[key] = new
        return copied
    if isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState):
        return copy.deepcopy(value, memo)
    return copy.copy(value) if isinstance(value, list | set | deque | np.ndarray) else value


def _fill(slots: Any, values: dict[str, Any]) -> None:
    # Item by item, which is all that the buffers of a scripted layer allow.
    for name in set(slots.keys()) - values.keys():
        del slots[name]
    for name, value in values.items():
        slots[name] = value


def _ignore(*_: Any, **__: Any) -> None:
    pass
