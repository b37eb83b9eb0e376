"""Long-tailed subsets of a source."""

import math
import warnings
from typing import Any, Literal, Unpack

import torch

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust.data._base import DataOptions, SourceDataModule
from lightning_robust.data._hold_out import random_ranks
from lightning_robust.data.sources import Source, Split

_AUTO_RATIO = 10.0


class LongTailedDataModule(SourceDataModule):
    """Thins the training set to a profile of class sizes. Validation and test data stay whole.

    n_max is the size of the smallest class before thinning. Data that is imbalanced already is thinned further from its
    largest class, or left as it is, with a warning, if it has the ratio. `seed` chooses the samples, and a higher ratio
    keeps a subset of what a lower one keeps. A ratio that would empty a class is refused.

    Args:
        source: The dataset; the digits by default.
        imbalance_ratio: The largest class's size over the smallest's, at least 1. ``auto`` is 10 for balanced
            data and leaves imbalanced data as it is; None leaves any data as it is.
        profile: ``exponential``: the k-th of K classes keeps ⌊n_max · ratio^(−k/(K−1))⌋ samples. ``step``: the
            second half keep ⌊n_max / ratio⌋. ``single``: only `rare_class` is thinned, to 1/ratio of its size.
        class_order: All classes from head to tail, by index or name; or a seed for a random order. By default
            their own order, or by size if the data is imbalanced.
        rare_class: The index or name of the class that ``single`` thins; by default the last in the order.
        max_per_class: A cap on n_max, and so on every class.
    """

    def __init__(
        self,
        source: Source | None = None,
        *,
        imbalance_ratio: float | Literal["auto"] | None = "auto",
        profile: Literal["exponential", "step", "single"] = "exponential",
        class_order: int | list[int | str] | None = None,
        rare_class: int | str | None = None,
        max_per_class: int | None = None,
        **kwargs: Unpack[DataOptions],
    ) -> None:
        super().__init__(source, **kwargs)
        if imbalance_ratio is not None and imbalance_ratio != "auto":
            imbalance_ratio = number("imbalance_ratio", imbalance_ratio, above=0)
            if imbalance_ratio < 1:
                raise ValueError(
                    f"`imbalance_ratio` is {imbalance_ratio:g}, but it is the largest class's size over the "
                    f"smallest's. Set it to {1 / imbalance_ratio:g}."
                )
        self.imbalance_ratio = imbalance_ratio
        self.profile = one_of("profile", profile, ("exponential", "step", "single"))
        if rare_class is not None and profile != "single":
            raise ValueError("`rare_class` applies to the profile 'single'. Set `profile`, or use `class_order`.")
        if class_order is not None and not hasattr(class_order, "__len__"):
            whole_number("class_order", class_order, at_least=0, at_most=2**62)  # type: ignore[arg-type]
        self.class_order, self.rare_class = class_order, rare_class
        self.max_per_class = None if max_per_class is None else whole_number("max_per_class", max_per_class)

    def select_training(self, train: Split) -> Split:
        if train.task != "multiclass":
            raise ValueError(
                f"LongTailedDataModule thins classes, and this data is for {train.task}. Use SourceDataModule."
            )
        available = train.targets.bincount(minlength=self.num_classes).clamp(1, self.max_per_class).tolist()
        sizes = torch.tensor(self._class_sizes(available))
        # The same seed gives the same ranks, so a higher ratio keeps a subset of what a lower one keeps.
        ranks = random_ranks(train.targets, torch.Generator().manual_seed(self.seed + 1))
        return train.select((ranks < sizes[train.targets]).nonzero()[:, 0])

    def _class_sizes(self, available: list[int]) -> list[int]:
        order, ratio = self._order(available), self._ratio(available)
        if ratio == 1:
            return available
        sizes = list(available)
        if self.profile == "single":
            rare = order[-1] if self.rare_class is None else self._class_index("rare_class", self.rare_class)
            head = available[rare]
            sizes[rare] = _floor(head / ratio)
        else:
            # The smallest class of roughly balanced data is the only size that every order can start from.
            head, last = min(available) if self._is_balanced else available[order[0]], len(order) - 1
            for place, label in enumerate(order):
                depth = place / last if self.profile == "exponential" else float(place >= len(order) // 2)
                sizes[label] = min(available[label], _floor(head * ratio**-depth))
        if empty := [name for name, size in zip(self.class_names, sizes, strict=True) if not size]:
            raise ValueError(
                f"An `imbalance_ratio` of {ratio:g} leaves the classes {empty[:12]} with no training samples, "
                f"because the profile starts from {head:,}. Set it to at most {head}."
            )
        return sizes

    def _ratio(self, available: list[int]) -> float:
        """The ratio to apply; 1 leaves the data as it is."""
        is_imbalanced = not self._is_balanced and self.profile != "single"
        if self.imbalance_ratio is None or self.imbalance_ratio == "auto":
            return 1.0 if self.imbalance_ratio is None or is_imbalanced else _AUTO_RATIO
        ratio, present = float(self.imbalance_ratio), max(available) / min(available)
        if is_imbalanced and 1 < ratio <= present:
            warnings.warn(
                f"The data already has an imbalance ratio of {present:.3g}, so it is used as it is, not thinned "
                f"to {ratio:g}. Leave `imbalance_ratio` out to say so.",
                stacklevel=2,
            )
            return 1.0
        return ratio

    def _order(self, available: list[int]) -> list[int]:
        labels = list(range(self.num_classes))
        order: Any = self.class_order
        if order is None:
            return labels if self._is_balanced else sorted(labels, key=lambda label: -available[label])
        if not hasattr(order, "__len__"):
            return torch.randperm(len(labels), generator=torch.Generator().manual_seed(int(order))).tolist()
        order = [self._class_index("class_order", item) for item in order]
        if sorted(order) != labels:
            raise ValueError(f"`class_order` must name each of the {len(labels)} classes once. Or give a seed.")
        return order

    def _class_index(self, option: str, item: int | str) -> int:
        if isinstance(item, str):
            return self.class_names.index(one_of(option, item, self.class_names))
        return whole_number(option, item, at_least=0, at_most=self.num_classes - 1)


def _floor(size: float) -> int:
    # 49 · 49⁻¹ is just under 1 in floating point.
    return math.floor(size + 1e-9)
