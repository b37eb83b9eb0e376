"""A module's constructor arguments as plain values, so that checkpoints open with ``weights_only=True``.

Objects take LightningCLI's form, ``{"class_path": ..., "init_args": ...}``. One of this library's objects can
be described that way if it keeps each constructor argument in an attribute of the same name.
"""

import functools
import inspect
import math
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_robust.tasks import Task

_PACKAGE = "lightning_robust"
_LONGEST_LIST = 100_000


class NotPlainError(Exception):
    """The value is a Python object that only its owner can supply again."""


def constructor_arguments(instance: object) -> dict[str, Any]:
    """The arguments of the outermost ``__init__`` that is now running for `instance`, defaults included."""
    arguments: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            names, _, keywords, values = inspect.getargvalues(frame)
            if names and values.get(names[0]) is instance:
                arguments = {name: values[name] for name in names[1:] if name in values}
                arguments.update(values.get(keywords or "", {}))
        frame = frame.f_back
    return arguments


def class_path(cls: type) -> str:
    """The shortest public import path of `cls`, which outlives moves between private modules."""
    parts = cls.__module__.split(".")
    for end in range(2, len(parts) + 1):
        if getattr(sys.modules.get(".".join(parts[:end])), cls.__name__, None) is cls:
            return ".".join([*parts[:end], cls.__name__])
    return f"{cls.__module__}.{cls.__qualname__}"


def describe(value: Any) -> Any:
    """`value` as numbers, text, lists and dicts. Raises :class:`NotPlainError` if that would lose anything."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if value.ndim > 1 or math.prod(value.shape) > _LONGEST_LIST:
            raise NotPlainError
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [describe(item) for item in value]
    if isinstance(value, Mapping):
        return {describe(key): describe(item) for key, item in value.items()}
    factory, keywords = value, {}
    if isinstance(value, functools.partial) and not value.args:
        factory, keywords = value.func, value.keywords
    if isinstance(factory, type) and issubclass(factory, Optimizer | LRScheduler):
        if factory.__module__.split(".")[0] not in ("torch", "timm", _PACKAGE):
            raise NotPlainError
        return {"class_path": class_path(factory), "init_args": describe(keywords)}
    return {"class_path": class_path(_own_class(value)), "init_args": describe(constructor_fields(value))}


def constructor_fields(instance: Any) -> dict[str, Any]:
    """The arguments that `instance` was made with, from its attributes or, for a user's class, its hparams too."""
    cls = type(instance)
    stored: Mapping[str, Any] = {}
    if cls.__module__.split(".")[0] == _PACKAGE:
        names = _parameter_names(cls)
    else:
        parameters, stored = inspect.signature(cls).parameters.values(), getattr(instance, "hparams", {})
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters):
            raise NotPlainError
        names = [p.name for p in parameters]
    if not all(name in stored or hasattr(instance, name) for name in names):
        raise NotPlainError
    return {name: stored[name] if name in stored else getattr(instance, name) for name in names}


def describe_importable(instance: Any) -> dict[str, Any]:
    """As :func:`describe`, also for a user's importable class that keeps its arguments as attributes or hparams."""
    cls = type(instance)
    is_importable = cls.__module__ != "__main__" and getattr(sys.modules.get(cls.__module__), cls.__name__, 0) is cls
    if instance is None or not is_importable:
        raise NotPlainError
    return describe(instance) if cls.__module__.split(".")[0] == _PACKAGE else describe_attributes(instance)


def describe_attributes(instance: Any) -> dict[str, Any]:
    """`instance` as its class, with each constructor argument read from its hparams or attributes."""
    return {"class_path": class_path(type(instance)), "init_args": describe(constructor_fields(instance))}


def revive(value: Any) -> Any:
    """The inverse of :func:`describe`, also for what LightningCLI stored."""
    if isinstance(value, list):
        return [revive(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if "class_path" not in value:
        return {key: revive(item) for key, item in value.items()}
    cls = trusted_class(value["class_path"])
    arguments = revive({**value.get("init_args", {}), **value.get("dict_kwargs", {})})
    return functools.partial(cls, **arguments) if issubclass(cls, Optimizer | LRScheduler) else cls(**arguments)


def trusted_class(path: str) -> type:
    """The class at `path`. A checkpoint may not import other packages or call arbitrary things."""
    module_name, _, name = path.rpartition(".")
    is_own = module_name.split(".")[0] == _PACKAGE
    is_known = is_own or module_name.split(".")[0] in ("torch", "torchvision", "timm")
    cls = getattr(import_module(module_name) if is_known else sys.modules.get(module_name), name, None)
    if isinstance(cls, type) and (
        issubclass(cls, nn.Module | Optimizer | LRScheduler | Task) or cls.__module__.split(".")[0] == _PACKAGE
    ):
        return cls
    raise NotPlainError(path)


def _own_class(value: Any) -> type:
    cls = type(value)
    if cls.__module__.split(".")[0] != _PACKAGE or class_path(cls).split(".")[-2].startswith("_"):
        raise NotPlainError
    return cls


def _parameter_names(cls: type) -> list[str]:
    owners = [base for base in cls.__mro__ if base.__module__.startswith(_PACKAGE) and "__init__" in vars(base)]
    names: list[str] = []
    for owner in owners:
        parameters = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
        names += [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return list(dict.fromkeys(names))
