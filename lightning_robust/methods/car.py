"""CAR: Confusion-Aware Spectral Regularizer for Long-Tailed Recognition (arXiv 2603.16732)."""

from typing import Literal, Unpack

from torch import Tensor, nn

from lightning_robust.batch import Batch
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.penalties._confusion import ConfusionSpectralPenalty
from lightning_robust.tasks import Multiclass


class CAR(RobustModule):
    """Descend the loss plus α·‖Ĉ Λ‖₂, the spectral norm of a running confusion matrix weighted by rarity.

    The term is a :class:`~lightning_robust.penalties.ConfusionSpectralPenalty`, placed first in `penalties`.

    Args:
        model: A network or the name of one.
        weight: α. At 0 this is :class:`ERM`.
        ema_decay: β in Ĉ ← β·Ĉ + (1 − β)·C.
        frequency_offset: r₀ in Λ = diag((π + r₀)^−½). The smaller it is, the more rare classes count.
        margin: γ. A rival class counts as half a confusion when its logit is this far below the true one.
        present_only: Update only the columns of the classes in the batch. By default the others fade.
        norm: ``worst_class`` takes the largest column sum of Ĉ Λ, a class's whole error, in place of the spectral norm.
    """

    supported_tasks = (Multiclass,)

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        weight: float = 0.5,
        ema_decay: float = 0.5,
        frequency_offset: float = 0.2,
        margin: float = 0.0,
        present_only: bool = False,
        norm: Literal["spectral", "worst_class"] = "spectral",
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        confusion_norm = ConfusionSpectralPenalty(
            weight=weight,
            ema_decay=ema_decay,
            frequency_offset=frequency_offset,
            margin=margin,
            present_only=present_only,
            norm=norm,
        )
        self.penalties.insert(0, confusion_norm)

    @property
    def confusion(self) -> Tensor:
        """A copy of Ĉ, ``(K, K)``: the row is the predicted class and the column the true one."""
        return self.penalties[0].confusion

    def training_loss(self, batch: Batch) -> Tensor:
        return self.objective(self.model, batch)
