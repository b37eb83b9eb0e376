"""Finding out about the data, so that users need not type class counts anywhere."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._checks import indices_in_range
from lightning_robust._distributed import rank
from lightning_robust._passes import evaluation_mode, forked_rng
from lightning_robust.batch import Batch, map_inputs, without_sample_index
from lightning_robust.evaluation import LoaderView, named_loaders
from lightning_robust.evaluation._labels import read_labels, stored_labels
from lightning_robust.facts import DataFacts
from lightning_robust.tasks import Task

_log = logging.getLogger("lightning.pytorch.lightning_robust")
COUNTS = ("class_counts", "group_counts", "group_class_counts")


def declared_facts(datamodule: Any, *, private: bool) -> dict[str, Any]:
    """The facts that `datamodule` has attributes for. Counts of private records are never read."""
    names = [name for name in DataFacts.NAMES if not (private and name in COUNTS)]
    found = {name: getattr(datamodule, name, None) for name in names}
    return {name: value for name, value in found.items() if value is not None and not callable(value)}


class Discovery:
    """Answers for facts that nobody declared: from the dataset's labels, else from one announced pass."""

    def __init__(
        self,
        make_loader: Callable[[], Any],
        unpack: Callable[[Any], Batch],
        *,
        task: Task,
        private: bool,
        stage: str = "fit",
        network: nn.Module | None = None,
        known: Mapping[str, Any] | None = None,
    ) -> None:
        self._make_loader, self._unpack, self._task, self._private = make_loader, unpack, task, private
        self._stage, self._network = stage, network
        sizes = DataFacts(known).known()
        self._num_classes, self._num_groups = sizes.get("num_classes", task.num_classes), sizes.get("num_groups")
        self._labels: tuple[Tensor, Tensor | None] | None = None
        self._most_classes = 0

    def __call__(self, name: str) -> dict[str, Any]:
        if name in COUNTS and self._private:
            raise ValueError(
                "Class counts are private, so private training does not read them from the data. "
                "Give the criterion counts that are public, as `class_counts=`."
            )
        with forked_rng(torch.device("cpu")):
            if name == "input_shape":
                if not isinstance(inputs := self._sample_inputs(), Tensor):
                    raise ValueError(
                        f"The inputs are a {type(inputs).__name__}, and a network given by name takes one tensor. "
                        "Pass your own nn.Module as `model`."
                    )
                return {name: inputs.shape[1:]}
            if name == "num_classes":
                return {name: self._count_classes()}
            return self._count_samples(name) if self._stage == "fit" else {}

    def _count_classes(self) -> int:
        if self._num_classes is None:
            if self._network is not None:
                weight, inputs = next(self._network.parameters(), torch.empty(0)), self._sample_inputs()
                inputs = map_inputs(lambda part: part.to(weight if part.is_floating_point() else weight.device), inputs)
                with torch.no_grad(), evaluation_mode(self._network):
                    outputs = self._task.outputs(self._network, inputs)
                self._num_classes = self._task.classes_in_outputs(outputs)
            elif self._stage == "predict":
                raise ValueError("The network is not built yet. Pass `ckpt_path`, or `num_classes`.")
            else:
                target, _ = self.read_labels(with_groups=False)
                self._num_classes = self._most_classes or self._task.classes_in_targets(target)
        return self._num_classes

    def _count_samples(self, wanted: str) -> dict[str, Any]:
        target, groups = self.read_labels(with_groups="group" in wanted)
        groups = groups if self._num_groups else without_sample_index(groups)
        found: dict[str, Any] = {}
        if groups is not None:
            found["num_groups"] = num_groups = self._num_groups or int(groups.max()) + 1
            indices_in_range("group", groups, num_groups)
            if wanted == "group_counts":
                found[wanted] = groups.bincount(minlength=num_groups)
        if (labels := self._task.classes(target)) is not None:
            num_classes = self._count_classes()
            indices_in_range("label", labels, num_classes)
            found["class_counts"] = labels.bincount(minlength=num_classes)
            if groups is not None:
                cells = (groups * num_classes + labels).bincount(minlength=num_groups * num_classes)
                found["group_class_counts"] = cells.view(num_groups, num_classes)
        elif "class_counts" in wanted:
            raise ValueError(
                f"The criterion or a penalty needs `{wanted}`, and the task {type(self._task).__name__} has no "
                "classes. Leave it out."
            )
        return {name: value for name, value in found.items() if not (self._private and name in COUNTS)}

    def _view(self) -> LoaderView:
        loader = self._make_loader()
        return LoaderView(loader if self._stage == "fit" else next(iter(named_loaders(loader).values())))

    def _sample_inputs(self) -> Tensor:
        view = self._view()
        if view.is_indexed and len(view.positions):
            batch = view.collate([0, 0])
        elif (batch := next(iter(view.loader), None)) is None:
            raise ValueError("The dataloader is empty. Give it at least one sample.")
        return self._task.unpack_inputs(batch) if self._stage == "predict" else self._unpack(batch).inputs

    def read_labels(self, *, with_groups: bool) -> tuple[Tensor, Tensor | None]:
        """The targets and groups of the samples that the loader may draw, in the dataset's order."""
        if self._labels is not None:
            return self._labels
        view = self._view()
        if (stored := stored_labels(view, self._unpack, with_groups=with_groups)) is not None:
            return stored
        if rank() == 0:
            _log.info(
                "Reading the labels in one pass over the data. Declare `class_counts` on a DataModule to skip it."
            )
        # Samples that come one at a time may differ in size.
        is_single = getattr(view.loader, "batch_size", None) == 1
        self._labels = read_labels(view, self._without_bulk, 1 if is_single else 256)
        return self._labels

    def _without_bulk(self, raw: Any) -> Batch:
        """The batch, less targets such as masks or tokens, which are large or ragged. Their classes are counted."""
        batch = self._unpack(raw)
        self._most_classes = max(self._most_classes, self._task.classes_in_targets(batch.target))
        is_bulky = batch.target.ndim > 2 or (batch.target.ndim == 2 and not batch.target.is_floating_point())
        if is_bulky and self._task.classes(batch.target) is None:
            return batch._replace(target=batch.target.new_zeros(len(batch.target), 0))
        return batch
