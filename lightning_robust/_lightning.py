"""Every use of a private part of Lightning. Each is looked up when it is needed, so a change breaks one feature."""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import lightning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch.optim.swa_utils import AveragedModel

P = ParamSpec("P")
R = TypeVar("R")


def _needed_for(feature: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Explain a name that the decorated function spells out and Lightning no longer has."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def explained(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                # Errors from the user's own hooks pass through here too.
                if error.name not in function.__code__.co_names:
                    raise
                raise RuntimeError(
                    f"{feature} relies on a part of Lightning that version {lightning.__version__} lacks ({error}). "
                    "Upgrade lightning-robust, or install lightning 2.6."
                ) from error

        return explained

    return decorate


def attached_trainer(module: object) -> Trainer | None:
    """The module's Trainer, if it is a LightningModule and has one."""
    try:
        return module.trainer if isinstance(module, LightningModule) else None
    except RuntimeError:
        return None


@_needed_for("Opening a checkpoint")
def checkpoint_loader() -> Callable[..., Any]:
    """``torch.load`` for every kind of path that a Trainer accepts."""
    from lightning.fabric.utilities.cloud_io import _load

    return _load


def set_hyperparameters(module: Any, plain: Mapping[str, Any]) -> None:
    """As `save_hyperparameters`, for values that are not the caller's own arguments."""
    module.hparams.update(plain)
    module._hparams_initial = dict(plain)


@_needed_for("LightningCLI")
def built_by_cli() -> bool:
    """Whether LightningCLI is building the module, and so holds its arguments as plain values."""
    if "lightning.pytorch.cli" not in sys.modules:
        return False
    from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters

    return _given_hyperparameters.get() is not None


@_needed_for("Reading the Trainer's data")
def loader_source(trainer: Trainer, stage: str) -> Any:
    """Lightning's handle on the dataloader of `stage`, which has no public accessor before the loop starts."""
    return getattr(trainer, f"{stage}_loop")._data_source


@_needed_for("Restoring a wrapped DataModule")
def checkpoint_being_restored(module: Any) -> tuple[Any, Mapping[str, Any]]:
    """The DataModule of the module's Trainer, and the checkpoint that it is restoring, which is otherwise empty."""
    trainer: Any = attached_trainer(module)
    return (None, {}) if trainer is None else (trainer.datamodule, trainer._checkpoint_connector._loaded_checkpoint)


def restore_nested_hyperparameters(inner: Any) -> None:
    """Under LightningCLI, `save_hyperparameters` gives a nested DataModule the settings of the outer one."""
    saved = getattr(inner, "_hparams", None)
    if isinstance(saved, dict) and "_instantiator" in saved and isinstance(own := saved.get("datamodule"), Mapping):
        kept = {"_instantiator": saved["_instantiator"], "_class_path": own["class_path"]}
        saved.clear()
        saved.update(kept | own.get("init_args", {}) | own.get("dict_kwargs", {}))
        inner._hparams_initial = deepcopy(saved)


@_needed_for("Reading data beside the training loop")
def through_transfer_hooks(module: LightningModule, batch: Any, dataloader_idx: int = 0) -> Any:
    """`batch` as Lightning would hand it to a step."""
    batch = module._on_before_batch_transfer(module.trainer.precision_plugin.convert_input(batch), dataloader_idx)
    return module.trainer.strategy.batch_to_device(batch, module.device, dataloader_idx)


@_needed_for("Resuming a fit")
def redraw_resumed_epoch(trainer: Trainer) -> None:
    """Restart the training iterator in the first epoch after a resume.

    Lightning keeps the iterator it made before restoring the epoch, so it would shuffle with stale seeds.
    """
    loop = trainer.fit_loop
    if trainer.current_epoch > 0 and (loop.is_resuming or loop.restarting) and loop._data_fetcher is not None:
        iter(loop._data_fetcher)


@_needed_for("ModelCheckpoint's `train_time_interval`")
def save_if_time_is_up(trainer: Trainer, saver: ModelCheckpoint) -> None:
    """Honour ModelCheckpoint's `train_time_interval`. Rank 0's clock decides for all ranks."""
    interval, last, now = saver._train_time_interval, saver._last_time_checked, time.monotonic()
    if interval is None or last is None or saver._should_skip_saving_checkpoint(trainer):
        return
    if trainer.strategy.broadcast(now - last >= interval.total_seconds()):
        saver._last_time_checked = now
        candidates = saver._monitor_candidates(trainer)
        if saver.monitor is None or saver.monitor in candidates:
            saver._save_topk_checkpoint(trainer, candidates)
        saver._save_last_checkpoint(trainer, candidates)


@_needed_for("Saving between validations")
def save_without_waiting_for_validation(trainer: Any) -> None:
    """If validation skips epochs, Lightning saves only after it, and the epochs after the last one would be lost."""
    if (trainer.check_val_every_n_epoch or 1) > 1:
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint) and saver.monitor is None and saver._save_on_train_epoch_end is None:
                saver._save_on_train_epoch_end = True


@_needed_for("`sync_batchnorm`")
def replace_batch_norm_sync(trainer: Trainer, plugin: LayerSync) -> None:
    """Have ``sync_batchnorm=True`` use `plugin`. A plugin of the user's own stays."""
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and type(strategy._layer_sync) is TorchSyncBatchNorm:
        strategy._layer_sync = plugin


@_needed_for("Overriding `optimizer_step`")
def counting_step_afterwards(optimizer: Any, call: Callable[[], Any]) -> None:
    """Under manual optimization `global_step` advances inside `optimizer.step`, and otherwise after the whole hook."""
    count, steps = optimizer._on_after_step, list[None]()
    optimizer._on_after_step = lambda: steps.append(None)
    try:
        call()
    finally:
        optimizer._on_after_step = count
    if steps:
        count()


@_needed_for("Sharded training")
def syncs_batch_norm(trainer: Any) -> bool:
    return trainer._accelerator_connector._layer_sync is not None


@_needed_for("Sharded training")
def shard_over_all_ranks(strategy: Any) -> None:
    """By default, `ModelParallelStrategy` gives a node's devices to tensor parallelism."""
    ranks = strategy.num_nodes * strategy.num_processes
    if strategy._tensor_parallel_size not in ("auto", 1) or strategy._data_parallel_size not in ("auto", ranks):
        raise ValueError(
            f"The methods shard their weights over all {ranks} ranks, with no tensor parallelism. Leave out "
            "`data_parallel_size` and `tensor_parallel_size`."
        )
    strategy._data_parallel_size, strategy._tensor_parallel_size = ranks, 1


@_needed_for("Stochastic weight averaging")
def averages_statistics_only(trainer: Any) -> bool:
    """Whether this is the last epoch of SWA, which gathers BatchNorm's statistics and must leave the weights alone."""
    is_averaging = any(isinstance(callback, StochasticWeightAveraging) for callback in trainer.callbacks)
    return is_averaging and trainer.fit_loop._skip_backward


@_needed_for("Weight averaging")
def average_network_only(callback: WeightAveraging, module: Any) -> None:
    """Make the callback's copy share everything but the network with `module`, and average that alone."""
    averaged: Any = callback._average_model
    copy = averaged.module
    copy._modules = {name: copy.model if name == "model" else child for name, child in module._modules.items()}
    copy._buffers, copy._parameters = module._buffers, module._parameters
    averaged.__class__ = _AveragedNetwork


class _AveragedNetwork(AveragedModel):
    def update_parameters(self, model: Any) -> None:
        whole: Any = self.module
        self.module = whole.model
        try:
            super().update_parameters(model.model)
        finally:
            self.module = whole


def observe_delivered_batches(cls: Any, observe: Callable[[Any, Any], None]) -> None:
    """Call ``observe(module, batch)`` between the last transfer hook and the callbacks, where no public hook runs."""

    def handler(module: Any, *args: Any, **kwargs: Any) -> Any:
        batch = super(cls, module)._apply_batch_transfer_handler(*args, **kwargs)
        observe(module, batch)
        return batch

    cls._apply_batch_transfer_handler = handler


@_needed_for("Private training")
def replace_training_data(trainer: Trainer, loader: Any) -> None:
    """Make the fit iterate over `loader`. Every `fit` sets both attributes anew, so nothing needs undoing."""
    loader_source(trainer, "fit").instance = loader
    # Read first: setting a name that Lightning has dropped would pass in silence.
    if trainer.fit_loop._combined_loader is not None:
        trainer.fit_loop._combined_loader = None


@contextmanager
def lending_trainer(trainer: Trainer, module: object, datamodule: Any) -> Iterator[None]:
    """Inside, `module` and `datamodule` answer with `trainer`, as their hooks expect. Afterwards, with their own."""
    # By their attributes rather than their classes, so that those of `pytorch_lightning` will do too.
    slots = [(owner, name) for owner, name in ((module, "_trainer"), (datamodule, "trainer")) if hasattr(owner, name)]
    own = [getattr(owner, name) for owner, name in slots]
    try:
        for owner, name in slots:
            setattr(owner, name, trainer)
        yield
    finally:
        for (owner, name), before in zip(slots, own, strict=True):
            setattr(owner, name, before)


@rank_zero_only
@_needed_for("Choosing the folder of a run")
def claim_log_folder(logger: Any) -> None:
    """Make a logger's next ``version_N`` folder now, or two runs that start together would both choose it."""
    if isinstance(logger, CSVLogger | TensorBoardLogger) and logger._version is None and "://" not in logger.log_dir:
        while True:
            try:
                return Path(logger.root_dir, f"version_{logger.version}").mkdir(parents=True)
            except FileExistsError:
                logger._version = int(logger.version) + 1
    return None
