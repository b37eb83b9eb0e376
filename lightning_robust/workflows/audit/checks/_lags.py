"""Whether some samples clearly score lower than others."""

import numpy as np

from lightning_robust.evaluation._proportions import Sums, lag_p_values
from lightning_robust.workflows.audit.checks._base import LEAST_GAP


def lagging(part: Sums, rest: Sums, alpha: float) -> list[int]:
    """The strata that are clearly and materially below their rest, the largest gap first."""
    gaps = rest.mean - part.mean
    is_clear = lag_p_values(part, rest) <= alpha / max(1, part.occupied)
    return sorted(np.flatnonzero(is_clear & (gaps >= LEAST_GAP)).tolist(), key=lambda index: -gaps[index])
