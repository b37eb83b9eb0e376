"""Trials that show whether records stay apart between the dataset and the step."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_robust._distributed import gather_objects
from lightning_robust.batch import Batch
from lightning_robust.privacy._randomness import Randomness
from lightning_robust.privacy._records import Records

_COUPLING_TRIALS = 48
_COMPARED_RECORDS = 64


def refuse_unequal_ranks(
    records: Records, sample_rate: float, unpack: Callable[[Any], Batch], device: torch.device
) -> None:
    spread = torch.linspace(0, len(records) - 1, min(len(records), _COMPARED_RECORDS)).long().tolist()

    def read() -> tuple[list[Any], torch.Tensor]:
        Randomness((0,)).seed_everything(device)
        batch = unpack(records.read(spread))
        rows = batch.inputs.reshape(len(spread), -1).cpu().double().nan_to_num(0, 0, 0)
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
    indices = torch.linspace(0, len(records) - 1, 7).long().tolist()
    samples = records.samples(indices)
    for trial in range(_COUPLING_TRIALS):
        place, outcomes = trial % 4, []
        for chosen in ([1, 2, 3], [4, 5, 6]):
            chosen.insert(place, 0)
            Randomness((trial,)).seed_everything(device)
            batch = deliver(records.read_as_given([indices[i] for i in chosen], [samples[i] for i in chosen]))
            outcomes.append(batch.select(slice(place, place + 1))[:2] if len(batch.target) == 4 else None)
        first, second = outcomes
        if first is None or second is None or not all(map(_same, first, second)):
            raise ValueError(
                "A record comes out differently beside other records, or not as one row: the `collate_fn`, a batch "
                "transform or a batch-transfer hook couples records (as MixUp, or padding to the longest, does) or "
                "has a generator of its own. Transform each record alone, in the dataset."
            )


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), atol=1e-6, equal_nan=True)
