"""Searching one part of the samples for weak slices, and confirming them on the rest."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lightning_robust.evaluation.slices._confirm import ALPHA, Outcomes, SliceResult, confirm_slices
from lightning_robust.evaluation.slices._regions import RegionSearch
from lightning_robust.evaluation.slices._rules import RuleSearch
from lightning_robust.evaluation.slices._score import LEAST_SIZE, expected_errors, log_likelihood_ratio
from lightning_robust.evaluation.slices._slice import Samples, Slice, select

_MOST_SLICES = 5
# Each further slice costs the others some power, so it needs a log-likelihood ratio of at least this.
_LEAST_SCORE = 5.0
_LEAST_TO_EXTEND = 1.5


def held_out_part(outcomes: Outcomes, seed: int = 0) -> np.ndarray:
    """Which samples ``(N,)`` `find_slices` keeps for confirming. A unit's samples stay together."""
    units = outcomes.unit_indices
    # Two in five, since testing a few slices takes less data than picking them from thousands.
    return (np.random.default_rng(seed).permutation(units.max(initial=-1) + 1) % 5 < 2)[units]


def find_slices(samples: Samples, outcomes: Outcomes, *, alpha: float = ALPHA, seed: int = 0) -> list[SliceResult]:
    """Up to five slices, found on 60% of the samples and measured on the rest. Not all need be `confirmed`.

    Args:
        samples: A table's columns by name, which gives rules; or features ``(N, D)``, which gives regions.
        outcomes: How the model did on them. It must not have been trained on them.
        alpha: The most that the chance of confirming any slice may be, if errors depend on the class alone.
        seed: For the division and the clusters.

    >>> age, labels = np.arange(2000) % 80, np.arange(2000) // 1000
    >>> found = find_slices({"age": age}, Outcomes(labels, np.where(age >= 70, 1 - labels, labels)))
    >>> [str(result.slice) for result in found if result.confirmed]
    ['age ≥ 70']
    """
    sizes = {len(values) for values in (samples.values() if isinstance(samples, Mapping) else [samples])}
    if sizes - {len(outcomes.labels)}:
        raise ValueError(f"There are {len(outcomes.labels)} outcomes for {sorted(sizes)} samples. Give one for each.")
    held_out = held_out_part(outcomes, seed)
    slices = search(select(samples, ~held_out), outcomes[~held_out], seed)
    results = confirm_slices(slices, select(samples, held_out), outcomes[held_out], alpha=alpha)
    return [replace(result, examples=np.flatnonzero(held_out)[result.examples].tolist()) for result in results]


def search(samples: Samples, outcomes: Outcomes, seed: int) -> list[Slice]:
    """The best slice, then the best among the samples outside it, and so on."""
    labels, errors = outcomes.labels, outcomes.errors
    if len(labels) < 2 * LEAST_SIZE or not errors.any():
        return []
    proposer = (
        RuleSearch(samples, labels, errors)
        if isinstance(samples, Mapping)
        else RegionSearch(samples, labels, outcomes.predictions, seed)
    )
    slices: list[Slice] = []
    left = np.ones(len(labels), bool)
    while len(slices) < _MOST_SLICES and errors[left].any():
        ranked = sorted(proposer.proposals(np.flatnonzero(left)), key=lambda pair: -pair[0])
        strong = (one for score, one in ranked if score > (_LEAST_SCORE if slices else 0))
        best = next((one for one in strong if _is_new(one.members(samples, labels) & errors, left)), None)
        if best is None:
            break
        slices.append(best)
        if best.label is not None and _extends_to_other_classes(best, select(samples, left), outcomes[left]):
            slices[-1] = replace(best, label=None)
        left &= ~slices[-1].members(samples, labels)
    return slices


def _is_new(mistakes: np.ndarray, left: np.ndarray) -> bool:
    """A slice whose mistakes mostly lie in earlier ones would only say the same again."""
    return bool(2 * (mistakes & left).sum() > mistakes.sum())


def _extends_to_other_classes(one: Slice, samples: Samples, outcomes: Outcomes) -> bool:
    """A weakness of all classes shows most clearly in the easiest, where the search may therefore find it first."""
    others = outcomes.labels != one.label
    covered, rest = one.covers(samples, outcomes.labels)[others], outcomes[others]
    terms = np.stack([np.ones(len(covered)), rest.errors, expected_errors(rest.labels, rest.errors)])
    size, wrong, expected = terms[:, covered].sum(1, keepdims=True)
    return bool(log_likelihood_ratio(size, wrong, expected, rest.errors)[0] >= _LEAST_TO_EXTEND)
