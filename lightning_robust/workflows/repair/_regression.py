"""Scores and fixes for real-valued targets. A fit works in units of the original's error, whatever the targets'."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from lightning_robust.workflows.audit import AuditReport
from lightning_robust.workflows.audit._thresholds import Threshold
from lightning_robust.workflows.repair._candidates import Candidate, Folds
from lightning_robust.workflows.repair._head_fixes import FitSet, Problem, on_top_of, on_training
from lightning_robust.workflows.repair._heads import Head, HeadLoss, cell_means, minimise, soft_maximum
from lightning_robust.workflows.repair._samples import Samples
from lightning_robust.workflows.repair._scoring import Outcome, Scorer

# By default the overall error may grow by this share.
_MOST_GROWTH = 0.05
# Within this share of the typical error, the absolute value is rounded off so that it has a gradient.
_ROUNDING = 0.1
# At this temperature the soft maximum of the groups' errors is their mean.
_BALANCED = 100.0


class RegressionScorer(Scorer):
    """An outcome holds each sample's errors. Merit is a share of the original's error, so it has no unit."""

    objectives, costs = ("worst_group_mae", "mae", "rmse"), ("mae", "rmse")

    def outcome(self, samples: Samples, logits: Callable[[Tensor, Tensor], Tensor]) -> Outcome:
        errors = logits(samples.features, torch.arange(len(samples))) - samples.target
        scores = {"clean": errors.abs().mean(1), "squared": errors.square().mean(1)}
        return Outcome(scores, scores)

    def unit(self, original: Outcome) -> float:
        return _typical(original.hits["clean"])


def choose_objective(report: AuditReport) -> str | None:
    if not report.findings:
        return None
    return "worst_group_mae" if report.summary["worst_group_mae"]["count"] else "mae"


def default_constraint(_: str | None, report: AuditReport) -> Threshold:
    return Threshold("mae", ("difference",), "<=", float(f"{_MOST_GROWTH * report.summary['mae']['value']:.2g}"))


def balanced_head(problem: Problem) -> Iterator[Candidate]:
    """Refit the head on the training data, with every group weighing the same."""
    for l2 in (1.0, 0.03, 0.001):
        yield on_training("balanced_head", {"l2": l2}, partial(_refit, problem.training, l2, _BALANCED))


def worst_case_head(problem: Problem) -> Iterator[Candidate]:
    """Refit it on a soft maximum of the groups' errors."""
    for l2, softness in product((0.3, 0.003), (0.2, 0.03)):
        fit = partial(_refit, problem.training, l2, softness)
        yield on_training("worst_case_head", {"l2": l2, "softness": softness}, fit)


def held_out_head(problem: Problem) -> Iterator[Candidate]:
    """Refit it on validation data, where the errors are those of new samples."""

    def fit(l2: float, softness: float, without: Folds) -> Head:
        return _refit(problem.held_out(without), l2, softness)

    for l2, softness in product((1.0, 0.02), (_BALANCED, 0.1) if problem.by == "group" else (_BALANCED,)):
        settings = {"l2": l2, "softness": softness}
        yield Candidate("held_out_head", settings, frozenset({"val"}), partial(fit, l2, softness))


def equalising_offsets(problem: Problem, base: Candidate) -> Iterator[Candidate]:
    """Add to `base` one offset per target, the same for everybody, that evens out the groups' errors."""
    val = problem.val

    def fit(temperature: float, without: Folds) -> Head:
        rows = problem.val_rows(without)
        errors = base.out_of_fold(val.features[rows], problem.folds[rows], without) - val.target[rows]
        loss, offsets = _loss(errors, problem.cells(val)[rows], temperature), torch.zeros(errors.shape[1])
        minimise(lambda: loss(offsets), offsets)
        return base.head(without).shifted(offsets * _typical(errors))

    for temperature in (1.0, 0.15, 0.02) if problem.by == "group" else (1.0,):
        yield on_top_of(base, "equalising_offsets", {"temperature": temperature}, partial(fit, temperature))


def _refit(rows: FitSet, l2: float, softness: float) -> Head:
    """Only the departure from the original head is penalised."""
    original, predictions = rows.original
    errors = predictions - rows.target
    return original + rows.fit(_loss(errors, rows.cells, softness), l2 / errors.shape[1]) * _typical(errors)


def _loss(errors: Tensor, cells: Tensor, softness: float) -> HeadLoss:
    """A soft maximum of the cells' absolute errors, once the predictions have moved by so many typical errors."""
    scaled, cells = errors / _typical(errors), cells.unique(return_inverse=True)[1]
    rounding = torch.tensor(_ROUNDING)

    def loss(moved: Tensor) -> Tensor:
        means = cell_means((scaled + moved).hypot(rounding).mean(1), cells)
        return means.mean() if softness == _BALANCED else soft_maximum(means, softness)

    return loss


def _typical(errors: Tensor) -> float:
    return float(errors.abs().nanmean()) or 1.0
