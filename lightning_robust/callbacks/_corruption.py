"""Scoring any classifier on corrupted copies of its clean evaluation batches."""

import logging
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_robust._checks import indices_in_range, number, one_of, whole_number
from lightning_robust._files import printable
from lightning_robust._labels import hard_labels
from lightning_robust.batch import Batch
from lightning_robust.callbacks._clean_reference import measure_training_set, set_up_training_set, with_units
from lightning_robust.callbacks._corruption_report import CorruptionReport
from lightning_robust.callbacks._evaluation import (
    EvaluationCallback,
    class_logits,
    current_evaluation,
    predictor_of,
    task_without_classes,
)
from lightning_robust.callbacks._records import Columns, is_in_order
from lightning_robust.corruptions._corrupt import Preset
from lightning_robust.corruptions._suite import DEFAULT_CORRUPTIONS, Suite
from lightning_robust.evaluation import CleanProbe, CorruptionProbe, LoaderView, named_loaders
from lightning_robust.metrics._degradation import MOST_RESAMPLES, disparity_intervals, mean_corruption_error
from lightning_robust.metrics._group_scores import BASE_METRICS, BaseMetric, Outcomes, group_scores, outcome_values
from lightning_robust.metrics._tally import nanmin
from lightning_robust.protocols import is_private
from lightning_robust.tasks import CausalLM, Preference, Task

_log = logging.getLogger("lightning.pytorch.lightning_robust")
_MOST_UNNAMED_GROUPS = 10_000


class CorruptionOptions(TypedDict, total=False):
    """The keywords of `CorruptionEvaluation`, for editors to offer in `CorruptedDataModule`."""

    group_severities: dict[str, int] | list[int] | None
    preset: Preset
    seed: int
    metric: BaseMetric
    reference: Literal["test", "train"]
    baseline_errors: dict[str, float] | None
    during_fit: bool
    resamples: int
    write_table: bool
    name: str | None


class CorruptionEvaluation(EvaluationCallback):
    """Scores a module whose `forward` maps pixels in [0, 1] to logits under every corruption and severity.

    Each clean batch of the first dataloader is corrupted on its device, so nothing but a few outcomes per sample
    is kept. Logs `corrupted_accuracy`, `worst_group_corrupted_accuracy` and `degradation_disparity`, each a mean
    over corruptions and severities. The full table is in ``reports["val"]`` and ``reports["test"]``.
    Under a task without one class per sample it logs that mean of each of the task's figures instead, such as
    `corrupted_worst_group_mae`, and has no table.

    Args:
        corruptions: Names from `corruptions.CORRUPTIONS`, or ``all``, or ``common`` for the first 15. For a
            DataModule of text or audio, these sets and the default stand for the corruptions of its kind.
        severities: From 1 to 5; all five by default.
        group_severities: Instead, one severity per group, by name or in order. 0 leaves a group clean.
        preset: The table of severities, as in `corruptions.corrupt`.
        seed: With a sample's position in the dataloader, decides its corruption.
        metric: The score whose drops Δp compares.
        reference: Measure drops from the same samples when clean (``test``) or from the clean training set.
        baseline_errors: A baseline model's error rate per corruption, to also log `mean_corruption_error`.
        during_fit: Also run in the validation of `fit`, at one forward pass per corruption and severity.
        resamples: Bootstrap resamples for the intervals of Δp in `validate` and `test`; 0 for no intervals.
        write_table: After `validate` and `test`, write the table to the logger's folder as CSV and JSON.
        name: Goes in front of the keys, as in ``test/unequal_corrupted_accuracy``, and into the table's file name,
            to tell several evaluations on one Trainer apart.
    """

    def __init__(
        self,
        corruptions: str | Sequence[str] = DEFAULT_CORRUPTIONS,
        severities: int | Sequence[int] | None = None,
        *,
        group_severities: dict[str, int] | list[int] | None = None,
        preset: Preset = "auto",
        seed: int = 0,
        metric: BaseMetric = "accuracy",
        reference: Literal["test", "train"] = "test",
        baseline_errors: dict[str, float] | None = None,
        during_fit: bool = True,
        resamples: int = 1000,
        write_table: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self._suite = Suite(corruptions, severities, group_severities, preset, seed)
        self.metric = one_of("metric", metric, BASE_METRICS)
        self.reference = one_of("reference", reference, ("test", "train"))
        self.resamples = whole_number(
            "resamples", resamples, at_least=0 if resamples == 0 else 2, at_most=MOST_RESAMPLES
        )
        if name is not None and not (isinstance(name, str) and re.fullmatch(r"[\w-]{1,100}", name)):
            raise ValueError(f"`name` is {name!r}, but goes into file names. Use up to 100 letters, digits, _ and -.")
        self.during_fit, self.write_table, self.name = during_fit, write_table, name
        self.reports: dict[str, CorruptionReport] = {}
        self._baseline = None if baseline_errors is None else _baseline_errors(baseline_errors, self._suite.corruptions)
        self._group_names: list[str] = []
        self._origin = ""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        if type(pl_module).forward is LightningModule.forward:
            raise TypeError(
                f"{type(pl_module).__name__} has no `forward`, which CorruptionEvaluation calls on corrupted images. "
                "Define one that maps pixels to logits."
            )
        self._check_task(task_without_classes(pl_module))
        if self.reference == "train" and is_private(pl_module):
            raise ValueError("`reference='train'` would release scores of the private records. Use `reference='test'`.")
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            if other is not self and isinstance(other, CorruptionEvaluation) and other._prefix == self._prefix:
                raise ValueError("Two CorruptionEvaluation callbacks would log the same keys. Give one a `name`.")
        data = getattr(trainer, "datamodule", None)
        if self.reference == "train" and stage != "fit" and data is not None:
            set_up_training_set(data, stage)
        self._suite.use_for(getattr(data, "modality", None))
        if self._baseline is not None and self._suite.is_substituted:
            raise ValueError("`baseline_errors` are for corruptions of images. Name this data's own `corruptions`.")
        self._name_groups(data)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Also where only the test is scored, normalised images should not come to light after all the training.
        if batch_idx == dataloader_idx == 0:
            self._suite.check(self.unpack(pl_module, batch).inputs)

    def runs_in(self, trainer: Trainer, stage: str, dataloader_idx: int) -> bool:
        if self._suite.is_released and stage != "test":
            return False
        return dataloader_idx == 0 and (self.during_fit or trainer.state.fn != "fit")

    def measure(self, module: LightningModule, batch: Batch, positions: Tensor, stage: str) -> Columns:
        self._suite.check(batch.inputs)
        self._origin = self._suite.origin(getattr(batch.inputs, "shape", ()))
        groups = {} if batch.group is None else {"group": batch.group}
        if task_without_classes(module) is not None:
            return {**CorruptionProbe(self._suite).measure(predictor_of(module), batch, positions), **groups}
        scores = CorruptionProbe(self._suite, self._score).measure(predictor_of(module), batch, positions)
        clean = {name: values[:, 0] for name, values in scores.items()}
        corrupted = {"hits": scores["hit"][:, 1:], "corrupted": scores["outcome"][:, 1:]}
        return {**clean, **corrupted, **groups, "position": positions}

    def summarise(self, module: LightningModule, columns: Columns, stage: str) -> Mapping[str, Tensor | float]:
        if (task := task_without_classes(module)) is not None:
            return {f"{self._prefix}corrupted_{key}": value for key, value in _mean_figures(task, columns).items()}
        trainer = module.trainer
        loader = next(iter(named_loaders(current_evaluation(trainer)[1]).values()))
        if is_in_order(loader):
            columns = with_units(columns, LoaderView(loader))
        uses_training_set = self.reference == "train" and not trainer.sanity_checking
        reference = measure_training_set(module, CleanProbe(self._score)) if uses_training_set else columns
        names = self._names_of(columns, reference, is_whole=not trainer.sanity_checking)
        is_final = trainer.state.fn != "fit"
        report = self.reports[stage] = self._report(columns, reference, names, with_intervals=is_final)
        if is_final and trainer.is_global_zero:
            _log.info(report if self.name is None else f"{self.name}: {report}")
        if is_final and self.write_table and trainer.loggers:
            folder = trainer.log_dir  # Every rank must ask.
            if trainer.is_global_zero and folder is not None:
                stem = f"{stage}_{self._prefix}corruptions"
                try:
                    report.write(folder, stem)
                    _log.info(printable(f"By corruption and severity: {folder}/{stem}.csv"))
                except FileExistsError as error:
                    # The evaluation is done, and its figures are still logged.
                    _log.warning(printable(f"The table of corruptions was not written. {error}"))
        by_group = group_scores(_outcomes(columns, "hits"), len(names), "accuracy")[0].mean(0)
        figures: dict[str, Tensor | float] = {
            "corrupted_accuracy": report.accuracy.mean(),
            "worst_group_corrupted_accuracy": nanmin(by_group) if "group" in columns else torch.nan,
            "degradation_disparity": report.disparity,
        }
        if self._baseline is not None:
            figures["mean_corruption_error"] = mean_corruption_error(1 - report.accuracy, self._baseline)
        return {self._prefix + key: value for key, value in figures.items()}

    @property
    def _prefix(self) -> str:
        return ("" if self.name is None else f"{self.name}_") + ("released_" if self._suite.is_released else "")

    def _check_task(self, task: Task | None) -> None:
        if isinstance(task, CausalLM | Preference):
            raise ValueError(
                f"Under the task {type(task).__name__} the inputs are also the answers, which a corruption would "
                "change. Use the clean data."
            )
        if task is not None and (self.metric, self.reference, self._baseline) != ("accuracy", "test", None):
            raise ValueError(
                f"`metric`, `reference` and `baseline_errors` need one class per sample, and the task is "
                f"{type(task).__name__}. Leave them out."
            )

    def _name_groups(self, datamodule: Any) -> None:
        names = getattr(datamodule, "group_names", None) or range(getattr(datamodule, "num_groups", None) or 0)
        self._group_names = [str(name) for name in names]
        self._suite.name_groups(self._group_names)

    def _score(self, task: Task, logits: Tensor, target: Tensor) -> Columns:
        logits, target = class_logits(task, logits), hard_labels(target)
        hit, outcome = (outcome_values(logits, target, metric) for metric in ("accuracy", self.metric))
        return {"hit": hit, "outcome": outcome, "target": target}

    def _names_of(self, columns: Columns, reference: Columns, *, is_whole: bool) -> list[str]:
        if "group" not in columns:
            return ["all"]
        if "group" not in reference:
            raise ValueError("The training set has no groups to measure their drops from. Use `reference='test'`.")
        seen = torch.cat([columns["group"], reference["group"]])
        count = len(self._group_names) or self._suite.num_groups or min(int(seen.max()) + 1, _MOST_UNNAMED_GROUPS)
        indices_in_range("group", seen, count)
        names = self._group_names or [str(index) for index in range(count)]
        sizes = torch.minimum(*(own["group"].bincount(minlength=count) for own in (columns, reference)))
        if is_whole and (empty := [name for name, size in zip(names, sizes, strict=True) if not size]):
            warnings.warn(
                printable(f"Δp leaves out the groups without samples: {', '.join(empty[:20])}."), stacklevel=2
            )
        return names

    def _report(
        self, columns: Columns, reference: Columns, names: list[str], *, with_intervals: bool
    ) -> CorruptionReport:
        clean, corrupted = _outcomes(reference, "outcome"), _outcomes(columns, "corrupted")
        if "group" not in columns:
            clean = clean._replace(groups=torch.zeros_like(clean.groups))
        count, grid = len(names), (len(self._suite.corruptions), len(self._suite.levels))
        intervals = torch.full((corrupted.values.shape[1] + 1, 2), torch.nan)
        if with_intervals and self.resamples and count > 1:
            options: Any = {"paired": reference is columns, "resamples": self.resamples, "seed": self._suite.seed}
            intervals = disparity_intervals(clean, corrupted, count, self.metric, **options)
        return CorruptionReport(
            origin=self._origin,
            metric=self.metric,
            reference=self.reference,
            corruptions=self._suite.corruptions,
            severities=self._suite.severities(count),
            group_names=tuple(names),
            sizes=corrupted.groups.bincount(minlength=count),
            clean_sizes=clean.groups.bincount(minlength=count),
            clean=group_scores(clean, count, self.metric)[0, 0],
            corrupted=group_scores(corrupted, count, self.metric).view(*grid, count),
            accuracy=columns["hits"].float().mean(0).view(grid),
            intervals=intervals[:-1].view(*grid, 2),
            interval=intervals[-1],
        )


def _mean_figures(task: Task, columns: Columns) -> dict[str, Tensor]:
    """The mean of each figure over the conditions along the columns' second axis, of which the first is clean."""
    figures = [
        task.summarise({name: values if name == "group" else values[:, index] for name, values in columns.items()})
        for index in range(1, columns["is_nan"].shape[1])
    ]
    return {key: torch.tensor([float(own[key]) for own in figures]).mean() for key in figures[0]}


def _outcomes(columns: Columns, name: str) -> Outcomes:
    values = columns[name] if columns[name].ndim == 3 else columns[name][:, None]
    return Outcomes(
        values, columns["target"], columns.get("group", torch.zeros_like(columns["target"])), columns.get("unit")
    )


def _baseline_errors(errors: Mapping[str, float], corruptions: Sequence[str]) -> list[float]:
    if missing := [name for name in corruptions if name not in errors]:
        raise ValueError(f"`baseline_errors` lacks {', '.join(missing)}. Give an error rate for each corruption.")
    return [number(f"baseline_errors[{name}]", errors[name], at_least=0, at_most=1) for name in corruptions]
