"""The contract between what is predicted and everything that trains or scores it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._labels import unwrap_logits
from lightning_robust._mismatch import advice_for_outputs, advice_for_targets, shape_of
from lightning_robust.batch import Batch, call_network, split_batch, unpack_inputs

#: Named values whose first axis runs over samples.
Columns = dict[str, Tensor]


class Task(ABC):
    """Says what a network predicts. It learns nothing, and knows neither the method nor the Trainer.

    A subclass writes `losses`, `scores` and `summarise`. A checkpoint stores it by value if it keeps each
    constructor argument in an attribute of the same name.
    """

    #: What ``task=`` calls it. None for a task of your own.
    name: ClassVar[str | None] = None
    #: The number of classes, if the task fixes it.
    num_classes: int | None = None

    # Reading

    def unpack(self, batch: Any) -> Batch:
        """A dataloader's batch as inputs, targets and groups."""
        inputs, target, group = split_batch(batch)
        return Batch(inputs, self.read_target(target), group)

    def unpack_inputs(self, batch: Any) -> Any:
        """The inputs of a batch that may have no targets."""
        return unpack_inputs(batch)

    def read_target(self, target: Tensor) -> Tensor:
        """A batch's targets in the form that the other methods take. Raises if they do not suit."""
        return target

    def outputs(self, network: Callable[..., Any], inputs: Any) -> Tensor:
        """Call `network`, and return its outputs in the form that the other methods take."""
        return self.read_outputs(call_network(network, inputs))

    def read_outputs(self, returned: Any) -> Tensor:
        """The outputs within what a network `returned`, or within its own result. Raises if they do not suit."""
        return unwrap_logits(returned)

    def check_targets(self, outputs: Tensor, target: Tensor) -> None:  # noqa: B027
        """Raise if `target` does not go with `outputs`. May wait for the device."""

    # Sizes

    def classes_in_targets(self, target: Tensor) -> int:
        """How many classes, labels or values these targets show. The most over all batches is ``num_classes``."""
        return target[0].numel()

    def classes_in_outputs(self, outputs: Tensor) -> int:
        """The ``num_classes`` of a network with these outputs."""
        return outputs.shape[1] if outputs.ndim > 1 else 1

    def num_outputs(self, num_classes: int) -> int:
        """The width of the head of a network that is built by name."""
        return num_classes

    def network_input_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of one row of the network's input, given that of one sample."""
        return tuple(input_shape)

    def classes(self, target: Tensor) -> Tensor | None:
        """Each sample's class ``(B,)``, for whatever counts or balances classes. None if the task has none."""
        return None

    @property
    def has_classes(self) -> bool:
        """Whether `classes` gives any."""
        return type(self).classes is not Task.classes

    # Losses and scores

    def criterion(self) -> Callable[[Tensor, Tensor], Tensor]:
        """What a method trains on unless it is given a criterion."""
        return self.losses

    @abstractmethod
    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        """One loss per sample, ``(B,)``."""

    def attack_objective(self, outputs: Tensor, target: Tensor) -> Tensor:
        """What an attack ascends to find each sample's worst score, ``(B,)``."""
        return self.losses(outputs, target)

    @abstractmethod
    def scores(self, outputs: Tensor, target: Tensor) -> Columns:
        """The few values per sample that `summarise` needs."""

    @abstractmethod
    def summarise(self, columns: Columns) -> Mapping[str, Tensor | float]:
        """The figures to log, from all samples' `scores` and, if the data has groups, a ``group`` column."""

    # Predictions

    def predict(self, outputs: Tensor) -> Tensor:
        """What `predict_step` returns, such as probabilities."""
        return outputs

    def predictions(self, network: Callable[..., Any], inputs: Any) -> Tensor:
        """Call `network`, and `predict`."""
        return self.predict(self.outputs(network, inputs))

    def tabulate(self, predictions: Tensor, class_names: Sequence[str]) -> dict[str, list[Any]]:
        """One batch of `predict`'s results as the columns of the command line's table."""
        columns = predictions.reshape(len(predictions), -1).T.tolist()
        names = class_names if len(class_names) == len(columns) else range(len(columns))
        return {f"predicted_{name}": column for name, column in zip(names, columns, strict=True)}


def wrong_targets(task: Task, target: Any, wanted: str) -> ValueError:
    """The error for targets that are not what `task` takes."""
    got = f"{shape_of(target)} and type {target.dtype}" if isinstance(target, Tensor) else shape_of(target)
    advice = advice_for_targets(target, task.name)
    return ValueError(f"The {task.name} task takes {wanted}, and the batch's targets differ: {got}.{advice}")


def wrong_outputs(task: Task, outputs: Any, wanted: str) -> ValueError:
    """The error for outputs that are not what `task` takes."""
    advice = advice_for_outputs(outputs, task.name)
    return ValueError(f"The network returned {shape_of(outputs)}, and the {task.name} task takes {wanted}.{advice}")


def worst_group(columns: Columns, figure: Callable[[Columns], Tensor], *, highest: bool = False) -> Tensor | float:
    """The lowest, or `highest`, `figure` of any group that has samples. NaN if the data has no groups."""
    if "group" not in columns or not len(columns["group"]):
        return torch.nan
    figures = [figure(keep_rows(columns, columns["group"] == group)) for group in columns["group"].unique()]
    return torch.stack(figures).max() if highest else torch.stack(figures).min()


def share_wrong(margins: Tensor, counted: Tensor) -> Tensor:
    """Each sample's share of `counted` parts with a negative margin, and a gradient that aims at the others.

    A plain loss spends an attack's budget on labels or pixels that are wrong already.
    """
    is_right = margins > 0
    slopes = torch.where(is_right, 1.0, 0.01) * F.softplus(-margins)
    values = (~is_right).to(slopes) + (slopes - slopes.detach()).nan_to_num()
    return (values * counted).flatten(1).sum(1) / counted.flatten(1).sum(1).clamp(min=1)


def keep_rows(columns: Columns, rows: Tensor) -> Columns:
    return {name: values[rows] for name, values in columns.items()}
