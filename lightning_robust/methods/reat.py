"""REAT: Alleviating the Effect of Data Imbalance on Adversarial Training (Li et al., 2023)."""

import math
from typing import Unpack

import torch
from torch import Tensor, nn

from lightning_robust._buffers import resize_buffers_on_load
from lightning_robust._checks import number
from lightning_robust._distributed import sum_over_ranks
from lightning_robust._passes import frozen_statistics
from lightning_robust._precision import at_least_fp32
from lightning_robust.attacks._objectives import hard_labels
from lightning_robust.batch import Batch
from lightning_robust.losses._balanced_softmax import BalancedSoftmaxLoss
from lightning_robust.losses._counts import ClassCounts
from lightning_robust.methods.adversarial_training import AdversarialOptions, AdversarialTraining
from lightning_robust.metrics._robust import tail_classes
from lightning_robust.models import find_head
from lightning_robust.models._head import recording_inputs
from lightning_robust.tasks import Multiclass


class REAT(AdversarialTraining):
    """Balanced Softmax on adversarial examples, a class-weighted attack, and a term on the tail's features.

    The attack weighs class k by (1 − b_k)/(1 − b_k^a_k), where b_k = 1 − 1/n_k and a_k counts the adversarial
    examples predicted as k in the last epoch. In eval mode samples do not interact and a step keeps only the
    gradient's direction, so these weights change nothing unless `attack_with_batch_statistics` is set.

    The feature term pairs each tail sample i with every sample j. It averages
    ±(π_i^−½ + π_j^−½)·KL(softmax φ_i ‖ softmax φ_j)/D, drawing a class together and pushing others away.

    The tail is the rarest third of the classes. The push is capped at log D, which keeps the loss bounded below.

    Args:
        model: A network or the name of one.
        tail_weight: The weight of the feature term. At 0 this is adversarial training with Balanced Softmax.
        attack_with_batch_statistics: Attack in training mode, where BatchNorm lets the class weights matter.
    """

    supported_tasks = (Multiclass,)

    # Row 0 counts the last epoch's adversarial predictions, row 1 the present epoch's.
    predicted_counts: Tensor

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        tail_weight: float = 1.0,
        attack_with_batch_statistics: bool = False,
        **kwargs: Unpack[AdversarialOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        if kwargs.get("criterion") is None:
            self.criterion = BalancedSoftmaxLoss()
        self.tail_weight = number("tail_weight", tail_weight, at_least=0)
        self.attack_with_batch_statistics = attack_with_batch_statistics
        self.counts = ClassCounts("REAT", None)
        self.register_buffer("predicted_counts", torch.zeros(2, 0, dtype=torch.long))
        self.register_buffer("is_tail", torch.zeros(0, dtype=torch.bool))
        resize_buffers_on_load(self)

    def adversarial_examples(self, batch: Batch) -> Tensor:
        if not self.attack_with_batch_statistics:
            return super().adversarial_examples(batch)

        def weighted_loss(logits: Tensor) -> Tensor:
            weights = self._attack_weights(logits)[hard_labels(batch.target)]
            return weights * self._attack_loss(logits, batch.target, exact=True)

        with frozen_statistics(self.model):
            # The attack puts a module in eval mode, but leaves a plain function as it is.
            return self._ascend(batch, weighted_loss, network=self.model.__call__)

    def adversarial_loss(self, clean: Batch, adversarial: Batch, *, update: bool) -> Tensor:
        def reat_loss(logits: Tensor, batch: Batch) -> Tensor:
            if update:
                predictions = logits.argmax(1)
                seen = torch.zeros_like(self.counts.values).index_add_(0, predictions, torch.ones_like(predictions))
                self.predicted_counts[1] += sum_over_ranks(seen)
            alignment = self._tail_alignment(features[-1].flatten(1), hard_labels(batch.target), logits)
            return self.task_loss(logits, batch) + self.tail_weight * alignment

        with recording_inputs(find_head(self.model, self.head)) as features:
            return self.objective(self.model, adversarial, update=update, task_loss=reat_loss)

    def prepare(self) -> None:
        find_head(self.model, self.head)
        self.counts.fill(self.facts)
        self.is_tail = tail_classes(self.counts.values)
        if self.predicted_counts.shape[1] != len(self.is_tail):
            self.predicted_counts = self.predicted_counts.new_zeros(2, len(self.is_tail))

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self.predicted_counts[0] = self.predicted_counts[1]
        self.predicted_counts[1] = 0

    def _attack_weights(self, logits: Tensor) -> Tensor:
        """``(K,)``, with a mean of 1. A class that was never predicted counts as predicted once."""
        counts = self.counts.like(logits)
        weights = -1 / (counts * torch.expm1(self.predicted_counts[0].clamp(min=1) * torch.log1p(-1 / counts)))
        return weights / weights.mean()

    def _tail_alignment(self, features: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
        counts, width = self.counts.like(logits), features.shape[1]
        rarity, is_anchor = (counts / counts.sum()).rsqrt()[labels], self.is_tail[labels]
        with torch.autocast(features.device.type, enabled=False):
            log_p = at_least_fp32(features).log_softmax(1)
            anchors = log_p.detach().exp()
            divergences = (anchors * log_p.detach()).sum(1, keepdim=True) - anchors @ log_p.T
        # Without a cap, the push would be met by growing the features without end.
        signed = torch.where(labels[:, None] == labels, divergences, -divergences.clamp(max=math.log(width)))
        pairs = is_anchor[:, None] * (rarity[:, None] + rarity) * signed
        return pairs.sum() / (is_anchor.sum().clamp(min=1) * len(labels) * width)
