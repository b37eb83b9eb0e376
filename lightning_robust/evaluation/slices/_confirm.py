"""Testing frozen slices on samples that had no part in finding them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_robust.evaluation._proportions import ALPHA, Estimate, Sums, overall
from lightning_robust.evaluation.slices._slice import Rule, Samples, Slice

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
    """

    labels: np.ndarray
    predictions: np.ndarray
    confidence: np.ndarray | None = None
    units: np.ndarray | None = None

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
    results = [_measure(one, samples, outcomes) for one in slices]
    corrected = 0.0
    for rank, index in enumerate(np.argsort([result.p_value for result in results], kind="stable")):
        result = results[index]
        corrected = min(1.0, max(corrected, (len(results) - rank) * result.p_value))
        confirmed = corrected <= alpha and result.outside.value - result.inside.value >= LEAST_GAP
        results[index] = replace(result, p_value=corrected, confirmed=confirmed)
    return results


def _measure(one: Slice, samples: Samples, outcomes: Outcomes) -> SliceResult:
    labels, errors, units = outcomes.labels, outcomes.errors, outcomes.unit_indices
    members = one.members(samples, labels)
    if not members.any():
        return SliceResult(one, Estimate(), Estimate(), 1.0, False, False, [])
    class_weights = np.bincount(labels, members) / np.maximum(np.bincount(labels, ~members), 1)
    examples = np.flatnonzero(members & errors)
    if not isinstance(one, Rule):
        examples = examples[np.argsort(-one.coordinates(samples, labels)[0][examples], kind="stable")]
    return SliceResult(
        one,
        inside=_accuracy(~errors, members.astype(float), units),
        outside=_accuracy(~errors, ~members * class_weights[labels], units),
        p_value=_p_value(members, labels, errors, units),
        confirmed=False,
        ambiguous=_is_ambiguous(one, samples, outcomes),
        examples=examples[:_EXAMPLES].tolist(),
    )


def _design_effect(terms: np.ndarray, units: np.ndarray) -> float:
    """How many times the variance of a sum of centred `terms` exceeds that of independent ones."""
    return max(1.0, float((np.bincount(units, terms) ** 2).sum() / (terms**2).sum())) if terms.any() else 1.0


def _accuracy(hits: np.ndarray, weights: np.ndarray, units: np.ndarray) -> Estimate:
    """A weighted mean, with the Clopper–Pearson interval of its effective sample size."""
    if not weights.any():
        return Estimate()
    value = float(np.average(hits, weights=weights))
    # Where all agree, nothing shows how alike a unit's samples are, so they count as one.
    terms = weights * (hits - value) if 0 < value < 1 else weights
    size = np.array([weights.sum() ** 2 / (weights**2).sum() / _design_effect(terms, units)])
    estimate = overall(Sums(size, size * value, size * value))
    return replace(estimate, value=value, count=int(np.count_nonzero(weights)))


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
    deflated = norm.isf(max(exact, 1e-300)) / math.sqrt(_design_effect(terms, units))
    return max(exact, float(t.sf(deflated, freedom))) if freedom > 0 else 1.0


def _is_ambiguous(one: Slice, samples: Samples, outcomes: Outcomes) -> bool:
    """Whether the model's own doubt explains the errors, and its scores hold nothing that would mend them."""
    from sklearn.isotonic import isotonic_regression  # Slow to import.

    labels, errors = outcomes.labels, outcomes.errors
    covered = one.covers(samples, labels)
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
    for values in one.coordinates(samples, labels):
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
