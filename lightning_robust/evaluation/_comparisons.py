"""Whether some samples clearly score lower than others."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from lightning_robust.evaluation._proportions import Estimate, Sums, difference, lag_p_values, overall
from lightning_robust.evaluation._scores import Scores


class Comparison:
    """The samples in the mask `part` against those in `rest`, which is all the others by default.

    With `within`, each sample's class, both sides get the same mix of classes (Mantel and Haenszel's weights), so
    that neither looks worse for holding more of a hard class. A class that only one side has is left out.
    """

    def __init__(
        self, scores: Scores, part: np.ndarray, rest: np.ndarray | None = None, *, within: np.ndarray | None = None
    ) -> None:
        rows = np.ones_like(part) if rest is None else part | rest
        scores, sides = scores[rows], np.where(part[rows], 0, 1)
        if within is not None and rows.any():
            classes = within[rows]
            cells = sides * (size := classes.max() + 1) + classes
            weights = scores.totals(cells, 2 * size).count.reshape(2, size)
            # n₀n₁/(n₀ + n₁) for the class, shared among this side's samples of it.
            factors = weights[1 - sides, classes] / weights.sum(0)[classes]
            scores = replace(scores, weights=factors * scores.weights)[factors > 0]
            sides = sides[factors > 0]
        self._scores, self._sides = scores, sides
        sums = scores.by(sides, 2)
        self.part, self.rest = overall(sums[:1]), overall(sums[1:])
        #: How far the part is behind. NaN if a side is empty.
        self.gap = self.rest.value - self.part.value

    def lags(self, alpha: float) -> bool:
        """For hits: whether Fisher's one-sided test rejects at level `alpha`."""
        sums = self._effective()
        return bool(lag_p_values(sums[:1], sums[1:])[0] <= alpha)

    def lead(self, alpha: float) -> Estimate:
        """The part's mean minus the rest's."""
        sums = self._effective()
        return difference(overall(sums[:1], alpha), overall(sums[1:], alpha))

    def _effective(self) -> Sums:
        effect = self._scores.design_effect(self._sides, np.array([1.0, -1.0]))
        return self._scores.independent(self._sides, 2).shrunk(effect)


def lagging(
    part: Sums, rest: Sums, compare: Callable[[int], Comparison], alpha: float, least_gap: float
) -> Iterator[tuple[int, Comparison]]:
    """The candidates that are clearly and materially behind, the largest gap first. They share `alpha`.

    `part` and `rest` hold every candidate's sums as if all samples counted in full. That rules most of them out at
    little cost, and only the others are compared sample by sample.
    """
    gaps, level = rest.mean - part.mean, alpha / max(1, part.occupied)
    suspects = np.flatnonzero((gaps >= least_gap) & (lag_p_values(part, rest) <= level))
    for index in sorted(suspects.tolist(), key=lambda index: -gaps[index]):
        if (comparison := compare(index)).lags(level):
            yield index, comparison


def at_same_mix(part: Sums, rest: Sums) -> tuple[Sums, Sums]:
    """Sums ``(candidates, classes)`` pooled over the classes, with the means that `Comparison` finds within class."""
    weights = part.count * rest.count / np.maximum(part.count + rest.count, 1e-300)
    shares = weights / np.maximum(weights.sum(1, keepdims=True), 1e-300)

    def pooled(sums: Sums) -> Sums:
        count = (sums.count * (weights > 0)).sum(1)
        total = count * (shares * np.nan_to_num(sums.mean)).sum(1)
        return Sums(count, total, total)

    return pooled(part), pooled(rest)
