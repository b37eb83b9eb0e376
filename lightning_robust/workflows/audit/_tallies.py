"""Running sums, whose size depends on the number of classes and groups and never on the number of samples."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from lightning_robust.evaluation._proportions import Estimate, Sums, ratios


class Tally:
    """Sums of a per-sample score by stratum, for one or two models and for their paired difference."""

    def __init__(self, models: int, *, lowest: float = 0.0) -> None:
        self.models, self.lowest = models, lowest
        # Axes: the model, the baseline and their difference; count, sum and sum of squares; strata.
        self._sums = np.zeros((2 * models - 1, 3, 0))

    def add(self, scores: Tensor, strata: Tensor) -> None:
        """`scores` is ``(models, B)`` and `strata` is ``(B,)``."""
        values, rows = scores.cpu().double().numpy(), strata.cpu().numpy()
        if self.models == 2:
            values = np.concatenate([values, (values[:1] - values[1:]) / (1 - self.lowest)])
        self._sums = self._padded(int(rows.max(initial=-1)) + 1)
        powers = np.stack([np.ones_like(values), values, values**2], axis=1)
        np.add.at(self._sums.T, rows, powers.T)

    def views(self, strata: int) -> list[Sums]:
        """The sums of each model, then those of their difference if there are two: halved for drops, to fit [−1, 1]."""
        padded = self._padded(strata)
        own = [Sums(count, total, squares, self.lowest) for count, total, squares in padded[: self.models]]
        if self.models == 1:
            return own
        return [*own, Sums(padded[2, 0], padded[2, 1], padded[2, 2], -1.0)]

    def _padded(self, strata: int) -> np.ndarray:
        missing = strata - self._sums.shape[2]
        return np.pad(self._sums, ((0, 0), (0, 0), (0, missing))) if missing > 0 else self._sums


class RatioTally:
    """The ratio of the means of two per-sample scores, for one or two models and for their paired difference."""

    def __init__(self, models: int) -> None:
        self._count, self._sums, self._products = 0, np.zeros(2 * models), np.zeros((2 * models, 2 * models))

    def add(self, scores: Tensor) -> None:
        """`scores` is ``(2 × models, B)``: each model's numerators, then its denominators. NaN is undefined."""
        values = scores.cpu().double().numpy()
        self._count += values.shape[1]
        with np.errstate(invalid="ignore"):
            self._sums += values.sum(1)
            self._products += values @ values.T

    def estimates(self) -> list[Estimate]:
        return ratios(self._count, self._sums, self._products)


@dataclass(order=True)
class Mistake:
    confidence: float
    label: int
    predicted: int
    image: Tensor = field(compare=False)


class Tallies:
    """All that an audit keeps of the samples. A section that was not measured has its reason in `skipped`."""

    def __init__(self, models: int, num_classes: int) -> None:
        self.models, self.num_classes, self.num_groups = models, num_classes, 1
        self.skipped: dict[str, str] = {}
        # By group × class.
        self.clean = Tally(models)
        # (label, prediction) of each model's mistakes, then of those that two models share.
        self.confusions: list[Counter[tuple[int, int]]] = [Counter() for _ in range(2 * models - 1)]
        self.non_finite = 0
        self.mistakes: list[Mistake] = []
        self.input_shape: tuple[int, ...] = ()
        self.input_range = (np.inf, -np.inf)
        self.is_float = True
        # By group, for each corruption and for None, the mean over them. A drop is clean minus corrupted.
        self.corrupted: dict[str | None, Tally] = defaultdict(lambda: Tally(models))
        self.drops: dict[str | None, Tally] = defaultdict(lambda: Tally(models, lowest=-1.0))
        # By class, for each budget from 0 upwards.
        self.attacked: dict[float, Tally] = defaultdict(lambda: Tally(models))
        self.masked = [0] * models
        self.flips = Tally(models)
        self.drift = RatioTally(models)

    def cells(self) -> list[Sums]:
        """Clean hits, ``(G, K)``."""
        shape = self.num_groups, self.num_classes
        return [view.reshape(*shape) for view in self.clean.views(shape[0] * shape[1])]

    def keep_mistake(self, mistake: Mistake, limit: int) -> None:
        """Hold on to the `limit` most confident mistakes."""
        (heapq.heappush if len(self.mistakes) < limit else heapq.heappushpop)(self.mistakes, mistake)
