"""Which figures an audit reports for each task that is not one class per sample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_robust._precision import at_least_fp32
from lightning_robust.evaluation._jackknife import Blocks, Replicates, Scale, extremes, with_difference
from lightning_robust.evaluation._probes import score_outputs
from lightning_robust.evaluation._proportions import Estimate
from lightning_robust.evaluation._scores import Figure, Table, as_figure
from lightning_robust.tasks import CausalLM, Multilabel, Preference, Regression, Segmentation
from lightning_robust.tasks._base import Columns, Task

# Keeps the columns of a user's own task apart from the audit's, such as `weight`.
_OWN = "own."


@dataclass(frozen=True)
class Measure:
    """One kind of figure. `compute` gives it for each stratum of the blocks, and perhaps for each class."""

    key: str
    title: str
    compute: Callable[[Table, Blocks], Replicates]
    better: Literal["higher", "lower"] | None = "higher"
    is_fraction: bool = True

    @property
    def words(self) -> str:
        """The title within a sentence."""
        return self.title[0].lower() + self.title[1:] if self.title[1:3].islower() else self.title

    def figure(self, estimates: Sequence[Estimate]) -> Figure:
        """It says how it reads, since no name could tell for a user's own task."""
        figure, unit = as_figure(estimates), {} if self.is_fraction else {"unit": "number"}
        sides: Figure = {side: figure[side] | unit for side in ("baseline", "difference") if side in figure}
        return {**figure, **unit, "better": self.better, **sides}

    def figures(self, models: Sequence[Replicates]) -> list[Figure]:
        return [self.figure(own) for own in zip(*(one.estimates() for one in with_difference(models)), strict=True)]

    def worst(self, models: Sequence[Replicates]) -> Figure:
        return self.figure(extremes(models, highest=self.better == "lower"))


@dataclass(frozen=True)
class Scorecard:
    """A task's figures.

    Attributes:
        overall: Those of the summary. The first opens the report, and is followed under corruption and attack.
        by_group: Those of each group. The first decides whether a group is weak.
        worst_groups: By its key in the summary, a figure whose worst group is reported.
        by_class: Those of each class, label or target, which `noun` names. If the first is a fraction, it decides
            whether one is weak.
        worst_class: The key in the summary for the worst of that first one.
        present: Which samples have each class, ``(N, K)``.
        cells: The accuracy on the samples that have each label, and then on those that lack it.
        bias: The mean signed error of each target.
    """

    overall: Sequence[Measure]
    by_group: Sequence[Measure]
    worst_groups: Mapping[str, Measure] = field(default_factory=dict)
    by_class: Sequence[Measure] = ()
    noun: str = "class"
    worst_class: str | None = None
    present: Callable[[Table], np.ndarray] | None = None
    cells: Measure | None = None
    bias: Measure | None = None

    @property
    def plural(self) -> str:
        return "classes" if self.noun == "class" else f"{self.noun}s"


def built_in_scorecard(task: Task) -> Scorecard | None:
    """None for a task that has scores or figures of its own."""
    for kind, card in _BUILT_IN.items():
        if all(getattr(type(task), name) is getattr(kind, name) for name in ("scores", "summarise")):
            return card
    return None


def score_samples(task: Task, outputs: Tensor, target: Tensor) -> Columns:
    """The columns that the task's scorecard reads."""
    columns = score_outputs(task, outputs := outputs.to(target.device), target)
    if (card := built_in_scorecard(task)) is None:
        own = {_OWN + name: values for name, values in columns.items() if name != "is_nan"}
        return {**own, "loss": task.losses(outputs, target), "is_nan": columns["is_nan"]}
    return columns | ({"error": at_least_fp32(outputs) - target.reshape(outputs.shape)} if card.bias else {})


def own_scorecard(task: Task, clean: Table) -> Scorecard:
    """Whatever the task's `summarise` gives. Groups are compared by their loss, whose direction is known."""
    logged = _summarise(task, clean, np.ones(len(clean["loss"]), dtype=bool))
    measures = {
        key: Measure(key, key.replace("_", " ").capitalize(), partial(_summarised, task, key), None, False)
        for key in logged
    }
    if "loss" in measures:
        measures["loss"] = replace(measures["loss"], better="lower")
    groups = [_summarise(task, clean, clean["group"] == group) for group in np.unique(clean.get("group", []))]
    worst_groups = {}
    for key in logged:
        if groups and (plain := key.removeprefix("worst_group_")) != key and plain in logged:
            values = [own[plain] for own in groups]
            for better, extreme in (("higher", min(values)), ("lower", max(values))):
                if np.isclose(extreme, logged[key]):
                    worst_groups[key] = measures[plain] = replace(measures[plain], better=better)  # type: ignore[arg-type]
    overall = sorted((own for own in measures.values() if own.key not in worst_groups), key=lambda m: m.key == "loss")
    loss = Measure("mean_loss", "Mean loss", partial(_mean, "loss", "real"), "lower", False)
    return Scorecard(
        overall or [loss],
        [loss, *(own for own in overall if own.key != "loss" and not own.key.startswith("worst_group"))],
        worst_groups,
    )


def _summarise(task: Task, table: Table, rows: np.ndarray) -> dict[str, float]:
    own = {name.removeprefix(_OWN): values for name, values in table.items() if name.startswith((_OWN, "group"))}
    columns = {name: torch.from_numpy(values[rows]) for name, values in own.items()}
    return {key: float(value) for key, value in task.summarise(columns).items()}


def _summarised(task: Task, key: str, table: Table, blocks: Blocks) -> Replicates:
    found = blocks.of(
        lambda rows: np.array(_summarise(task, table, rows).get(key, np.nan)), np.ones(len(blocks.weights)), "real"
    )
    # Its scale is unknown, so a figure that never moves has no interval rather than one of no width.
    return replace(found, units=np.where(np.ptp(found.values, axis=0) > 0, found.units, 0))


def _mean(column: str, scale: Scale, table: Table, blocks: Blocks) -> Replicates:
    return blocks.ratio(table[column], 1, scale)


def _macro(per_class: Measure, key: str, title: str) -> Measure:
    return Measure(key, title, lambda table, blocks: per_class.compute(table, blocks).mean(blocks.samples))


def _error(key: str, title: str, compute: Callable[[Table, Blocks], Replicates]) -> Measure:
    return Measure(key, title, compute, "lower", False)


def _label_hits(table: Table) -> np.ndarray:
    return np.where(table["target"], table["logits"] > 0, table["logits"] <= 0)


def _f1(table: Table, blocks: Blocks) -> Replicates:
    found = 2 * ((hits := _label_hits(table)) & table["target"])
    return blocks.ratio(found, found + ~hits, "fraction")


def _cells(table: Table, blocks: Blocks) -> Replicates:
    cells = np.concatenate([table["target"], ~table["target"]], 1)
    return blocks.ratio(np.tile(_label_hits(table), 2) & cells, cells, "fraction")


def _recall(table: Table, blocks: Blocks) -> Replicates:
    return blocks.ratio(_label_hits(table) & table["target"], table["target"], "fraction")


def _average_precision(table: Table, blocks: Blocks) -> Replicates:
    present, logits, rankings = table["target"], table["logits"], []
    # A NaN ranks on the wrong side of everything. Tied samples share the precision at the last of them.
    for own, scores in zip(
        present.T, np.where(np.isnan(logits), np.where(present, np.inf, -np.inf), -logits).T, strict=True
    ):
        order = scores.argsort()
        positives = order[own[order]]
        ends = (np.searchsorted(scores[rows], scores[positives], "right") - 1 for rows in (order, positives))
        rankings.append((order, positives, *ends))

    @np.errstate(invalid="ignore")
    def areas(rows: np.ndarray) -> np.ndarray:
        weights, found = blocks.weights * rows, []
        for order, positives, ends, positive_ends in rankings:
            precisions = weights[positives].cumsum()[positive_ends] / weights[order].cumsum()[ends]
            found.append(np.nansum(weights[positives] * precisions) / weights[positives].sum())
        return np.array(found)

    return blocks.of(areas, present, "fraction")


def _perplexity(table: Table, blocks: Blocks) -> Replicates:
    return blocks.ratio(table["negative_log_likelihood"], table["tokens"], "positive").map(np.exp)


def _root_mean_square(squares: np.ndarray, blocks: Blocks) -> Replicates:
    return blocks.ratio(squares, 1, "positive").map(lambda mean: np.sqrt(np.maximum(mean, 0)))


_ACCURACY = Measure("accuracy", "Accuracy", partial(_mean, "accuracy", "fraction"))
_F1, _PRECISION = Measure("f1", "F1", _f1), Measure("average_precision", "Average precision", _average_precision)
_MACRO_F1 = _macro(_F1, "macro_f1", "Mean F1 over labels")
_MAE = _error("mae", "Mean absolute error", partial(_mean, "absolute_error", "positive"))
_RMSE = _error(
    "rmse", "Root mean squared error", lambda table, blocks: _root_mean_square(table["squared_error"], blocks)
)
_BIAS = Measure("bias", "Prediction minus truth", partial(_mean, "error", "real"), None, False)
_IOU = Measure("iou", "IoU", lambda table, blocks: blocks.ratio(table["intersection"], table["union"], "fraction"))
_MEAN_IOU = _macro(_IOU, "mean_iou", "Mean overlap (IoU)")
_PERPLEXITY = _error("perplexity", "Perplexity", _perplexity)

_BUILT_IN: dict[type[Task], Scorecard] = {
    Multilabel: Scorecard(
        (_MACRO_F1, _macro(_PRECISION, "mean_average_precision", "Mean average precision"), _ACCURACY),
        (_ACCURACY, _MACRO_F1),
        {"worst_group_accuracy": _ACCURACY},
        (_F1, Measure("recall", "Recall", _recall), _PRECISION),
        "label",
        present=lambda table: table["target"],
        cells=Measure("accuracy", "Accuracy", _cells),
    ),
    Regression: Scorecard(
        (_MAE, _RMSE),
        (_MAE, _RMSE),
        {"worst_group_mae": _MAE},
        (replace(_MAE, compute=lambda table, blocks: blocks.ratio(abs(table["error"]), 1, "positive")), _BIAS),
        "target",
        bias=_BIAS,
    ),
    Segmentation: Scorecard(
        (_MEAN_IOU,),
        (_MEAN_IOU,),
        {"worst_group_mean_iou": _MEAN_IOU},
        (_IOU,),
        worst_class="worst_class_iou",
        present=lambda table: table["pixels"] > 0,
    ),
    CausalLM: Scorecard((_PERPLEXITY,), (_PERPLEXITY,), {"worst_group_perplexity": _PERPLEXITY}),
    Preference: Scorecard((_ACCURACY,), (_ACCURACY,), {"worst_group_accuracy": _ACCURACY}),
}
