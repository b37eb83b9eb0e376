"""LDAM-DRW: label-distribution-aware margins with deferred reweighting (Cao et al., 2019)."""

from typing import Unpack

from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number
from lightning_robust.batch import Batch
from lightning_robust.losses._counts import ClassCounts
from lightning_robust.losses._reweighted import class_balanced_weights
from lightning_robust.methods._stages import training_length
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.models._cosine import use_cosine_head
from lightning_robust.tasks import Multiclass


class LDAM(RobustModule):
    """A cosine head on which class k must win by the margin m·(n_min/n_k)^¼, and class weights late in training.

    Args:
        model: A network or the name of one. Its linear head is replaced by a cosine head.
        margin: m, the margin of the rarest class, in cosine units.
        scale: What the cosines are multiplied by to give logits.
        reweight_after: The fraction of training after which class-balanced weights apply. At 1 they never do.
        overlap: b in the weights (1 − b)/(1 − b^n).
    """

    supported_tasks = (Multiclass,)

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        margin: float = 0.5,
        scale: float = 30.0,
        reweight_after: float = 0.8,
        overlap: float = 0.9999,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.margin = number("margin", margin, at_least=0)
        self.scale = number("scale", scale, above=0)
        self.reweight_after = number("reweight_after", reweight_after, at_least=0, at_most=1)
        self.overlap = number("overlap", overlap, at_least=0, below=1)
        self.counts = ClassCounts("LDAM", None)

    def adapt_model(self, model: nn.Module) -> nn.Module:
        return use_cosine_head(model, head=self.head, scale=self.scale)

    def prepare(self) -> None:
        self.counts.fill(self.facts)

    def on_train_start(self) -> None:
        super().on_train_start()
        training_length(self.trainer)

    def task_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        counts = self.counts.like(logits)
        labels = F.one_hot(batch.target, len(counts)) if batch.target.ndim == 1 else batch.target
        margins = self.margin * (counts.min() / counts) ** 0.25
        losses = self.sample_losses(logits - self.scale * margins * labels, batch.target)
        if self.progress < self.reweight_after:
            return losses.mean()
        weights = (labels * class_balanced_weights(counts, self.overlap)).sum(1)
        return (weights * losses).sum() / weights.sum()

    def training_loss(self, batch: Batch) -> Tensor:
        return self.objective(self.model, batch)
