"""The audited samples: each once, in a fixed order, and as random subsets for the costly sections."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

from lightning_robust.batch import Batch
from lightning_robust.methods._discovery import Discovery
from lightning_robust.tasks import Multiclass
from lightning_robust.workflows._subject import Subject


class Samples:
    """One split of a DataModule, or a DataLoader, as batches with hard labels on the model's device."""

    def __init__(self, data: Any, split: str, subjects: Sequence[Subject], seed: int) -> None:
        self.unpack, self.device, self.seed = subjects[0].unpack, subjects[0].device, seed
        # By its methods rather than its class, so that a `pytorch_lightning` DataModule will do too.
        self.datamodule = data if hasattr(data, "test_dataloader") else None
        hooks = "on_before_batch_transfer", "on_after_batch_transfer"
        self._hook_owners = {name: self._owner_of(name, subjects) for name in hooks}
        loader = data if self.datamodule is None else self._set_up(split)
        is_several = (isinstance(loader, Mapping) and len(loader) > 0) or (
            isinstance(loader, list | tuple) and len(loader) > 0 and isinstance(loader[0], DataLoader)
        )
        self.loaders = len(loader) if is_several else 1
        if is_several:
            loader = next(iter(loader.values() if isinstance(loader, Mapping) else loader))
        if isinstance(loader, Dataset):
            loader = DataLoader(loader, 64)
        if hasattr(loader, "__next__") or isinstance(loader, str | Tensor) or not hasattr(loader, "__iter__"):
            raise TypeError(
                f"Cannot audit on a {type(loader).__name__}. Pass a LightningDataModule or a DataLoader: the audit "
                "reads the data several times."
            )
        if getattr(getattr(loader, "sampler", None), "replacement", False):
            raise ValueError(
                "This DataLoader draws with replacement, and repeated samples would make every interval too narrow. "
                "Audit on a loader without that sampler."
            )
        self.loader = loader
        self._size = len(loader.dataset) if _serves_whole_dataset(loader) else None

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = sum(len(self.unpack(batch).target) for batch in self.loader)
        return self._size

    def count(self, limit: int | None) -> int:
        return self.size if limit is None else min(limit, self.size)

    def batches(self, limit: int | None) -> Iterator[Batch]:
        """At most `limit` samples, drawn evenly: test sets are often sorted by class."""
        generator, wanted = np.random.default_rng(self.seed), self.count(limit)
        loader = self.loader
        if _serves_whole_dataset(loader):
            rows: Any = range(wanted)
            if wanted < self.size:
                rows = np.sort(generator.choice(self.size, wanted, replace=False)).tolist()
            options = {name: getattr(loader, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
            yield from map(self._prepare, DataLoader(loader.dataset, loader.batch_size, sampler=rows, **options))
            return
        unseen = self.size
        for batch in map(self._prepare, loader):
            size = min(len(batch.target), unseen)
            taken = generator.hypergeometric(size, unseen - size, wanted) if wanted < unseen else size
            unseen, wanted = unseen - size, wanted - taken
            if taken:
                yield batch.select(torch.from_numpy(np.sort(generator.choice(size, taken, replace=False))))
            if not wanted:
                return

    def training_counts(self, num_classes: int) -> np.ndarray | None:
        """Samples per class in the DataModule's training split, if it has one."""
        if not _overrides(self.datamodule, "train_dataloader"):
            return None
        discovery = Discovery(
            self.datamodule.train_dataloader,
            self.unpack,
            task=Multiclass(),
            private=False,
            known={"num_classes": num_classes},
        )
        return discovery("class_counts")["class_counts"].numpy()

    def _set_up(self, split: str) -> Any:
        datamodule: Any = self.datamodule
        if not _overrides(datamodule, f"{split}_dataloader"):
            other = "val" if split == "test" else "test"
            raise ValueError(
                f"{type(datamodule).__name__} has no `{split}_dataloader`. Add one, or set split={other!r}."
            )
        datamodule.prepare_data()
        if _overrides(datamodule, "train_dataloader") and not type(datamodule).__module__.startswith(
            "lightning_robust"
        ):
            datamodule.setup("fit")
        datamodule.setup("test" if split == "test" else "validate")
        return getattr(datamodule, f"{split}_dataloader")()

    def _prepare(self, raw: Any) -> Batch:
        raw = self._hook("on_before_batch_transfer", raw)
        raw = self._hook("on_after_batch_transfer", move_data_to_device(raw, self.device))
        inputs, target, group = self.unpack(raw)
        if not isinstance(inputs, Tensor):
            raise TypeError(f"The batch's inputs are a {type(inputs).__name__}. The audit needs one tensor of inputs.")
        return Batch(inputs, target if target.ndim == 1 else target.argmax(1), group)

    def _hook(self, name: str, batch: Any) -> Any:
        owner: Any = self._hook_owners[name]
        if owner is None:
            return batch
        # These hooks commonly ask the trainer whether to augment.
        stages = {"training": False, "validating": False, "sanity_checking": False, "predicting": False}
        attribute = "trainer" if owner is self.datamodule else "_trainer"
        trainer = getattr(owner, attribute, None)
        setattr(owner, attribute, SimpleNamespace(testing=True, evaluating=True, **stages))
        try:
            return getattr(owner, name)(batch, 0)
        finally:
            setattr(owner, attribute, trainer)

    def _owner_of(self, name: str, subjects: Sequence[Subject]) -> Any:
        """As in a Trainer, the DataModule's hook wins over the module's."""
        if _overrides(self.datamodule, name):
            return self.datamodule
        modules = [subject.module for subject in subjects]
        if len({getattr(type(module), name, None) if _overrides(module, name) else None for module in modules}) > 1:
            raise ValueError(
                f"The two models prepare batches differently in `{name}`, so one set of inputs cannot serve both. "
                "Move that step into `forward`, or audit each alone."
            )
        return modules[0] if _overrides(modules[0], name) else None


def _overrides(owner: Any, name: str) -> bool:
    """Whether `name` is the user's own, rather than the placeholder of either Lightning package."""
    method = getattr(owner, name, None)
    return method is not None and getattr(method, "__qualname__", "") != getattr(LightningDataModule, name).__qualname__


def _serves_whole_dataset(loader: Any) -> bool:
    return (
        type(loader) is DataLoader
        and not isinstance(loader.dataset, IterableDataset)
        and type(loader.batch_sampler) is BatchSampler
        and loader.batch_size is not None
        and type(loader.sampler) in (SequentialSampler, RandomSampler)
        and len(loader.sampler) == len(loader.dataset)  # type: ignore[arg-type]
    )
