"""Covariances of the same trace as a matched one, which should not work if matching is the reason that it does."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_robust._distributed import gather_objects
from lightning_robust.batch import count_samples
from lightning_robust.nuisance._covariance import (
    NEGLIGIBLE,
    Covariance,
    DiagonalCovariance,
    IsotropicCovariance,
    LowRankCovariance,
)
from lightning_robust.nuisance._domains import labelled_rows
from lightning_robust.nuisance._estimator import LARGEST_RANK
from lightning_robust.nuisance._moments import SecondMoment, class_means
from lightning_robust.nuisance._reading import Reading

_COLUMNS_AT_ONCE = 4096


def isotropic_control(matched: Covariance) -> IsotropicCovariance:
    """The trace of `matched`, spread evenly over all directions."""
    size = _dimension(matched)
    return IsotropicCovariance(matched.trace() / size)


def wrong_control(matched: Covariance, *, seed: int = 0) -> Covariance:
    """Wrong-W: the trace of `matched` on a random subspace of its rank. Predicted to act like the isotropic one.

    A diagonal covariance has its variances shuffled instead, since its rank may be the whole dimension.

    >>> round(wrong_control(LowRankCovariance(2 * torch.eye(6)[:, :2])).trace(), 4)
    8.0
    """
    size, generator = _dimension(matched), torch.Generator().manual_seed(seed)
    if not matched.rank:
        return DiagonalCovariance(matched.variances.cpu()[torch.randperm(size, generator=generator)])
    draws = torch.randn(size, _rank(matched), generator=generator)
    return _spread(matched.trace(), torch.linalg.qr(draws).Q)


@torch.no_grad()
def signal_control(
    matched: Covariance,
    data: Iterable[Any],
    *,
    encode: Callable[[Any], Tensor] | None = None,
    per_position: bool = False,
) -> LowRankCovariance:
    """Signal-W: the trace of `matched` on the directions that best separate the class means. Predicted to hurt.

    K classes span K − 1 such directions, so the rank is the smaller of that and the rank of `matched`.

    Args:
        matched: The covariance to control for.
        data: Labelled batches. In a process group, each rank's share.
        encode: As for :meth:`Estimator.estimate`.
        per_position: `matched` describes one position of a sequence; the class means of all positions are pooled.
    """
    size, rank = _dimension(matched), _rank(matched)
    found = class_means(labelled_rows(Reading(data=data, encode=encode), data))
    if len(found) < 2:
        raise ValueError("The signal control needs samples of at least two classes. Give it labelled training data.")
    means = [mean for mean, _ in found.values()]
    if len(means[0]) % size if per_position else len(means[0]) != size:
        raise ValueError(
            f"The covariance is over {size} values, but a sample has {len(means[0])}. Give the data it describes."
        )
    if len(means[0]) == size > _COLUMNS_AT_ONCE:
        lengths, directions = _wide_principal_axes(means, rank)
    else:
        _, lengths, directions = torch.linalg.svd(_centred(means, slice(None)).view(-1, size), full_matrices=False)
    spanned = int((lengths.square() > NEGLIGIBLE * lengths[0] ** 2).sum())
    if not spanned:
        raise ValueError("All classes have the same mean, so the signal control has no direction. Leave it out.")
    return _spread(matched.trace(), directions[: min(rank, spanned)].T)


@torch.no_grad()
def content_control(
    matched: Covariance,
    data: Iterable[Any],
    *,
    encode: Callable[[Any], Tensor] | None = None,
    per_position: bool = False,
) -> LowRankCovariance:
    """The trace and rank of `matched` on the differences between unrelated samples. It needs no classes.

    The arguments are those of :func:`signal_control`. The data should be shuffled.
    """
    size, reading = _dimension(matched), Reading(data=data, encode=encode)
    moment = SecondMoment(min(_rank(matched), LARGEST_RANK))
    for inputs in reading.inputs():
        rows = reading.rows(inputs)
        if rows.shape[1] % size if per_position else rows.shape[1] != size:
            raise ValueError(
                f"The covariance is over {size} values, but a sample has {rows.shape[1]}. Give the data it describes."
            )
        # Rows that are half a batch apart belong to different samples, even where a sample has several.
        if count_samples(inputs) > 1:
            moment.add((rows - rows.roll(len(rows) // 2, 0)).reshape(-1, size))
    if not sum(gather_objects(moment.count)):
        raise ValueError("The content control compares the samples of a batch. Use a `batch_size` of at least 2.")
    found = moment.finish()
    return LowRankCovariance(found.factor * (matched.trace() / found.trace()) ** 0.5)


def _wide_principal_axes(means: list[Tensor], rank: int) -> tuple[Tensor, Tensor]:
    """The singular values and leading directions of the centred `means`, without the copies that an SVD makes."""
    columns = [slice(start, start + _COLUMNS_AT_ONCE) for start in range(0, len(means[0]), _COLUMNS_AT_ONCE)]
    gram = torch.zeros(len(means), len(means), dtype=torch.float64)
    for chosen in columns:
        part = _centred(means, chosen).double()
        gram.addmm_(part, part.T)
    squares, mixes = torch.linalg.eigh(gram)
    leading = mixes.flip(1)[:, :rank].T
    # Filled in place: small pieces kept between the large ones would stop the allocator from reusing those.
    directions = torch.empty(len(leading), len(means[0]), dtype=torch.float32)
    for chosen in columns:
        directions[:, chosen] = leading @ _centred(means, chosen).double()
    return squares.flip(0).clamp(min=0).sqrt(), directions / directions.norm(dim=1, keepdim=True)


def _centred(means: list[Tensor], columns: slice) -> Tensor:
    rows = torch.stack([mean[columns] for mean in means])
    return rows.sub_(rows.mean(0))


def _dimension(matched: Covariance) -> int:
    if matched.dimension is None:
        raise ValueError(
            "An isotropic covariance prefers no direction, so there is nothing to control for. "
            "Give a low-rank or diagonal covariance, or an estimator of one."
        )
    return matched.dimension


def _rank(matched: Covariance) -> int:
    return min(matched.rank or int(matched.variances.count_nonzero()), _dimension(matched))


def _spread(trace: float, basis: Tensor) -> LowRankCovariance:
    return LowRankCovariance(basis * (trace / basis.shape[1]) ** 0.5)
