"""Trials that show whether records stay apart between the dataset and the step."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lightning_robust._distributed import gather_objects
from lightning_robust.batch import Batch
from lightning_robust.privacy._padding import mask_in, without_padding
from lightning_robust.privacy._randomness import Randomness
from lightning_robust.privacy._records import Records

_COUPLING_TRIALS = 48
_COMPARED_RECORDS = 64


def spread(records: Records, count: int = 7) -> list[int]:
    return torch.linspace(0, len(records) - 1, count).long().tolist()


def warn_of_equal_views(records: Records, deliver: Callable[[Any], Batch]) -> None:
    first, second = (deliver(records.read(spread(records, _COMPARED_RECORDS))) for _ in range(2))
    if _same(first, second):
        warnings.warn(
            f"With augmentations={records.views}, each record is read that often, but it comes out the same every "
            "time. Add a random transform to the dataset, or leave `augmentations` at 1.",
            stacklevel=2,
        )


def refuse_unequal_ranks(
    records: Records, sample_rate: float, unpack: Callable[[Any], Batch], device: torch.device
) -> None:
    indices = spread(records, min(len(records), _COMPARED_RECORDS))

    def read() -> tuple[list[Any], torch.Tensor]:
        Randomness((0,)).seed_everything(device)
        batch = unpack(records.read(indices))
        columns = [values.reshape(len(indices), -1).cpu().double() for values in tree_leaves(batch.inputs)]
        rows = torch.cat(columns, 1).nan_to_num(0, 0, 0)
        return batch.target.tolist(), rows @ torch.linspace(1, 2, rows.shape[1], dtype=rows.dtype)

    labels, digest = read()
    # An augmentation with a generator of its own gives other inputs each time, which then show nothing.
    digests = gather_objects(digest if torch.equal(digest, read()[1]) else None)
    seen = gather_objects((hash(tuple(records.rows.tolist())), sample_rate, labels))
    steady = [other for other in digests if other is not None]
    if any(other != seen[0] for other in seen) or not all(torch.allclose(d, steady[0], 1e-4, 1e-4) for d in steady):
        raise ValueError(
            "The ranks hold different training data, so two of them could draw one record in a step. Give "
            "every rank the whole dataset in one order, and seed any shuffle or `random_split` with its own generator."
        )


def refuse_coupling(records: Records, deliver: Callable[[Any], Batch], device: torch.device) -> None:
    """Under one seed, a record must come out the same whichever records stand beside it."""
    is_masked = mask_in(deliver(records.read([0, 0])).inputs) is not None
    indices = spread(records)
    samples = records.samples(indices)
    for trial in range(_COUPLING_TRIALS):
        place, outcomes = trial % 4, []
        # A collate function may pad on either side, since a draw gives it each record alone. Later code may not.
        as_given = not is_masked or trial % 8 < 4
        for chosen in ([1, 2, 3], [4, 5, 6]):
            chosen.insert(place, 0)
            Randomness((trial,)).seed_everything(device)
            batch = deliver(
                records.collated([indices[i] for i in chosen], [samples[i] for i in chosen], as_given=as_given)
            )
            is_whole = len(batch.target) == 4
            outcomes.append(
                without_padding(batch.select(slice(place, place + 1)), leading=as_given) if is_whole else None
            )
        first, second = outcomes
        if first is None or second is None or not _same(first, second):
            raise ValueError(
                "A record comes out differently beside other records, or not as one row: the `collate_fn`, a batch "
                "transform or a batch-transfer hook couples records (as MixUp does, and padding to the longest without "
                "an `attention_mask` or on the left) or has a generator of its own. Transform each record alone, in "
                "the dataset."
            )


def _same(first: Batch, second: Batch) -> bool:
    return all(
        one.shape == other.shape and torch.allclose(one.float(), other.float(), atol=1e-6, equal_nan=True)
        for one, other in zip(tree_leaves(first[:2]), tree_leaves(second[:2]), strict=True)
    )
