"""A user's subclass may override Lightning's hooks without calling `super()`, as it could in a plain module."""

import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch.core.hooks import CheckpointHooks, ModelHooks

# The loop, the scores and the checkpoints live in these. If an override does not reach the library's, that runs next.
_HOOKS = (
    "configure_callbacks",
    "setup",
    "teardown",
    *(name for hooks in (ModelHooks, CheckpointHooks) for name in vars(hooks) if name.startswith("on_")),
)
#: What shows how far a user's `training_step` has taken matters into its own hands.
STEP_CALLS = ("training_step", "objective", "manual_backward")


def watch_overrides(cls: type, **handlers: Callable[..., Any]) -> None:
    """Have a library class note its calls in the module's `_reached`, and a user's class get its hooks completed.

    Each of `handlers` stands in for the user's override of that name, and gets the module and that override's call.
    """
    if _is_library(cls):
        for name in (*_HOOKS, *STEP_CALLS):
            function = getattr(cls, name, None)
            if function and (_is_library(function) or name in STEP_CALLS) and not hasattr(function, "is_watched"):
                setattr(cls, name, _noted(name, function))
        return
    for name, handler in ({name: functools.partial(_complete, name) for name in _HOOKS} | handlers).items():
        function = getattr(cls, name)
        owner = next(base for base in cls.__mro__ if name in vars(base))
        is_users = owner.__module__.split(".")[0] not in ("lightning", "lightning_robust")
        if is_users and not hasattr(function, "is_watched"):
            setattr(cls, name, _handled(name, function, handler))


def _complete(name: str, module: Any, call: functools.partial) -> Any:
    module._reached.discard(name)
    result = call()
    if name not in module._reached:
        owner = next((base for base in type(module).__mro__ if _is_library(base) and name in vars(base)), None)
        if owner is not None:
            getattr(owner, name)(*call.args, **call.keywords)
    return result


def _noted(name: str, function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._reached.add(name)
        return function(self, *args, **kwargs)

    noted.is_watched = True  # type: ignore[attr-defined]
    return noted


def _handled(name: str, function: Callable[..., Any], handler: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def handled(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(function, self, *args, **kwargs)
        # Only the outermost of several overrides is handled: the others are its `super()`.
        return handler(self, call) if getattr(type(self), name) is handled else call()

    handled.is_watched = True  # type: ignore[attr-defined]
    return handled


def _is_library(value: Any) -> bool:
    return value.__module__.startswith("lightning_robust.")
