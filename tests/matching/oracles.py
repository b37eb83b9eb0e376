"""Dense versions of what the library keeps factored."""

import torch


def dense(covariance, size=None):
    size = size or covariance.dimension
    low_rank = covariance.factor @ covariance.factor.T if covariance.rank else 0
    return low_rank + torch.diag(covariance.variances.expand(size))


def planted(size, rank, seed=0):
    return torch.linalg.qr(torch.randn(size, rank, generator=torch.Generator().manual_seed(seed))).Q


def overlap(covariance, basis):
    """The cosine of the largest angle between the covariance's range and the span of `basis`."""
    found = covariance.eigenpairs()[1]
    assert found.shape == basis.shape
    return torch.linalg.svdvals(found.T @ basis).min().item()


def batches(*columns, size=64):
    return list(zip(*(column.split(size) for column in columns), strict=True))
