"""The only places where the shared loop reaches for private parts of Lightning. Each is pinned by a test."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters


def built_by_cli() -> bool:
    """Whether LightningCLI is building the module, and so holds its arguments as plain values."""
    return _given_hyperparameters.get() is not None


def loader_source(trainer: Trainer, stage: str) -> Any:
    """Lightning's handle on the dataloader of `stage`, which has no public accessor before the loop starts."""
    return getattr(trainer, f"{stage}_loop")._data_source


def redraw_resumed_epoch(trainer: Trainer) -> None:
    """Restart the training iterator in the first epoch after a resume.

    Lightning keeps the iterator it made before restoring the epoch, so it would shuffle with stale seeds.
    """
    loop = trainer.fit_loop
    if trainer.current_epoch > 0 and (loop.is_resuming or loop.restarting) and loop._data_fetcher is not None:
        iter(loop._data_fetcher)
