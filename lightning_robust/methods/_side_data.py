"""Data that a method reads beside its training loop: for an estimate, or from a second domain."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader

from lightning_robust._distributed import rank, world_size
from lightning_robust.methods._discovery import _is_indexed, _repeatable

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
    return any(is_overridden(hook, owner) for owner in owners for hook in _TRANSFER_HOOKS)


def through_transfer_hooks(module: LightningModule, batch: Any) -> Any:
    """`batch` as Lightning would hand it to a training step."""
    batch = module._on_before_batch_transfer(module.trainer.precision_plugin.convert_input(batch))
    return module.trainer.strategy.batch_to_device(batch)


def own_share(loader: Any, seed: int, *, batch_size: int | None = None) -> Any:
    """This rank's part of `loader`'s samples in a seeded order, read without disturbing `loader` itself."""
    if not _is_indexed(loader):
        return _repeatable(loader)
    rows = torch.as_tensor(sampled_rows(loader), dtype=torch.long)
    order = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
    return DataLoader(
        loader.dataset,
        batch_size or loader.batch_size or 64,
        sampler=order[rank() :: world_size()].tolist(),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
    )


def sampled_rows(loader: DataLoader) -> Any:
    """The rows of the dataset that `loader` may draw: a sampler can keep validation samples out."""
    return getattr(loader.sampler, "indices", range(len(loader.dataset)))  # type: ignore[arg-type]
