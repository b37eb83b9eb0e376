"""What one layer may ask of an object from another. Each is met by having the members, without inheriting."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol, runtime_checkable

from torch import nn

__all__ = ["PrivateModule", "ProvidesAttack", "SourceBacked", "WrapsData", "is_private", "source_backed"]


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


@runtime_checkable
class ProvidesAttack(Protocol):
    """A module that knows which attack it should be judged under."""

    def evaluation_attack(self) -> Any: ...


@runtime_checkable
class SourceBacked(Protocol):
    """A DataModule whose state is what its source fitted, so that any other such DataModule can take it over."""

    def holds_out_validation(self) -> bool:
        """Whether the validation set was drawn from the training data. Known after `setup`."""
        ...

    def stores_training_values(self) -> bool:
        """Whether its state holds something that was fitted on the training samples. Known after `setup`."""
        ...

    def withhold_rare_values(self, *, withhold: bool) -> None:
        """Keep the values of single records out of its state, for a new private model; or no longer."""
        ...

    def keep_split(self, split: Mapping[str, Any] | None, *, training: bool) -> None:
        """Hold out nothing that the model with this record has seen."""
        ...

    def record_split(self, *, private: bool) -> dict[str, Any]:
        """What a model that is trained on it must remember."""
        ...

    def split_notes(self, split: Literal["val", "test"]) -> list[str]:
        """What was done to keep that set held out."""
        ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


@runtime_checkable
class DecodesInputs(Protocol):
    """A source whose inputs may be the encoded rows of a table."""

    def decode(self, inputs: Any) -> Mapping[str, Any]:
        """The table's columns as arrays, or nothing if `inputs` are not its rows."""
        ...


@runtime_checkable
class WrapsData(Protocol):
    """A DataModule or dataloader that serves the samples of another DataModule."""

    def wrapped_datamodule(self) -> Any: ...


def source_backed(datamodule: object) -> SourceBacked | None:
    """`datamodule`, or the one that it wraps, if that reads a source."""
    inner = datamodule.wrapped_datamodule() if isinstance(datamodule, WrapsData) else datamodule
    return inner if isinstance(inner, SourceBacked) else None
