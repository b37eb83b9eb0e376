"""Which samples train, which choose and which prove."""

import re
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import RandomSampler, WeightedRandomSampler

from lightning_robust.checkpoint import RunRecord
from lightning_robust.evaluation import LoaderView, named_loaders
from lightning_robust.methods import RobustModule
from lightning_robust.methods._same_data import held_out_notes, record_loaders
from lightning_robust.protocols import is_private, source_backed
from lightning_robust.workflows._ranks import Ranks
from lightning_robust.workflows._subject import Subject, restore_encoders
from lightning_robust.workflows.audit import Evaluator
from lightning_robust.workflows.audit._held_out import overrides
from lightning_robust.workflows.repair._samples import assign_folds

Split = Literal["train", "val", "test"]
_SPLITS: tuple[Split, ...] = ("train", "val", "test")
_HELD_OUT: tuple[Literal["val", "test"], ...] = ("val", "test")
# This library's DataModules also remark on overlaps that they have removed, or cannot rule out.
_OVERLAP = re.compile(r"not held out(?!, and were left out)|on the same data are too high")
# A sampler of the user's own may never end.
_MOST_DRAWS_PER_SAMPLE = 10


class Splits:
    """Makes an `Evaluator` for each split. If there is only one held-out split, its halves serve as the two.

    Attributes:
        options: Of every Evaluator.
    """

    def __init__(self, model: nn.Module, data: Any, options: dict[str, Any]) -> None:
        self.options = options
        self.datamodule = data if hasattr(data, "test_dataloader") else None
        if self.datamodule is not None:
            self._data = dict.fromkeys(_splits_of(data, model, options.get("ranks") or Ranks()), data)
        elif not isinstance(data, Mapping):
            if len(named_loaders(data)) > 1:
                raise ValueError(
                    "`data` lists several loaders. Say which is which: {'train': ..., 'val': ..., 'test': ...}."
                )
            self._data = {"test": data}
        elif unknown := [key for key in data if key not in _SPLITS]:
            raise ValueError(f"`data` has the key {unknown[0]!r}. Give its loaders under 'train', 'val' and 'test'.")
        else:
            self._data = {split: data[split] for split in _SPLITS if data.get(split) is not None}
        held_out = [split for split in _HELD_OUT if split in self._data]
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
        data = evaluator.data
        if split == "train" and (drawn := _drawn_positions(data.view)) is not None:
            data.keep(drawn)
        if self._halved and split != "train":
            with evaluator.leaving_no_trace():
                target, group = data.labels
            cells = target if group is None else group * (target.max() + 1) + target
            # Not the user's seed, or trying another would test on what the first had chosen by.
            halves = assign_folds(cells, torch.arange(len(cells)) if data.units is None else data.units, 2, seed=0)
            data.keep((halves == (split == "test")).nonzero()[:, 0])
        return evaluator

    def leaks(self, model: nn.Module) -> dict[str, list[str]]:
        """Reasons to believe that the samples that choose (``val``) or prove (``test``) are not held out."""
        records = Subject(model).records
        if source_backed(self.datamodule) is not None:
            notes = {split: held_out_notes(records, self.datamodule, None, split) for split in _HELD_OUT}
            found = {split: list(filter(_OVERLAP.search, own)) for split, own in notes.items()}
        else:
            # Even a count of a private model's training samples would be outside its ledger.
            found, earlier = {}, [self._loader("train")] if self.has_train and not is_private(model) else []
            for split in (own for own in _HELD_OUT if own in self._data):
                seen = [RunRecord(split=record_loaders(None, loader, None)) for loader in earlier]
                earlier.append(self._loader(split))
                found[split] = held_out_notes([*records, *seen], None, earlier[-1], split)
        if self._halved:
            return {"val": [], "test": found.get(self._halved, [])}
        return {split: found.get(split, []) for split in _HELD_OUT}

    def _loader(self, split: Split) -> Any:
        return self._data[split] if self.datamodule is None else getattr(self.datamodule, f"{split}_dataloader")()


def _drawn_positions(view: LoaderView) -> Tensor | None:
    """The samples that a training loader draws, unless that is all. Its sampler may be what holds the others out."""
    if not view.is_indexed or LoaderView.as_served(loader := view.loader).is_indexed:
        return None
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler) is RandomSampler:
        return None
    if type(sampler) is WeightedRandomSampler:
        rows = sampler.weights.nonzero()[:, 0]
    else:
        draws = islice(chain.from_iterable(loader.batch_sampler), _MOST_DRAWS_PER_SAMPLE * len(loader.dataset))
        rows = torch.tensor([int(row) for row in draws], dtype=torch.long)
    is_drawn = torch.isin(torch.tensor(view.rows), rows)
    return None if is_drawn.all() else is_drawn.nonzero()[:, 0]


def _splits_of(datamodule: Any, model: nn.Module, ranks: Ranks) -> list[Split]:
    if (data := source_backed(datamodule)) is None:
        return [split for split in _SPLITS if overrides(datamodule, f"{split}_dataloader")]
    # A repair trains further, so data that is new to the model is divided and not all tested.
    restore_encoders([Subject(model)], datamodule, training=True)
    ranks.on_each_node(datamodule.prepare_data)
    datamodule.setup("fit")
    if isinstance(model, RobustModule):
        model.record.split = data.record_split(private=is_private(model))
    return [split for split in _SPLITS if len(getattr(datamodule, f"{split}_set"))]
