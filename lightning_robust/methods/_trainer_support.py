"""Small additions to the Trainer that let Lightning's stock callbacks treat these modules like any other."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.plugins import TorchCheckpointIO, TorchSyncBatchNorm
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_robust._lightning import average_network_only, replace_batch_norm_sync, save_if_time_is_up
from lightning_robust.callbacks._attached import attach
from lightning_robust.checkpoint._files import AtomicCheckpointIO
from lightning_robust.methods._sharded_strategy import SHARDED_METHODS, ShardedStrategy
from lightning_robust.models._build import UnbuiltNetwork


def support_stock_callbacks(trainer: Any, network: nn.Module) -> None:
    """Attach what the trainer's present callbacks need, and make its saves atomic."""
    if any(isinstance(callback, WeightAveraging | StochasticWeightAveraging) for callback in trainer.callbacks):
        attach(trainer, [_AverageNetworkOnly()], first=True)
    elif isinstance(network, UnbuiltNetwork) and any(map(_may_edit_network, trainer.callbacks)):
        attach(trainer, [_SetUpFirst()], first=True)
    if accumulation_scheduler(trainer) is not None:
        attach(trainer, [_SeemAutomatic()], first=True)
    replace_batch_norm_sync(trainer, _SyncBatchNorm())
    if any(isinstance(callback, ModelCheckpoint) and callback.every_n_epochs == 0 for callback in trainer.callbacks):
        attach(trainer, [_SaveOnTime()])
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


def check_whole_weights(trainer: Trainer, method: str) -> None:
    shards = isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy | ModelParallelStrategy)
    if shards and not isinstance(trainer.strategy, ShardedStrategy):
        raise ValueError(
            f"{method} does not support {type(trainer.strategy).__name__}. Use strategy='ddp'. To shard the weights, "
            f"use Lightning's own ModelParallelStrategy with one of the classes {', '.join(SHARDED_METHODS)}."
        )


def total_steps(trainer: Any) -> float:
    """The optimizer steps of the whole fit, or infinity. Lightning's estimate overlooks scheduled accumulation."""
    steps, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
    if (scheduler := accumulation_scheduler(trainer)) and trainer.max_epochs != -1 and math.isfinite(batches):
        sizes = map(scheduler.get_accumulate_grad_batches, range(trainer.max_epochs))
        steps = min(steps, sum(math.ceil(batches / size) for size in sizes))
    return steps if steps >= 0 else math.inf


def overrides_forward_alone(module: LightningModule) -> bool:
    """Whether a method's subclass has a `forward` of the user's, and no step of theirs that could call it."""
    steps = ("training_step", "training_loss", "objective")
    return _is_users(type(module).forward) and not any(_is_users(getattr(type(module), name)) for name in steps)


def overrides_training_step(network: nn.Module) -> bool:
    """Whether `network` is a LightningModule, of either package, with a step of the user's."""
    return _is_users(getattr(type(network), "training_step", None))


def accumulation_scheduler(trainer: Any) -> GradientAccumulationScheduler | None:
    return next((own for own in trainer.callbacks if isinstance(own, GradientAccumulationScheduler)), None)


def _may_edit_network(callback: Callback) -> bool:
    return isinstance(callback, BaseFinetuning | ModelPruning) or _is_users(type(callback).setup)


def _is_users(function: Any) -> bool:
    packages = ("lightning", "pytorch_lightning", "lightning_robust")
    return function is not None and function.__module__.split(".")[0] not in packages


class _SyncBatchNorm(TorchSyncBatchNorm):
    """torch's conversion, and Lightning's way back, drop the activations that timm fuses into its BatchNorm layers."""

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm

        self._originals = {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        for name, original in vars(self).pop("_originals", {}).items():
            synced = model.get_submodule(name)
            for key, buffer in synced.named_buffers(recurse=False):
                setattr(original, key, buffer)
            model.set_submodule(name, original.train(synced.training))
        return model


class _SetUpFirst(Callback):
    """Lightning sets callbacks up before the module, when a network given by name has no layers to freeze or copy."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pl_module.setup(stage)


class _AverageNetworkOnly(_SetUpFirst):
    """Goes before weight averaging, which would also average the method's own state."""

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAveraging):
                average_network_only(callback, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # A step may have replaced one of the method's submodules.
        self.on_train_start(trainer, pl_module)


class _SeemAutomatic(Callback):
    """GradientAccumulationScheduler refuses a manual module here. The module's own hook, which follows, undoes this."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.automatic_optimization = True


class _SaveOnTime(Callback):
    """For a manual module, ModelCheckpoint silently ignores `train_time_interval`."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        for saver in trainer.checkpoint_callbacks:
            if not pl_module.automatic_optimization and isinstance(saver, ModelCheckpoint):
                save_if_time_is_up(trainer, saver)
