"""Constructors that hand ``**kwargs`` on, and still show those arguments.

Editors read the annotation, ``Unpack[SomeOptions]``. `help` and `inspect.signature` read the class's signature.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

C = TypeVar("C", bound=type)


class _ClassSignature:
    """A ``__signature__`` that neither instances nor a user's subclasses inherit."""

    def __init__(self, cls: type, signature: inspect.Signature) -> None:
        self.cls, self.signature = cls, signature

    def __get__(self, instance: object, owner: type) -> inspect.Signature | None:
        return self.signature if instance is None and owner is self.cls else None


def show_shared_arguments(cls: type, receiver: type | None = None) -> None:
    """List in the signature of a library class what its ``**kwargs`` pass to `receiver`, by default its base."""
    if not cls.__module__.startswith("lightning_robust."):
        return
    init = inspect.getattr_static(cls, "__init__")
    *own, rest = list(inspect.signature(init).parameters.values())[1:]
    if rest.kind is not rest.VAR_KEYWORD:
        return
    # From `Unpack`, jsonargparse would take the names without their defaults. From `Any`, it follows the call.
    init.__annotations__[rest.name] = Any
    receiver = receiver or cls.__mro__[1]
    names = {parameter.name for parameter in own}
    shared = [p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(receiver).parameters.values()]
    signature = inspect.Signature([*own, *(p for p in shared if p.name not in names)], return_annotation=None)
    cls.__signature__ = _ClassSignature(cls, signature)  # type: ignore[attr-defined]
    if cls.__doc__:
        cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\nThe other arguments are those of `{receiver.__name__}`."


def passes_arguments_to(receiver: type) -> Callable[[C], C]:
    """`show_shared_arguments` as a decorator, for a class whose ``**kwargs`` go to an object that it makes."""

    def decorate(cls: C) -> C:
        show_shared_arguments(cls, receiver)
        return cls

    return decorate
