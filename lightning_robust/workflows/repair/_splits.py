"""Which samples train, which choose and which prove."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from lightning_robust.checkpoint import RunRecord
from lightning_robust.methods import RobustModule
from lightning_robust.methods._same_data import held_out_notes, record_loaders
from lightning_robust.protocols import is_private, source_backed
from lightning_robust.workflows._subject import Subject, restore_encoders
from lightning_robust.workflows.audit import Evaluator
from lightning_robust.workflows.audit._held_out import overrides
from lightning_robust.workflows.repair._samples import assign_folds

Split = Literal["train", "val", "test"]
_SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Splits:
    """Makes an `Evaluator` for each split. If there is only one held-out split, its halves serve as the two.

    Attributes:
        options: Of every Evaluator.
    """

    def __init__(self, model: nn.Module, data: Any, options: dict[str, Any]) -> None:
        self.options = options
        self.datamodule = data if hasattr(data, "test_dataloader") else None
        if self.datamodule is not None:
            self._data = dict.fromkeys(_splits_of(data, model), data)
        elif not isinstance(data, Mapping):
            self._data = {"test": data}
        elif unknown := [key for key in data if key not in _SPLITS]:
            raise ValueError(f"`data` has the key {unknown[0]!r}. Give its loaders under 'train', 'val' and 'test'.")
        else:
            self._data = {split: data[split] for split in _SPLITS if data.get(split) is not None}
        held_out = [split for split in _SPLITS[1:] if split in self._data]
        if not held_out:
            raise ValueError(
                "A repair is chosen and proved on samples that the model was not trained on, and this data has none. "
                "Add a validation or a test split."
            )
        self._halved = held_out[0] if len(held_out) == 1 else None

    @property
    def has_train(self) -> bool:
        return "train" in self._data

    @property
    def notes(self) -> list[str]:
        if self._halved is None:
            return []
        missing, present = ("validation", "test") if self._halved == "test" else ("test", "validation")
        return [
            f"There is no {missing} data, so one half of the {present} data chose the fix and the other half tested "
            f"it. A {missing} split of its own would give narrower intervals."
        ]

    def evaluator(self, model: nn.Module, split: Split, baseline: nn.Module | None = None) -> Evaluator:
        source = self._halved if self._halved and split != "train" else split
        evaluator = Evaluator(model, self._data[source], baseline=baseline, split=source, **self.options)
        if self._halved and split != "train":
            data = evaluator.data
            with evaluator.leaving_no_trace():
                target, group = data.labels
            cells = target if group is None else group * (target.max() + 1) + target
            # Not the user's seed, or trying another would test on what the first had chosen by.
            halves = assign_folds(cells, torch.arange(len(cells)) if data.units is None else data.units, 2, seed=0)
            data.keep((halves == (split == "test")).nonzero()[:, 0])
        return evaluator

    def leaks(self, model: nn.Module) -> list[str]:
        """Reasons to believe that the test samples are not held out. This library's DataModules see to that."""
        if source_backed(self.datamodule) is not None:
            return []
        loaders = {
            split: data if self.datamodule is None else getattr(data, f"{split}_dataloader")()
            for split, data in self._data.items()
        }
        test, records = loaders.pop(self._halved or "test"), [model.record] if isinstance(model, RobustModule) else []
        if loaders:
            train, val = (*loaders.values(), None)[:2]
            records.append(RunRecord(split=record_loaders(None, train, val)))
        return held_out_notes(records, None, test, "test")


def _splits_of(datamodule: Any, model: nn.Module) -> list[Split]:
    if (data := source_backed(datamodule)) is None:
        return [split for split in _SPLITS if overrides(datamodule, f"{split}_dataloader")]
    # A repair trains further, so data that is new to the model is divided and not all tested.
    restore_encoders([Subject(model)], datamodule, training=True)
    datamodule.prepare_data()
    datamodule.setup("fit")
    if isinstance(model, RobustModule):
        model.record.split = data.record_split(private=is_private(model))
    return [split for split in _SPLITS if len(getattr(datamodule, f"{split}_set"))]
