"""Callbacks that the library adds to a user's Trainer, where they would outlive the module or data they serve."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from lightning.pytorch import Callback

_attached: WeakKeyDictionary[Any, WeakSet[Callback]] = WeakKeyDictionary()


def attach(trainer: Any, callbacks: Iterable[Callback], *, first: bool = False) -> None:
    """Add each callback unless the Trainer has one of its type. Checkpoint callbacks stay last."""
    new = [callback for callback in callbacks if not any(isinstance(old, type(callback)) for old in trainer.callbacks)]
    savers = [index for index, old in enumerate(trainer.callbacks) if old in trainer.checkpoint_callbacks]
    place = 0 if first else min(savers, default=len(trainer.callbacks))
    trainer.callbacks[place:place] = new
    _attached.setdefault(trainer, WeakSet()).update(new)


def detach(trainer: Any, callbacks: Iterable[Callback] | None = None) -> None:
    """Take back what `attach` added, or only those of `callbacks`. The user's own always stay."""
    attached = _attached.get(trainer, WeakSet())
    for callback in list(attached if callbacks is None else attached & callbacks):
        attached.discard(callback)
        if callback in trainer.callbacks:
            trainer.callbacks.remove(callback)
