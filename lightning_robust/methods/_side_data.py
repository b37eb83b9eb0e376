"""Data that a method reads beside its training loop: for an estimate, or from a second domain."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.hooks import DataHooks

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def extra_loader(trainer: Trainer, name: str, needed_for: str) -> Any:
    """The result of the DataModule's method `name`."""
    make = getattr(getattr(trainer, "datamodule", None), name, None)
    if (loader := make() if callable(make) else None) is None:
        raise ValueError(
            f"{needed_for} reads the DataModule's `{name}()`, and this data has none. Use ShiftedDataModule, "
            "or add that method to your own."
        )
    return loader


def has_transfer_hooks(module: LightningModule) -> bool:
    """Whether the module or its DataModule may change a batch between the loader and the step."""
    owners = module, getattr(module.trainer, "datamodule", None)
    return any(
        getattr(getattr(owner, hook), "__func__", None) is not getattr(DataHooks, hook)
        for owner in owners
        if owner is not None
        for hook in _TRANSFER_HOOKS
    )
