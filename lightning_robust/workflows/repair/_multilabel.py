"""Scores and fixes for any number of labels per sample. Each label has its own row of the head, and its own cells."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust.workflows.audit import AuditReport
from lightning_robust.workflows.audit._thresholds import Threshold
from lightning_robust.workflows.repair._candidates import Candidate, Folds
from lightning_robust.workflows.repair._head_fixes import FitSet, Problem, on_top_of, on_training
from lightning_robust.workflows.repair._heads import Head, equal_shares
from lightning_robust.workflows.repair._samples import Samples
from lightning_robust.workflows.repair._scoring import PRIOR_SAMPLES, Outcome, Scorer

OBJECTIVES = ("macro_f1", "accuracy", "worst_group_accuracy", "worst_group_class_accuracy")
_OBJECTIVE_BY_STRATA = dict(zip(("label", "all", "group", "cell"), OBJECTIVES, strict=True))
_THRESHOLDS = 257
# With a smaller cell, the worst one is too noisy to choose by or to prove.
_LEAST_CELL = 20


class MultilabelScorer(Scorer):
    """An outcome holds a hit for each sample and label."""

    objectives, costs = OBJECTIVES, ("accuracy", "macro_f1")

    def outcome(self, samples: Samples, logits: Callable[[Tensor, Tensor], Tensor]) -> Outcome:
        own = logits(samples.features, torch.arange(len(samples)))
        hits = {"clean": torch.where(samples.target > 0.5, own > 0, own <= 0).float()}
        return Outcome(hits, hits)

    def figure(self, name: str, outcome: Outcome) -> Tensor:
        return self._figure(name, outcome, 0.0)

    def merit(self, name: str, outcome: Outcome) -> Tensor:
        return self._figure(name, outcome, PRIOR_SAMPLES)[1:]

    def _figure(self, name: str, outcome: Outcome, prior: float) -> Tensor:
        sides, hits, group = _sides(self._samples.target), outcome.hits["clean"], self._samples.group
        members = [group == own for own in group.unique()]
        right, sizes = (
            torch.stack([torch.einsum("nsl,nd->sld", values[rows], self._weights[rows]) for rows in members])
            for values in (sides * hits[:, None], sides)
        )
        if name == "worst_group_accuracy":
            return _by_label("accuracy", right.sum(2).movedim(0, 1)[None], sizes.sum(2).movedim(0, 1)[None]).amin(0)
        scores = _by_label(name, right, sizes, prior)
        return scores.amin(0) if name == "worst_group_class_accuracy" else scores.nanmean(0)


def choose_objective(report: AuditReport) -> str | None:
    kinds = {finding["kind"] for finding in report.findings}
    cells = report.figures["groups"].get("by_class", ())
    if "intersection" in kinds and min(row["accuracy"]["count"] for row in cells) >= _LEAST_CELL:
        return "worst_group_class_accuracy"
    return "macro_f1" if kinds - {"group"} else "worst_group_accuracy" if kinds else None


def default_constraint(objective: str | None, _: AuditReport) -> Threshold:
    """Accuracy can be bought by never giving a rare label, and F1 by giving it too often. Each guards the other."""
    return Threshold("accuracy" if objective == "macro_f1" else "macro_f1", ("difference",), ">=", -0.02)


def balanced_head(problem: Problem) -> Iterator[Candidate]:
    """Refit each label's row on the training data, with more weight on its rare cells."""
    for l2 in (0.3, 0.03, 0.003):
        yield on_training("balanced_head", {"l2": l2}, partial(_refit, problem.training, problem.by, l2, "zero"))


def held_out_head(problem: Problem) -> Iterator[Candidate]:
    """The same on validation data, which the backbone has not memorised."""

    def fit(l2: float, start: str, without: Folds) -> Head:
        return _refit(problem.held_out(without), problem.by, l2, start)

    for l2, start in ((1.0, "original"), (0.05, "original"), (0.03, "zero")):
        yield Candidate("held_out_head", {"l2": l2, "start": start}, frozenset({"val"}), partial(fit, l2, start))


def label_thresholds(problem: Problem, base: Candidate) -> Iterator[Candidate]:
    """Give each label of `base` the threshold that serves the objective best, and fold it into the bias."""
    val = problem.val

    def fit(smoothing: int, without: Folds) -> Head:
        rows = problem.val_rows(without)
        logits = base.out_of_fold(val.features[rows], problem.folds[rows], without)
        objective = _OBJECTIVE_BY_STRATA[problem.by]
        return base.head(without).shifted(
            -fit_thresholds(logits, val.target[rows], val.group[rows], objective, smoothing)
        )

    for smoothing in (16, 4, 0):
        yield on_top_of(base, "label_thresholds", {"smoothing": smoothing}, partial(fit, smoothing))


def fit_thresholds(logits: Tensor, target: Tensor, group: Tensor, objective: str, smoothing: int) -> Tensor:
    """Each label's best threshold ``(L,)`` on a grid, by the mean score of `smoothing` neighbours on either side."""
    low, high = logits.aminmax(dim=0)
    grid = low[:, None] + (high - low)[:, None] * torch.linspace(0, 1, _THRESHOLDS)
    passed = torch.searchsorted(grid, logits.T.contiguous()).T
    group, is_present = group.unique(return_inverse=True)[1], target > 0.5
    counts = torch.zeros(int(group.max()) + 1, 2, len(grid), _THRESHOLDS + 1)
    counts.index_put_((group[:, None], (~is_present).long(), torch.arange(len(grid)), passed), torch.ones(()), True)
    withheld, sizes = counts.cumsum(3)[..., :-1], counts.sum(3, keepdim=True)
    if objective == "worst_group_accuracy":
        # The worst group is so over all labels, so each label is scored for the groups that are worst now.
        errors = ((logits > 0) != is_present).float().mean(1)
        shares = (group.bincount(errors) / group.bincount() / 0.02).softmax(0) * len(group) / group.bincount()
        withheld, sizes, objective = (
            withheld * shares[:, None, None, None],
            sizes * shares[:, None, None, None],
            "accuracy",
        )
    right = torch.stack([sizes[:, 0] - withheld[:, 0], withheld[:, 1]], 1)
    scores = _by_label(objective, right, sizes, PRIOR_SAMPLES).nan_to_num()
    scores = F.avg_pool1d(scores, 2 * smoothing + 1, 1, smoothing, count_include_pad=False)
    best = grid.gather(1, (scores - 1e-5 * grid.abs()).argmax(1, keepdim=True))[:, 0]
    return best.where(is_present.any(0) & ~is_present.all(0) & (high > low), 0.0)


def _sides(target: Tensor) -> Tensor:
    """Which samples have each label and which lack it, ``(N, 2, L)``."""
    return torch.stack([target > 0.5, target <= 0.5], 1).float()


def _by_label(name: str, right: Tensor, sizes: Tensor, prior: float = 0.0) -> Tensor:
    """Each label's score ``(L, ...)``, from counts by group and side, ``(G, 2, L, ...)``."""
    accuracy = right.sum((0, 1)) / sizes.sum((0, 1))
    if name == "macro_f1":
        found = 2 * right[:, 0].sum(0)
        return found / (found + (sizes - right).sum((0, 1)))
    if name == "worst_group_class_accuracy":
        return ((right + prior * accuracy) / (sizes + prior)).where(sizes > 0, torch.inf).amin((0, 1))
    return accuracy


def _refit(rows: FitSet, by: str, l2: float, start: str) -> Head:
    target = (rows.target > 0.5).float()
    # F1 peaks well short of full balance.
    sides, power = target.long() * (by in ("label", "cell")), 0.5 if by == "label" else 1.0
    weights = torch.stack([equal_shares(2 * rows.cells + side) ** power for side in sides.T], 1)
    weights /= weights.sum(0) * target.shape[1]
    head, logits = rows.original if start == "original" else (rows.original[0] * 0.0, 0.0)

    def loss(moved: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits + moved, target, weights, reduction="sum")

    return head + rows.fit(loss, l2 / target.shape[1])
