"""Whether an estimated subspace stands clear of the rest of the spectrum."""

import math
import warnings
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from lightning_robust._checks import whole_number
from lightning_robust._distributed import rank as process_rank
from lightning_robust._files import replacing, require_ours
from lightning_robust.nuisance._covariance import Covariance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GOOD_GAP, FAILED_GAP = 1.5, 1.1
_ENOUGH = 0.9
_MEANING = {
    "good": "The kept directions stand clear of the rest.",
    "marginal": "The last directions kept are barely told from the first ones dropped, so matching may be partial.",
    "failed": "Nothing separates the kept directions from the dropped ones, so the cut is arbitrary. Expect matching "
    "to fail unless it drops little.",
}

# A PNG, SVG, PostScript or PDF file from matplotlib, or a JPEG at this plot's 150 dots per inch.
_PICTURE = rb"(\x89PNG|<\?xml|%!PS).*[Mm]atplotlib|%PDF-1\.4\n%\xac\xdc|\xff\xd8.{4}JFIF.{4}\x00\x96"


class EigengapWarning(UserWarning):
    """An estimated nuisance subspace has a marginal or failed eigengap."""


@dataclass(frozen=True, kw_only=True)
class Eigengap:
    """The outcome of :func:`eigengap`. Print it for the verdict in words.

    Attributes:
        rank: r.
        ratio: λ_r / λ_{r+1}. Infinite if nothing is dropped; NaN if there is no λ_{r+1} to compare with.
        verdict: ``good`` from 1.5, ``failed`` under 1.1, ``marginal`` between.
        explained: The share of the nuisance's energy that the first r directions hold.
        suggested_rank: The smallest rank with a good gap that holds 90% of the energy; else the largest with a
            good gap; else the one with the widest gap.
        eigenvalues: The spectrum before truncation.
    """

    rank: int
    ratio: float
    verdict: Literal["good", "marginal", "failed"]
    explained: float
    suggested_rank: int
    eigenvalues: tuple[float, ...]

    def __str__(self) -> str:
        advice = ""
        if self.suggested_rank != self.rank and _ratio(self.eigenvalues, self.suggested_rank) >= GOOD_GAP:
            share = self.explained * sum(self.eigenvalues[: self.suggested_rank]) / sum(self.eigenvalues[: self.rank])
            advice = f" Suggested rank: {self.suggested_rank}, which keeps {share:.0%}."
        elif self.verdict != "good":
            advice = " No rank has a good gap: use more samples, or an isotropic covariance."
        return (
            f"The eigengap at rank {self.rank} is {self.verdict}: ratio {self.ratio:.4g}, with "
            f"{self.explained:.0%} of the nuisance's energy kept. {_MEANING[self.verdict]}{advice}"
        )

    def plot(self, path: str | Path | None = None) -> "Figure":
        """The spectrum with the cut marked, also written to `path` if given."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(6, 3.4), layout="constrained")
        axes = figure.subplots()
        shown = self.eigenvalues[: max(3 * self.rank, self.suggested_rank + 8, 24)]
        floor = min(value for value in shown if value > 0) / 100
        ranks, heights = range(1, len(shown) + 1), [max(value, floor) for value in shown]
        axes.semilogy(ranks[: self.rank], heights[: self.rank], "o", label="kept")
        dropped = "dropped (zeros drawn at the bottom)" if 0 in shown else "dropped"
        axes.semilogy(ranks[self.rank :], heights[self.rank :], "o", color="0.6", label=dropped)
        axes.axvline(self.suggested_rank + 0.5, color="C2", linestyle=":", label=f"suggested: {self.suggested_rank}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="direction", ylabel="eigenvalue")
        axes.set_title(f"Eigengap at rank {self.rank}: {self.ratio:.4g}, {self.verdict}")
        axes.legend()
        if path is not None:
            require_ours(path, _PICTURE)
            with replacing(path) as draft:
                figure.savefig(draft, dpi=150)
        return figure


def eigengap(covariance: Covariance, *, rank: int | None = None) -> Eigengap:
    """Check the gap λ_r / λ_{r+1} in the spectrum that an estimator saw before it truncated.

    Args:
        covariance: A low-rank estimate.
        rank: Where to cut; by default where the estimator did.

    >>> import torch
    >>> from lightning_robust.nuisance import LowRankCovariance
    >>> check = eigengap(LowRankCovariance.from_matrix(torch.diag(torch.tensor([9.0, 8.5, 1.0, 0.9])), rank=1))
    >>> check.verdict, check.suggested_rank
    ('failed', 2)
    """
    if not len(covariance.spectrum):
        raise ValueError(
            "This covariance has no spectrum from before truncation, and its own would always show a perfect gap. "
            "Check the result of a low-rank estimator, before adding it to another."
        )
    values, total = tuple(covariance.spectrum.tolist()), float(covariance.spectrum_total)
    rank = whole_number("rank", covariance.rank if rank is None else rank, at_most=len(values))
    ratio = _ratio(values, rank)
    return Eigengap(
        rank=rank,
        ratio=ratio,
        verdict="good" if ratio >= GOOD_GAP else "marginal" if ratio >= FAILED_GAP else "failed",
        explained=min(1.0, sum(values[:rank]) / total),
        suggested_rank=suggest_rank(values, total),
        eigenvalues=values,
    )


def warn_unless_good(covariance: Covariance) -> None:
    if len(covariance.spectrum) and process_rank() == 0 and (gap := eigengap(covariance)).verdict != "good":
        warnings.warn(str(gap), EigengapWarning, stacklevel=3)


def suggest_rank(values: tuple[float, ...], total: float) -> int:
    candidates = [rank for rank in range(1, len(values)) if values[rank - 1] > 0]
    good = [rank for rank in candidates if _ratio(values, rank) >= GOOD_GAP]
    if not good:
        return max(candidates, key=lambda rank: _ratio(values, rank), default=1)
    held = list(accumulate(values))
    return next((rank for rank in good if held[rank - 1] >= _ENOUGH * total), good[-1])


def _ratio(values: tuple[float, ...], rank: int) -> float:
    if rank >= len(values):
        return math.nan
    return values[rank - 1] / values[rank] if values[rank] > 0 else math.inf
