"""ConCutMix: Enhanced Long-Tailed Recognition with Contrastive CutMix Augmentation (Pan et al., 2024)."""

from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number, whole_number
from lightning_robust._passes import frozen_statistics
from lightning_robust.batch import Batch
from lightning_robust.losses._balanced_softmax import BalancedSoftmaxLoss
from lightning_robust.losses._counts import ClassCounts
from lightning_robust.methods._balanced_draws import BalancedDraws
from lightning_robust.methods._contrastive import balanced_contrastive_loss, projector, random_view
from lightning_robust.methods._stages import training_length
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.models import find_head, forward_with_features
from lightning_robust.models._cosine import use_cosine_head
from lightning_robust.models._head import recording_inputs
from lightning_robust.tasks import Multiclass

_PROJECTOR_WIDTH = 512


class ConCutMix(RobustModule):
    """CutMix from a class-balanced draw, labelled by area and by what a contrastive embedding sees in the mix.

    The default criterion is Balanced Softmax with ``prior_scale=0.9``. Penalties see the labels by area.

    The views' crop and jitter are this library's choice. BatchNorm's statistics see the classified images only, the
    contrastive term is over each rank's own batch, and the projection networks are not part of `model`. A small network
    in a short run can do better with ``mix_probability=0``.

    Args:
        model: A network or the name of one.
        mix_probability: The share of batches that are mixed.
        semantic_weight: ω. The semantic label's share of a mixed label y is ω·log(Σ y_k n_k) / Σ log n_k.
        semantic_after: The fraction of training after which semantic labels apply.
        semantic_classes: The number of nearest prototypes over which a semantic label is spread.
        classification_weight: The weight of the criterion.
        contrastive_weight: The weight of the contrastive term, over two more views of each image.
        temperature: The temperature of that term.
        embedding_size: The length of the embeddings and prototypes.
        cosine_scale: The scale of the cosine head that replaces the linear one; None keeps the linear head.
        view: Makes one random view of a batch of images. By default it crops and jitters each image.
    """

    supported_tasks = (Multiclass,)

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        mix_probability: float = 0.5,
        semantic_weight: float | str = 20 / 255,
        semantic_after: float = 0.5,
        semantic_classes: int = 30,
        classification_weight: float = 2.0,
        contrastive_weight: float = 0.6,
        temperature: float = 0.1,
        embedding_size: int = 128,
        cosine_scale: float | None = 30.0,
        view: nn.Module | Callable[[Tensor], Tensor] | None = None,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        if kwargs.get("criterion") is None:
            self.criterion = BalancedSoftmaxLoss(prior_scale=0.9)
        self.mix_probability = number("mix_probability", mix_probability, at_least=0, at_most=1)
        self.semantic_weight = number("semantic_weight", semantic_weight, at_least=0)
        self.semantic_after = number("semantic_after", semantic_after, at_least=0, at_most=1)
        self.semantic_classes = whole_number("semantic_classes", semantic_classes)
        self.classification_weight = number("classification_weight", classification_weight, above=0)
        self.contrastive_weight = number("contrastive_weight", contrastive_weight, at_least=0)
        self.temperature = number("temperature", temperature, above=0)
        self.embedding_size = whole_number("embedding_size", embedding_size)
        self.cosine_scale = None if cosine_scale is None else number("cosine_scale", cosine_scale, above=0)
        self.view = random_view if view is None else view
        self.counts = ClassCounts("ConCutMix", None)
        self.projectors = nn.ModuleDict()

    def training_loss(self, batch: Batch) -> Tensor:
        if batch.target.ndim != 1:
            raise ValueError("ConCutMix mixes images itself, and needs one label each. Turn off MixUp and CutMix.")
        is_mixed = self.mix_probability > 0 and float(torch.rand(())) < self.mix_probability
        head: Any = find_head(self.model, self.head)

        def task_loss(logits: Tensor, shown: Batch) -> Tensor:
            shown_features = features[-1].flatten(1)
            with frozen_statistics(self.model):
                views = torch.cat([self.view(batch.inputs), self.view(batch.inputs)])
                _, view_features = forward_with_features(self.model, views, head=self.head)
            embeddings = self.projectors["features"](torch.cat([shown_features, view_features]))
            prototypes = self.projectors["classes"](head.weight)
            if is_mixed and self.progress >= self.semantic_after:
                shown = shown._replace(target=self._rectified(shown.target, embeddings[: len(logits)], prototypes))
            contrast = balanced_contrastive_loss(
                embeddings[len(logits) :], batch.target.repeat(2), prototypes, self.temperature
            )
            return self.classification_weight * self.task_loss(logits, shown) + self.contrastive_weight * contrast

        with recording_inputs(head) as features:
            return self.objective(self.model, self._mixed(batch) if is_mixed else batch, task_loss=task_loss)

    def adapt_model(self, model: nn.Module) -> nn.Module:
        return model if self.cosine_scale is None else use_cosine_head(model, head=self.head, scale=self.cosine_scale)

    def prepare(self) -> None:
        self.counts.fill(self.facts)
        head = find_head(self.model, self.head)
        if not isinstance(head, nn.Linear):
            raise ValueError(
                f"ConCutMix makes its prototypes from an nn.Linear, but the network's head is a "
                f"{type(head).__name__}. Name its last linear layer with `head=`."
            )
        for name in ("features", "classes"):
            if name not in self.projectors:
                self.projectors[name] = projector(head.in_features, _PROJECTOR_WIDTH, self.embedding_size)
        self.projectors.to(head.weight)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            if len(self.facts.input_shape) != 3:
                raise ValueError(
                    f"ConCutMix pastes boxes into images of shape (channels, height, width), but a sample has shape "
                    f"{self.facts.input_shape}. Use another method for this data."
                )
            self._draws = BalancedDraws(self, self.unpack_batch)

    def on_train_start(self) -> None:
        super().on_train_start()
        training_length(self.trainer)

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        # A stream seeded anew in each epoch is the same after a resume.
        self._draws.restart()

    def _mixed(self, batch: Batch) -> Batch:
        """`batch` with one box replaced from a class-balanced draw, and labels in proportion to the area."""
        drawn = self._draws.draw(len(batch.target))
        side, *centres = torch.rand(3).tolist()
        rows, columns = (
            slice(round(max(0, centre - side**0.5 / 2) * size), round(min(1, centre + side**0.5 / 2) * size))
            for centre, size in zip(centres, batch.inputs.shape[-2:], strict=True)
        )
        inputs, box = batch.inputs.clone(), drawn.inputs[..., rows, columns]
        inputs[..., rows, columns] = box.to(inputs)
        share = box.numel() / inputs.numel()
        own, pasted = (F.one_hot(part.target.to(inputs.device), self.facts.num_classes) for part in (batch, drawn))
        return Batch(inputs, (1 - share) * own + share * pasted, batch.group)

    @torch.no_grad()
    def _rectified(self, by_area: Tensor, embeddings: Tensor, prototypes: Tensor) -> Tensor:
        """The labels by area, moved towards the inverse distances to the nearest prototypes."""
        closeness = 1 / torch.cdist(embeddings.float(), prototypes.float()).clamp_min(1e-12)
        nearest = closeness.topk(min(self.semantic_classes, len(prototypes)))
        semantic = torch.zeros_like(closeness).scatter(1, nearest.indices, F.normalize(nearest.values, p=1))
        counts = self.counts.like(by_area)
        confidence = (by_area * counts).sum(1, keepdim=True).log() / counts.log().sum().clamp_min(1e-6)
        share = (self.semantic_weight * confidence).clamp(0, 1)
        return (1 - share) * by_area + share * semantic
