"""Searching one half of the samples for weak slices, and confirming them on the other."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lightning_robust.evaluation._proportions import ALPHA
from lightning_robust.evaluation.slices._confirm import Outcomes, SliceResult, confirm_slices
from lightning_robust.evaluation.slices._regions import RegionSearch
from lightning_robust.evaluation.slices._rules import RuleSearch
from lightning_robust.evaluation.slices._score import LEAST_SIZE
from lightning_robust.evaluation.slices._slice import Samples, Slice, select

_MOST_SLICES = 5
# Each further slice costs the others some power, so it needs a log-likelihood ratio of at least this.
_LEAST_SCORE = 5.0


def held_out_half(outcomes: Outcomes, seed: int = 0) -> np.ndarray:
    """Which samples ``(N,)`` `find_slices` keeps for confirming. A unit's samples stay together."""
    units = outcomes.unit_indices
    return (np.random.default_rng(seed).permutation(units.max(initial=-1) + 1) % 2 == 0)[units]


def find_slices(samples: Samples, outcomes: Outcomes, *, alpha: float = ALPHA, seed: int = 0) -> list[SliceResult]:
    """Up to five slices, found on half of the samples and measured on the other half. Only some may be `confirmed`.

    Args:
        samples: A table's columns by name, which gives rules; or features ``(N, D)``, which gives regions.
        outcomes: How the model did on them. It must not have been trained on them.
        alpha: The most that the chance of confirming any slice may be, if errors depend on the class alone.
        seed: For the halves and the clusters.

    >>> age, labels = np.arange(2000) % 80, np.arange(2000) // 1000
    >>> found = find_slices({"age": age}, Outcomes(labels, np.where(age >= 70, 1 - labels, labels)))
    >>> [str(result.slice) for result in found if result.confirmed]
    ['age ≥ 70']
    """
    sizes = {len(values) for values in (samples.values() if isinstance(samples, Mapping) else [samples])}
    if sizes - {len(outcomes.labels)}:
        raise ValueError(f"There are {len(outcomes.labels)} outcomes for {sorted(sizes)} samples. Give one for each.")
    held_out = held_out_half(outcomes, seed)
    slices = _search(select(samples, ~held_out), outcomes[~held_out], seed)
    results = confirm_slices(slices, select(samples, held_out), outcomes[held_out], alpha=alpha)
    return [replace(result, examples=np.flatnonzero(held_out)[result.examples].tolist()) for result in results]


def _search(samples: Samples, outcomes: Outcomes, seed: int) -> list[Slice]:
    """The best slice, then the best among the samples outside it, and so on."""
    labels, errors = outcomes.labels, outcomes.errors
    if len(labels) < 2 * LEAST_SIZE or not errors.any():
        return []
    search = (
        RuleSearch(samples, labels, errors)
        if isinstance(samples, Mapping)
        else RegionSearch(samples, labels, outcomes.predictions, seed)
    )
    slices: list[Slice] = []
    left = np.ones(len(labels), bool)
    while len(slices) < _MOST_SLICES and errors[left].any():
        score, best = max(search.proposals(np.flatnonzero(left)), key=lambda pair: pair[0], default=(0.0, None))
        if best is None or best in slices or score <= (_LEAST_SCORE if slices else 0):
            break
        slices.append(best)
        left &= ~best.members(samples, labels)
    return slices
