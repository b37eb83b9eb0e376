"""What one layer may ask of an object from another. Each is met by having the members, without inheriting."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from torch import nn

__all__ = ["PrivateModule", "is_private"]


@runtime_checkable
class PrivateModule(Protocol):
    """A module trained under differential privacy."""

    @property
    def epsilon(self) -> float: ...

    def privacy_statement(self) -> Mapping[str, Any]: ...


def is_private(module: object) -> bool:
    """Whether nothing may be read from the training data of `module` outside its privacy ledger.

    A module that wraps a private one is private too.
    """
    parts = module.modules() if isinstance(module, nn.Module) else [module]
    return any(hasattr(type(part), "privacy_statement") for part in parts)
