"""Finding out about the data, so that users need not type class counts anywhere."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from lightning_robust._checks import indices_in_range
from lightning_robust._distributed import rank
from lightning_robust._lightning import loader_source
from lightning_robust._passes import evaluation_mode, forked_rng
from lightning_robust.batch import Batch, unpack_inputs
from lightning_robust.facts import DataFacts

_log = logging.getLogger("lightning.pytorch.lightning_robust")
COUNTS = ("class_counts", "group_class_counts")
_SPOT_CHECKS = 32


def declared_facts(datamodule: Any, *, private: bool) -> dict[str, Any]:
    """The facts that `datamodule` has attributes for. Counts of private records are never read."""
    names = [name for name in DataFacts.NAMES if not (private and name in COUNTS)]
    found = {name: getattr(datamodule, name, None) for name in names}
    return {name: value for name, value in found.items() if value is not None and not callable(value)}


def check_logits(logits: Any) -> Tensor:
    """`logits`, if a network's output is one score per sample and class."""
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ValueError(
            f"The network returned {got}. It must return a tensor with one logit per class, (batch, classes), "
            "also for two classes."
        )
    return logits


class Discovery:
    """Answers for facts that nobody declared: from the dataset's labels, else from one announced pass."""

    def __init__(
        self,
        trainer: Trainer,
        stage: str,
        unpack: Callable[[Any], Batch],
        network: nn.Module | None,
        *,
        num_classes: int | None,
        private: bool,
    ) -> None:
        self._trainer, self._stage, self._unpack, self._network = trainer, stage, unpack, network
        self._num_classes, self._private = num_classes, private
        self._labels: tuple[Tensor, Tensor | None] | None = None

    def __call__(self, name: str) -> dict[str, Any]:
        if name in COUNTS and self._private:
            raise ValueError(
                "Class counts are private, so private training does not read them from the data. "
                "Give the criterion counts that are public, as `class_counts=`."
            )
        with forked_rng(torch.device("cpu")):
            if name == "input_shape":
                return {name: self._sample_inputs().shape[1:]}
            if name == "num_classes":
                return {name: self._count_classes()}
            return self._count_samples(with_groups="group" in name) if self._stage == "fit" else {}

    def _count_classes(self) -> int:
        if self._num_classes is None:
            if self._network is not None:
                weight, inputs = next(self._network.parameters(), torch.empty(0)), self._sample_inputs()
                inputs = inputs.to(weight if inputs.is_floating_point() else weight.device)
                with torch.no_grad(), evaluation_mode(self._network):
                    self._num_classes = int(check_logits(self._network(inputs)).shape[1])
            elif self._stage == "predict":
                raise ValueError("The network is not built yet. Pass `ckpt_path`, or `num_classes`.")
            else:
                target, _ = self._read_labels(with_groups=False)
                self._num_classes = target.shape[1] if target.ndim == 2 else max(2, int(target.max()) + 1)
        return self._num_classes

    def _count_samples(self, *, with_groups: bool) -> dict[str, Any]:
        num_classes = self._count_classes()
        target, groups = self._read_labels(with_groups=with_groups)
        target = target.argmax(1) if target.ndim == 2 else target
        indices_in_range("label", target, num_classes)
        found: dict[str, Any] = {"class_counts": target.bincount(minlength=num_classes)}
        if groups is not None:
            num_groups = getattr(self._trainer.datamodule, "num_groups", None) or int(groups.max()) + 1  # type: ignore[attr-defined]
            indices_in_range("group", groups, num_groups)
            cells = (groups * num_classes + target).bincount(minlength=num_groups * num_classes)
            found.update(num_groups=num_groups, group_class_counts=cells.view(num_groups, num_classes))
        return {name: value for name, value in found.items() if not (self._private and name in COUNTS)}

    def _loader(self) -> Any:
        loader = loader_source(self._trainer, self._stage).dataloader()
        if self._stage != "fit" and isinstance(loader, Mapping):
            return next(iter(loader.values()))
        is_list_of_loaders = isinstance(loader, list | tuple) and isinstance(loader[0], DataLoader)
        return loader[0] if self._stage != "fit" and is_list_of_loaders else loader

    def _sample_inputs(self) -> Tensor:
        loader = self._loader()
        if _is_indexed(loader) and len(loader.dataset):
            batch = loader.collate_fn([loader.dataset[0]] * 2)
        elif (batch := next(iter(_repeatable(loader)), None)) is None:
            raise ValueError("The dataloader is empty. Give it at least one sample.")
        return unpack_inputs(batch) if self._stage == "predict" else self._unpack(batch).inputs

    def _read_labels(self, *, with_groups: bool) -> tuple[Tensor, Tensor | None]:
        if self._labels is not None:
            return self._labels
        loader = self._loader()
        # A sampler that leaves samples out makes the dataset's own labels a wrong count.
        rows = getattr(getattr(loader, "sampler", None), "indices", None)
        dataset = loader.dataset if _is_indexed(loader) else None
        dataset = dataset if dataset is None or rows is None else Subset(dataset, rows)
        stored = self._stored_labels(dataset)
        is_enough = stored is not None and (stored[1] is not None or not with_groups)
        if stored is not None and is_enough and self._are_served(stored, dataset, loader.collate_fn):
            return stored
        if rank() == 0:
            _log.info(
                "Reading the labels in one pass over the data. Declare `class_counts` on a DataModule to skip it."
            )
        if dataset is not None:
            loader = DataLoader(dataset, 256, collate_fn=loader.collate_fn, num_workers=loader.num_workers)
        labels = [self._unpack(batch)[1:] for batch in _repeatable(loader)]
        if not labels:
            raise ValueError("The dataloader is empty. Give it at least one sample.")
        groups = [group for _, group in labels if group is not None]
        self._labels = torch.cat([target for target, _ in labels]), torch.cat(groups) if groups else None
        return self._labels

    def _are_served(self, stored: tuple[Tensor, Tensor | None], dataset: Any, collate: Callable) -> bool:
        """Spot-check one sample per stored label: a dataset or `unpack_batch` may merge or renumber classes."""
        target, groups = stored
        if target.ndim != 1 or not len(target):
            return True
        rows = list({label: row for row, label in enumerate(target.tolist())}.values())[:_SPOT_CHECKS]
        # A collate function that mixes samples needs at least two.
        rows = rows * 2 if len(rows) == 1 else rows
        served = self._unpack(collate([dataset[row] for row in rows]))
        same_groups = groups is None or served.group is None or torch.equal(served.group.cpu(), groups[rows].cpu())
        is_comparable = served.target.shape == (len(rows),)
        return not is_comparable or (same_groups and torch.equal(served.target.cpu(), target[rows].cpu()))

    def _stored_labels(self, dataset: Any) -> tuple[Tensor, Tensor | None] | None:
        if isinstance(dataset, Subset):
            if (whole := self._stored_labels(dataset.dataset)) is None:
                return None
            rows = torch.as_tensor(dataset.indices, dtype=torch.long)
            return whole[0][rows], None if whole[1] is None else whole[1][rows]
        if type(dataset) is TensorDataset:
            return self._unpack(dataset.tensors)[1:]
        target = getattr(dataset, "targets", getattr(dataset, "labels", None))
        if target is None or getattr(dataset, "target_transform", None) is not None:
            return None
        try:
            target, groups = torch.as_tensor(target), getattr(dataset, "groups", None)
            groups = None if groups is None else torch.as_tensor(groups).long()
        except (TypeError, ValueError, RuntimeError):
            return None
        return (target.long(), groups) if target.shape == (len(dataset),) else None


def _is_indexed(loader: Any) -> bool:
    is_batched = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    return is_batched and not isinstance(loader.dataset, IterableDataset)


def _repeatable(loader: Any) -> Any:
    if hasattr(loader, "__next__"):
        raise ValueError(
            "The data is an iterator, which reading its labels would use up. Use a DataLoader, or a DataModule "
            "with the attributes `num_classes`, `input_shape` and `class_counts`."
        )
    return loader
