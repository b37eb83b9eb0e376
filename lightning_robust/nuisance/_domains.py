"""The estimators that compare two domains: D1 and D4 of the paper."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_robust._checks import number, one_of
from lightning_robust._distributed import rank
from lightning_robust.nuisance._covariance import Covariance, LowRankCovariance
from lightning_robust.nuisance._estimator import LowRankEstimator
from lightning_robust.nuisance._moments import check_same_size, class_means
from lightning_robust.nuisance._reading import Reading


class DomainEstimator(LowRankEstimator):
    """D4, domain shift: the second moment of the differences between two domains, aligned so that labels cancel.

    Args:
        align: ``class_means`` takes one difference per class, between its means in the two domains; the rank is
            then at most the number of classes. ``samples`` takes each sample of the second domain less its class's
            mean in the first, which also finds a shift that averages to zero, along with the variation inside a
            class. ``pairs`` reads batches of (original, changed), and needs no labels.
    """

    def __init__(self, *, align: Literal["class_means", "samples", "pairs"] = "class_means", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.align = one_of("align", align, ("class_means", "samples", "pairs"))

    @property
    def reads(self) -> Literal["pairs", "domains"]:
        return "pairs" if self.align == "pairs" else "domains"

    @property
    def _differences_are_a_sample(self) -> bool:
        return self.align != "class_means"

    def _differences(self, reading: Reading) -> Iterator[Tensor]:
        if reading.shifted is None:
            yield from reading.paired_differences()
            return
        first = class_means(labelled_rows(reading, reading.data))
        if self.align == "samples":
            for rows, labels in labelled_rows(reading, reading.shifted):
                if shared := [row for row, label in enumerate(labels.tolist()) if label in first]:
                    yield _less(rows[shared], torch.stack([first[label][0] for label in labels[shared].tolist()]))
            return
        second = class_means(labelled_rows(reading, reading.shifted))
        if not (shared := [label for label in second if label in first]):
            raise ValueError("The two domains have no class in common. Give both samples of the same classes.")
        # In place, so that the first domain's means make room for the sketch.
        for label in shared:
            check_same_size(len(first[label][0]), len(second[label][0]))
            second[label][0].sub_(first.pop(label)[0])
        # The means are already those of all ranks, so they count once.
        if rank() == 0:
            yield from (second.pop(label)[0][None] for label in shared)


class SubspaceEstimator(DomainEstimator):
    """D1, a low-rank shift between labelled domains: the projector on the top directions of :class:`DomainEstimator`.

    Args:
        variance: The variance given to every direction kept.
    """

    def __init__(self, *, variance: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.variance = number("variance", variance, above=0)

    def _estimate(self, reading: Reading) -> Covariance:
        moment = super()._estimate(reading)
        projector = LowRankCovariance(moment.factor / moment.factor.norm(dim=0) * self.variance**0.5)
        projector.spectrum, projector.spectrum_total = moment.spectrum, moment.spectrum_total
        return projector


def labelled_rows(reading: Reading, data: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    return ((reading.rows(inputs), labels) for inputs, labels in reading.labelled(data))


def _less(rows: Tensor, means: Tensor) -> Tensor:
    check_same_size(means.shape[1], rows.shape[1])
    return rows - means.to(rows)
