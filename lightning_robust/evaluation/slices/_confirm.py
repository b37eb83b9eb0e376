"""Testing frozen slices on samples that had no part in finding them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_robust.evaluation._proportions import Estimate, overall
from lightning_robust.evaluation._scores import Scores
from lightning_robust.evaluation.slices._slice import Rule, Samples, Slice

# One-sided, so it matches a 95% interval, and leaves an audit's other findings their part of 5%.
ALPHA = 0.025
# With enough samples any gap is significant.
LEAST_GAP = 0.05
_EXAMPLES = 8


@dataclass(frozen=True)
class Outcomes:
    """How a model did on N samples. Each is an array or a CPU tensor ``(N,)``.

    Attributes:
        labels: The true classes.
        predictions: The predicted classes, with -1 where the model gave no answer.
        confidence: The probability of the predicted class. Without it no slice is called ambiguous.
        units: An id per person or patient, whose samples are not independent.
        weights: How many samples each stands for in the accuracies, if they were drawn unevenly.
    """

    labels: np.ndarray
    predictions: np.ndarray
    confidence: np.ndarray | None = None
    units: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name, values in list(vars(self).items()):
            if values is not None:
                object.__setattr__(self, name, np.asarray(values))
                if np.shape(values) != (len(self.labels),):
                    raise ValueError(f"`{name}` has shape {np.shape(values)}. Give one value for each sample.")

    def __getitem__(self, rows: np.ndarray) -> "Outcomes":
        return Outcomes(**{name: values[rows] for name, values in vars(self).items() if values is not None})

    @property
    def errors(self) -> np.ndarray:
        return self.predictions != self.labels

    @property
    def unit_indices(self) -> np.ndarray:
        return np.arange(len(self.labels)) if self.units is None else np.unique(self.units, return_inverse=True)[1]


@dataclass(frozen=True)
class SliceResult:
    """A slice, and how it fared on samples that did not choose it.

    Attributes:
        inside: The accuracy of its members.
        outside: That of the other samples, weighted to the slice's mix of classes.
        p_value: The chance of such a gap if errors depended on the class alone, corrected for all slices tested.
        confirmed: Whether the gap is significant and at least 5 points.
        ambiguous: Whether the slice is no more than samples near the boundary between classes.
        examples: The indices of a few members that the model got wrong, the most typical first.
    """

    slice: Slice
    inside: Estimate
    outside: Estimate
    p_value: float
    confirmed: bool
    ambiguous: bool
    examples: list[int]


def confirm_slices(
    slices: Sequence[Slice], samples: Samples, outcomes: Outcomes, *, alpha: float = ALPHA
) -> list[SliceResult]:
    """Test each slice against the other samples of its classes, with Holm's correction. The order is kept.

    If errors depend on the class alone, the chance that any slice is confirmed is at most `alpha`.
    """
    return confirm_located(slices, [one.locate(samples, outcomes.labels) for one in slices], outcomes, alpha)


def confirm_located(
    slices: Sequence[Slice], places: Sequence[np.ndarray], outcomes: Outcomes, alpha: float = ALPHA
) -> list[SliceResult]:
    """As `confirm_slices`, from each slice's `locate`, which can be collected batch by batch."""
    results = [_measure(one, place, outcomes) for one, place in zip(slices, places, strict=True)]
    corrected = 0.0
    for rank, index in enumerate(np.argsort([result.p_value for result in results], kind="stable")):
        result = results[index]
        corrected = min(1.0, max(corrected, (len(results) - rank) * result.p_value))
        confirmed = corrected <= alpha and result.outside.value - result.inside.value >= LEAST_GAP
        results[index] = replace(result, p_value=corrected, confirmed=confirmed)
    return results


def _measure(one: Slice, place: np.ndarray, outcomes: Outcomes) -> SliceResult:
    labels, errors, units = outcomes.labels, outcomes.errors, outcomes.unit_indices
    members = one.in_class(place[:, 0] > 0, labels)
    if not members.any():
        return SliceResult(one, Estimate(), Estimate(), 1.0, False, False, [])
    weights = np.ones(len(labels)) if outcomes.weights is None else outcomes.weights
    inside, outside = weights * members, weights * ~members
    to_same_mix = np.bincount(labels, inside) / np.maximum(np.bincount(labels, outside), 1e-12)
    examples = np.flatnonzero(members & errors)
    if not isinstance(one, Rule):
        examples = examples[np.argsort(-place[examples, 1], kind="stable")]
    return SliceResult(
        one,
        inside=_accuracy(outcomes, inside),
        outside=_accuracy(outcomes, outside * to_same_mix[labels]),
        p_value=_p_value(members, labels, errors, units),
        confirmed=False,
        ambiguous=_is_ambiguous(one, place, outcomes),
        examples=examples[:_EXAMPLES].tolist(),
    )


def _accuracy(outcomes: Outcomes, weights: np.ndarray) -> Estimate:
    units = None if outcomes.units is None else outcomes.unit_indices
    return overall(Scores(1.0 - outcomes.errors, 0.0, weights, units)[weights > 0].pooled())


def _p_value(members: np.ndarray, labels: np.ndarray, errors: np.ndarray, units: np.ndarray) -> float:
    """The exact one-sided Mantel–Haenszel test, with classes as strata, deflated by the design effect of the units."""
    from scipy.stats import hypergeom, norm, t  # Slow to import.

    count, wrong, size = (np.bincount(labels, weights).astype(int) for weights in (None, errors, members))
    chances = np.ones(1)
    for label in np.flatnonzero(size):
        possible = np.arange(min(size[label], wrong[label]) + 1)
        chances = np.convolve(chances, np.exp(hypergeom.logpmf(possible, count[label], wrong[label], size[label])))
    exact = min(1.0, float(chances[(members & errors).sum() :].sum()))
    if units.max() + 1 == len(units):
        return exact
    terms = (members - size[labels] / count[labels]) * (errors - wrong[labels] / count[labels])
    freedom = min(len(np.unique(units[side])) for side in (members, ~members & (size[labels] > 0))) - 1
    design_effect = max(1.0, (np.bincount(units, terms) ** 2).sum() / max((terms**2).sum(), 1e-12))
    deflated = norm.isf(max(exact, 1e-300)) / math.sqrt(design_effect)
    return max(exact, float(t.sf(deflated, freedom))) if freedom > 0 else 1.0


def _is_ambiguous(one: Slice, place: np.ndarray, outcomes: Outcomes) -> bool:
    """Whether the model's own doubt explains the errors, and its scores hold nothing that would mend them."""
    from sklearn.isotonic import isotonic_regression  # Slow to import.

    labels, errors = outcomes.labels, outcomes.errors
    covered = place[:, 0] > 0
    if outcomes.confidence is None or (outcomes.predictions[covered] < 0).any():
        return False
    confidence = np.nan_to_num(outcomes.confidence)
    _, levels, counts = np.unique(confidence, return_inverse=True, return_counts=True)
    rates = isotonic_regression(np.bincount(levels, errors) / counts, sample_weight=counts, increasing=False)
    expected = float(rates[levels][covered].sum())
    if errors[covered].sum() > 1.1 * expected + math.sqrt(expected):
        return False
    if one.label is None:
        return True
    # A shortcut is calibrated too, but there the score still ranks the class above others that look alike.
    score = np.where(outcomes.predictions == one.label, confidence, -confidence)[covered]
    is_member = labels[covered] == one.label
    strata = np.zeros(len(score), int)
    for values in place.T[1:]:
        edges = np.quantile(values[covered][is_member], np.linspace(0, 1, 9), method="nearest")
        strata = 10 * strata + np.searchsorted(edges, values[covered], side="right")
    return abs(_area_under_curve(score, is_member, strata) - 0.5) < 0.15


def _area_under_curve(score: np.ndarray, is_positive: np.ndarray, strata: np.ndarray) -> float:
    """The share of its stratum's negatives that a positive outscores, on average. NaN if no stratum has both."""
    shares = []
    for stratum in np.unique(strata[is_positive]):
        positives, negatives = (np.sort(score[(strata == stratum) & side]) for side in (is_positive, ~is_positive))
        if len(negatives):
            ranks = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
            shares.append(ranks / (2 * len(negatives)))
    return float(np.concatenate(shares).mean()) if shares else math.nan
