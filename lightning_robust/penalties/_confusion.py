"""The penalty of CAR, the confusion-aware spectral regularizer (arXiv 2603.16732)."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from lightning_robust._checks import indices_in_range, number, one_of
from lightning_robust._distributed import world_size
from lightning_robust._spectral import top_singular_triple
from lightning_robust.facts import DataFacts
from lightning_robust.losses._counts import ClassCounts, rarity_weights
from lightning_robust.penalties._base import Penalty, Step
from lightning_robust.penalties._soft_confusion import (
    Factors,
    Memberships,
    add_confusions,
    add_to_rows,
    confusion_gradient,
    gather_batches,
)

# Smaller entries become zero. They would fade into subnormal numbers, on which a CPU is slow.
_NEGLIGIBLE = 1e-15


class ConfusionSpectralPenalty(Penalty):
    """α·‖Ĉ Λ‖₂: the largest singular value of a running soft confusion matrix, with rare classes weighted up.

    Each call in training mode moves Ĉ towards the batch's matrix, through which the gradient flows. On several
    ranks that batch is the union of theirs, so every rank must make the call, and the gradient is scaled for
    DDP's averaging. In eval mode Ĉ stays as it is and ranks do not talk.

    Soft labels weight the means, so even a small share fills a class's column, and labels that are soft everywhere cost
    K times the time: smooth them in the criterion, not in the batch. The term stays in single precision under autocast,
    and has no second derivative. Up to 128 classes, repeated squaring finds the singular vectors; above that, at most
    160 Lanczos steps do.

    Args:
        class_counts: Training samples per class. A method fills them in from the data.
        weight: α.
        ema_decay: β in Ĉ ← β·Ĉ + (1 − β)·C.
        frequency_offset: r₀ in Λ = diag((π + r₀)^−½). The smaller it is, the more rare classes count.
        margin: γ. A rival class counts as half a confusion when its logit is this far below the true one.
        present_only: Update only the columns of the classes in the batch. By default the others fade.
        norm: ``worst_class`` takes the largest column sum of Ĉ Λ, a class's whole error, in place of the spectral
            norm, which is lenient with a class whose errors are spread over several others.
        tolerance: The relative residual at which the iteration for the singular vectors stops.

    >>> penalty = ConfusionSpectralPenalty([90, 10])
    >>> penalty(torch.zeros(2, 2), torch.tensor([0, 1]))
    tensor(0.2282)
    >>> penalty.confusion
    tensor([[0.0000, 0.2500],
            [0.2500, 0.0000]])
    """

    def __init__(
        self,
        class_counts: Sequence[int] | Tensor | None = None,
        *,
        weight: float = 0.5,
        ema_decay: float = 0.5,
        frequency_offset: float = 0.2,
        margin: float = 0.0,
        present_only: bool = False,
        norm: Literal["spectral", "worst_class"] = "spectral",
        tolerance: float = 1e-4,
    ) -> None:
        super().__init__()
        self.weight = number("weight", weight, at_least=0)
        self.ema_decay = number("ema_decay", ema_decay, at_least=0, below=1)
        self.frequency_offset = number("frequency_offset", frequency_offset, at_least=0)
        self.margin = number("margin", margin)
        self.present_only = present_only
        self.norm = one_of("norm", norm, ("spectral", "worst_class"))
        self.tolerance = number("tolerance", tolerance, above=0, below=1)
        self.counts = ClassCounts(type(self).__name__, class_counts, allow_empty=self.frequency_offset > 0)
        # Ĉ transposed, so that a class's column is contiguous. It is extra state, not a buffer, because DDP
        # would broadcast a buffer at every step of an automatic loop, and `half()` would round it.
        self._by_true_class = torch.zeros(0, 0)

    @property
    def class_counts(self) -> Tensor | None:
        """``(K,)``, or None until the counts are known."""
        return self.counts.known

    @property
    def confusion(self) -> Tensor:
        """A copy of Ĉ, ``(K, K)``: the row is the predicted class and the column the true one."""
        if len(self._by_true_class):
            return self._by_true_class.T.clone()
        return torch.zeros(2 * [len(self.counts.values)], device=self.counts.values.device)

    def prepare(self, model: nn.Module, facts: DataFacts, *, head: str | None = None) -> None:
        self.counts.fill(facts)

    def penalize(self, step: Step) -> Tensor:
        return self(step.logits, step.target, update=step.update)

    def forward(self, logits: Tensor, target: Tensor, *, update: bool = True) -> Tensor:
        """The penalty for logits ``(B, K)`` and labels ``(B,)`` or soft labels ``(B, K)``, weight included.

        With ``update=False`` the result is the same, but from this rank's batch alone, and Ĉ is left as it was.
        """
        target = _checked_target(logits, target)
        rarity = rarity_weights(self.counts.like(logits), self.frequency_offset)
        update = update and self.training
        ranks = world_size() if update else 1
        with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
            precise = logits.detach().to(rarity.dtype)
            all_logits, all_target = gather_batches(precise, target) if ranks > 1 else (precise, target)
            members = Memberships.of(all_target, rarity.dtype)
            sizes = add_to_rows(torch.zeros_like(rarity), members.classes, members.shares)
            gains = (1 - self.ema_decay) / sizes
            own: Iterable[Factors]
            chunks: Iterable[Factors] = Factors.in_chunks(all_logits, members, self.margin)
            if ranks == 1 and members.fit_one_chunk(len(rarity)):
                chunks = own = list(chunks)
            else:
                own = Factors.in_chunks(precise, Memberships.of(target, rarity.dtype), self.margin)
            matrix = self._faded(sizes, update=update)
            add_confusions(matrix, chunks, gains)
            F.threshold(matrix, _NEGLIGIBLE, 0.0, inplace=True)
            norm, true_side, predicted_side = self._norm_and_sides(matrix, rarity)
            # The norm has the gradient of uᵀ Ĉ Λ v with the vectors u and v held fixed, and that is a sum over
            # samples. Each rank takes its own, times the number of ranks by which DDP will divide.
            gradient = confusion_gradient(precise, own, ranks * gains * rarity * true_side, predicted_side)
        return self.weight * _WithGradient.apply(logits, norm, gradient)

    def get_extra_state(self) -> Tensor:
        return self._by_true_class.T

    def set_extra_state(self, state: Tensor) -> None:
        self._by_true_class = state.T.clone(memory_format=torch.contiguous_format)

    def _norm_and_sides(self, by_true_class: Tensor, rarity: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The norm, and the v and u for which it equals uᵀ Ĉ Λ v."""
        if self.norm == "spectral":
            return top_singular_triple(by_true_class, rarity, tolerance=self.tolerance)
        error, worst = (by_true_class.sum(1) * rarity).max(0)
        return error, torch.zeros_like(rarity).scatter_(0, worst[None], 1.0), torch.ones_like(rarity)

    def _faded(self, sizes: Tensor, *, update: bool) -> Tensor:
        """The transpose of β·Ĉ, for a batch with these class sizes. If `update`, it is the stored matrix itself."""
        stored = self._by_true_class.to(sizes) if len(self._by_true_class) else sizes.new_zeros(2 * [len(sizes)])
        kept: Tensor | float = self.ema_decay
        if self.present_only:
            kept = torch.full_like(sizes, self.ema_decay).masked_fill_(sizes == 0, 1.0)[:, None]
        if not update:
            return stored * kept
        self._by_true_class = stored
        return stored.mul_(kept)


class _WithGradient(torch.autograd.Function):
    """`value` as a function of `logits` whose gradient is known. It is NaN if that gradient is not finite."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return value + 0 * gradient.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return outer * ctx.saved_tensors[0], None, None


def _checked_target(logits: Tensor, target: Tensor) -> Tensor:
    is_hard = target.shape == logits.shape[:1] and not target.is_floating_point()
    if logits.ndim != 2 or not (is_hard or target.shape == logits.shape):
        raise ValueError(
            f"Got logits of shape {tuple(logits.shape)} and {target.dtype} labels of shape {tuple(target.shape)}. "
            "Pass logits (B, K) with integer labels (B,) or soft labels (B, K)."
        )
    # On an accelerator the check would wait for the device.
    if is_hard and target.device.type == "cpu":
        indices_in_range("label", target, logits.shape[1])
    return target.long() if is_hard else target
