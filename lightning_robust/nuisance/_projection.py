"""Removing a nuisance outright, where the features cannot be trained."""

import torch
from torch import Tensor, nn

from lightning_robust._buffers import resize_buffers_on_load
from lightning_robust.nuisance._covariance import Covariance


class NuisanceProjection(nn.Module):
    """Multiplies by I − WWᵀ, where W spans the covariance's range: a linear head's penalty as λ → ∞.

    Put it between frozen features and the head.

    Args:
        covariance: Low-rank, or diagonal with some zeros, over the flattened features.

    >>> from lightning_robust.nuisance import LowRankCovariance
    >>> NuisanceProjection(LowRankCovariance([[2.0], [0.0]]))(torch.ones(1, 2))
    tensor([[0., 1.]])
    """

    basis: Tensor
    kept: Tensor

    def __init__(self, covariance: Covariance) -> None:
        super().__init__()
        kept = (covariance.variances == 0).float().expand(covariance.dimension or 1).clone()
        factor = covariance.factor * kept[:, None] if covariance.rank else kept.new_zeros(len(kept), 0)
        basis = Covariance(factor).eigenpairs()[1] if factor.any() else factor[:, :0]
        if basis.shape[1] >= kept.sum():
            raise ValueError("The covariance covers every direction, so nothing would be left. Use a lower rank.")
        self.register_buffer("basis", basis)
        self.register_buffer("kept", kept)
        resize_buffers_on_load(self)

    def forward(self, features: Tensor) -> Tensor:
        """``(B, ...)`` with the nuisance's directions removed."""
        rows = features.flatten(1)
        if rows.shape[1] != len(self.kept):
            raise ValueError(
                f"The covariance is over {len(self.kept)} values, but a sample has {rows.shape[1]}. "
                "Estimate it on these features, with `encode=`."
            )
        with torch.autocast(rows.device.type, enabled=False):
            rows = rows.to(self.basis.dtype) * self.kept
            return (rows - rows @ self.basis @ self.basis.T).to(features.dtype).view_as(features)
