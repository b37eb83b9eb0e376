"""The contract between what is predicted and everything that trains or scores it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lightning_robust._labels import unwrap_logits
from lightning_robust.batch import Batch, split_batch, unpack_inputs

#: Named values whose first axis runs over samples.
Columns = dict[str, Tensor]


class Task(ABC):
    """Says what a network predicts. It learns nothing, and knows neither the method nor the Trainer.

    A subclass writes `losses`, `scores` and `summarise`. A checkpoint stores it by value if it keeps each
    constructor argument in an attribute of the same name.
    """

    def unpack(self, batch: Any) -> Batch:
        """A dataloader's batch as inputs, targets and groups."""
        return split_batch(batch)

    def unpack_inputs(self, batch: Any) -> Any:
        """The inputs of a batch that may have no targets."""
        return unpack_inputs(batch)

    def outputs(self, network: Callable[..., Any], inputs: Any) -> Tensor:
        """Call `network`, and return its outputs in the form that the other methods take."""
        return self.read_outputs(network(inputs))

    def read_outputs(self, returned: Any) -> Tensor:
        """The outputs within what a network `returned`, or within its own result. Raises if they do not suit."""
        return unwrap_logits(returned)

    def num_outputs(self, target: Tensor) -> int:
        """The width of a network that is built by name, given the targets of the whole training set."""
        return target[0].numel()

    def classes(self, target: Tensor) -> Tensor | None:
        """Each sample's class ``(B,)``, for whatever counts or balances classes. None if the task has none."""
        return None

    def criterion(self) -> Callable[[Tensor, Tensor], Tensor]:
        """What a method trains on unless it is given a criterion."""
        return self.losses

    def check_targets(self, outputs: Tensor, target: Tensor) -> None:  # noqa: B027
        """Raise if `target` does not go with `outputs`. May wait for the device."""

    @abstractmethod
    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        """One loss per sample, ``(B,)``."""

    @abstractmethod
    def scores(self, outputs: Tensor, target: Tensor) -> Columns:
        """The few values per sample that `summarise` needs."""

    @abstractmethod
    def summarise(self, columns: Columns) -> Mapping[str, Tensor | float]:
        """The figures to log, from all samples' `scores` and, if the data has groups, a ``group`` column."""

    def predict(self, outputs: Tensor) -> Tensor:
        """What `predict_step` returns, such as probabilities."""
        return outputs
