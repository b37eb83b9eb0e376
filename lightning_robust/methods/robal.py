"""RoBal: Adversarial Robustness under Long-Tailed Distribution (Wu et al., 2021)."""

from typing import Any, Unpack

from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number
from lightning_robust.batch import Batch
from lightning_robust.losses._counts import ClassCounts
from lightning_robust.methods.adversarial_training import AdversarialOptions, AdversarialTraining, kl_divergence
from lightning_robust.models._cosine import use_cosine_head
from lightning_robust.models._head import find_heads
from lightning_robust.tasks import Multiclass


class RoBal(AdversarialTraining):
    """Adversarial training of a cosine head, with margins and biases that follow the class counts.

    With cosines c, the criterion sees s·(c′ − m_y·onehot) + τ_b·log π, where m_y = m₀ + (τ_m/s)·log(n_y/n_min);
    α·KL(softmax c ‖ softmax c′) is added. The network itself returns s·c − τ_p·log π.

    Args:
        model: A network or the name of one. Its linear head is replaced by a cosine head.
        scale: s.
        norm_offset: What is added to the length of each class vector before dividing by it.
        margin: m₀.
        margin_scale: τ_m.
        prior_scale: τ_b.
        prediction_prior_scale: τ_p.
        kl_weight: α.
    """

    supported_tasks = (Multiclass,)

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        scale: float = 10.0,
        norm_offset: float | str = 1 / 32,
        margin: float = 0.1,
        margin_scale: float = 0.3,
        prior_scale: float = 1.5,
        prediction_prior_scale: float = 0.0,
        kl_weight: float = 6.0,
        **kwargs: Unpack[AdversarialOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.scale = number("scale", scale, above=0)
        self.norm_offset = number("norm_offset", norm_offset, at_least=0)
        self.margin = number("margin", margin, at_least=0)
        self.margin_scale = number("margin_scale", margin_scale, at_least=0)
        self.prior_scale = number("prior_scale", prior_scale)
        self.prediction_prior_scale = number("prediction_prior_scale", prediction_prior_scale)
        self.kl_weight = number("kl_weight", kl_weight, at_least=0)
        self.counts = ClassCounts("RoBal", None)

    def adversarial_loss(self, clean: Batch, adversarial: Batch, *, update: bool) -> Tensor:
        shift = self._cosine_heads(self.model)[0].shift
        clean_cosines = (self._second_pass(clean.inputs) - shift) / self.scale

        def robal_loss(logits: Tensor, batch: Batch) -> Tensor:
            cosines, counts = (logits - shift) / self.scale, self.counts.like(logits)
            labels = F.one_hot(batch.target, len(counts)) if batch.target.ndim == 1 else batch.target
            margins = self.margin + self.margin_scale / self.scale * (counts / counts.min()).log()
            adjusted = self.scale * (cosines - margins * labels) + self.prior_scale * (counts / counts.sum()).log()
            return self.task_loss(adjusted, batch) + self.kl_weight * kl_divergence(clean_cosines, cosines).mean()

        return self.objective(self.model, adversarial, update=update, task_loss=robal_loss)

    def adapt_model(self, model: nn.Module) -> nn.Module:
        model = use_cosine_head(model, head=self.head, scale=self.scale, norm_offset=self.norm_offset)
        # The shift belongs to the network, so that attacks and exports see the predictions that are scored.
        for head in self._cosine_heads(model):
            head.register_buffer("shift", head.weight.new_zeros(head.out_features))
            head.register_forward_hook(_add_shift)
        return model

    def prepare(self) -> None:
        self.counts.fill(self.facts)
        for head in self._cosine_heads(self.model):
            counts = self.counts.like(head.shift)
            head.shift.copy_(-self.prediction_prior_scale * (counts / counts.sum()).log())

    def _cosine_heads(self, model: nn.Module) -> list[Any]:
        return find_heads(model, self.head)


def _add_shift(head: Any, _: Any, logits: Tensor) -> Tensor:
    return logits + head.shift
