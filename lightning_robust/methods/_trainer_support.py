"""Small additions to the Trainer that let Lightning's stock callbacks treat these modules like any other."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_robust._lightning import average_network_only, save_if_time_is_up
from lightning_robust.callbacks._attached import attach
from lightning_robust.checkpoint._files import AtomicCheckpointIO


def support_stock_callbacks(trainer: Any) -> None:
    """Attach what the trainer's present callbacks need, and make its saves atomic."""
    if any(isinstance(callback, WeightAveraging | StochasticWeightAveraging) for callback in trainer.callbacks):
        attach(trainer, [_AverageNetworkOnly()], first=True)
    if any(isinstance(callback, ModelCheckpoint) and callback.every_n_epochs == 0 for callback in trainer.callbacks):
        attach(trainer, [_SaveOnTime()])
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


class _AverageNetworkOnly(Callback):
    """Goes before weight averaging, which would copy an unbuilt module and average the method's own state."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pl_module.setup(stage)

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAveraging):
                average_network_only(callback, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # A step may have replaced one of the method's submodules.
        self.on_train_start(trainer, pl_module)


class _SaveOnTime(Callback):
    """For a manual module, ModelCheckpoint silently ignores `train_time_interval`."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        for saver in trainer.checkpoint_callbacks:
            if not pl_module.automatic_optimization and isinstance(saver, ModelCheckpoint):
                save_if_time_is_up(trainer, saver)
