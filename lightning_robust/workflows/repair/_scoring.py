"""The audit's figures for many candidates at once, with their noise, from the validation samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust._labels import predicted_labels
from lightning_robust.workflows.audit._wording import unit_of as audited_unit
from lightning_robust.workflows.repair._samples import Samples

_DRAWS = 64
_ROWS_PER_CHUNK = 8192
# A sample within this share of the typical margin of the boundary counts as partly right.
_BANDWIDTH = 0.1
# So many average samples are added to each stratum, lest one of two samples decide the ranking.
PRIOR_SAMPLES = 3.0


def _mean(rates: Tensor) -> Tensor:
    return rates.mean(0)


def _lowest(rates: Tensor) -> Tensor:
    return rates.amin(0)


def _highest(rates: Tensor) -> Tensor:
    return rates.amax(0)


def _root_mean(rates: Tensor) -> Tensor:
    return rates.mean(0).sqrt()


def _lowest_tenth(rates: Tensor) -> Tensor:
    return rates.topk(-(-len(rates) // 10), 0, largest=False).values.mean(0)


def _spread(drops: Tensor) -> Tensor:
    return drops.abs().amax(0) - drops.abs().amin(0)


class Figure(NamedTuple):
    """One of the audit's headlines: a score per sample, averaged in each stratum, then reduced over the strata."""

    score: str
    strata: str
    reduce: Callable[[Tensor], Tensor]
    words: str
    sign: int = 1

    @property
    def condition(self) -> str:
        return {"drop": "corrupted", "squared": "clean"}.get(self.score, self.score)


_OF_CLASSES = {
    "accuracy": Figure("clean", "all", _mean, "accuracy"),
    "balanced_accuracy": Figure("clean", "class", _mean, "the mean accuracy of the classes"),
    "worst_class_accuracy": Figure("clean", "class", _lowest, "accuracy on the worst class"),
    "worst_tenth_accuracy": Figure("clean", "class", _lowest_tenth, "accuracy on the worst tenth of the classes"),
    "worst_group_accuracy": Figure("clean", "group", _lowest, "accuracy on the worst group"),
    "worst_group_class_accuracy": Figure("clean", "cell", _lowest, "accuracy on the worst pair of group and class"),
    "worst_slice_accuracy": Figure("clean", "slice", _lowest, "accuracy on the worst slice"),
    "corrupted_accuracy": Figure("corrupted", "all", _mean, "accuracy on corrupted inputs"),
    "degradation_disparity": Figure("drop", "group", _spread, "the gap in what corruption costs the groups", -1),
    "robust_accuracy": Figure("attacked", "all", _mean, "accuracy under attack"),
    "balanced_robust_accuracy": Figure("attacked", "class", _mean, "the mean accuracy of the classes under attack"),
}
_ERRORS = {
    "mae": Figure("clean", "all", _mean, "the mean absolute error", -1),
    "rmse": Figure("squared", "all", _root_mean, "the root mean squared error", -1),
    "worst_group_mae": Figure("clean", "group", _highest, "the worst group’s mean absolute error", -1),
}
FIGURES = {
    **_OF_CLASSES,
    **_ERRORS,
    "macro_f1": Figure("clean", "label", _mean, "the labels’ mean detection score (F1)"),
}


def unit_of(metric: str) -> str:
    return "number" if metric in _ERRORS else audited_unit(metric)


def points_after(metric: str) -> str:
    """What follows a change in `metric`."""
    return " points" if unit_of(metric) in ("percent", "points") else ""


@dataclass(frozen=True)
class Outcome:
    """How one candidate does on each validation sample, by condition. NaN marks a sample that was not tried."""

    hits: Mapping[str, Tensor]
    smoothed: Mapping[str, Tensor]

    @classmethod
    def of(cls, samples: Samples, logits: Callable[[Tensor, Tensor], Tensor]) -> "Outcome":
        """`logits` gets some features, and the rows of `samples` that they belong to."""
        sets = {"clean": (samples.features, torch.arange(len(samples)))}
        sets |= {name: (own.features, own.rows) for name, own in samples.shifted.items()}
        hits, smoothed = {}, {}
        for name, (features, rows) in sets.items():
            chunks = zip(features.split(_ROWS_PER_CHUNK), rows.split(_ROWS_PER_CHUNK), strict=True)
            parts = [_margins(logits(part, own), samples.target[own]) for part, own in chunks]
            is_right, margins = (torch.cat(column) for column in zip(*parts, strict=True))
            soft = (margins / (_BANDWIDTH * margins.abs().nanmedian())).sigmoid()
            copies = rows.bincount(minlength=len(samples))
            hits[name], smoothed[name] = (
                torch.zeros(len(samples)).index_add_(0, rows, values) / copies
                for values in (is_right, soft.where(soft.isfinite(), is_right))
            )
        return cls(hits, smoothed)

    def where(self, rows: Tensor, other: "Outcome") -> "Outcome":
        """This outcome on `rows`, and `other` elsewhere."""
        pairs = (self.hits, other.hits), (self.smoothed, other.smoothed)
        rows = rows.view(-1, *[1] * (self.hits["clean"].ndim - 1))
        return Outcome(*({name: own[name].where(rows, rest[name]) for name in own} for own, rest in pairs))


class Scorer:
    """Gives a figure on the samples as they are, then on the same Bayesian bootstrap draws for every candidate."""

    objectives: tuple[str, ...] = tuple(_OF_CLASSES)
    #: The figures that show what a gain in the objective has cost.
    costs = ("balanced_accuracy", "accuracy")

    def __init__(self, samples: Samples, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        draws = torch.empty(int(samples.units.max()) + 1, 1 + _DRAWS).exponential_(generator=generator)
        draws[:, 0] = 1
        self._samples, self._weights = samples, draws[samples.units]

    def outcome(self, samples: Samples, logits: Callable[[Tensor, Tensor], Tensor]) -> Outcome:
        return Outcome.of(samples, logits)

    def can_score(self, name: str) -> bool:
        return name in self.objectives and (
            FIGURES[name].condition in ("clean", *self._samples.shifted)
            and (FIGURES[name].strata != "slice" or self._samples.slices is not None)
        )

    def figure(self, name: str, outcome: Outcome) -> Tensor:
        """``(1 + draws,)``."""
        return FIGURES[name].reduce(self._rates(FIGURES[name], outcome.hits))

    def merit(self, name: str, outcome: Outcome) -> Tensor:
        """What candidates are ranked by, ``(draws,)``: the figure of smoothed hits, and higher is better.

        The mean of a minimum over the draws is lower where several strata are close to it, as it is on new data.
        """
        figure = FIGURES[name]
        rates = self._rates(figure, outcome.smoothed, PRIOR_SAMPLES)
        if figure.strata == "slice":
            # Moving the boundary lifts any slice that lies across it, and sinks other classes' samples like it.
            cells = self._rates(FIGURES["worst_group_class_accuracy"], outcome.smoothed, PRIOR_SAMPLES)
            rates = torch.cat([rates, cells])
        return figure.sign * figure.reduce(rates)[1:]

    def unit(self, original: Outcome) -> float:
        """The difference in merit that counts as 1, so that the same margins decide ties under every task."""
        return 1.0

    def _rates(self, figure: Figure, scores: Mapping[str, Tensor], prior: float = 0.0) -> Tensor:
        values = scores["clean"] - scores["corrupted"] if figure.score == "drop" else scores[figure.score]
        rows, strata = self._members(figure.strata)
        is_tried = values[rows].isfinite()
        rows, strata = rows[is_tried], strata[is_tried].unique(return_inverse=True)[1]
        weights = self._weights[rows]
        empty = torch.zeros(int(strata.max()) + 1, weights.shape[1])
        totals, sizes = empty.index_add(0, strata, weights * values[rows, None]), empty.index_add(0, strata, weights)
        return (totals + prior * values.nanmean()) / (sizes + prior)

    def _members(self, by: str) -> tuple[Tensor, ...]:
        samples = self._samples
        if by == "slice" and samples.slices is not None:
            return samples.slices.nonzero(as_tuple=True)
        strata = {"class": samples.target, "group": samples.group, "cell": samples.cells}
        return torch.arange(len(samples)), strata.get(by, torch.zeros_like(samples.group))


def _margins(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    rival = logits.scatter(1, target[:, None], -torch.inf).amax(1)
    return (predicted_labels(logits) == target).float(), logits.gather(1, target[:, None])[:, 0] - rival
