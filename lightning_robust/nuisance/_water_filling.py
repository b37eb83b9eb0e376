"""The best way to spend a fixed trace inside the nuisance's range."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_robust._checks import number
from lightning_robust.nuisance._covariance import Covariance, DiagonalCovariance, LowRankCovariance


def water_fill(
    covariance: Covariance,
    weight: float,
    *,
    sensitivities: Tensor | Sequence[float] | None = None,
    trace: float | None = None,
) -> Covariance:
    """Keep the eigenvectors of `covariance`, and choose the eigenvalues μ that minimise Σ aᵢ / (1 + λμᵢ)².

    That sum is a linear model's drift, with aᵢ = sᵢ·vᵢ². The answer is μᵢ = max(0, (t·aᵢ^⅓ − 1) / λ).

    Args:
        covariance: Low-rank or diagonal, with eigenvalues s.
        weight: λ, the penalty's weight.
        sensitivities: v, the unpenalised model's weight along each of `covariance.eigenpairs()`, or along each
            coordinate of a diagonal covariance. 1 by default.
        trace: Σ μᵢ; by default the trace of `covariance`.

    >>> water_fill(DiagonalCovariance([8.0, 1.0]), weight=1.0, trace=4.0).variances
    tensor([3., 1.])
    """
    weight = number("weight", weight, above=0)
    if covariance.dimension is None:
        return covariance
    if covariance.rank and covariance.variances.any():
        raise ValueError("Water-filling takes a low-rank or a diagonal covariance. Fill each part before adding them.")
    values, vectors = covariance.eigenpairs() if covariance.rank else (covariance.variances, None)
    drifts = values.cpu().double()
    if sensitivities is not None:
        along = torch.as_tensor(sensitivities).cpu().double()
        if along.shape != drifts.shape or not along.isfinite().all() or not (along * drifts).any():
            raise ValueError(f"`sensitivities` must be {len(drifts)} finite numbers, one per direction, not all zero.")
        drifts = drifts * along.square()
    budget = covariance.trace() if trace is None else number("trace", trace, above=0)
    roots = drifts ** (1 / 3)
    # The level t if the k largest are filled, for every k; the right k gives the lowest level.
    levels = (weight * budget + torch.arange(1, len(roots) + 1)) / roots.sort(descending=True).values.cumsum(0)
    filled = ((levels.min() * roots - 1) / weight).clamp(min=0).to(values)
    if vectors is None:
        return DiagonalCovariance(filled)
    result = LowRankCovariance((vectors * filled.sqrt())[:, filled > 0])
    # The eigengap is read at a covariance's rank, which must be the estimator's cut.
    if result.rank == covariance.rank:
        result.spectrum, result.spectrum_total = covariance.spectrum, covariance.spectrum_total
    return result
