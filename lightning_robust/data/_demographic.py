"""Data whose samples belong to groups."""

import warnings

from lightning_robust.data._base import SourceDataModule


class DemographicDataModule(SourceDataModule):
    """Batches of ``(inputs, target, group)``, from a source in which every group has training samples.

    Takes the arguments of :class:`SourceDataModule`.
    """

    def _declare_facts(self) -> None:
        super()._declare_facts()
        for source, split in ((self.source, self.train_set), (self.test_source or self.source, self.test_set)):
            if split.groups is None:
                raise ValueError(
                    f"{type(source).__name__} has no groups, which DemographicDataModule needs. Give the source a "
                    "`group`, use Table with a column of groups, or use SourceDataModule."
                )
        assert self.group_names is not None and self.group_counts is not None
        sizes = self.group_counts.tolist()
        if empty := [name for name, size in zip(self.group_names, sizes, strict=True) if not size]:
            raise ValueError(
                f"The groups {empty[:12]} have no training samples. Add samples for them, or choose fewer or "
                "coarser groups."
            )
        assert self.test_set.groups is not None
        tested = self.test_set.groups.bincount(minlength=len(self.group_names)).tolist()
        absent = [name for name, size in zip(self.group_names, tested, strict=True) if not size]
        if absent and len(self.test_set):
            warnings.warn(
                f"The groups {absent[:12]} have no test samples, so worst-group accuracy and the gaps between groups "
                "leave them out. Add test samples for them, or choose coarser groups.",
                stacklevel=2,
            )
