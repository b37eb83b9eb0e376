"""Poisson sampling from the dataset of an ordinary DataLoader."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from lightning_robust.batch import Batch, map_inputs
from lightning_robust.privacy._data_checks import refuse_coupling, refuse_unequal_ranks, spread, warn_of_equal_views
from lightning_robust.privacy._padding import mask_in, without_text
from lightning_robust.privacy._randomness import Randomness
from lightning_robust.privacy._records import Draw, Records

Unpack = Callable[[Any], Batch]


class PoissonSampler:
    """Each step takes each record with probability `sample_rate`.

    A step has `parts` batches on each rank. Every batch draws from a fixed share of the records, so that
    together they are one Poisson sample, and no rank needs to know another's draws.
    """

    def __init__(
        self, records: int, sample_rate: float, randomness: Randomness, *, parts: int, rank: int, ranks: int
    ) -> None:
        self.records, self.sample_rate, self.randomness = records, sample_rate, randomness
        self.parts, self.rank, self.ranks = parts, rank, ranks
        self.steps_per_epoch = math.ceil(1 / sample_rate - 1e-9)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.steps_per_epoch * self.parts

    def __iter__(self) -> Iterator[tuple[int, list[int], Randomness]]:
        for step in range(self.steps_per_epoch):
            randomness = self.randomness.at(self.epoch, step)
            drawn = randomness.at(0).poisson_sample(self.records, self.sample_rate)
            shares = drawn % (self.parts * self.ranks)
            for part in range(self.parts):
                share = part * self.ranks + self.rank
                yield part, drawn[shares == share].tolist(), randomness.at(1, share)


class PoissonLoader:
    """Yields Poisson batches in the format of `loader`, with its workers. It is no DataLoader, so that Lightning
    does not swap its sampler.

    Attributes:
        examples: Batches without rows as a step gets them, of several widths if they are padded. Known after `check`.
    """

    def __init__(
        self,
        loader: Any,
        randomness: Randomness,
        *,
        sample_rate: float | None,
        parts: int,
        rank: int,
        ranks: int,
        device: torch.device,
        views: int = 1,
    ) -> None:
        self.dataset = Records(loader, views)
        if sample_rate is None:
            sample_rate = min(1.0, loader.batch_sampler.batch_size * parts * ranks / len(self.dataset))
        self.randomness, draws = randomness, randomness.at(0)
        self.sampler = PoissonSampler(len(self.dataset), sample_rate, draws, parts=parts, rank=rank, ranks=ranks)
        kept = (
            "num_workers",
            "pin_memory",
            "timeout",
            "worker_init_fn",
            "multiprocessing_context",
            "prefetch_factor",
            "persistent_workers",
        )
        options = {name: getattr(loader, name) for name in kept}
        self._batches = DataLoader(
            self.dataset,
            batch_size=None,
            sampler=self.sampler,
            collate_fn=_as_is,
            generator=torch.Generator(),
            **options,
        )
        self._device = device
        self._latest: Draw | None = None
        self._delivered: list[tuple[Tensor, int]] = []
        # Yielded for an empty draw if batches without rows cannot be delivered.
        self._stand_in: Any = None

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        for position, (draw, batch) in enumerate(self._batches):
            self._latest = draw
            # For augmentation in a batch-transfer hook.
            self.sampler.randomness.at(self.sampler.epoch, position, self.sampler.rank).seed_everything(self._device)
            yield self.seal(batch if draw.size or self._stand_in is None else copy.deepcopy(self._stand_in))

    def check(self, unpack: Unpack, deliver: Unpack, *, is_plain: bool) -> None:
        """Refuse batches that mix records, and ranks whose data differ.

        Args:
            unpack: Reads a batch as it was drawn.
            deliver: All that happens to a batch on its way to the step, `unpack` included.
            is_plain: Whether `deliver` is free of the user's code.
        """
        records, read = self.dataset, _as_tensors(deliver)
        self.examples = [read(records.read([0, 0])).select(slice(0))]
        if mask_in(self.examples[0].inputs) is not None:
            self.examples += [read(records.read([index] * 2)).select(slice(0)) for index in spread(records)]
        if self.sampler.ranks > 1:
            refuse_unequal_ranks(records, self.sampler.sample_rate, _as_tensors(unpack), self._device)
        if records.views > 1:
            warn_of_equal_views(records, read)
        self.check_coupling(deliver, is_plain=is_plain)
        try:
            read(records.read([]))
        except (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError):
            # A hook as ordinary as `x.view(len(x), -1)` fails without rows.
            self._stand_in = records.read([0])

    def check_coupling(self, deliver: Unpack, *, is_plain: bool) -> None:
        if not (is_plain and self.dataset.is_plain):
            refuse_coupling(self.dataset, _as_tensors(deliver), self._device)

    @property
    def has_unclaimed_draw(self) -> bool:
        return self._latest is not None

    def seal(self, batch: Any) -> Any:
        """Note the batch as the checked code left it, so that later edits show."""
        self._delivered = _versions(batch)
        return batch

    def claim(self, batch: Any, unpack: Unpack, used_parts: set[int]) -> Batch:
        """The drawn records, once. `batch` must be the latest draw, row for row, from a part not among `used_parts`."""
        draw, delivered = self._latest, {(id(tensor), version) for tensor, version in self._delivered}
        is_intact = all((id(tensor), version) in delivered for tensor, version in _versions(batch))
        self._latest, self._delivered = None, []
        if draw is None or draw.part in used_parts:
            raise ValueError(
                "This batch is not a fresh Poisson draw, so no ε would hold for it. Let `Trainer.fit` feed the module "
                "and keep `accumulate_grad_batches` fixed, or in your own loop add each of `step.batches()` once."
            )
        if not is_intact:
            raise ValueError(
                "The batch was changed after it was drawn (in `on_train_batch_start`, `training_step` or your own "
                "loop), where nothing shows that records stay apart. Transform it in the dataset, or under Lightning "
                "in `on_after_batch_transfer`."
            )
        records = _as_tensors(unpack)(batch)
        if draw.size == 0 and self._stand_in is not None:
            records = records.select(slice(0))
        if len(records.target) != draw.size or records.target.ndim != self.examples[0].target.ndim:
            raise ValueError(
                "A hook added, dropped or mixed records after they were drawn, so clipping cannot bound a record's "
                "influence. Keep one row and one label per record."
            )
        used_parts.add(draw.part)
        return records


def _as_tensors(unpack: Unpack) -> Unpack:
    """`unpack`, giving inputs that are nothing but tensors, in plain containers."""

    def read(batch: Any) -> Batch:
        inputs, target, group = unpack(batch)
        inputs = map_inputs(lambda values: values, without_text(inputs))
        if others := [leaf for leaf in tree_leaves(inputs) if not isinstance(leaf, Tensor)]:
            raise TypeError(
                f"The inputs hold a {type(others[0]).__name__}, and private training needs a tensor, or a mapping of "
                "tensors, with a row for each record. Tokenize texts in `collate_fn`, or use an 'hf:<id>' network."
            )
        return Batch(inputs, target, group)

    return read


def _versions(batch: Any) -> list[tuple[Tensor, int]]:
    """Each tensor in `batch`, with the counter that editing it in place advances."""
    found: list[tuple[Tensor, int]] = []

    def note(tensor: Tensor) -> Tensor:
        found.append((tensor, 0 if tensor.is_inference() else tensor._version))
        return tensor

    apply_to_collection(batch, Tensor, note, allow_frozen=True)
    return found


def _as_is(value: Any) -> Any:
    return value
