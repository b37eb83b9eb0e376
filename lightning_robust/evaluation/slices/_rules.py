"""The search over a table: every rule of one or two conditions, scored at once by products of indicator matrices."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from lightning_robust.evaluation.slices._score import LEAST_SIZE, expected_errors, log_likelihood_ratio, scopes
from lightning_robust.evaluation.slices._slice import Condition, Rule

_QUANTILES = np.array([0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 0.98])
_MOST_CONDITIONS = 400


class RuleSearch:
    """Proposes the best rule for the rows that earlier rules have left."""

    def __init__(self, columns: Mapping[str, np.ndarray], labels: np.ndarray, errors: np.ndarray) -> None:
        self.labels, self.errors = labels, errors
        conditions = [one for name, values in columns.items() for one in _conditions(name, values)]
        if len(conditions) > _MOST_CONDITIONS:
            # Pairs grow with the square, so a wide table keeps the conditions that say most alone, in any class.
            residuals = errors - expected_errors(labels, errors)
            strengths = [_strength(one.holds(columns[one.column]), labels, residuals) for one in conditions]
            conditions = [conditions[index] for index in np.sort(np.argsort(strengths)[-_MOST_CONDITIONS:])]
        self.conditions = conditions
        self.holds = np.array([one.holds(columns[one.column]) for one in conditions]).reshape(-1, len(labels)).T

    def proposals(self, rows: np.ndarray) -> Iterator[tuple[float, Rule]]:
        if not self.conditions:
            return
        labels, errors = self.labels[rows], self.errors[rows]
        expected = expected_errors(labels, errors).astype(np.float32)
        for label, scope in scopes(labels, errors):
            holds = self.holds[rows[scope]].astype(np.float32)
            wrong, weighted = holds[errors[scope]], holds * np.sqrt(expected[scope, None])
            sums = (np.triu(part.T @ part).astype(float) for part in (holds, wrong, weighted))
            scores = log_likelihood_ratio(next(sums), next(sums), next(sums), errors[scope])
            # The diagonal holds the single conditions. A second one must add more than the best of many would by luck.
            scores -= 0.75 * math.log(len(scores)) * (1 - np.eye(len(scores)))
            best = sorted({int(index) for index in np.unravel_index(scores.argmax(), scores.shape)})
            yield float(scores.max()), Rule(label, tuple(self.conditions[index] for index in best))


def _strength(holds: np.ndarray, labels: np.ndarray, residuals: np.ndarray) -> float:
    excess, spread = np.bincount(labels, holds * residuals), np.bincount(labels, holds * residuals**2) + 1
    return max(float((excess / np.sqrt(spread)).max()), float(excess.sum() / np.sqrt(spread.sum())))


def _conditions(name: str, values: np.ndarray) -> Iterator[Condition]:
    missing = Condition(name, "is missing")
    known = values[~missing.holds(values)]
    if len(values) - len(known) >= LEAST_SIZE:
        yield missing
    distinct, counts = np.unique(known, return_counts=True)
    if len(distinct) < 2:
        return
    if values.dtype.kind not in "fiu":
        for value, count in zip(distinct.tolist(), counts.tolist(), strict=True):
            if count >= LEAST_SIZE:
                yield Condition(name, "=", str(value))
            if len(distinct) > 2 and count >= len(values) / 4:
                yield Condition(name, "≠", str(value))
    elif len(distinct) == 2:
        yield from (Condition(name, "=", float(value)) for value in distinct)
    elif len(distinct) <= len(_QUANTILES):
        yield from (Condition(name, operator, float(value)) for value in distinct[1:] for operator in ("<", "≥"))
    else:
        ranges = _quantile_ranges(known[np.isfinite(known)].astype(float))
        for threshold in sorted({_roundest(low, high) for low, high in ranges}):
            if distinct[0] < threshold:
                yield from (Condition(name, "<", threshold), Condition(name, "≥", threshold))
        # Where many rows share one value, such as a gain of 0, the cut may belong on either side of it.
        for tied in sorted({low for low, high in ranges if low == high < distinct[-1]}):
            yield from (Condition(name, "≤", tied), Condition(name, ">", tied))


def _quantile_ranges(values: np.ndarray) -> list[tuple[float, float]]:
    """A little below and above each quantile, which leaves room for a round number."""
    slack = np.minimum(0.025, np.minimum(_QUANTILES, 1 - _QUANTILES) / 4)
    lows, highs = np.quantile(values, [_QUANTILES - slack, _QUANTILES + slack], method="nearest").tolist()
    return list(zip(lows, highs, strict=True))


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` to `high`.

    >>> _roundest(57.0, 61.5), _roundest(0.312, 0.329), _roundest(-0.2, 0.4)
    (60.0, 0.32, 0.0)
    """
    rounded = (round((low + high) / 2, digits) + 0.0 for digits in range(-18, 18))
    return next((value for value in rounded if low <= value <= high), high)
