"""Scores of long-tailed recognition, for any LightningModule."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_robust._checks import number
from lightning_robust.batch import Batch
from lightning_robust.callbacks._clean_reference import measure_training_set
from lightning_robust.callbacks._evaluation import EvaluationCallback, class_logits, predictor_of, require_classes
from lightning_robust.callbacks._records import Columns
from lightning_robust.evaluation import CleanProbe
from lightning_robust.losses._counts import read_counts
from lightning_robust.metrics._accuracy import worst_class_accuracy
from lightning_robust.metrics._long_tail import gap_of_worst, shot_accuracy, weighted_confusion_norm
from lightning_robust.metrics._tally import nanmin, rates, tally
from lightning_robust.protocols import is_private
from lightning_robust.tasks import Task

_THIRDS = {"many": "head", "medium": "middle", "few": "tail"}


class LongTailEvaluation(EvaluationCallback):
    """Logs accuracy by the classes' training sizes, and the weighted confusion norm, in validation and test.

    Under ``val/`` and ``test/``: ``many_shot_accuracy``, ``medium_shot_accuracy``, ``few_shot_accuracy``; the
    thirds by rank ``head_accuracy``, ``middle_accuracy``, ``tail_accuracy``; ``worst_tenth_accuracy``, the mean of
    the worst tenth of the classes; and ``confusion_norm``.

    Args:
        class_counts: Training samples per class. By default the module's, else the DataModule's `class_counts`.
        frequency_offset: r₀ in the norm's weights (π + r₀)^−½.
        train_gap: Also pass over the training set in `test`, and log ``test/worst_class_train_accuracy`` and
            ``test/worst_class_gap`` for the class that is worst on the test set.
    """

    def __init__(
        self, class_counts: Sequence[int] | None = None, *, frequency_offset: float = 0.2, train_gap: bool = False
    ) -> None:
        super().__init__()
        self.class_counts = None if class_counts is None else read_counts(class_counts)
        self.frequency_offset = number("frequency_offset", frequency_offset, at_least=0)
        self.train_gap = train_gap

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_classes(self, pl_module)
        if not self.train_gap:
            return
        if is_private(pl_module):
            raise ValueError("`train_gap` would release a score of the private records. Turn it off.")
        if stage == "test" and getattr(trainer, "datamodule", None) is None and trainer.train_dataloader is None:
            raise ValueError("`train_gap` needs the training set. Pass a DataModule to `test`, or turn it off.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only in `fit` can a method find its counts, and store them for a later `test`.
        self._counts(pl_module)

    def measure(self, module: LightningModule, batch: Batch, positions: Tensor, stage: str) -> Columns:
        return _probe(len(self._counts(module))).measure(predictor_of(module), batch, positions)

    def summarise(self, module: LightningModule, columns: Columns, stage: str) -> Mapping[str, Tensor | float]:
        preds, target, counts = columns["preds"], columns["target"], self._counts(module)
        figures: dict[str, Tensor | float] = {}
        for shot, accuracy in shot_accuracy(preds, target, counts).items():
            figures[f"{shot}_shot_accuracy"] = accuracy
        for shot, accuracy in shot_accuracy(preds, target, counts, by="rank").items():
            figures[f"{_THIRDS[shot]}_accuracy"] = accuracy
        figures["worst_tenth_accuracy"] = worst_class_accuracy(preds, target, len(counts), worst=-(-len(counts) // 10))
        figures["confusion_norm"] = (
            torch.nan
            if preds.min() < 0
            else weighted_confusion_norm(preds, target, counts, frequency_offset=self.frequency_offset)
        )
        if self.train_gap and stage == "test":
            tested, trained = (
                tally(own["preds"], own["target"], own["target"], len(counts), "label")
                for own in (columns, measure_training_set(module, _probe(len(counts))))
            )
            gap = gap_of_worst(tested, trained)
            figures.update(worst_class_train_accuracy=nanmin(rates(tested)) + gap, worst_class_gap=gap)
        return figures

    def _counts(self, module: Any) -> Tensor:
        if self.class_counts is not None:
            return self.class_counts
        if is_private(module):
            raise ValueError("Class counts are private. Give LongTailEvaluation public ones, as `class_counts=`.")
        facts, declared = getattr(module, "facts", None), getattr(module.trainer.datamodule, "class_counts", None)
        if facts is not None and ("class_counts" in facts.known() or module.trainer.state.fn == "fit"):
            return facts.class_counts
        if declared is None:
            raise ValueError(
                "LongTailEvaluation does not know the training samples per class. Pass `class_counts=`, or use a "
                "DataModule with that attribute."
            )
        return read_counts(declared).cpu()


def _probe(num_classes: int) -> CleanProbe:
    def score(task: Task, logits: Tensor, target: Tensor) -> Columns:
        if class_logits(task, logits).shape[1:] != (num_classes,):
            raise ValueError(
                f"LongTailEvaluation has counts for {num_classes} classes, but the module returned shape "
                f"{tuple(logits.shape)}. Its forward must return one logit for each entry of `class_counts`."
            )
        return task.scores(logits, target)

    return CleanProbe(score)
