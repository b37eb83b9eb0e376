"""The estimators that read one dataset: D2, D3, D5, D6 and D7 of the paper."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_robust._checks import whole_number
from lightning_robust._distributed import gather_objects
from lightning_robust.attacks import PGD
from lightning_robust.batch import map_inputs
from lightning_robust.nuisance._covariance import Covariance, DiagonalCovariance, IsotropicCovariance
from lightning_robust.nuisance._estimator import LARGEST_RANK, Estimator, LowRankEstimator
from lightning_robust.nuisance._lighting import LightingShift
from lightning_robust.nuisance._moments import SecondMoment, check_differences, class_means
from lightning_robust.nuisance._reading import Reading

Transform = Callable[[Tensor], Tensor]


class IsotropicEstimator(Estimator):
    """D2, no preferred direction: σ²·I, with σ² the mean squared change in batches of (original, changed).

    If σ is known, use :class:`IsotropicCovariance`.
    """

    @property
    def reads(self) -> Literal["pairs"]:
        return "pairs"

    def _estimate(self, reading: Reading) -> Covariance:
        count, energy = 0, 0.0
        for rows in reading.paired_differences():
            count, energy = count + rows.numel(), energy + float(rows.square().sum())
        count, energy = map(sum, zip(*gather_objects((count, energy)), strict=True))
        check_differences(count, energy)
        return IsotropicCovariance(energy / count)


class AugmentationEstimator(LowRankEstimator):
    """D3, known augmentations: the second moment of augmented − original, averaged over the transforms.

    Args:
        transforms: Each maps a batch to a batch of the same shape. :class:`LightingShift` by default.

    >>> AugmentationEstimator().estimate([torch.rand(200, 1, 8, 8)]).rank
    8
    """

    def __init__(self, transforms: Sequence[nn.Module | Transform] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        transforms = [LightingShift()] if transforms is None else transforms
        if not isinstance(transforms, Sequence) or not transforms or not all(map(callable, transforms)):
            raise TypeError("`transforms` must be a list of at least one callable that maps a batch to a batch.")
        self.transforms = list(transforms)

    def _differences(self, reading: Reading) -> Iterator[Tensor]:
        for inputs in reading.inputs():
            for transform in self.transforms:
                # The copy guards against a transform that works in place.
                yield reading.difference(inputs, transform(map_inputs(Tensor.clone, inputs)))


class CoordinateEstimator(Estimator):
    """D5, known coordinates: the data's covariance on them, and zero elsewhere. Reads the data twice.

    Args:
        coordinates: Positions in the flattened sample.
        diagonal: Keep their variances alone, which more than 2,048 coordinates require.
    """

    def __init__(self, coordinates: Sequence[int], *, diagonal: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        listed = coordinates.tolist() if isinstance(coordinates, Tensor) else coordinates
        self.coordinates = sorted({whole_number("coordinates", index, at_least=0) for index in listed})
        self.diagonal = diagonal
        if not self.coordinates:
            raise ValueError("`coordinates` is empty. List the positions that the nuisance changes.")
        if len(self.coordinates) > LARGEST_RANK and not diagonal:
            raise ValueError(f"A full covariance takes at most {LARGEST_RANK} coordinates. Set `diagonal=True`.")

    def _estimate(self, reading: Reading) -> Covariance:
        if isinstance(reading.data, Iterator):
            raise TypeError("CoordinateEstimator reads the data twice. Pass a DataLoader or a list, not an iterator.")
        means = class_means((rows, torch.zeros(len(rows), dtype=torch.long)) for rows in self._rows(reading))
        if not means:
            check_differences(0, 0.0)
        mean, _ = means[0]
        centred = (rows[:, self.coordinates] - mean[self.coordinates].to(rows) for rows in self._rows(reading))
        if self.diagonal:
            squares, count = class_means((rows.square(), torch.zeros(len(rows), dtype=torch.long)) for rows in centred)[
                0
            ]
            check_differences(count, float(squares.sum()))
            return DiagonalCovariance(torch.zeros_like(mean).index_copy(0, torch.tensor(self.coordinates), squares))
        moment = SecondMoment(min(len(self.coordinates), means[0][1]))
        for rows in centred:
            moment.add(rows)
        block = moment.finish().factor
        return Covariance(
            block.new_zeros(len(mean), block.shape[1]).index_copy(0, torch.tensor(self.coordinates), block)
        )

    def _rows(self, reading: Reading) -> Iterator[Tensor]:
        for inputs in reading.inputs():
            rows = reading.rows(inputs)
            if self.coordinates[-1] >= rows.shape[1]:
                raise ValueError(
                    f"`coordinates` includes {self.coordinates[-1]}, but a sample has {rows.shape[1]} values. "
                    "Count positions from 0 in the flattened sample."
                )
            yield rows


class SequenceEstimator(LowRankEstimator):
    """D6, a sequence with one label: the second moment of successive differences in ``(B, T, ...)`` batches.

    Σ describes one position, so use it with the penalty's ``broadcast="independent"``.

    Args:
        padding_value: Positions that hold nothing but this value are left out, as are those that an
            ``attention_mask`` marks.
    """

    def __init__(self, *, padding_value: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.padding_value = padding_value

    def _differences(self, reading: Reading) -> Iterator[Tensor]:
        for inputs in reading.inputs():
            sequences = reading.encoded(inputs)
            if sequences.ndim < 3 or sequences.shape[1] < 2:
                raise ValueError(
                    f"A batch has shape {tuple(sequences.shape)}. Give sequences as (batch, time, features), "
                    "at least two positions long."
                )
            sequences = sequences.flatten(2)
            steps = sequences.diff(dim=1)
            mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
            is_real = torch.ones_like(sequences[..., 0], dtype=torch.bool)
            if mask is not None and mask.numel() == is_real.numel():
                is_real &= mask.reshape_as(is_real).to(is_real)
            if self.padding_value is not None:
                is_real &= (sequences != self.padding_value).any(2)
            yield steps[is_real[:, 1:] & is_real[:, :-1]]


class PairEstimator(LowRankEstimator):
    """D7, style pairs: the second moment of the differences in batches of (original, changed).

    >>> original = torch.rand(50, 6)
    >>> PairEstimator().estimate([(original, original + 1)]).rank
    1
    """

    @property
    def reads(self) -> Literal["pairs"]:
        return "pairs"

    def _differences(self, reading: Reading) -> Iterator[Tensor]:
        return reading.paired_differences()


class AttackEstimator(LowRankEstimator):
    """D7, attack directions: the second moment of adversarial − original, against the `model` given to `estimate`.

    Args:
        attack: Called as ``attack(model, inputs, target)``. :class:`~lightning_robust.attacks.PGD` by default.
        rank: How many directions to keep.
        max_samples: How many samples to attack.
    """

    def __init__(self, attack: PGD | None = None, *, rank: int | None = 32, max_samples: int | None = 2048) -> None:
        super().__init__(rank=rank, max_samples=max_samples)
        self.attack = PGD() if attack is None else attack

    def _differences(self, reading: Reading) -> Iterator[Tensor]:
        if reading.model is None:
            raise ValueError("AttackEstimator needs a network to attack. Pass it as `model`.")
        weight = next(reading.model.parameters(), torch.empty(0))
        for inputs, target in reading.labelled(reading.data):
            inputs = inputs.to(weight.device, weight.dtype if inputs.is_floating_point() else inputs.dtype)
            yield reading.difference(inputs, self.attack(reading.model, inputs, target.to(weight.device)))
