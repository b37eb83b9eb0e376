"""How estimators read their data: as rows of floats, batch by batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._distributed import world_size
from lightning_robust._labels import hard_labels
from lightning_robust.batch import unpack_batch, unpack_inputs
from lightning_robust.nuisance._moments import check_same_size

_PAIRS = (
    "Each batch must be (original, changed): the same samples twice, in the same order. Differences between "
    "unrelated samples contain the signal itself; for two labelled domains use DomainEstimator, which aligns classes."
)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What one run of an estimator has to work with."""

    data: Iterable[Any]
    shifted: Iterable[Any] | None = None
    model: nn.Module | None = None
    encode: Callable[[Any], Tensor] | None = None
    max_samples: int | None = None

    def inputs(self) -> Iterator[Any]:
        """Batches of `data` without their labels."""
        return (inputs for (inputs,) in self._limited((unpack_inputs(batch),) for batch in self.data))

    def labelled(self, data: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of inputs and hard labels."""
        for inputs, target in self._limited(_with_labels(batch) for batch in data):
            yield inputs, hard_labels(target) if target.ndim == 2 else target

    def paired_differences(self) -> Iterator[Tensor]:
        """Rows of changed − original, from batches of pairs."""
        for original, changed in self._limited(_as_pair(batch) for batch in self.data):
            before, after = self.encoded(original), self.encoded(changed)
            if before.shape != after.shape:
                raise ValueError(f"A pair has the shapes {tuple(before.shape)} and {tuple(after.shape)}. {_PAIRS}")
            yield (after - before).reshape(len(before), -1)

    def difference(self, original: Tensor, changed: Tensor) -> Tensor:
        """Rows of changed − original."""
        before, after = self.rows(original), self.rows(changed)
        check_same_size(before.shape[1], after.shape[1])
        return after - before

    def encoded(self, inputs: Any) -> Tensor:
        """`inputs` in the space in which Σ is wanted, as float32."""
        values = inputs if self.encode is None else self.encode(inputs)
        if not isinstance(values, Tensor) or not values.is_floating_point():
            kind = values.dtype if isinstance(values, Tensor) else type(values).__name__
            raise TypeError(
                f"Cannot take differences of {kind} inputs. Give float tensors, or `encode=` to turn tokens into "
                "embeddings. A paired estimator takes batches of (original, changed), without labels."
            )
        return values.detach().to(torch.float32)

    def rows(self, inputs: Any) -> Tensor:
        """``(B, d)``."""
        values = self.encoded(inputs)
        return values.reshape(len(values), -1)

    def _limited(self, batches: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        if self.max_samples is None:
            yield from batches
            return
        left = -(-self.max_samples // world_size())
        for columns in batches:
            kept = tuple(_first_rows(column, left) for column in columns)
            yield kept
            left -= len(next(iter(kept[0].values())) if isinstance(kept[0], Mapping) else kept[0])
            if left <= 0:
                return


def _first_rows(values: Any, count: int) -> Any:
    return {key: item[:count] for key, item in values.items()} if isinstance(values, Mapping) else values[:count]


def _as_pair(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, Sequence) or len(batch) != 2:
        raise ValueError(f"This estimator needs pairs. {_PAIRS}")
    return batch[0], batch[1]


def _with_labels(batch: Any) -> tuple[Tensor, Tensor]:
    is_bare = isinstance(batch, Tensor) or (isinstance(batch, Sequence) and len(batch) == 1)
    if is_bare or (unpacked := unpack_batch(batch)).target.lt(0).any():
        raise ValueError(
            "This estimate needs labels, and the data has none. Differences between unrelated samples contain the "
            "signal itself, so label some samples, give pairs, or use CORAL, which needs neither."
        )
    return unpacked.inputs, unpacked.target
