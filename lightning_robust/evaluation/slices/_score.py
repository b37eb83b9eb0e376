"""What both searches maximise: how surely a set of samples has more errors than its classes explain."""

from collections.abc import Iterator

import numpy as np

LEAST_SIZE = 10
_LEAST_SHARE, _MOST_SHARE = 0.005, 0.75
_MOST_CLASSES = 20


def expected_errors(labels: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The error rate of each sample's class."""
    return np.bincount(labels, errors)[labels] / np.bincount(labels)[labels]


def scopes(labels: np.ndarray, errors: np.ndarray) -> Iterator[tuple[int | None, np.ndarray]]:
    """Where to search: all classes together, then each of those with the most errors. Yields a label and its rows."""
    if len(np.unique(labels)) > 1:
        yield None, np.arange(len(labels))
    counts = np.bincount(labels, errors)
    for label in np.argsort(-counts, kind="stable")[:_MOST_CLASSES].tolist():
        if counts[label] and len(rows := np.flatnonzero(labels == label)) >= 2 * LEAST_SIZE:
            yield label, rows


def log_likelihood_ratio(size: np.ndarray, wrong: np.ndarray, expected: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """For sets of `size` samples with `wrong` errors where their classes predict `expected`, out of all `errors`.

    It is 0 for a set that is too small, too large or no worse than expected.
    """
    from scipy.special import rel_entr  # Slow to import.

    count, total = len(errors), float(errors.sum())
    fits = (size >= max(LEAST_SIZE, _LEAST_SHARE * count)) & (size <= _MOST_SHARE * count) & (wrong > expected + 0.5)
    size, wrong, expected, ratios = size[fits], wrong[fits], expected[fits], np.zeros(fits.shape)
    observed = (wrong, size - wrong, total - wrong, count - size - total + wrong)
    predicted = (expected, size - expected, total - expected, count - size - total + expected)
    ratios[fits] = rel_entr(np.array(observed), np.maximum(predicted, 1e-3)).sum(0)
    return ratios
