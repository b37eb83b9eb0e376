"""What all estimators of Σ share."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_robust._checks import whole_number
from lightning_robust._passes import evaluation_mode
from lightning_robust.nuisance._covariance import Covariance
from lightning_robust.nuisance._moments import SecondMoment
from lightning_robust.nuisance._reading import Reading
from lightning_robust.nuisance._spectrum import warn_unless_good

LARGEST_RANK = 2048


class Estimator:
    """Base of the estimators, which stream over batches and keep only a factor of Σ.

    Args:
        max_samples: Stop after this many samples, counted over all ranks. By default read everything.
    """

    def __init__(self, *, max_samples: int | None = None) -> None:
        self.max_samples = None if max_samples is None else whole_number("max_samples", max_samples)

    @property
    def reads(self) -> Literal["samples", "pairs", "domains"]:
        """Whether `estimate` takes ordinary batches, batches of pairs, or two labelled domains."""
        return "samples"

    def estimate(
        self,
        data: Iterable[Any],
        shifted: Iterable[Any] | None = None,
        *,
        model: nn.Module | None = None,
        encode: Callable[[Any], Tensor] | None = None,
    ) -> Covariance:
        """Estimate Σ, on the CPU. A marginal or failed eigengap raises an :class:`EigengapWarning`.

        In a process group every rank must call this, each with its share of the data, and all get the same Σ.

        Args:
            data: A DataLoader or a list of batches.
            shifted: Batches of the second domain, for the estimators that align two.
            model: The network to attack. It is kept in eval mode meanwhile.
            encode: Maps a batch of inputs to the space in which Σ is wanted, such as embeddings.
        """
        if isinstance(data, Tensor) or isinstance(shifted, Tensor):
            raise TypeError("The data must be batches, not one tensor. Pass a DataLoader, or a list such as [inputs].")
        if (shifted is None) == (self.reads == "domains"):
            wanted = (
                "needs a second domain, as `shifted`" if shifted is None else f"reads {self.reads} from `data` alone"
            )
            raise ValueError(f"{type(self).__name__} {wanted}.")
        reading = Reading(data=data, shifted=shifted, model=model, encode=encode, max_samples=self.max_samples)
        with torch.no_grad(), nullcontext() if model is None else evaluation_mode(model):
            covariance = self._estimate(reading)
        warn_unless_good(covariance)
        return covariance

    def _estimate(self, reading: Reading) -> Covariance:
        raise NotImplementedError("Estimator is a base class. Use one of its subclasses, such as PairEstimator.")


class LowRankEstimator(Estimator):
    """Keeps the leading part of the second moment of some differences.

    Nothing is centred, because that would erase a constant shift.

    Args:
        rank: How many directions to keep. By default the rank that :func:`eigengap` suggests, up to 64.
    """

    def __init__(self, *, rank: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rank = None if rank is None else whole_number("rank", rank, at_most=LARGEST_RANK)

    @property
    def _differences_are_a_sample(self) -> bool:
        return True

    def _differences(self, reading: Reading) -> Iterable[Tensor]:
        raise NotImplementedError

    def _estimate(self, reading: Reading) -> Covariance:
        moment = SecondMoment(self.rank)
        for rows in self._differences(reading):
            moment.add(rows)
        return moment.finish(is_sample=self._differences_are_a_sample)
