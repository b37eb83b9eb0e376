"""What the methods that need each sample's group have in common."""

from torch import Tensor

from lightning_robust._checks import indices_in_range
from lightning_robust.batch import Batch
from lightning_robust.methods.base import RobustModule


class GroupedModule(RobustModule):
    """A method for batches of ``(inputs, target, group)``. Data without groups is refused at set-up."""

    def prepare(self) -> None:
        self._num_groups = self.facts.num_groups

    def _groups(self, batch: Batch) -> Tensor:
        if batch.group is None:
            raise ValueError(
                f"{type(self).__name__} needs each sample's group, and this batch has none. Yield batches of "
                "(inputs, target, group), or use DemographicDataModule with a source that has groups."
            )
        # On an accelerator the check waits for the device, so it runs in the first epoch only.
        if batch.group.device.type == "cpu" or self.current_epoch == 0:
            indices_in_range("group", batch.group, self._num_groups)
        return batch.group
