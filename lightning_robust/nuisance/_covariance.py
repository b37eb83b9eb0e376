"""Nuisance covariances, held as Σ = factor·factorᵀ + diag(variances) so that no d×d matrix is ever formed."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust._buffers import resize_buffers_on_load
from lightning_robust._checks import number, whole_number
from lightning_robust._files import replacing, require_ours

FORMAT_VERSION = 1
# Eigenvalues this far below the largest are float32's rounding, not variance.
NEGLIGIBLE = 1e-6


class Covariance(nn.Module):
    """Σ = factor·factorᵀ + diag(variances) over a flattened sample. Subclasses are ways to build one.

    All kinds have the same buffers, so any of them loads the state of any other. ``a + b`` is the covariance of
    two independent nuisances, and ``2 * a`` scales one.

    Args:
        factor: ``(d, r)``, or None for no low-rank part.
        variances: ``(d,)``, or one number for every coordinate.

    Attributes:
        spectrum: The leading eigenvalues before truncation, if this covariance was estimated or cut; else empty.
        spectrum_total: The sum of all eigenvalues before truncation.

    >>> (LowRankCovariance(torch.ones(4, 1)) + IsotropicCovariance(0.5)).trace()
    6.0
    """

    factor: Tensor
    variances: Tensor
    spectrum: Tensor
    spectrum_total: Tensor

    def __init__(
        self,
        factor: Tensor | Sequence[Sequence[float]] | None = None,
        variances: Tensor | Sequence[float] | float = 0.0,
    ) -> None:
        super().__init__()
        diagonal = _finite("variances", variances)
        diagonal = diagonal.flatten() if diagonal.ndim else diagonal
        columns = diagonal.new_zeros(0, 0) if factor is None else _finite("factor", factor)
        if columns.ndim != 2:
            raise ValueError(
                f"`factor` has shape {tuple(columns.shape)}. Give (d, r): one flattened direction per column."
            )
        if (diagonal < 0).any():
            raise ValueError(
                "A variance is negative, so Σ is not positive semi-definite. Give variances of at least 0."
            )
        if columns.numel() and diagonal.ndim and len(diagonal) != len(columns):
            raise ValueError(
                f"`factor` has {len(columns)} rows for {len(diagonal)} variances. Give one per coordinate."
            )
        if not (columns.any() or diagonal.any()):
            raise ValueError("The covariance is all zero, so it describes no nuisance. Give it some variance.")
        self.register_buffer("factor", columns)
        self.register_buffer("variances", diagonal.to(columns.device))
        self.register_buffer("spectrum", columns.new_zeros(0))
        self.register_buffer("spectrum_total", columns.new_zeros(()))
        resize_buffers_on_load(self)

    @property
    def dimension(self) -> int | None:
        """d, or None for an isotropic covariance, which fits any size."""
        return len(self.factor) if self.rank else len(self.variances) if self.variances.ndim else None

    @property
    def rank(self) -> int:
        """The number of columns of `factor`."""
        return self.factor.shape[1]

    def trace(self, dimension: int | None = None) -> float:
        """Tr Σ, the expected squared norm of a draw. An isotropic covariance needs `dimension`."""
        return float(self.factor.square().sum() + self.variances.expand(self._size(dimension)).sum())

    def sample(self, count: int, dimension: int | None = None, *, generator: torch.Generator | None = None) -> Tensor:
        """`count` draws from N(0, Σ), ``(count, d)``."""
        size = self._size(dimension)

        def normal(width: int) -> Tensor:
            device = self.factor.device if generator is None else generator.device
            return torch.randn(count, width, generator=generator, device=device).to(self.factor)

        with torch.autocast(self.factor.device.type, enabled=False):
            if not self.rank:
                return normal(size) * self.variances.sqrt()
            draws = normal(self.rank) @ self.factor.T
            # Asking an accelerator whether there is a diagonal part would cost more than drawing it.
            if self.variances.device.type == "cpu" and not self.variances.any():
                return draws
            return draws.addcmul_(normal(size), self.variances.sqrt())

    def eigenpairs(self) -> tuple[Tensor, Tensor]:
        """The low-rank part's positive eigenvalues ``(r,)``, largest first, and its eigenvectors ``(d, r)``."""
        if not self.rank:
            raise ValueError("This covariance has no low-rank part, so it names no subspace. Use a low-rank one.")
        vectors, singular_values, _ = torch.linalg.svd(self.factor.float(), full_matrices=False)
        values = singular_values.square()
        kept = singular_values > 10 * NEGLIGIBLE * singular_values[0]
        return values[kept], vectors[:, kept]

    def save(self, path: str | Path) -> None:
        """Write a NumPy ``.npz`` archive, which :class:`CovarianceFile` reads. A failure leaves the old file whole."""
        arrays = {name: values.cpu().float().numpy() for name, values in self.named_buffers()}
        require_ours(path, rb"PK.{28}format_version\.npy")
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez(file, format_version=np.array(FORMAT_VERSION), **arrays)  # type: ignore[arg-type]

    def __add__(self, other: "Covariance") -> "Covariance":
        if not isinstance(other, Covariance):
            return NotImplemented
        if len({self.dimension, other.dimension} - {None}) > 1:
            raise ValueError(
                f"Cannot add covariances over {self.dimension} and {other.dimension} values. "
                "Estimate both on inputs of one shape."
            )
        factors = [part.factor.to(self.factor) for part in (self, other) if part.rank]
        return Covariance(torch.cat(factors, 1) if factors else None, self.variances + other.variances.to(self.factor))

    def __radd__(self, other: int) -> "Covariance":
        # `sum` starts from 0.
        return self if other == 0 else NotImplemented

    def __mul__(self, scale: float) -> "Covariance":
        scale = number("scale", scale, above=0)
        scaled = Covariance(self.factor * math.sqrt(scale), self.variances * scale)
        scaled.spectrum, scaled.spectrum_total = self.spectrum * scale, self.spectrum_total * scale
        return scaled

    __rmul__ = __mul__

    def extra_repr(self) -> str:
        return f"dimension={self.dimension}, rank={self.rank}"

    def _size(self, dimension: int | None) -> int:
        own = self.dimension
        if own is None:
            if dimension is None:
                raise ValueError("An isotropic covariance fits any size. Say which, with `dimension`.")
            return dimension
        if dimension not in (None, own):
            raise ValueError(
                f"The covariance is over {own} values, but a sample has {dimension}. "
                "Estimate it on data of the same shape."
            )
        return own


class LowRankCovariance(Covariance):
    """Σ = factor @ factor.T, for `factor` of shape ``(d, r)``: one flattened direction per column."""

    def __init__(self, factor: Tensor | Sequence[Sequence[float]]) -> None:
        super().__init__(factor)

    @classmethod
    def from_matrix(cls, matrix: Tensor, *, rank: int | None = None) -> "LowRankCovariance":
        """Factor a symmetric positive semi-definite ``(d, d)`` matrix, keeping its `rank` largest eigenvalues.

        >>> LowRankCovariance.from_matrix(torch.diag(torch.tensor([4.0, 1.0, 0.0]))).rank
        2
        """
        dense = _finite("matrix", matrix).cpu().double()
        if dense.ndim != 2 or dense.shape[0] != dense.shape[1] or not dense.numel():
            raise ValueError(f"`matrix` has shape {tuple(dense.shape)}. Give a square matrix.")
        values, vectors = torch.linalg.eigh(dense)
        tolerance = 10 * NEGLIGIBLE * float(values.abs().max())
        if (dense - dense.T).abs().max() > tolerance:
            raise ValueError("`matrix` is not symmetric, so it is no covariance. Give a positive semi-definite matrix.")
        if values[0] < -tolerance:
            raise ValueError(
                f"`matrix` is not positive semi-definite: it has the eigenvalue {float(values[0]):.3g}. "
                "Give a second moment, such as differences.T @ differences / n."
            )
        values, vectors = values.flip(0), vectors.flip(1)
        values = values.where(values > NEGLIGIBLE * values[0], 0.0)
        kept = int(values.count_nonzero())
        kept = kept if rank is None else min(kept, whole_number("rank", rank, at_most=len(values)))
        covariance = cls(vectors[:, :kept] * values[:kept].sqrt())
        if kept < values.count_nonzero():
            covariance.spectrum, covariance.spectrum_total = values.float(), values.sum().float()
        return covariance


class DiagonalCovariance(Covariance):
    """Σ = diag(variances), with one variance per coordinate, flat or in the shape of a sample."""

    def __init__(self, variances: Tensor | Sequence[float]) -> None:
        super().__init__(None, _finite("variances", variances).flatten())


class IsotropicCovariance(Covariance):
    """Σ = variance·I, for inputs of any size."""

    def __init__(self, variance: float = 0.01) -> None:
        self.variance = number("variance", variance, above=0)
        super().__init__(None, self.variance)


class CovarianceFile(Covariance):
    """The covariance that :meth:`Covariance.save` wrote to `path`."""

    def __init__(self, path: str | Path) -> None:
        arrays = _read_arrays(path)
        super().__init__(arrays["factor"], arrays["variances"])
        self.spectrum, self.spectrum_total = arrays["spectrum"].flatten(), arrays["spectrum_total"].sum()
        self.path = path


def _finite(name: str, values: object) -> Tensor:
    try:
        tensor = torch.as_tensor(values).detach().to(torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"`{name}` is not an array of numbers. Give a tensor, or lists of equal length.") from None
    if not tensor.isfinite().all():
        raise ValueError(f"`{name}` holds NaN or infinity. Give finite numbers.")
    return tensor


def _read_arrays(path: str | Path) -> dict[str, Tensor]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no covariance file at {path}. Write one with `covariance.save(path)`.")
    try:
        with Path(path).open("rb") as file, np.load(file, allow_pickle=False) as archive:
            if (version := int(archive["format_version"])) <= FORMAT_VERSION:
                names = ("factor", "variances", "spectrum", "spectrum_total")
                return {name: torch.from_numpy(archive[name]).float() for name in names}
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"Cannot read {path} as a covariance: it is incomplete or of another kind. "
            "Use a file written by `covariance.save(path)`."
        ) from error
    raise ValueError(
        f"{path} has format {version}, and this version of lightning_robust reads up to {FORMAT_VERSION}. "
        "Upgrade lightning_robust."
    )
