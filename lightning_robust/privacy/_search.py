"""The cost of keeping the best of a random number of runs (Papernot and Steinke, 2022)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust.privacy._randomness import Randomness
from lightning_robust.privacy._renyi import RENYI_ORDERS, Phase, renyi_curve, renyi_to_epsilon

Distribution = Literal["logarithmic", "geometric", "poisson"]
_MOST_RUNS_ON_AVERAGE = 10_000


def search_epsilon(
    *,
    sample_rate: float,
    noise_multiplier: float,
    steps: int,
    delta: float,
    mean_runs: float = 10.0,
    distribution: Distribution = "logarithmic",
) -> float:
    """The total ε of a private search whose runs all take these steps.

    >>> round(search_epsilon(sample_rate=0.1, noise_multiplier=8.5, steps=500, delta=1e-5), 1)
    1.9
    """
    run = Phase(
        number("sample_rate", sample_rate, above=0, at_most=1),
        number("noise_multiplier", noise_multiplier, above=0),
        whole_number("steps", steps),
    )
    return renyi_to_epsilon(RunCount(mean_runs, distribution).curve([run]), number("delta", delta, above=0, below=1))


@dataclass(frozen=True)
class RunCount:
    """The distribution of the number of runs."""

    mean: float
    distribution: Distribution

    def __post_init__(self) -> None:
        number("mean_runs", self.mean, above=1, at_most=_MOST_RUNS_ON_AVERAGE)
        one_of("distribution", self.distribution, ("logarithmic", "geometric", "poisson"))

    def draw(self, randomness: Randomness) -> int:
        """One count. Only the Poisson distribution can give 0."""
        generator = np.random.default_rng(randomness.words(4).numpy().view(np.uint64))
        if self.distribution == "poisson":
            return int(generator.poisson(self.mean))
        stop = self._stopping_probability()
        return int(generator.geometric(stop) if self.distribution == "geometric" else generator.logseries(1 - stop))

    def curve(self, candidates: Sequence[Phase]) -> np.ndarray:
        """The Rényi curve of the search, from one that bounds each of the `candidates`."""
        orders = np.array(RENYI_ORDERS)
        run = np.max([renyi_curve([candidate]) for candidate in candidates], axis=0)
        curve = run + math.log(self.mean) / (orders - 1)
        if self.distribution == "poisson":
            curve += [self.mean * _delta_at(math.log1p(1 / (order - 1)), run, orders) for order in orders]
        else:
            shape = 1 if self.distribution == "geometric" else 0
            curve += (1 + shape) * np.min((1 - 1 / orders) * run - math.log(self._stopping_probability()) / orders)
        # A bound at one order holds at all lower ones.
        return np.minimum.accumulate(curve[::-1])[::-1]

    def _stopping_probability(self) -> float:
        """The parameter p of the truncated negative binomial distribution that has this mean."""
        from scipy.optimize import brentq

        if self.distribution == "geometric":
            return 1 / self.mean
        return math.exp(-brentq(lambda log_inverse: math.expm1(log_inverse) / log_inverse - self.mean, 1e-300, 50))


def _delta_at(epsilon: float, curve: np.ndarray, orders: np.ndarray) -> float:
    """One run's δ at `epsilon`: the lesser of Canonne et al.'s conversion and the bound on total variation."""
    exponents = (orders - 1) * (curve - epsilon + np.log1p(-1 / orders)) - np.log(orders)
    return min(math.exp(min(0.0, exponents.min())), math.sqrt(-math.expm1(-curve.min())))
