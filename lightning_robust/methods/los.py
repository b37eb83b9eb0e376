"""LOS: Rethinking Classifier Re-Training in Long-Tailed Recognition: Label Over-Smooth Can Balance (2025)."""

from typing import Unpack

from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number
from lightning_robust.batch import Batch
from lightning_robust.methods._stages import HeadOptions, HeadRetraining


class LOS(HeadRetraining):
    """Train as usual, then retrain the head on labels that are nearly uniform: (1 − δ)·onehot + δ/K.

    Args:
        model: A network or the name of one.
        smoothing: δ.
    """

    # The gain comes from moving the head part of the way to these labels. A head that fits them does worse.
    _relative_head_rate = 0.05

    def __init__(
        self, model: str | nn.Module = "auto", *, smoothing: float = 0.98, **kwargs: Unpack[HeadOptions]
    ) -> None:
        super().__init__(model, **kwargs)
        self.smoothing = number("smoothing", smoothing, at_least=0, below=1)

    def head_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(logits, batch.target, label_smoothing=self.smoothing)
