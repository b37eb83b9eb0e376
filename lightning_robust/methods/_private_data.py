"""Putting Poisson sampling in place of the Trainer's data."""

import copy
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    StochasticWeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from lightning_robust._lightning import loader_source, replace_training_data
from lightning_robust.privacy._batch_norm import batch_norm_layers
from lightning_robust.privacy._randomness import Randomness
from lightning_robust.privacy._sampling import PoissonLoader
from lightning_robust.protocols import source_backed


class PoissonFeed(PoissonLoader):
    """Poisson batches of `loader`, shared among a Trainer's ranks and accumulated batches."""

    # Lightning's handle on the data that this stands in for.
    _replaced: Any

    def __init__(
        self, trainer: Trainer, loader: Any, randomness: Randomness, sample_rate: float | None, views: int
    ) -> None:
        super().__init__(
            loader,
            randomness,
            sample_rate=sample_rate,
            parts=trainer.accumulate_grad_batches,
            rank=trainer.global_rank,
            ranks=trainer.world_size,
            device=trainer.strategy.root_device,
            views=views,
        )

    def wrapped_datamodule(self) -> Any:
        return source_backed(self._replaced.instance)

    @classmethod
    def install(cls, trainer: Trainer, randomness: Randomness, sample_rate: float | None, views: int) -> "PoissonFeed":
        """Make this fit iterate over Poisson batches of the data that it was given."""
        source = loader_source(trainer, "fit")
        # A module may be set up twice for one fit.
        given = source.instance._replaced if isinstance(source.instance, cls) else copy.copy(source)
        feed = cls(trainer, given.dataloader(), randomness, sample_rate, views)
        feed._replaced = given
        replace_training_data(trainer, feed)
        return feed


def refuse_settings(trainer: Any, model: nn.Module) -> None:
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy):
        raise ValueError(f"Private training does not support {type(trainer.strategy).__name__}. Use strategy='ddp'.")
    plugin = trainer.precision_plugin
    if getattr(plugin, "scaler", None) is not None or plugin.precision in ("16-mixed", "16-true"):
        raise ValueError(
            "Private training refuses fp16: loss scaling skips steps on overflow, which reveals records. "
            "Use precision='bf16-mixed' or '32-true'."
        )
    if trainer.overfit_batches:
        raise ValueError("`overfit_batches` repeats fixed batches, which are not Poisson draws. Leave it out.")
    if trainer.reload_dataloaders_every_n_epochs:
        raise ValueError(
            "`reload_dataloaders_every_n_epochs` could change the records or the sampling rate within a fit. "
            "Leave it out, and call `fit` again for other data: ε adds up."
        )
    for callback in trainer.callbacks:
        if isinstance(callback, LearningRateFinder | BatchSizeFinder):
            raise ValueError(
                f"{type(callback).__name__} trains on private records and then forgets those steps. Tune on public "
                "data or with `reports.private_search`, and limit memory with `max_physical_batch_size`."
            )
        if isinstance(callback, GradientAccumulationScheduler):
            raise ValueError(
                "GradientAccumulationScheduler would change the sampling rate within a fit. Call `fit` again with "
                "another `accumulate_grad_batches`: ε adds up."
            )
        if isinstance(callback, StochasticWeightAveraging) and batch_norm_layers(model):
            raise ValueError(
                "StochasticWeightAveraging ends by refitting BatchNorm's statistics on private records. "
                "Use batch_norm='replace', or WeightAveraging."
            )
