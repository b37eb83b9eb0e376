"""Naming a set of settings, so that a stored result is found again and a stale one is not.

Plain values stand for themselves, arrays for their content, and objects for their public attributes. A function
stands for its code and the values that it refers to. Folders of stored runs carry these names, so the rule is fixed.
"""

import functools
import hashlib
import json
import pickle
import types
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_robust.config._arguments import NotPlainError, describe

#: Constructor arguments that version 0.1 did not have, with their defaults. Left so, they do not change a name.
#: A name whose default differs between classes is listed for each.
LATER_ARGUMENTS: dict[str, Any] = {
    "adapter": None,
    "checkpoint_weights": "all",
    "augmentations": 1,
    "class_budgets": None,
    "class_order": None,
    "cosine_head": False,
    "least_budget": 0.5,
    "column_names": None,
    "dense": None,
    "features": "trained",
    "group_attributes": None,
    "keep_overlap": False,
    "FrozenFeatures.preprocessing": "published",
    "TimmClassifier.preprocessing": "auto",
    "perturb_every": 1,
    "skip_damaged": False,
    "task": "multiclass",
    "unit_names": None,
    "FrozenFeatures.cache_dir": None,
    **dict.fromkeys(["val_path", "test_where", "text", "audio", "mask", "label_separator", "pattern"]),
    **{
        f"{source}.task": None
        for source in ("Table", "Adult", "Dutch", "CelebA", "CheXpert", "FairFace", "LFW", "UTKFace")
    },
    "Step.task": None,
    "Table.class_names": None,
    "Table.duration": 5.0,
    "Table.ignore_label": 255,
    "Table.sample_rate": 16_000,
}


def fingerprint(*parts: Any) -> str:
    """A short name that changes whenever a setting does, so that a stale result is never taken for a new one."""
    identity = _without_later_defaults(_identity(parts, set()))
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]


def is_yaml(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return all(map(is_yaml, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, bool | int | float | str)


def is_later_default(class_path: str, name: str, value: Any) -> bool:
    keys = name, f"{class_path.rpartition('.')[2]}.{name}"
    return any((key, value) in LATER_ARGUMENTS.items() for key in keys)


def _without_later_defaults(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_later_defaults(item) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(given := value.get("init_args"), dict):
        owner = str(value.get("class_path"))
        kept = {key: item for key, item in given.items() if not is_later_default(owner, key, item)}
        value = value | {"init_args": kept}
    return {key: _without_later_defaults(item) for key, item in value.items()}


def _identity(value: Any, seen: set[int]) -> Any:
    """Plain data that stands for `value`, following functions into their code and what it refers to."""
    if isinstance(value, Tensor):
        return hashlib.sha256(value.detach().cpu().double().numpy().tobytes()).hexdigest()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if hasattr(type(value), "__arrow_c_stream__") and isinstance(value, Sized):  # A data frame.
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    if isinstance(value, Mapping):
        return {str(key): _identity(item, seen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_identity(item, seen) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    try:
        return describe(value)
    except NotPlainError:
        pass
    if isinstance(value, type | types.ModuleType) or id(value) in seen:
        return getattr(value, "__name__", type(value).__name__)
    seen = seen | {id(value)}
    if isinstance(value, functools.partial):
        parts: Any = [value.func, value.args, value.keywords]
    elif isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, types.CodeType):
        parts = [value.co_code.hex(), value.co_consts, value.co_names]
    elif isinstance(value, types.FunctionType):
        used = [value.__globals__.get(name) for name in _global_names(value.__code__)]
        used = [item for item in used if not callable(item) or getattr(item, "__module__", 0) == value.__module__]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, closure, used]
    elif isinstance(value, nn.Module):
        parts = [repr(value), value.state_dict()]
    else:
        attributes = getattr(value, "__dict__", {}).items()
        # Private attributes may be caches, but plain ones are often settings, as `save_hyperparameters` leaves them.
        parts = {key: item for key, item in attributes if key != "trainer" and (key[0] != "_" or is_yaml(item))}
    return [type(value).__name__, _identity(parts, seen)]


def _global_names(code: types.CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for inner in nested for name in _global_names(inner))]
