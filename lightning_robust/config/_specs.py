"""Building methods, DataModules and trainers from what LightningCLI would read in a YAML file."""

import copy
import functools
import hashlib
import json
import types
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_robust.config._arguments import NotPlainError, describe
from lightning_robust.config._parse_errors import PACKAGES_WITH_CLASSES, plain_cause


def import_named_classes() -> None:
    """A bare class name resolves only among classes that have been imported."""
    for package in PACKAGES_WITH_CLASSES:
        import_module(f"lightning_robust.{package}")


def read_spec(spec: Any, key: str) -> Any:
    """Turn a class name or the path of a YAML file into a dict. `key` picks a section if the file has it."""
    if not isinstance(spec, str | Path):
        return spec
    if Path(spec).suffix.lower() not in (".yaml", ".yml"):
        return {"class_path": str(spec)}
    try:
        content = yaml.safe_load(Path(spec).read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{spec} is not valid YAML in UTF-8: {plain_cause(str(error))}") from error
    if not isinstance(content, Mapping) or not {key, "class_path"} & set(content):
        raise ValueError(f"{spec} has neither `{key}:` nor `class_path:`. Point to a config that names a class.")
    return content.get(key, content)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` on top. Nested settings are kept unless the change names another class."""
    result = dict(base)
    for key, value in changes.items():
        old = result.get(key)
        if isinstance(old, str) and isinstance(value, Mapping) and set(value) == {"init_args"}:
            old = {"class_path": old}
        is_nested = isinstance(old, Mapping) and isinstance(value, Mapping)
        if is_nested and value.get("class_path", old.get("class_path")) == old.get("class_path"):  # type: ignore[union-attr]
            value = merged(old, value)  # type: ignore[arg-type]
        result[key] = value
    return result


def with_arguments(spec: Any, arguments: Mapping[str, Any], *, as_defaults: bool = False) -> Any:
    """`spec` with constructor arguments added, over its own or, as defaults, under them."""
    if not arguments:
        return spec
    if isinstance(spec, Mapping):
        own = spec.get("init_args") or {}
        return {**spec, "init_args": merged(arguments, own) if as_defaults else merged(own, arguments)}
    if isinstance(spec, nn.Module) or not callable(spec):
        raise TypeError(f"Cannot give arguments to a {type(spec).__name__} that exists already. Pass its class.")
    own = spec.keywords if as_defaults and isinstance(spec, functools.partial) else {}
    return functools.partial(spec, **{**arguments, **own})


def build(spec: Any, base: type) -> Any:
    """An instance of `base` from a dict with ``class_path``, or from a callable without arguments."""
    if isinstance(spec, Mapping):
        return _instantiate(_parser(base), spec)
    if isinstance(spec, functools.partial):
        # Shared arguments, such as a network or a penalty, would carry one run's training into the next.
        own = {name: _own_copy(value) for name, value in spec.keywords.items()}
        spec = functools.partial(spec.func, *spec.args, **own)
    built = spec if isinstance(spec, base) else spec()
    if not isinstance(built, base):
        raise TypeError(f"Expected a {base.__name__}, but got a {type(built).__name__}. Return one from the callable.")
    return built


def _own_copy(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    return copy.deepcopy(value) if any(isinstance(item, nn.Module) for item in items) else value


def build_trainer(options: Mapping[str, Any]) -> Trainer:
    """A Trainer from options in YAML's form. Options that are objects already are copied for each run."""
    objects = {key: value for key, value in options.items() if not is_yaml(value)}
    plain = {key: value for key, value in options.items() if key not in objects}
    return Trainer(**_instantiate(_parser(Trainer), plain).as_dict() | copy.deepcopy(objects))


def fingerprint(*parts: Any) -> str:
    """A short name that changes whenever a setting does, so that a stale result is never taken for a new one."""
    return hashlib.sha256(json.dumps(_identity(parts, set()), sort_keys=True).encode()).hexdigest()[:10]


@functools.cache
def _parser(base: type) -> ArgumentParser:
    import_named_classes()
    parser = ArgumentParser(exit_on_error=False)
    if base is Trainer:
        parser.add_class_arguments(Trainer, "value", instantiate=False)
    else:
        parser.add_subclass_arguments(base, "value", fail_untyped=False)
    return parser


def _instantiate(parser: ArgumentParser, spec: Mapping[str, Any]) -> Any:
    try:
        return parser.instantiate(parser.parse_object({"value": copy.deepcopy(dict(spec))})).value
    except (ArgumentError, ValueError) as error:
        raise ValueError(plain_cause(str(error))) from error


def is_yaml(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return all(map(is_yaml, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, bool | int | float | str)


def _identity(value: Any, seen: set[int]) -> Any:
    """Plain data that stands for `value`, following functions into their code and what it refers to."""
    if isinstance(value, Tensor):
        return hashlib.sha256(value.detach().cpu().double().numpy().tobytes()).hexdigest()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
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
