"""Small additions to the Trainer that let Lightning's stock callbacks treat these modules like any other."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_robust._files import replacing
from lightning_robust._lightning import average_network_only, save_if_time_is_up


def support_stock_callbacks(trainer: Any) -> None:
    """Attach what the trainer's present callbacks need, and make its saves atomic."""
    callbacks = [c for c in trainer.callbacks if not isinstance(c, _AverageNetworkOnly | _SaveOnTime)]
    if any(isinstance(callback, WeightAveraging | StochasticWeightAveraging) for callback in callbacks):
        callbacks.insert(0, _AverageNetworkOnly())
    if any(isinstance(callback, ModelCheckpoint) and callback.every_n_epochs == 0 for callback in callbacks):
        callbacks.append(_SaveOnTime())
    trainer.callbacks = callbacks
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = _AtomicCheckpointIO()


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


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning drafts in the system's temporary folder; from another disk, a failed copy ruins the old file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        try:
            with replacing(Path(path).expanduser()) as draft, draft.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(
                f"Could not write the checkpoint {path} ({cause}). Free some space or choose another folder; "
                "earlier checkpoints are untouched."
            ) from error
        return None
