"""Passes over a split that leave its features."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._passes import evaluation_mode
from lightning_robust.attacks import PGD
from lightning_robust.batch import Batch, count_samples
from lightning_robust.corruptions._suite import Suite
from lightning_robust.evaluation.slices import Slice
from lightning_robust.evaluation.slices._slice import Region
from lightning_robust.protocols import WrapsData
from lightning_robust.workflows.audit import Evaluator
from lightning_robust.workflows.repair._last_layer import LastLayer
from lightning_robust.workflows.repair._samples import Samples, Shifted
from lightning_robust.workflows.repair._store import shared_features, stored_features

T = TypeVar("T")

_MOST_SHIFTED_TRAINING_SAMPLES = 20_000


def require_same_order(again: Tensor, first: Tensor) -> None:
    """Both are the targets that a pass over the same samples has found."""
    if not torch.equal(again, first):
        raise ValueError(
            "The data comes in another order each time, so a sample cannot be compared with itself under a change. "
            "Turn off shuffling."
        )


@dataclass
class Reader:
    """Reads the split of `evaluator` through `layer`, and keeps the features in files that start with `stem`."""

    evaluator: Evaluator
    layer: LastLayer
    stem: Path
    bars: Progress

    def clean(self) -> Samples:
        def labelled(batch: Batch, _: Tensor) -> Iterator[tuple[Any, Any]]:
            yield batch.inputs, (self.layer.targets(batch), None if batch.group is None else batch.group.cpu())

        data, (features, labels) = self.evaluator.data, self._features("clean", None, labelled)
        target, group = (None if own[0] is None else torch.cat(own).cpu() for own in zip(*labels, strict=True))
        assert target is not None
        task, none = self.layer.subject.task, torch.zeros(len(target), dtype=torch.long)
        if not task.has_classes:
            task.check_targets(self.layer.original(features), target)
        classes, group = data.note_labels(target if task.has_classes else none, group)
        return Samples(
            features,
            classes if task.has_classes else target,
            none if group is None else group,
            torch.arange(len(target)) if data.units is None else data.units,
            len(self.layer.original.bias),
        )

    def with_corrupted(self, samples: Samples) -> Samples:
        """Held-out samples get every corruption. Training samples get one each, in turn."""
        settings, is_training = self.evaluator.settings, self.evaluator.data.split == "train"
        suite = Suite(settings.corruptions, settings.severity, None, "auto", settings.seed)

        def corrupted(batch: Batch, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            for index, name in enumerate(suite.corruptions):
                rows = positions % len(suite.corruptions) == index if is_training else positions >= 0
                if rows.any():
                    yield suite.images(batch.select(rows), positions[rows], name, settings.severity), positions[rows]

        limit = _MOST_SHIFTED_TRAINING_SAMPLES if is_training else settings.corruption_limit
        return self._with_copies(samples, "corrupted", corrupted, limit)

    def with_attacked(self, samples: Samples, attack: PGD) -> Samples:
        def attacked(batch: Batch, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            inputs = batch.inputs if attack.bounds is None else batch.inputs.clamp(*attack.bounds)
            yield attack(self.layer.subject, inputs, batch.target), positions

        return self._with_copies(samples, "attacked", attacked, self.evaluator.settings.attack_limit)

    def with_slices(self, samples: Samples, slices: Sequence[Slice]) -> Samples:
        """Each sample's group becomes the first of `slices` that it resembles, whatever its class."""
        labels = samples.target.numpy()
        has_regions = any(isinstance(one, Region) for one in slices)
        features = self._searched_features() if has_regions and not self.layer.is_searched else samples.features
        covered = np.stack([self._covers(one, features, samples.target) for one in slices], 1)
        members = np.stack([one.in_class(column, labels) for one, column in zip(slices, covered.T, strict=True)], 1)
        group = np.where(covered.any(1), covered.argmax(1) + 1, 0)
        return replace(samples, group=torch.from_numpy(group), slices=torch.from_numpy(members))

    def _searched_features(self) -> Tensor:
        def read(inputs: Any) -> Tensor:
            (features,) = self.layer.subject.with_features(inputs)[1]
            return features.reshape(len(features), -1).float().cpu()

        return self._features("slices", None, lambda batch, _: [(batch.inputs, None)], read)[0]

    def _covers(self, one: Slice, features: Tensor, target: Tensor) -> np.ndarray:
        if isinstance(one, Region):
            chunks = zip(features.split(8192), target.split(8192), strict=True)
            pooled = ((F.adaptive_avg_pool1d(part, one.normals.shape[1]), own) for part, own in chunks)
            return np.concatenate([one.covers(part.numpy(), own.numpy()) for part, own in pooled])
        data = self.evaluator.data.datamodule
        source = (data.wrapped_datamodule() if isinstance(data, WrapsData) else data).source  # type: ignore[union-attr]
        with self.evaluator.leaving_no_trace():
            batches = (batch for batch, _ in self.evaluator.data.batches())
            return np.concatenate([one.covers(source.decode(b.inputs.cpu()), b.target.cpu().numpy()) for b in batches])

    def _with_copies(
        self,
        samples: Samples,
        name: str,
        change: Callable[[Batch, Tensor], Iterator[tuple[Tensor, Tensor]]],
        limit: int,
    ) -> Samples:
        subset, classes = self.evaluator.data.subset(limit), self.layer.subject.task.classes

        def changed(batch: Batch, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            if (labels := classes(batch.target)) is not None:
                require_same_order(labels.cpu(), samples.target[positions])
            yield from ((inputs, own.clone()) for inputs, own in change(batch, positions))

        features, rows = self._features(name, subset[0] if subset else None, changed)
        return replace(samples, shifted={**samples.shifted, name: Shifted(features, torch.cat(rows))})

    def _features(
        self,
        name: str,
        positions: Tensor | None,
        parts: Callable[[Batch, Tensor], Iterable[tuple[Any, T]]],
        read: Callable[[Any], Tensor] | None = None,
    ) -> tuple[Tensor, list[T]]:
        """The features of the inputs that `parts` makes of each batch, and the labels that it gives with them."""
        path, subject = self.stem.with_name(f"{self.stem.name}-{name}.bin"), self.layer.subject
        ranks, labels = self.evaluator.ranks, []
        read = read or (lambda inputs: self.layer.read(inputs)[1])

        def prepared(batch: Batch, positions: Tensor) -> tuple[int, Iterable[tuple[Any, T]]]:
            own = parts(batch, positions)
            # A single process leaves the network to the store, which may have the features already.
            return len(positions), own if ranks.size == 1 else [(read(inputs).clone(), its) for inputs, its in own]

        def batches() -> Iterator[tuple[Any, int]]:
            for values, label in self._parts("" if name == "clean" else f", {name}", positions, prepared):
                labels.append(label)
                yield values, count_samples(values)

        precision = self.evaluator.settings.precision if name in ("clean", "corrupted") else "32-true"
        # A fine-tuned or a user's network is not the evaluator's own.
        with self.evaluator.leaving_no_trace(), evaluation_mode(subject), subject.computing_in(precision):
            if ranks.size > 1:
                return shared_features(path, batches(), ranks), labels
            return stored_features(path, batches(), read, chain(subject.parameters(), subject.buffers())), labels

    def _parts(
        self, remark: str, positions: Tensor | None, prepared: Callable[[Batch, Tensor], tuple[int, Iterable[T]]]
    ) -> Iterator[T]:
        data = self.evaluator.data
        total = len(positions) if positions is not None else data.size if data.view.is_indexed else None
        bar = self.bars.add_task(f"{'Training' if data.split == 'train' else 'Held-out'} data{remark}", total=total)
        for count, parts in data.map(prepared, positions):
            yield from parts
            self.bars.advance(bar, count)
        self.bars.remove_task(bar)
