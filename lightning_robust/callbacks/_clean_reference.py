"""Reading the training set once, in order, as the clean reference of Δp."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from lightning_robust._distributed import rank, world_size
from lightning_robust.batch import Batch, unpack_batch


def indexed_samples(loader: Any, purpose: str) -> Dataset:
    """What `loader` draws from, each sample once and in a fixed order."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_sampler:
        raise ValueError(f"{purpose} needs one DataLoader that batches a dataset with a length. Provide one.")
    rows = getattr(loader.sampler, "indices", None)
    return loader.dataset if rows is None else Subset(loader.dataset, rows)


def set_up_training_set(data: Any, stage: str) -> None:
    """Give `data` its training set outside `fit`. One that is there is kept: a new split would differ from it."""
    try:
        len(_training_loader(data).dataset)
    except Exception:  # A DataModule that is not set up can fail in any way. A real fault comes up again in use.
        data.setup(stage="fit")
        data.setup(stage=stage)


def training_batches(module: LightningModule) -> Iterator[tuple[Batch, Tensor]]:
    """This rank's share of the training set on the module's device, and its positions. No sample comes twice."""
    trainer: Any = module.trainer
    data = trainer.datamodule
    if data is not None:
        loader = _training_loader(data)
    elif (loader := trainer.train_dataloader) is None:
        raise ValueError("`reference='train'` needs the training set. Pass a DataModule, or use `reference='test'`.")
    samples: Any = indexed_samples(loader, "`reference='train'`")
    rows, size = torch.arange(len(samples))[rank() :: world_size()], loader.batch_size or 64
    share = DataLoader(
        Subset(samples, rows.tolist()), size, collate_fn=loader.collate_fn, num_workers=loader.num_workers
    )
    owner = data if is_overridden("on_before_batch_transfer", data) else module
    for batch, positions in zip(share, rows.split(size), strict=False):
        batch = owner.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        yield getattr(module, "unpack_batch", unpack_batch)(trainer.strategy.batch_to_device(batch)), positions


def _training_loader(data: Any) -> Any:
    # This library's DataModules can leave out augmentation and resampling.
    return getattr(data, "plain_train_dataloader", data.train_dataloader)()
