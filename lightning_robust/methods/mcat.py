"""Manifold-constrained adversarial training (arXiv 2605.02183)."""

import warnings
from collections.abc import Mapping
from typing import Any, Unpack

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lightning_robust._checks import number, whole_number
from lightning_robust._lightning import attached_trainer
from lightning_robust._passes import evaluation_mode, forked_rng
from lightning_robust._precision import at_least_fp32
from lightning_robust.attacks._isolation import isolated
from lightning_robust.attacks._objectives import hard_labels
from lightning_robust.batch import Batch
from lightning_robust.callbacks._evaluation import EvaluationCallback
from lightning_robust.callbacks._records import Columns
from lightning_robust.methods._manifolds import ClassManifolds, FeatureMemory
from lightning_robust.methods._random_streams import seed_batch
from lightning_robust.methods.adversarial_training import AdversarialOptions, AdversarialTraining
from lightning_robust.metrics._geometry import off_manifold_drift
from lightning_robust.models import find_head, forward_with_features
from lightning_robust.models._head import recording_inputs
from lightning_robust.penalties._simplex import SimplexGeometryPenalty
from lightning_robust.tasks import Multiclass

# torch.multinomial draws all of a fit's batches at once.
_MOST_GENERATOR_STEPS = 100_000


class MCAT(AdversarialTraining):
    """Adversarial training whose examples stay near their class's features, with class vectors on a simplex.

    After a warm-up of ordinary adversarial training, class-conditional generators G_y are fitted to the clean
    features and frozen. From then on the attack (MS-PGD) ascends ℓ − λ·d, where d(u) = min_z ‖û − G_y(z)‖².
    Evaluation never uses that attack. `test` also logs ``off_manifold_drift``.

    Validation and test log ``class_angle_margin``, sin(θ/2) for the smallest angle θ between class vectors. It
    certifies one thing: if the head has no bias and class vectors of equal length, a unit feature that points exactly
    along its class's vector keeps that class under any move shorter than this, in ℓ2. It certifies no input and no ε.
    That would take a Lipschitz constant L of the unit features (then ε < margin/L), which is not known, and real
    features lie off their class's vector, where the margin can be zero. Use robust accuracy to judge a network.

    An epoch that records features takes one more forward pass per batch, and keeps the newest 32,768/K features per
    class and rank, and at least 8. A class without training samples gets a warning and ordinary PGD.

    Args:
        model: A network or the name of one.
        manifold_weight: λ. At 0 the attack is ordinary PGD; the generators are still fitted, to measure drift.
        geometry_weight: β of :class:`~lightning_robust.penalties.SimplexGeometryPenalty`.
        warmup_epochs: Epochs before MS-PGD starts. The last of them supplies the features.
        refit_every: Fit the generators again after this many epochs, since features move. Never by default.
        latent_size: The length of the code z.
        hidden_size: The width of the generator.
        generator_steps: Adam steps per fit of the generators.
        search_steps: Gradient steps on z for each distance.
    """

    supported_tasks = (Multiclass,)

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        manifold_weight: float = 0.1,
        geometry_weight: float = 3e-3,
        warmup_epochs: int = 2,
        refit_every: int | None = None,
        latent_size: int = 8,
        hidden_size: int = 64,
        generator_steps: int = 300,
        search_steps: int = 5,
        **kwargs: Unpack[AdversarialOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.manifold_weight = number("manifold_weight", manifold_weight, at_least=0)
        self.geometry_weight = number("geometry_weight", geometry_weight, at_least=0)
        self.warmup_epochs = whole_number("warmup_epochs", warmup_epochs)
        self.refit_every = None if refit_every is None else whole_number("refit_every", refit_every)
        self.generator_steps = whole_number("generator_steps", generator_steps, at_most=_MOST_GENERATOR_STEPS)
        self.search_steps = whole_number("search_steps", search_steps, at_least=0)
        self.manifolds = ClassManifolds(
            whole_number("latent_size", latent_size), whole_number("hidden_size", hidden_size)
        )
        self._memory = FeatureMemory()
        if self.geometry_weight > 0:
            self.penalties.append(SimplexGeometryPenalty(self.geometry_weight))

    def adversarial_examples(self, batch: Batch) -> Tensor:
        is_warming_up = (
            attached_trainer(self) is not None and self.trainer.training and self.current_epoch < self.warmup_epochs
        )
        if self.manifold_weight == 0 or is_warming_up or not self.manifolds.is_fitted:
            return super().adversarial_examples(batch)
        labels, codes = hard_labels(batch.target), None

        def supported_loss(logits: Tensor) -> Tensor:
            nonlocal codes
            distances, codes = self.manifolds.distance(features.pop(), labels, self.search_steps, codes)
            return self._attack_loss(logits, batch.target, exact=True) - self.manifold_weight * distances

        with recording_inputs(find_head(self.model, self.head)) as features:
            return self._ascend(batch, supported_loss)

    def manifold_distance(self, inputs: Tensor, target: Tensor) -> Tensor:
        """d of each sample ``(B,)``. NaN until the generators are fitted, and for a class they have not seen."""
        if not self.manifolds.is_fitted:
            return torch.full((len(inputs),), torch.nan, device=inputs.device)
        with isolated(self.model, inputs.device, full_precision=True), torch.no_grad():
            logits, features = forward_with_features(self.model, at_least_fp32(inputs), head=self.head)
            self._checked(logits, target)
            labels = hard_labels(target)
            distances, _ = self.manifolds.distance(features, labels, self.search_steps)
            return distances.masked_fill(~self.manifolds.is_known[labels], torch.nan)

    def evaluation_callbacks(self) -> list[Callback]:
        return [*super().evaluation_callbacks(), _DriftUnderAttack()]

    def prepare(self) -> None:
        super().prepare()
        find_head(self.model, self.head)

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer = self.trainer
        steps_per_epoch = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
        outlasts_warmup = self._total_steps > self.warmup_epochs * steps_per_epoch
        if self.manifold_weight > 0 and not outlasts_warmup and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            warnings.warn(
                f"Training may end within the {self.warmup_epochs} warm-up epochs, and then `manifold_weight` has "
                "no effect. Train for longer, or lower `warmup_epochs`.",
                stacklevel=1,
            )

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self._memory = FeatureMemory()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        # Reading features as the batches pass suits any dataloader. Fitting before the epoch's last step puts
        # the generators in every checkpoint from which the next epoch can resume.
        if not self._fits_this_epoch():
            return
        inputs, target, _ = self.unpack_batch(batch)
        with forked_rng(self.device):
            with torch.no_grad(), evaluation_mode(self.model), self.trainer.precision_plugin.forward_context():
                logits, features = forward_with_features(self.model, inputs, head=self.head)
            self._checked(logits, target)
            self._memory.add(features, hard_labels(target), logits.shape[1])
            if self.trainer.is_last_batch or batch_idx + 1 == self.trainer.num_training_batches:
                features, labels = self._memory.gather()
                self._memory = FeatureMemory()
                seed_batch(self._run_seed, self.current_epoch, -1, 0, self.device)
                self._fit_generators(features, labels, logits.shape[1])

    def _angle_figures(self, angle: Tensor) -> dict[str, Tensor]:
        return {**super()._angle_figures(angle), "class_angle_margin": (angle.deg2rad() / 2).sin()}

    def _fit_generators(self, features: Tensor, labels: Tensor, num_classes: int) -> None:
        # With no finite feature the loss is not finite either, and the loop says so.
        if len(labels) == 0:
            return
        self.manifolds.fit(features, labels, num_classes, self.generator_steps)
        if unseen := (~self.manifolds.is_known).nonzero()[:, 0].tolist():
            shown = ", ".join(map(str, unseen[:10])) + ", …" * (len(unseen) > 10)
            warnings.warn(
                f"This epoch had no training samples of class {shown}, so MCAT has no manifold for it and attacks "
                "it with ordinary PGD. Add samples, or remove the class.",
                stacklevel=1,
            )

    def _fits_this_epoch(self) -> bool:
        since_warmup = self.current_epoch + 1 - self.warmup_epochs
        is_due = since_warmup == 0 or (self.refit_every is not None and since_warmup % self.refit_every == 0)
        return since_warmup >= 0 and (is_due or not self.manifolds.is_fitted)


class _DriftUnderAttack(EvaluationCallback):
    """Needs an attack of its own: the one behind robust accuracy stops moving a sample once it is fooled."""

    def runs_in(self, trainer: Trainer, stage: str, dataloader_idx: int) -> bool:
        return stage == "test" and dataloader_idx == 0

    def measure(self, module: Any, batch: Batch, positions: Tensor, stage: str) -> Columns:
        clean = module.manifold_distance(batch.inputs, batch.target)
        if not module.manifolds.is_fitted:
            return {"clean": clean, "adversarial": clean}
        with isolated(module.model, module.device, full_precision=True):
            seed_batch(0, 0, 0, 0, module.device)
            adversarial = module.evaluation_attack()(module.model, at_least_fp32(batch.inputs), batch.target)
        return {"clean": clean, "adversarial": module.manifold_distance(adversarial, batch.target)}

    def summarise(self, module: LightningModule, columns: Columns, stage: str) -> Mapping[str, Tensor | float]:
        return {"off_manifold_drift": off_manifold_drift(columns["clean"], columns["adversarial"])}
