"""TRADES (Zhang et al., 2019)."""

from typing import Unpack

import torch
from torch import Tensor, nn

from lightning_robust._checks import number
from lightning_robust._passes import evaluation_mode, forked_rng
from lightning_robust.batch import Batch
from lightning_robust.methods.adversarial_training import AdversarialOptions, AdversarialTraining, kl_divergence
from lightning_robust.tasks import Multiclass

# At the clean input itself the divergence has no gradient.
_START_NOISE = 0.001


class TRADES(AdversarialTraining):
    """The loss on clean inputs, plus β·KL(p‖p′) to the prediction p′ on the inputs that maximise that divergence.

    The criterion, the penalties and BatchNorm's statistics see the clean pass. The attack's `loss` and
    `random_start` are not used.

    Args:
        model: A network or the name of one.
        kl_weight: β. At 0 this is :class:`ERM`.
    """

    supported_tasks = (Multiclass,)

    def __init__(
        self, model: str | nn.Module = "auto", *, kl_weight: float = 6.0, **kwargs: Unpack[AdversarialOptions]
    ) -> None:
        super().__init__(model, **kwargs)
        self.kl_weight = number("kl_weight", kl_weight, at_least=0)

    def adversarial_examples(self, batch: Batch) -> Tensor:
        with torch.no_grad(), evaluation_mode(self.model), forked_rng(self.device):
            clean_logits = self._as_fitted(self.model(batch.inputs))
        # Autocast may have cached casts of the weights that carry no gradient.
        torch.clear_autocast_cache()
        return self._ascend(
            batch, lambda logits: kl_divergence(clean_logits, self._as_fitted(logits)), start_noise=_START_NOISE
        )

    def adversarial_loss(self, clean: Batch, adversarial: Batch, *, update: bool) -> Tensor:
        adversarial_logits = self._as_fitted(self._second_pass(adversarial.inputs))

        def trades_loss(logits: Tensor, batch: Batch) -> Tensor:
            divergence = kl_divergence(self._as_fitted(logits), adversarial_logits)
            return self.task_loss(logits, batch) + self.kl_weight * divergence.mean()

        return self.objective(self.model, clean, update=update, task_loss=trades_loss)
