"""Reading the training set once, in order, as the reference for held-out scores."""

from functools import partial
from typing import Any

from lightning.pytorch import LightningModule

from lightning_robust._distributed import rank, world_size
from lightning_robust._lightning import through_transfer_hooks
from lightning_robust._passes import forked_rng
from lightning_robust.batch import Batch
from lightning_robust.callbacks._evaluation import predictor_of, unpack_for
from lightning_robust.evaluation import CleanProbe, LoaderView, Tally
from lightning_robust.tasks._base import Columns


def set_up_training_set(data: Any, stage: str) -> None:
    """Give `data` its training set outside `fit`. One that is there is kept: a new split would differ from it."""
    try:
        len(_training_loader(data).dataset)
    except Exception:  # A DataModule that is not set up can fail in any way. A real fault comes up again in use.
        data.setup(stage="fit")
        data.setup(stage=stage)


def measure_training_set(module: LightningModule, probe: CleanProbe) -> Columns:
    """What `probe` finds on every training sample, with the groups if there are any. All ranks must call this."""
    trainer: Any = module.trainer
    data = trainer.datamodule
    if data is not None:
        loader = _training_loader(data)
    elif (loader := trainer.train_dataloader) is None:
        raise ValueError("`reference='train'` needs the training set. Pass a DataModule, or use `reference='test'`.")
    view, tally = LoaderView(loader), Tally()
    view.samples("`reference='train'`")
    with forked_rng(module.device):
        for batch, positions in view.shard(rank(), world_size()).batches(partial(prepare_batch, module)):
            groups = {} if batch.group is None else {"group": batch.group}
            tally.add({**probe.measure(predictor_of(module), batch, positions), **groups, "position": positions})
    return with_units(tally.gather(), view)


def with_units(columns: Columns, view: LoaderView) -> Columns:
    """`columns` with the ``unit`` of each sample, if `view` has units."""
    units = view.units
    return columns if units is None else {**columns, "unit": units[columns["position"]]}


def prepare_batch(module: LightningModule, batch: Any, dataloader_idx: int = 0) -> Batch:
    """A batch read outside the loop, as the running step would get it."""
    return unpack_for(module, through_transfer_hooks(module, batch, dataloader_idx))


def _training_loader(data: Any) -> Any:
    # This library's DataModules can leave out augmentation and resampling.
    return getattr(data, "plain_train_dataloader", data.train_dataloader)()
