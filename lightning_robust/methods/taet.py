"""TAET: Two-Stage Adversarial Equalization Training on Long-Tailed Distributions (2025)."""

from typing import Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number
from lightning_robust._precision import at_least_fp32
from lightning_robust.batch import Batch
from lightning_robust.methods._stages import training_length
from lightning_robust.methods.adversarial_training import AdversarialOptions, AdversarialTraining
from lightning_robust.tasks import Multiclass


class TAET(AdversarialTraining):
    """Clean training first, then adversarial training that equalises the losses of the classes.

    With L_c the mean adversarial loss of each class in the batch, the second stage descends
    α·mean(L) + β·variance(L) + γ·Σ(L_c/ΣL)².

    Args:
        model: A network or the name of one.
        clean_fraction: The first part of the optimizer steps, which sees no attack. At 1 this is :class:`ERM`.
        mean_weight: α.
        variance_weight: β.
        share_weight: γ.
    """

    supported_tasks = (Multiclass,)

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        clean_fraction: float = 0.4,
        mean_weight: float = 0.1,
        variance_weight: float = 0.1,
        share_weight: float = 0.1,
        **kwargs: Unpack[AdversarialOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.clean_fraction = number("clean_fraction", clean_fraction, at_least=0, at_most=1)
        self.mean_weight = number("mean_weight", mean_weight, at_least=0)
        self.variance_weight = number("variance_weight", variance_weight, at_least=0)
        self.share_weight = number("share_weight", share_weight, at_least=0)

    def training_loss(self, batch: Batch) -> Tensor:
        if self.progress < self.clean_fraction:
            return self.objective(self.model, batch)
        return super().training_loss(batch)

    def adversarial_loss(self, clean: Batch, adversarial: Batch, *, update: bool) -> Tensor:
        return self.objective(self.model, adversarial, update=update, task_loss=self._equalized_loss)

    def on_train_start(self) -> None:
        super().on_train_start()
        training_length(self.trainer)

    def _equalized_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        losses = at_least_fp32(self.sample_losses(logits, batch.target))
        members = F.one_hot(batch.target, logits.shape[1]) if batch.target.ndim == 1 else batch.target
        sizes = members.sum(0)
        is_present = sizes > 0
        class_losses = (members * losses[:, None]).sum(0) / torch.where(is_present, sizes, 1)
        mean = class_losses.sum() / is_present.sum()
        variance = (is_present * (class_losses - mean).square()).sum() / is_present.sum()
        shares = class_losses / class_losses.sum().clamp(min=1e-8)
        return self.mean_weight * mean + self.variance_weight * variance + self.share_weight * shares.square().sum()
