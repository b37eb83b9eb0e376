"""Building methods, DataModules and trainers from what LightningCLI would read in a YAML file."""

import copy
import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_robust.config._arguments import NotPlainError, constructor_fields, describe_importable
from lightning_robust.config._fingerprint import fingerprint, is_yaml
from lightning_robust.config._parse_errors import PACKAGES_WITH_CLASSES, plain_cause
from lightning_robust.config._repeated_keys import warn_of_repeated_keys

# The settings that each living DataModule was built from, which no guess from its attributes can better.
_BUILT_FROM = WeakIdKeyDictionary()


def import_named_classes() -> None:
    """A bare class name resolves only among classes that have been imported."""
    for package in PACKAGES_WITH_CLASSES:
        import_module(f"lightning_robust.{package}")


@dataclass(frozen=True, eq=False)
class Spec:
    """How to make an object.

    Attributes:
        source: A dict with ``class_path`` and ``init_args``, a callable, or the object itself.
    """

    source: Any

    @classmethod
    def read(cls, value: Any, key: str) -> "Spec":
        """Also takes a class name or the path of a YAML file. `key` picks a section if the file has it."""
        if not isinstance(value, str | Path):
            return cls(value)
        if Path(value).suffix.lower() not in (".yaml", ".yml"):
            return cls({"class_path": str(value)})
        try:
            content = yaml.safe_load(Path(value).read_bytes())
        except yaml.YAMLError as error:
            raise ValueError(f"{value} is not valid YAML in UTF-8: {plain_cause(str(error))}") from error
        warn_of_repeated_keys(value)
        if not isinstance(content, Mapping) or not {key, "class_path"} & set(content):
            raise ValueError(f"{value} has neither `{key}:` nor `class_path:`. Point to a config that names a class.")
        return cls(content.get(key, content))

    @classmethod
    def of(cls, instance: Any) -> "Spec":
        """The plain settings that `instance` was built from. Raises `NotPlainError` if no config can name it.

        A user's class must be importable, and keep its arguments as attributes or hyperparameters.
        """
        return cls(_BUILT_FROM[instance] if instance in _BUILT_FROM else describe_importable(instance))

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The keyword arguments that are given so far."""
        if isinstance(self.source, Mapping):
            return self.source.get("init_args") or {}
        return self.source.keywords if isinstance(self.source, functools.partial) else {}

    @functools.cached_property
    def digest(self) -> str:
        """A name for these settings. It is taken once, because use changes an object that was passed ready-made."""
        return fingerprint(self.source)

    def updated(self, arguments: Mapping[str, Any], *, as_defaults: bool = False) -> "Spec":
        """With constructor arguments added, over its own or, as defaults, under them.

        A dotted name such as ``criterion.eps`` sets one field of an argument, and keeps its others.
        """
        source, own = self.source, self.arguments
        if not arguments:
            return self
        arguments = _nested(arguments, own, is_plain=isinstance(source, Mapping))
        if isinstance(source, Mapping):
            return Spec({**source, "init_args": merged(arguments, own) if as_defaults else merged(own, arguments)})
        if isinstance(source, nn.Module) or not callable(source):
            raise TypeError(f"Cannot give arguments to a {type(source).__name__} that exists already. Pass its class.")
        return Spec(functools.partial(source, **{**arguments, **(own if as_defaults else {})}))

    def build(self, base: type) -> Any:
        """An instance of `base`, which is new unless `source` is one."""
        source = self.source
        if isinstance(source, Mapping):
            built = _instantiate(_parser(base), source)
            if isinstance(built, LightningDataModule):
                _BUILT_FROM[built] = source
            return built
        if isinstance(source, functools.partial):
            # Shared arguments, such as a network or a penalty, would carry one run's training into the next.
            own = {name: _own_copy(value) for name, value in source.keywords.items()}
            source = functools.partial(source.func, *source.args, **own)
        built = source if isinstance(source, base) else source()
        if not isinstance(built, base):
            raise TypeError(f"Expected a {base.__name__}, not a {type(built).__name__}. Return one from the callable.")
        return built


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


def _nested(arguments: Mapping[str, Any], own: Mapping[str, Any], *, is_plain: bool) -> dict[str, Any]:
    """`arguments` with each dotted name turned into the whole argument that it changes."""
    result = {name: value for name, value in arguments.items() if "." not in name}
    for path, value in arguments.items():
        name, _, rest = path.partition(".")
        if rest:
            current = result.get(name, own.get(name))
            if current is None and not name.endswith("options") and not is_plain:
                raise ValueError(f"`{path}` changes `{name}`, which the method is not given. Name it there too.")
            result[name] = _with_field(current, rest, value, name)
    return result


def _with_field(owner: Any, path: str, value: Any, owner_name: str) -> Any:
    """A copy of `owner` in which the field at the dotted `path` is `value`."""
    name, _, rest = path.removeprefix("init_args.").partition(".")

    def changed(fields: Any) -> Any:
        return _with_field(fields.get(name), rest, value, name) if rest else value

    if isinstance(owner, list | tuple) and name.isdecimal() and int(name) < len(owner):
        return [changed({name: item}) if index == int(name) else item for index, item in enumerate(owner)]
    if isinstance(owner, str):
        owner = {"class_path": owner}
    elif owner is None:
        owner = {} if owner_name.endswith("options") else {"init_args": {}}
    if isinstance(owner, Mapping):
        if not {"class_path", "init_args"} & set(owner):
            return {**owner, name: changed(owner)}
        fields = owner.get("init_args") or {}
        return {**owner, "init_args": {**fields, name: changed(fields)}}
    if isinstance(owner, type | functools.partial):
        return functools.partial(owner, **{name: changed(getattr(owner, "keywords", {}))})
    with suppress(NotPlainError):
        fields = constructor_fields(owner)
        # An attribute may have an argument's name and another value, which would rebuild another object.
        if fingerprint(constructor_fields(type(owner)(**fields))) == fingerprint(fields):
            return type(owner)(**{**fields, name: changed(fields)})
    raise ValueError(
        f"Cannot set `{name}` in `{owner_name}`, a {type(owner).__name__} that does not keep each argument in an "
        f"attribute of the same name. Give the whole of `{owner_name}` in each candidate."
    )


def _own_copy(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    return copy.deepcopy(value) if any(isinstance(item, nn.Module) for item in items) else value


def build_trainer(options: Mapping[str, Any]) -> Trainer:
    """A Trainer from options in YAML's form. Options that are objects already are copied for each run."""
    objects = {key: value for key, value in options.items() if not is_yaml(value)}
    plain = {key: value for key, value in options.items() if key not in objects}
    return Trainer(**_instantiate(_parser(Trainer), plain).as_dict() | copy.deepcopy(objects))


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
