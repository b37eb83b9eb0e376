"""The search over features: clusters, and directions that predict errors.

Within a class, the direction that best predicts errors is the one towards the rival class, and it says only that
samples near the boundary are hard. So the search runs in the other directions. For a linear head that is optimal on
Gaussian classes, errors are independent of those, and nothing is found.
"""

from collections.abc import Iterator

import numpy as np

from lightning_robust.evaluation.slices._score import LEAST_SIZE, expected_errors, log_likelihood_ratio, scopes
from lightning_robust.evaluation.slices._slice import Region

_COMPONENTS = 64
_MOST_RIVALS = 3
_CLUSTER_COUNTS = (2, 3, 5, 8, 13, 21)
_SHARES = (0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_RIDGES = (0.3, 10.0)


class RegionSearch:
    """Lists the candidates once, and proposes the best for the rows that earlier regions have left."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, predictions: np.ndarray, seed: int) -> None:
        from sklearn.utils.extmath import randomized_svd  # Slow to import.

        self.labels, self.errors, self.seed = labels, predictions != labels, seed
        features = np.where(np.isfinite(features), features, 0).astype(np.float32)
        counts = np.bincount(labels, minlength=max(labels.max(), predictions.max()) + 1)
        # One more row, for classes that the search has not seen.
        means = np.tile(features.mean(0), (len(counts) + 1, 1))
        for seen in np.flatnonzero(counts):
            means[seen] = features[labels == seen].mean(0)
        features -= means[labels]
        basis = randomized_svd(features, min(_COMPONENTS, *features.shape), random_state=seed)[2].astype(float)
        points, centres = features @ basis.T, means @ basis.T
        self.candidates: dict[int | None, list[tuple[Region, np.ndarray]]] = {}
        for label, rows in scopes(labels, self.errors):
            if label is None:
                axes, origins = (centres[:-1] - centres[-1]) * np.sqrt(counts)[:, None], means
            else:
                taken = predictions[rows][self.errors[rows] & (predictions[rows] >= 0)]
                rivals = np.bincount(taken, minlength=len(counts))
                axes, origins = (centres[:-1] - centres[label]) * np.sqrt(rivals)[:, None], means[[label]]
            others = _other_directions(axes)
            self.candidates[label] = []
            for kind, normals, offsets, inside in self._candidates(points[rows] @ others.T, rows):
                normals = normals @ others @ basis
                members = np.zeros(len(labels), bool)
                members[rows] = inside
                self.candidates[label].append((Region(label, kind, normals, offsets - origins @ normals.T), members))

    def proposals(self, rows: np.ndarray) -> Iterator[tuple[float, Region]]:
        labels, errors = self.labels[rows], self.errors[rows]
        expected = expected_errors(labels, errors)
        for label, scope in scopes(labels, errors):
            if candidates := self.candidates.get(label):
                inside = np.array([members[rows[scope]] for _, members in candidates], float)
                sums = inside.sum(1), inside @ errors[scope], inside @ expected[scope]
                scores = log_likelihood_ratio(*sums, errors[scope])
                yield float(scores.max()), candidates[scores.argmax()][0]

    def _candidates(self, points: np.ndarray, rows: np.ndarray) -> Iterator[tuple]:
        """Each one's kind, normals, offsets and members."""
        if points.size and points.std(0).max() > 0:
            residuals = (self.errors - expected_errors(self.labels, self.errors))[rows]
            for normals, offsets, inside in _clusters(points, self.seed):
                if residuals[inside].sum() > 0:
                    yield "cluster", normals, offsets, inside
            yield from (("direction", *candidate) for candidate in _directions(points, residuals))


def _other_directions(axes: np.ndarray) -> np.ndarray:
    """An orthonormal basis of what is left without the leading few directions of `axes`."""
    _, lengths, directions = np.linalg.svd(axes, full_matrices=len(axes) < axes.shape[1])
    leading = int((lengths > 1e-4 * lengths[0]).sum())
    return directions[min(leading, _MOST_RIVALS, len(directions) - 1) :]


def _clusters(points: np.ndarray, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    from sklearn.cluster import KMeans  # Slow to import.

    distinct = len(np.unique(points.astype(np.float32), axis=0))
    for count in _CLUSTER_COUNTS:
        if count <= min(distinct, len(points) / (2 * LEAST_SIZE)):
            fitted = KMeans(count, n_init=1, max_iter=30, random_state=seed).fit(points)
            centres = fitted.cluster_centers_
            halves = (centres**2).sum(1) / 2
            for index in range(count):
                rest = np.arange(count) != index
                yield centres[index] - centres[rest], halves[rest] - halves[index], fitted.labels_ == index


def _directions(points: np.ndarray, residuals: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Ridge regressions of the errors. Members are by leave-one-out scores, or these would always beat the clusters."""
    scatter = points.T @ points
    for ridge in _RIDGES:
        solved = np.linalg.solve(scatter + ridge * np.trace(scatter) / len(scatter) * np.eye(len(scatter)), points.T)
        normal, leverage = solved @ residuals, (points * solved.T).sum(1)
        fitted = points @ normal
        unseen = (fitted - leverage * residuals) / (1 - leverage)
        for share in _SHARES:
            yield normal[None], -np.quantile(fitted, [1 - share]), unseen > np.quantile(unseen, 1 - share)
