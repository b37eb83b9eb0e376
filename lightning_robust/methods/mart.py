"""Misclassification-aware adversarial training (Wang et al., 2020)."""

from typing import Unpack

import torch
from torch import Tensor, nn

from lightning_robust._checks import number
from lightning_robust.attacks._objectives import hard_labels
from lightning_robust.batch import Batch
from lightning_robust.methods.adversarial_training import AdversarialOptions, AdversarialTraining, kl_divergence
from lightning_robust.tasks import Multiclass


class MART(AdversarialTraining):
    """ℓ(x′) − log(1 − max_{k≠y} p′_k) + λ·(1 − p_y)·KL(p‖p′), for clean and adversarial predictions p and p′.

    Args:
        model: A network or the name of one.
        kl_weight: λ.
    """

    supported_tasks = (Multiclass,)

    def __init__(
        self, model: str | nn.Module = "auto", *, kl_weight: float = 5.0, **kwargs: Unpack[AdversarialOptions]
    ) -> None:
        super().__init__(model, **kwargs)
        self.kl_weight = number("kl_weight", kl_weight, at_least=0)

    def adversarial_loss(self, clean: Batch, adversarial: Batch, *, update: bool) -> Tensor:
        clean_logits = self._as_fitted(self._second_pass(clean.inputs))

        def mart_loss(logits: Tensor, batch: Batch) -> Tensor:
            precise, labels = self._as_fitted(logits), hard_labels(batch.target)[:, None]
            rival = precise.scatter(1, labels, -torch.inf).argmax(1, keepdim=True)
            # −log(1 − p′_rival), without forming a probability that could round to 1.
            boost = precise.logsumexp(1) - precise.scatter(1, rival, -torch.inf).logsumexp(1)
            doubt = 1 - clean_logits.softmax(1).gather(1, labels)[:, 0]
            divergence = doubt * kl_divergence(clean_logits, precise)
            return self.task_loss(logits, batch) + (boost + self.kl_weight * divergence).mean()

        return self.objective(self.model, adversarial, update=update, task_loss=mart_loss)
