"""The audited samples: each once, in a fixed order, and prepared as `Trainer.test` would prepare them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_robust._lightning import lending_trainer
from lightning_robust.batch import Batch, is_text, without_sample_index
from lightning_robust.evaluation import LoaderView, named_loaders
from lightning_robust.evaluation._labels import Labels, read_labels, stored_labels
from lightning_robust.evaluation._subsets import stratified_subset
from lightning_robust.evaluation._view import UntraceableRowsError
from lightning_robust.facts import declares_groups
from lightning_robust.methods._discovery import Discovery
from lightning_robust.methods._same_data import held_out_notes
from lightning_robust.protocols import source_backed
from lightning_robust.tasks import Multiclass
from lightning_robust.workflows._placement import digest
from lightning_robust.workflows._ranks import Ranks
from lightning_robust.workflows._subject import Subject
from lightning_robust.workflows._trial import quiet
from lightning_robust.workflows.audit._scorecards import built_in_scorecard
from lightning_robust.workflows.audit._settings import Settings

T = TypeVar("T")

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class HeldOut:
    """One split of a DataModule, or a DataLoader, as batches on the model's device.

    Attributes:
        view: The samples, which gives their positions, units and names.
    """

    def __init__(
        self,
        data: Any,
        split: str,
        subjects: Sequence[Subject],
        settings: Settings,
        *,
        names_groups: bool = False,
        ranks: Ranks,
    ) -> None:
        self.ranks = ranks
        self.split, self._subject, self._settings = split, subjects[0], settings
        self._labels: Labels | None = None
        self._has_classes = isinstance(self._subject.task, Multiclass)
        self._unrecorded = [who for who, own in zip(("model", "baseline"), subjects, strict=False) if not own.records]
        self._changes_rows = False
        self._records = [record for subject in subjects for record in subject.records]
        self._names_groups, self._drops_groups = names_groups, False
        # By its methods rather than its class, so that a `pytorch_lightning` DataModule will do too.
        self.datamodule: Any = data if hasattr(data, "test_dataloader") else None
        self._hooks = {name: self._find_hook(name, subjects) for name in _HOOKS}
        loader, *others = named_loaders(data if self.datamodule is None else self._set_up()).values()
        loader = DataLoader(loader, 64) if isinstance(loader, Dataset) else loader
        if isinstance(loader, Iterator | str | Tensor) or not hasattr(loader, "__iter__"):
            raise TypeError(
                f"Cannot audit on a {type(loader).__name__}. Pass a LightningDataModule or a DataLoader: the audit "
                "reads the data several times."
            )
        if split != "train" and getattr(getattr(loader, "sampler", None), "replacement", False):
            raise ValueError(
                "This DataLoader draws with replacement, and repeated samples would make every interval too narrow. "
                "Audit on a loader without that sampler."
            )
        self.view = LoaderView(loader) if split == "train" else LoaderView.as_served(loader)
        self._loaders = 1 + len(others)

    def keep(self, positions: Tensor) -> None:
        """Leave out all other samples. Positions are then counted afresh."""
        self.view.samples("Dividing held-out data in two")
        self.view, self._labels = LoaderView(self.view.select(positions).dataloader()), None
        vars(self).pop("units", None)

    @property
    def size(self) -> int:
        return len(self.view.positions if self.view.is_indexed else self.labels[0])

    @cached_property
    def units(self) -> Tensor | None:
        return self.view.units

    @property
    def labels(self) -> Labels:
        """The class and the group of the sample at each position. Under a task without classes, all have class 0."""
        if self._labels is None:
            stored = stored_labels(self.view, self._subject.unpack, prepare=self.prepare)
            target, groups = stored or read_labels(
                self.view, self.prepare if self._has_classes else self._without_targets
            )
            if self.view.is_indexed and len(target) != self.size:
                self._read_as_stream()
            classes = (
                self._subject.task.classes(target) if self._has_classes else torch.zeros(len(target), dtype=torch.long)
            )
            return self.note_labels(classes, groups)
        return self._labels

    def note_labels(self, classes: Any, groups: Tensor | None) -> Labels:
        """Keep all samples' labels, as a pass has found them. Groups that are sample indices are dropped for good."""
        if groups is not None and not (self._names_groups or declares_groups(self.datamodule)):
            self._drops_groups = self._drops_groups or without_sample_index(groups) is None
        self._labels = classes, None if self._drops_groups else groups
        return self._labels

    def subset(self, limit: int | None) -> tuple[Tensor, Tensor] | None:
        """The positions and weights of `limit` samples, among them the rare ones; None if that is all of them."""
        if limit is None or limit >= self.size:
            return None
        classes, groups = self.labels
        # The `summarise` of a user's own task takes no weights, so all its samples get the same chance.
        takes_weights = self._has_classes or built_in_scorecard(self._subject.task) is not None
        return stratified_subset(classes, groups if takes_weights else None, limit, self._settings.seed)

    def batches(self, positions: Tensor | Sequence[int] | None = None) -> Iterator[tuple[Batch, Tensor]]:
        """All samples, or those at `positions`, with their positions."""
        done = 0
        try:
            for batch, own in (self.view if positions is None else self.view.select(positions)).batches(self.prepare):
                done = int(own[-1]) + 1
                yield batch, own
        except UntraceableRowsError:
            self._read_as_stream()
            for batch, own in self.batches(positions):
                if (is_new := own >= done).any():
                    yield batch.select(is_new), own[is_new]

    def map(self, work: Callable[[Batch, Tensor], T], positions: Tensor | None = None) -> Iterator[T]:
        """What `work` makes of each of `batches`, in their order. It must give values on the CPU.

        The ranks take whole batches in turn, so every batch is the one that a single device would see.
        """
        if self.ranks.size == 1:
            yield from (work(batch, own) for batch, own in self.batches(positions))
            return
        done = 0
        try:
            for result, own in self._shared(work, positions, 0):
                done = int(own[-1]) + 1
                yield result
        except UntraceableRowsError:
            self._read_as_stream()
            yield from (result for result, _ in self._shared(work, positions, done))

    def prepare(self, raw: Any) -> Batch:
        """One of the loader's batches, through the data hooks and onto the model's device, with images as pixels."""
        before, transfer, after = self._hooks.values()
        if any(self._hooks.values()):
            with self._as_in_test():
                raw = before(raw, 0) if before else raw
                raw = transfer(raw, self._subject.device, 0) if transfer else self._move(raw)
                raw = after(raw, 0) if after else raw
        else:
            raw = self._move(raw)
        batch = self._subject.unpack(raw)
        normalisation, kind = self._settings.normalisation, type(batch.inputs).__name__
        if not isinstance(batch.inputs, Tensor | Mapping) and not is_text(batch.inputs):
            raise TypeError(
                f"The batch's inputs are a {kind}. The audit needs one tensor of inputs, a mapping or texts."
            )
        if normalisation is not None and not isinstance(batch.inputs, Tensor):
            raise TypeError(
                f"`mean` and `std` are for one tensor of images, and the inputs are a {kind}. Leave them out."
            )
        inputs = batch.inputs if normalisation is None else normalisation.undo(batch.inputs)
        return Batch(inputs, batch.target, None if self._drops_groups else batch.group)

    def notes(self) -> Iterator[str]:
        """What a reader of the report must know about these samples."""
        yield from self._split_notes
        if self._unrecorded and self.split != "train" and source_backed(self.datamodule):
            yield (
                f"There is no record of the split that the {' or the '.join(self._unrecorded)} was trained on, so the "
                "audit cannot tell whether these samples were trained on. If they were, the scores are too good."
            )
        if self._loaders > 1:
            yield f"The split has {self._loaders} dataloaders, and the first was audited."
        if self._changes_rows:
            yield "The loader drops or adds rows, so each row counts as a sample, and subsets are only roughly even."
        if self._drops_groups:
            yield "The batches’ third item differs for nearly every sample, so it was taken for an index, not a group."
        if self.units is not None:
            count = int(self.units.max()) + 1
            yield f"The samples come from {count:,} units, such as people. Intervals and findings allow for that."
        elif not self.view.is_indexed and LoaderView(self.view.loader).units is not None:
            yield (
                "The dataset has units, but this loader hides whose each sample is, so the intervals are "
                "too narrow. Audit on a plain DataLoader."
            )

    def training_counts(self, num_classes: int) -> np.ndarray | None:
        """Samples per class in the DataModule's training split, if it has one."""
        # This library's DataModules declare their counts, unless they have no training split.
        if source_backed(self.datamodule) or not overrides(self.datamodule, "train_dataloader"):
            return None
        make_loader, subject = self.datamodule.train_dataloader, self._subject
        discover = Discovery(
            make_loader, subject.unpack, task=subject.task, private=False, known={"num_classes": num_classes}
        )
        with self._as_in_test():
            return discover("class_counts")["class_counts"].numpy()

    @cached_property
    def _split_notes(self) -> list[str]:
        if self.split == "train":
            return []
        return held_out_notes(
            self._records, self.datamodule, self.view.loader, "val" if self.split == "val" else "test"
        )

    def _shared(
        self, work: Callable[[Batch, Tensor], T], positions: Tensor | None, start: int
    ) -> Iterator[tuple[T, Tensor]]:
        ranks, view, seen = self.ranks, self.view if positions is None else self.view.select(positions), [""]

        def streamed() -> Iterator[tuple[Batch, Tensor]]:
            for batch, own in view.batches(self.prepare):
                seen[0] = digest([seen[0], batch.target, batch.group if seen[0] else batch])
                if (is_new := own >= start).any():
                    yield (batch, own) if is_new.all() else (batch.select(is_new), own[is_new])

        if view.is_indexed:
            # A DataModule may give each rank a part of the data, or draw its split without a seed.
            ranks.require_same("data", lambda: digest([view.positions, self.prepare(view.collate(view.positions[:4]))]))
            is_own = torch.arange(len(view.positions)) // view.batch_size % ranks.size == ranks.rank
            batches = view.select(view.positions[is_own]).batches(self.prepare)
        else:
            batches = islice(streamed(), ranks.rank, None, ranks.size)
        yield from ranks.interleave((work(batch, own), own.clone()) for batch, own in batches)
        ranks.require_same("data", lambda: seen[0])

    def _without_targets(self, raw: Any) -> Batch:
        """Masks are large and tokens ragged, and neither is needed to draw a subset."""
        batch = self.prepare(raw)
        return batch._replace(target=torch.zeros(len(batch.target)))

    def _read_as_stream(self) -> None:
        """For batches that lose or gain rows, as when a collate function leaves out damaged files."""
        self.view, self._changes_rows = LoaderView(self.view.dataloader(), as_stream=True), True
        vars(self).pop("units", None)

    def _move(self, raw: Any) -> Any:
        return move_data_to_device(raw, self._subject.device)

    def _set_up(self) -> Any:
        datamodule = self.datamodule
        if not overrides(datamodule, f"{self.split}_dataloader"):
            other = "val" if self.split == "test" else "test"
            raise ValueError(
                f"{type(datamodule).__name__} has no `{self.split}_dataloader`. Add one, or set split={other!r}."
            )
        is_ours = type(datamodule).__module__.startswith("lightning_robust")
        with self._as_in_test():
            self.ranks.on_each_node(datamodule.prepare_data)
            if self.split == "train" or (overrides(datamodule, "train_dataloader") and not is_ours):
                datamodule.setup("fit")
            if self.split == "train":
                # This library's DataModules can leave out augmentation and resampling.
                return getattr(datamodule, "plain_train_dataloader", datamodule.train_dataloader)()
            datamodule.setup("test" if self.split == "test" else "validate")
            return getattr(datamodule, f"{self.split}_dataloader")()

    @contextmanager
    def _as_in_test(self) -> Iterator[None]:
        with lending_trainer(self._trainer, self._subject.module, self.datamodule):
            yield

    @cached_property
    def _trainer(self) -> Trainer:
        """Never run. Data hooks commonly ask the Trainer whether to augment, or for their rank."""
        device = self._subject.device
        with quiet():
            trainer = Trainer(
                accelerator=device.type if device.type in ("cuda", "mps") else "cpu",
                devices=[device.index or 0] if device.type == "cuda" else 1,
                plugins=[LightningEnvironment()],
                barebones=True,
            )
        is_validation = self.split == "val"
        trainer.state.fn = TrainerFn.VALIDATING if is_validation else TrainerFn.TESTING
        trainer.state.stage = RunningStage.VALIDATING if is_validation else RunningStage.TESTING
        trainer.datamodule = self.datamodule  # type: ignore[attr-defined]
        if isinstance(self._subject.module, LightningModule):
            trainer.strategy.connect(self._subject.module)
        return trainer

    def _find_hook(self, name: str, subjects: Sequence[Subject]) -> Any:
        """As in a Trainer, the DataModule's hook wins over the module's."""
        if overrides(self.datamodule, name):
            return getattr(self.datamodule, name)
        modules = [subject.module for subject in subjects]
        if len({getattr(type(module), name, None) if overrides(module, name) else None for module in modules}) > 1:
            raise ValueError(
                f"The two models prepare batches differently in `{name}`, so one set of inputs cannot serve both. "
                "Move that step into `forward`, or audit each alone."
            )
        return getattr(modules[0], name) if overrides(modules[0], name) else None


def overrides(owner: Any, name: str) -> bool:
    """Whether `name` is the user's own, rather than the placeholder of either Lightning package."""
    method = getattr(owner, name, None)
    return method is not None and getattr(method, "__qualname__", "") != getattr(LightningDataModule, name).__qualname__
