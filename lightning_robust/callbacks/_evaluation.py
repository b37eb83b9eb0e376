"""The plumbing that evaluation callbacks share."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_robust._passes import forked_rng
from lightning_robust.attacks._objectives import two_logits
from lightning_robust.batch import Batch, unpack_batch, without_sample_index
from lightning_robust.callbacks._records import Columns, Records, log_key
from lightning_robust.evaluation import Predictor
from lightning_robust.facts import declares_groups
from lightning_robust.tasks import Binary, Multiclass, Task

_IN_PROGRESS_BAR = ("balanced_accuracy", "worst_class_accuracy", "macro_f1", "mae", "mean_iou", "perplexity")


class EvaluationCallback(Callback):
    """Measures each real sample in validation and test, then logs a summary that is the same on all ranks."""

    def __init__(self) -> None:
        self._records = Records()

    def measure(self, module: LightningModule, batch: Batch, positions: Tensor, stage: str) -> Columns:
        """A few values per sample. `positions` identify the samples whatever the batch size or rank."""
        raise NotImplementedError

    def summarise(self, module: LightningModule, columns: Columns, stage: str) -> Mapping[str, Tensor | float]:
        """Figures to log under ``val/`` or ``test/``, from what `measure` returned on all ranks."""
        raise NotImplementedError

    def runs_in(self, trainer: Trainer, stage: str, dataloader_idx: int) -> bool:
        """Whether to evaluate this dataloader. Must give the same answer on all ranks."""
        return True

    def unpack(self, module: LightningModule, batch: Any) -> Batch:
        """A dataloader's batch as `module` reads it."""
        return unpack_for(module, batch)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._records = Records()

    on_test_epoch_start = on_validation_epoch_start

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        stage, loaders = current_evaluation(trainer)
        if not self.runs_in(trainer, stage, dataloader_idx):
            return
        unpacked = self.unpack(pl_module, batch)
        positions = self._records.positions(loaders, dataloader_idx, len(unpacked.target))
        if len(positions):
            with forked_rng(pl_module.device):
                columns = self.measure(pl_module, unpacked.select(slice(len(positions))), positions, stage)
            self._records.add(dataloader_idx, columns)

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stage, _ = current_evaluation(trainer)
        for index, columns in self._records.gather().items():
            log_figures(pl_module, self.summarise(pl_module, _with_real_groups(trainer, columns), stage), index)
        self._records = Records()

    on_test_epoch_end = on_validation_epoch_end


def unpack_for(module: LightningModule, batch: Any) -> Batch:
    """Read `batch` with the module's own `unpack_batch` if it has one."""
    return getattr(module, "unpack_batch", unpack_batch)(batch)


def predictor_of(module: LightningModule) -> Predictor:
    """`module` at its Trainer's precision, which hooks do not get by themselves."""
    return Predictor(module, precision=module.trainer.precision_plugin.forward_context)


def task_without_classes(module: LightningModule) -> Task | None:
    """The module's task, unless each sample has one class."""
    task = getattr(module, "task", None)
    return task if isinstance(task, Task) and not isinstance(task, Multiclass | Binary) else None


def require_classes(callback: Callback, module: LightningModule) -> None:
    if (task := task_without_classes(module)) is not None:
        raise ValueError(
            f"{type(callback).__name__} needs one class per sample, and the task is {type(task).__name__}. Leave it "
            "out; `audit` scores the classes and groups of any task."
        )


def class_logits(task: Task, outputs: Tensor) -> Tensor:
    """One logit per class, also from a binary task's single one."""
    return two_logits(outputs) if isinstance(task, Binary) else outputs


def _with_real_groups(trainer: Trainer, columns: Columns) -> Columns:
    """`columns` without a ``group`` that is a sample index."""
    if declares_groups(getattr(trainer, "datamodule", None)) or without_sample_index(columns.get("group")) is not None:
        return columns
    return {name: values for name, values in columns.items() if name != "group"}


def current_evaluation(trainer: Trainer) -> tuple[str, Any]:
    """The prefix of the logged keys, and the dataloaders, of the loop that is running."""
    return ("test", trainer.test_dataloaders) if trainer.testing else ("val", trainer.val_dataloaders)


def log_figures(module: LightningModule, figures: Mapping[str, Tensor | float], loader_index: int = 0) -> None:
    """Log figures that are already equal on all ranks."""
    stage, loaders = current_evaluation(module.trainer)
    for metric, value in figures.items():
        module.log(
            log_key(stage, metric, loaders, loader_index),
            torch.as_tensor(value, dtype=torch.float32, device=module.device),
            prog_bar=loader_index == 0 and metric in _IN_PROGRESS_BAR,
            add_dataloader_idx=False,
            # The mean of equal values changes nothing, but keeps Lightning from warning under DDP.
            sync_dist=True,
        )
