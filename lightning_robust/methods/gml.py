"""GML: No One Left Behind: Improving the Worst Categories in Long-Tailed Learning (Du and Wu, 2023)."""

from typing import Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust.batch import Batch
from lightning_robust.losses._counts import ClassCounts
from lightning_robust.methods._stages import HeadOptions, HeadRetraining


class GML(HeadRetraining):
    """Train as usual, then retrain the head to raise the geometric mean of the classes' soft recalls.

    A class's soft recall is the mean of softmax(z + log n) at that class, over its samples in the batch.

    Args:
        model: A network or the name of one.
    """

    def __init__(self, model: str | nn.Module = "auto", **kwargs: Unpack[HeadOptions]) -> None:
        super().__init__(model, **kwargs)
        self.counts = ClassCounts("GML", None)

    def prepare(self) -> None:
        super().prepare()
        self.counts.fill(self.facts)

    def head_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        log_p = (logits + self.counts.like(logits).log()).log_softmax(1)
        labels = F.one_hot(batch.target, logits.shape[1]) if batch.target.ndim == 1 else batch.target
        sizes = labels.sum(0)
        # A finite stand-in for log 0 keeps the classes missing from the batch from making the gradient NaN.
        log_shares = torch.where(labels > 0, (labels / sizes).log(), -1e30)
        log_recalls = (log_p + log_shares).logsumexp(0)
        return -log_recalls.masked_fill(sizes == 0, 0.0).sum() / sizes.count_nonzero()
