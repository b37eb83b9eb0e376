"""Training samples per class, as the state of a criterion or a penalty."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._buffers import resize_buffers_on_load
from lightning_robust.facts import DataFacts
from lightning_robust.losses._base import Criterion


def read_counts(class_counts: Sequence[int] | Tensor) -> Tensor:
    """`class_counts` as an int64 tensor ``(K,)`` of its own."""
    remedy = "Give the number of training samples of each class: whole numbers, for at least two classes."
    try:
        counts = torch.as_tensor(class_counts).detach()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"`class_counts` is not a list of numbers. {remedy}") from None
    if counts.ndim != 1 or len(counts) < 2:
        raise ValueError(f"`class_counts` has shape {tuple(counts.shape)}. {remedy}")
    if (invalid := (counts < 0) | (counts != counts.long())).any():
        raise ValueError(f"`class_counts` holds {counts[invalid][0].item():g}. {remedy}")
    if not counts.any():
        raise ValueError(f"`class_counts` are all zero. {remedy}")
    return counts.long().clone()


def rarity_weights(counts: Tensor, frequency_offset: float) -> Tensor:
    """(π + r₀)^−½ for the class frequencies π: the diagonal of CAR's Λ."""
    return (counts / counts.sum() + frequency_offset).rsqrt()


class ClassCounts(nn.Module):
    """Counts that are given, restored from a checkpoint, or else taken from the data.

    Args:
        owner: The name that messages use.
        class_counts: Training samples per class, or None to wait for `fill`.
        allow_empty: Warn of a class without samples, rather than refuse it.
    """

    values: Tensor

    def __init__(self, owner: str, class_counts: Sequence[int] | Tensor | None, *, allow_empty: bool = False) -> None:
        super().__init__()
        self.owner, self.allow_empty = owner, allow_empty
        self.follows_data = class_counts is None
        self.register_buffer("values", torch.zeros(0, dtype=torch.long))
        resize_buffers_on_load(self)
        self.register_load_state_dict_post_hook(_keep_restored)
        if class_counts is not None:
            self.values = self._checked(class_counts)

    @property
    def known(self) -> Tensor | None:
        return self.values if len(self.values) else None

    def fill(self, facts: DataFacts) -> None:
        """Take the data's counts, unless others were given or restored."""
        if self.follows_data:
            self.values = self._checked(facts.class_counts, facts.class_names).to(self.values.device)
        elif "num_classes" in facts.known():
            self._check_size(facts.num_classes)

    def like(self, logits: Tensor) -> Tensor:
        """The counts as floats of at least single precision, on the device of `logits`."""
        if self.known is None:
            raise ValueError(
                f"{self.owner} does not know the training samples per class. Pass `class_counts=`, or give it to "
                "a lightning_robust method, which fills them in from the data."
            )
        self._check_size(logits.shape[-1])
        return self.values.to(logits.device, torch.promote_types(logits.dtype, torch.float32))

    def _check_size(self, num_classes: int) -> None:
        if len(self.values) != num_classes:
            raise ValueError(
                f"{self.owner} has `class_counts` for {len(self.values)} classes, but there are {num_classes}. "
                "Give one count for each of the network's logits."
            )

    def _checked(self, class_counts: Sequence[int] | Tensor, names: Sequence[str] | None = None) -> Tensor:
        counts = read_counts(class_counts)
        if empty := (counts == 0).nonzero()[:, 0].tolist():
            shown = ", ".join(repr(names[k]) if names else str(k) for k in empty[:10]) + ", …" * (len(empty) > 10)
            cause = f"There are no training samples of class {shown}"
            if not self.allow_empty:
                raise ValueError(
                    f"{cause}, and {self.owner} is undefined for a count of 0. Add samples, remove the class, or "
                    "count it as 1 in the `class_counts` of the loss or of your DataModule."
                )
            warnings.warn(f"{cause}, so {self.owner} cannot help it. Add samples or remove the class.", stacklevel=2)
        return counts


class CountedCriterion(Criterion):
    """A criterion that depends on the training samples per class."""

    def __init__(self, class_counts: Sequence[int] | Tensor | None = None) -> None:
        super().__init__()
        self.counts = ClassCounts(type(self).__name__, class_counts)

    @property
    def class_counts(self) -> Tensor | None:
        """``(K,)``, or None until the counts are known."""
        return self.counts.known

    def prepare(self, facts: DataFacts) -> None:
        self.counts.fill(facts)


def _keep_restored(counts: ClassCounts, _: Any) -> None:
    counts.follows_data = counts.known is None
