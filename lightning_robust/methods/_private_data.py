"""Putting Poisson sampling in place of the Trainer's data, and checking what happens to a batch on its way."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning_utilities import apply_to_collection

from lightning_robust._distributed import gather_objects
from lightning_robust._lightning import loader_source
from lightning_robust.batch import Batch
from lightning_robust.methods._classifier import Classifier
from lightning_robust.methods._side_data import _TRANSFER_HOOKS, through_transfer_hooks
from lightning_robust.privacy._batch_norm import batch_norm_layers
from lightning_robust.privacy._randomness import Randomness
from lightning_robust.privacy._sampling import PoissonLoader, Records

_COUPLING_TRIALS = 48
_COMPARED_RECORDS = 64


class _Replacement(PoissonLoader):
    """Remembers Lightning's handle on the data that it replaced."""

    given: Any


class PoissonFeed:
    """Stands between a Trainer and the training data that it was given, for one fit."""

    def __init__(self, trainer: Trainer, randomness: Randomness, sample_rate: float | None) -> None:
        _refuse_settings(trainer)
        self._trainer: Any = trainer
        self._randomness, self._sample_rate = randomness, sample_rate
        source = loader_source(trainer, "fit")
        # A module may be set up twice for one fit.
        self._given: Any = source.instance.given if isinstance(source.instance, _Replacement) else copy.copy(source)
        self._parts_seen: set[int] = set()
        self._label_axes = 1
        self._delivered: list[tuple[torch.Tensor, int]] = []
        self.take_over()

    def take_over(self) -> None:
        """Make the Trainer's loop iterate over Poisson batches of the given data.

        Lightning has no public way to do so. It sets both attributes anew in every `fit`, so nothing needs undoing.
        """
        trainer = self._trainer
        self.loader = _Replacement(
            self._given.dataloader(),
            self._randomness,
            sample_rate=self._sample_rate,
            parts=trainer.accumulate_grad_batches,
            rank=trainer.global_rank,
            ranks=trainer.world_size,
            device=trainer.strategy.root_device,
        )
        self.loader.given = self._given
        loader_source(trainer, "fit").instance = self.loader
        trainer.fit_loop._combined_loader = None

    def check(self, module: LightningModule, unpack: Callable[[Any], Batch]) -> Batch:
        """Refuse batches that mix records, and ranks whose data differ. Returns a batch without rows."""
        records, deliver = self.loader.dataset, partial(self._deliver, module, unpack)
        if self._trainer.world_size > 1:
            _refuse_unequal_ranks(self.loader, unpack, module.device)
        self.check_coupling(module, unpack)
        example = deliver(records.read([0, 0]))
        try:
            deliver(records.read([]))
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError):
            # A hook as ordinary as `x.view(len(x), -1)` fails without rows.
            self.loader.stand_in = records.read([0])
        self._label_axes = example.target.ndim
        return example.select(slice(0))

    def check_coupling(self, module: LightningModule, unpack: Callable[[Any], Batch]) -> None:
        """Refuse whatever mixes records between the dataset and the step, as it behaves in this epoch."""
        records, owners = (
            self.loader.dataset,
            [owner for owner in (module, self._trainer.datamodule) if owner is not None],
        )
        has_hooks = any(
            getattr(getattr(owner, hook), "__func__", None) is not getattr(DataHooks, hook)
            for owner in owners
            for hook in _TRANSFER_HOOKS
        )
        if has_hooks or not records.is_plain or getattr(unpack, "__func__", None) is not Classifier.unpack_batch:
            _refuse_coupling(records, partial(self._deliver, module, unpack), module.device)

    def _deliver(self, module: LightningModule, unpack: Callable[[Any], Batch], batch: Any) -> Batch:
        return unpack(through_transfer_hooks(module, batch))

    def seal(self, batch: Any) -> None:
        """Note the batch as the transfer hooks left it: what happens to it later has not been checked."""
        self._delivered = _versions(batch)

    def refuse_edits(self, batch: Any) -> None:
        delivered = {(id(tensor), version) for tensor, version in self._delivered}
        is_intact = all((id(tensor), version) in delivered for tensor, version in _versions(batch))
        self._delivered = []
        if not is_intact:
            raise ValueError(
                "The batch was changed in `on_train_batch_start` or `training_step`, where nothing shows that records "
                "stay apart. Transform it in the dataset or in `on_after_batch_transfer`."
            )

    def start_step(self) -> None:
        self._parts_seen.clear()

    def admit(self, batch: Batch) -> Batch:
        """The drawn records. `batch` must be the latest draw, row for row, from a share that this step has not used."""
        draw = self.loader.claim()
        if draw is None or draw.part in self._parts_seen:
            raise ValueError(
                "This batch is not a fresh Poisson draw, so no ε would hold for it. Let `Trainer.fit` feed the "
                "module, and keep `accumulate_grad_batches` fixed."
            )
        if draw.size == 0 and self.loader.stand_in is not None:
            batch = batch.select(slice(0))
        if len(batch.target) != draw.size or batch.target.ndim != self._label_axes:
            raise ValueError(
                "A hook added, dropped or mixed records after they were drawn, so clipping cannot bound a record's "
                "influence. Keep one row and one label per record."
            )
        self._parts_seen.add(draw.part)
        return batch


def _versions(batch: Any) -> list[tuple[torch.Tensor, int]]:
    """Each tensor in `batch`, with the counter that editing it in place advances."""
    found: list[tuple[torch.Tensor, int]] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append((tensor, 0 if tensor.is_inference() else tensor._version))
        return tensor

    apply_to_collection(batch, torch.Tensor, note, allow_frozen=True)
    return found


def _refuse_unequal_ranks(loader: PoissonLoader, unpack: Callable[[Any], Batch], device: torch.device) -> None:
    records = loader.dataset
    spread = torch.linspace(0, len(records) - 1, min(len(records), _COMPARED_RECORDS)).long().tolist()

    def read() -> tuple[list[Any], torch.Tensor]:
        Randomness((0,)).seed_everything(device)
        batch = unpack(records.read(spread))
        rows = batch.inputs.reshape(len(spread), -1).double().nan_to_num(0, 0, 0).cpu()
        return batch.target.tolist(), rows @ torch.linspace(1, 2, rows.shape[1], dtype=rows.dtype)

    labels, digest = read()
    # An augmentation with a generator of its own gives other inputs each time, which then show nothing.
    digests = gather_objects(digest if torch.equal(digest, read()[1]) else None)
    seen = gather_objects((hash(tuple(records.rows.tolist())), loader.sampler.sample_rate, labels))
    steady = [other for other in digests if other is not None]
    if any(other != seen[0] for other in seen) or not all(torch.allclose(d, steady[0], 1e-4, 1e-4) for d in steady):
        raise ValueError(
            "The ranks hold different training data, so two of them could draw one record in a step. Give "
            "every rank the whole dataset in one order, and seed any shuffle or `random_split` with its own generator."
        )


def _refuse_settings(trainer: Any) -> None:
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy):
        raise ValueError(f"Private training does not support {type(trainer.strategy).__name__}. Use strategy='ddp'.")
    plugin = trainer.precision_plugin
    if getattr(plugin, "scaler", None) is not None or plugin.precision in ("16-mixed", "16-true"):
        raise ValueError(
            "Private training refuses fp16: loss scaling skips steps on overflow, which reveals records. "
            "Use precision='bf16-mixed' or '32-true'."
        )
    if trainer.overfit_batches:
        raise ValueError("`overfit_batches` repeats fixed batches, which are not Poisson draws. Leave it out.")
    if trainer.reload_dataloaders_every_n_epochs:
        raise ValueError(
            "`reload_dataloaders_every_n_epochs` could change the records or the sampling rate within a fit. "
            "Leave it out, and call `fit` again for other data: ε adds up."
        )
    for callback in trainer.callbacks:
        if isinstance(callback, LearningRateFinder | BatchSizeFinder):
            raise ValueError(
                f"{type(callback).__name__} trains on private records and then forgets those steps. Tune on public "
                "data or with `reports.private_search`, and limit memory with `max_physical_batch_size`."
            )
        if isinstance(callback, StochasticWeightAveraging) and batch_norm_layers(trainer.lightning_module):
            raise ValueError(
                "StochasticWeightAveraging ends by refitting BatchNorm's statistics on private records. "
                "Use batch_norm='replace', or WeightAveraging."
            )


def _refuse_coupling(records: Records, deliver: Callable[[Any], Batch], device: torch.device) -> None:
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
