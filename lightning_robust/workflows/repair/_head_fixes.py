"""The fixes that change only the last layer, each as a few candidates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust.penalties import ConfusionSpectralPenalty
from lightning_robust.workflows.repair._candidates import Candidate, Folds
from lightning_robust.workflows.repair._heads import (
    Basis,
    Head,
    HeadLoss,
    calibration,
    cell_means,
    equal_shares,
    fit_head,
    fit_offsets,
    soft_maximum,
)
from lightning_robust.workflows.repair._samples import Samples

_L2_PATH = (0.3, 0.03, 0.003)
_TEMPERATURES = (1.0, 0.3, 0.15, 0.07, 0.02)


@dataclass
class Problem:
    """What the fixes of one network work on.

    Attributes:
        original: The head as it is.
        folds: Of the validation rows.
        by: Which cells are to count alike: ``class``, ``group``, ``cell``, ``label``, or ``all`` for none.
        class_counts: In the data that the network was trained on.
    """

    original: Head
    val: Samples
    train: Samples | None
    folds: Tensor
    by: str
    class_counts: Tensor | None
    seed: int

    def cells(self, samples: Samples) -> Tensor:
        """Numbered without regard to which are occupied, so that both splits agree."""
        cells = {"class": samples.target, "group": samples.group, "cell": samples.cells, "slice": samples.cells}
        return cells.get(self.by, torch.zeros_like(samples.group))

    def val_rows(self, without: Folds) -> Tensor:
        kept = ~torch.isin(self.folds, torch.tensor(sorted(without), dtype=torch.long))
        return self.val.thinned(kept.nonzero()[:, 0], self.seed)

    @cached_property
    def train_rows(self) -> Tensor:
        assert self.train is not None
        return self.train.thinned(torch.arange(len(self.train)), self.seed)

    @cached_property
    def train_basis(self) -> Basis:
        assert self.train is not None
        return Basis(self.train.features[self.train_rows])

    @cached_property
    def training(self) -> "FitSet":
        assert self.train is not None
        return FitSet.of(self, self.train_basis, (self.train, self.train_rows))

    def held_out(self, without: Folds, *, with_train: bool = False) -> "FitSet":
        rows = self.val_rows(without)
        parts = [(self.val, rows), *([(self.train, self.train_rows)] if with_train and self.train else [])]
        return FitSet.of(self, self._val_basis if self.train is None else self.train_basis, *parts)

    @cached_property
    def _val_basis(self) -> Basis:
        # It is made from inputs alone, so no fold's labels reach another through it.
        return Basis(self.val.features[self.val_rows(frozenset())])


@dataclass
class FitSet:
    """Rows to fit on, among them the corrupted copies where there are any."""

    basis: Basis
    coordinates: Tensor
    original: tuple[Head, Tensor]
    target: Tensor
    cells: Tensor
    shifts: Tensor

    @classmethod
    def of(cls, problem: Problem, basis: Basis, *parts: tuple[Samples, Tensor]) -> "FitSet":
        features, target, cells, shifts = [], [], [], [torch.zeros(0, len(basis.mean))]
        for samples, rows in parts:
            features.append(samples.features[rows])
            target.append(samples.target[rows])
            cells.append(2 * problem.cells(samples)[rows])
            if (copies := samples.shifted.get("corrupted")) is not None:
                kept = torch.isin(copies.rows, rows)
                features.append(copies.features[kept])
                target.append(samples.target[copies.rows[kept]])
                cells.append(2 * problem.cells(samples)[copies.rows[kept]] + 1)
                shifts.append(features[-1] - samples.features[copies.rows[kept]])
        joined, original = torch.cat(features), problem.original
        moves = torch.cat(shifts) @ basis.directions
        return cls(basis, basis(joined), (original, original(joined)), torch.cat(target), torch.cat(cells), moves)

    def weighted(self, weights: Tensor | None = None) -> HeadLoss:
        shares = equal_shares(self.cells) if weights is None else weights / weights.sum()
        return lambda logits: F.cross_entropy(logits, self.target, reduction="none") @ shares

    def fit(self, loss: HeadLoss, l2: float, *, anchored: bool = False, **options: Any) -> Head:
        anchor = self.original if anchored else None
        return fit_head(self.basis, self.coordinates, loss, len(self.original[0].bias), l2=l2, anchor=anchor, **options)


def prior_offsets(problem: Problem) -> Iterator[Candidate]:
    """Logit adjustment (Menon et al., 2021): subtract τ times the log of each class's share of the training data."""
    if (counts := problem.class_counts) is not None and counts.max() > counts.min():
        log_prior = counts.clamp(min=1).float().log()
        for scale in (0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0):
            head = problem.original.shifted(-scale * (log_prior - log_prior.mean()))
            yield Candidate.fixed("prior_offsets", {"scale": scale}, head)


def balanced_head(problem: Problem) -> Iterator[Candidate]:
    """Refit the head on the training data, with every cell weighing the same."""
    for l2 in (3.0, *_L2_PATH, 0.0003):
        yield on_training("balanced_head", {"l2": l2}, partial(problem.training.fit, problem.training.weighted(), l2))


def worst_case_head(problem: Problem) -> Iterator[Candidate]:
    """Refit it on a soft maximum of the cells' losses, as GroupDRO does (Sagawa et al., 2020)."""
    rows = problem.training
    cells = rows.cells.unique(return_inverse=True)[1]

    def loss(softness: float, logits: Tensor) -> Tensor:
        return soft_maximum(cell_means(F.cross_entropy(logits, rows.target, reduction="none"), cells), softness)

    for l2, softness in product((0.3, 0.03, 0.001), (0.2, 0.03)):
        fit = partial(rows.fit, partial(loss, softness), l2)
        yield on_training("worst_case_head", {"l2": l2, "softness": softness}, fit)


def car_head(problem: Problem) -> Iterator[Candidate]:
    """Refit it with CAR's penalty on the confusion matrix beside the balanced loss."""
    rows = problem.training
    balanced, counts = rows.weighted(), rows.target.bincount(minlength=problem.val.num_classes)
    penalty = ConfusionSpectralPenalty(counts, weight=0.5, ema_decay=0.0).eval()
    for l2 in _L2_PATH:
        fit = partial(rows.fit, lambda logits: balanced(logits) + penalty(logits, rows.target), l2)
        yield on_training("car_head", {"l2": l2}, fit)


def held_out_head(problem: Problem) -> Iterator[Candidate]:
    """Refit it on validation data, which the backbone has not memorised (Kirichenko et al., 2023)."""

    def fit(l2: float, start: str, without: Folds) -> Head:
        rows = problem.held_out(without, with_train=start == "with_train")
        return rows.fit(rows.weighted(), l2, anchored=start == "original")

    settings = [*product((3.0, 1.0, 0.1, 0.01), ("original",)), *product((0.3, 0.01), ("zero",))]
    for l2, start in [*settings, *product((0.3, 0.02) if problem.train else (), ("with_train",))]:
        reads = {"val", "train"} if start == "with_train" else {"val"}
        yield Candidate("held_out_head", {"l2": l2, "start": start}, frozenset(reads), partial(fit, l2, start))


def error_weighted_head(problem: Problem) -> Iterator[Candidate]:
    """Refit it on validation data, weighing up what the model gets wrong (Qiu et al., 2023). Needs no groups."""

    def fit(emphasis: float, without: Folds) -> Head:
        rows = problem.held_out(without)
        weights = (-emphasis * rows.original[1].softmax(1).gather(1, rows.target[:, None])[:, 0]).exp()
        totals = torch.zeros(problem.val.num_classes).index_add(0, rows.target, weights)
        return rows.fit(rows.weighted(weights / totals[rows.target]), 0.1, anchored=True)

    for emphasis in (1.0, 3.0):
        yield Candidate("error_weighted_head", {"emphasis": emphasis}, frozenset({"val"}), partial(fit, emphasis))


def matched_head(problem: Problem) -> Iterator[Candidate]:
    """Refit it on clean samples with PMH's penalty λ·Tr(WΣWᵀ), where Σ is how corruption moves the features."""

    def fit(weight: float, without: Folds) -> Head:
        rows = problem.training if problem.train else problem.held_out(without)
        moment = weight * rows.shifts.T @ rows.shifts / max(1, len(rows.shifts))
        return rows.fit(rows.weighted(equal_shares(rows.cells) * (rows.cells % 2 == 0)), 0.003, shift_moment=moment)

    reads = frozenset({"train" if problem.train else "val"})
    for weight in (0.003, 0.03, 0.3):
        yield Candidate("matched_head", {"weight": weight}, reads, partial(fit, weight))


def equalising_offsets(problem: Problem, base: Candidate) -> Iterator[Candidate]:
    """Add to `base` an offset per class that evens out the cells' accuracies on validation data."""
    val, cells = problem.val, problem.cells(problem.val)

    @cache
    def factor(without: Folds) -> float:
        rows = problem.val_rows(without)
        return calibration(base.out_of_fold(val.features[rows], problem.folds[rows], without), val.target[rows])

    def fit(temperature: float, without: Folds) -> Head:
        rows = problem.val_rows(without)
        logits = base.out_of_fold(val.features[rows], problem.folds[rows], without)
        offsets = fit_offsets(logits, val.target[rows], cells[rows], factor=factor(without), temperature=temperature)
        return base.head(without).shifted(offsets)

    for temperature in _TEMPERATURES:
        yield on_top_of(base, "equalising_offsets", {"temperature": temperature}, partial(fit, temperature))


def partway(problem: Problem, goal: Candidate) -> Iterator[Candidate]:
    """Heads between the original and `goal`, for when the whole way would break a constraint."""
    features = problem.val.features[problem.val_rows(frozenset())]

    def fit(share: float, without: Folds) -> Head:
        head, original = goal.head(without), problem.original
        if not problem.val.has_classes:
            return original * (1 - share) + head * share
        same_size = float(original(features).std(1).mean() / head(features).std(1).mean().clamp(min=1e-12))
        return original * (1 - share) + head * (share * same_size)

    for share in (0.15, 0.3, 0.45, 0.6, 0.75, 0.9):
        yield Candidate(goal.fix, {**goal.settings, "share": share}, goal.reads, partial(fit, share))


def on_top_of(base: Candidate, fix: str, settings: dict[str, Any], fit: Callable[[Folds], Head]) -> Candidate:
    """`base`, followed by a fix that is fitted on validation data."""
    name = fix if base.fix == NO_CHANGE else f"{base.fix} + {fix}"
    return Candidate(name, {**base.settings, **settings}, base.reads | {"val"}, fit)


def on_training(fix: str, settings: dict[str, Any], fit: Callable[[], Head]) -> Candidate:
    return Candidate(fix, settings, frozenset({"train"}), lambda _: fit())


NO_CHANGE = "no_change"
#: The fixes that start from the original head, the smallest change first.
HEAD_FIXES: dict[str, Callable[[Problem], Iterator[Candidate]]] = {
    fix.__name__: fix
    for fix in (
        prior_offsets,
        balanced_head,
        worst_case_head,
        car_head,
        held_out_head,
        error_weighted_head,
        matched_head,
    )
}
