"""A training budget for each class, as a multiple of the attack's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_robust._buffers import resize_buffers_on_load
from lightning_robust._checks import number
from lightning_robust._distributed import sum_over_ranks


class FixedBudgets(nn.Module):
    """The multiples that the user gave."""

    multiples: Tensor

    def __init__(self, multiples: Sequence[float]) -> None:
        super().__init__()
        checked = [number("class_budgets", multiple, at_least=0) for multiple in multiples]
        self.register_buffer("multiples", torch.tensor(checked, dtype=torch.float32), persistent=False)

    def prepare(self, num_classes: int) -> None:
        if len(self.multiples) != num_classes:
            raise ValueError(
                f"`class_budgets` has {len(self.multiples)} entries, and the data has {num_classes} classes. "
                "Give one multiple of the attack's `eps` for each class."
            )


class AdaptiveBudgets(nn.Module):
    """CFA's rule (Wei et al., 2023): `least` plus the class's accuracy on last epoch's adversarial examples."""

    # Row 0 counts the examples that were classified correctly, and row 1 all of them, over all ranks.
    earlier: Tensor
    present: Tensor

    def __init__(self, least: float) -> None:
        super().__init__()
        self.least = least
        for name in ("earlier", "present"):
            self.register_buffer(name, torch.zeros(2, 0, dtype=torch.long))
        resize_buffers_on_load(self)

    @property
    def multiples(self) -> Tensor:
        """``(K,)``. A class that has not been measured yet has the attack's own budget."""
        right, seen = self.earlier
        return torch.where(seen > 0, self.least + right / seen, 1.0)

    def prepare(self, num_classes: int) -> None:
        if self.earlier.shape[1] != num_classes:
            self.earlier, self.present = (self.earlier.new_zeros(2, num_classes) for _ in range(2))

    def count(self, labels: Tensor, is_right: Tensor) -> None:
        rows = torch.stack([is_right.long(), torch.ones_like(labels)])
        self.present += sum_over_ranks(torch.zeros_like(self.present).index_add_(1, labels, rows))

    def start_epoch(self) -> None:
        # A rare class may have missed the epoch.
        self.earlier.copy_(torch.where(self.present[1] > 0, self.present, self.earlier))
        self.present.zero_()
