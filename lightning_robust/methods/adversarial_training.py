"""Adversarial training (Madry et al., 2018), with adversarial weight perturbation (Wu et al., 2020)."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, Unpack, cast

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number, one_of
from lightning_robust._passes import forked_rng, frozen_statistics
from lightning_robust._precision import at_least_fp32
from lightning_robust.attacks import PGD
from lightning_robust.attacks._isolation import isolated
from lightning_robust.attacks._objectives import is_right, margin, soft_margin, two_logits
from lightning_robust.batch import Batch
from lightning_robust.callbacks._attack import AttackEvaluation
from lightning_robust.callbacks._evaluation import log_figures
from lightning_robust.config._arguments import describe
from lightning_robust.losses import BalancedSoftmaxLoss
from lightning_robust.methods._class_budgets import AdaptiveBudgets, FixedBudgets
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.metrics._geometry import smallest_class_angle
from lightning_robust.penalties._simplex import class_vectors
from lightning_robust.sharpness import PerturbedNetwork, weight_gradients
from lightning_robust.tasks import Binary, CausalLM, Multiclass, Task
from lightning_robust.tasks._names import as_task
from lightning_robust.tasks._network import TOKEN_METHODS, TaskNetwork, continuous_part, with_continuous_part

_EVALUATION_STEPS = 20


class AdversarialOptions(MethodOptions, total=False):
    """The keywords of `AdversarialTraining`, for editors to offer in its subclasses."""

    attack: PGD | None
    weight_perturbation: float
    class_budgets: Literal["adaptive"] | Sequence[float] | None
    least_budget: float


class AdversarialTraining(RobustModule):
    """Train on the examples that an attack finds for each batch. Base of the other adversarial methods.

    Validation and test log robust accuracy under an ordinary 20-step PGD at the same budget, and the smallest
    angle between class vectors. An `AttackEvaluation` on the Trainer replaces that attack. It serves every task
    whose inputs are continuous, and attacks the task's own loss.

    Args:
        model: A network or the name of one.
        attack: Finds the examples; 10 steps of PGD at 8/255 by default. `NFGSM` takes one step.
        weight_perturbation: AWP's γ, usually 0.01. Each weight tensor of rank 2 or more moves by γ·‖W‖ along
            its unit gradient, and the gradient taken there updates the weights. At 0 there is no such step.
        class_budgets: Train each class at its own multiple of the attack's `eps`; evaluation stays at `eps`. Give one
            number per class, or ``adaptive`` for CFA's rule (Wei et al., 2023): `least_budget` plus the class's
            accuracy on the last epoch's adversarial examples, and 1 at first. That costs one more forward pass.
        least_budget: λ₁, the adaptive multiple of a class that is always fooled.
    """

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        attack: PGD | None = None,
        weight_perturbation: float = 0.0,
        class_budgets: Literal["adaptive"] | Sequence[float] | None = None,
        least_budget: float = 0.5,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        if attack is not None and not isinstance(attack, PGD):
            raise TypeError(
                f"`attack` is a {type(attack).__name__}, but training needs a PGD, FGSM or NFGSM object. "
                "To evaluate with another attack, give it to `callbacks.AttackEvaluation`."
            )
        self.attack = PGD() if attack is None else attack
        self.weight_perturbation = number("weight_perturbation", weight_perturbation, at_least=0)
        if self.attack.loss == "margin" and not isinstance(self.task, Multiclass | Binary):
            raise ValueError("A margin needs one class per sample. Leave out the attack's `loss`.")
        self.class_budgets, self.least_budget = class_budgets, number("least_budget", least_budget, at_least=0)
        self.budgets: FixedBudgets | AdaptiveBudgets | None = None
        if isinstance(class_budgets, str):
            one_of("class_budgets", class_budgets, ("adaptive",))
            self.budgets = AdaptiveBudgets(self.least_budget)
        elif class_budgets is not None:
            self.budgets = FixedBudgets(describe(class_budgets))
        if self.budgets is not None and not isinstance(self.task, Multiclass | Binary):
            raise ValueError("`class_budgets` needs one class per sample. Leave it out.")

    @property
    def training_budgets(self) -> Tensor:
        """The ε at which each class is trained now, ``(K,)``."""
        multiples = torch.ones(self.facts.num_classes) if self.budgets is None else self.budgets.multiples
        return self.attack.eps * multiples

    @classmethod
    def serves(cls, task: str | Task) -> bool:
        return super().serves(task) and not isinstance(as_task(task), CausalLM)

    def setup(self, stage: str) -> None:
        if getattr(getattr(self.trainer, "datamodule", None), "modality", None) == "text":
            raise ValueError(f"{type(self).__name__} needs continuous inputs, and the data is text. {TOKEN_METHODS}")
        super().setup(stage)
        if stage == "fit" and self.budgets is not None:
            self.budgets.prepare(self.facts.num_classes)

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        if isinstance(self.budgets, AdaptiveBudgets):
            self.budgets.start_epoch()

    def training_loss(self, batch: Batch) -> Tensor:
        adversarial = batch._replace(inputs=self.adversarial_examples(batch))
        if isinstance(self.budgets, AdaptiveBudgets):
            self._count_withstood(self.budgets, adversarial)
        if self.weight_perturbation == 0:
            return self.adversarial_loss(batch, adversarial, update=True)
        perturbed = self._perturb_weights(self.adversarial_loss(batch, adversarial, update=False))
        return perturbed.run(lambda: self.adversarial_loss(batch, adversarial, update=True))

    def adversarial_examples(self, batch: Batch) -> Tensor:
        """The inputs to train on. Override this to change the attack."""
        network, part = TaskNetwork(self.model, self.task, batch.inputs), continuous_part(batch.inputs)
        found = self._ascend(
            batch._replace(inputs=part), lambda logits: self._attack_loss(logits, batch.target), network=network
        )
        return with_continuous_part(batch.inputs, found)

    def adversarial_loss(self, clean: Batch, adversarial: Batch, *, update: bool) -> Tensor:
        """The scalar to descend. Override this to change the loss; `update` is that of `objective`."""
        return self.objective(self.model, adversarial, update=update)

    def evaluation_callbacks(self) -> list[Callback]:
        # Further dataloaders hold other data, such as shifted images that may lie outside the attack's bounds.
        return [AttackEvaluation(self.evaluation_attack(), dataloaders=[0])]

    def evaluation_attack(self) -> PGD:
        """The attack that an `AttackEvaluation` without one of its own uses on this module."""
        return PGD(self.attack.eps, steps=_EVALUATION_STEPS, norm=self.attack.norm, bounds=self.attack.bounds)

    def _attack_loss(self, logits: Tensor, target: Tensor, *, exact: bool = False) -> Tensor:
        """What `attack` ascends. Unless `exact`, only the direction of each sample's gradient is that loss's."""
        if isinstance(self.task, Binary):
            logits = two_logits(logits)
        elif not isinstance(self.task, Multiclass):
            return self.task.losses(logits, target)
        if self.attack.loss == "margin":
            return margin(logits, target)
        return F.cross_entropy(logits, target, reduction="none") if exact else soft_margin(logits, target)

    def _ascend(
        self,
        batch: Batch,
        objective: Callable[[Tensor], Tensor],
        *,
        network: Callable[[Tensor], Tensor] | None = None,
        start_noise: float | None = None,
    ) -> Tensor:
        is_checked = False

        def checked_objective(logits: Tensor) -> Tensor:
            nonlocal is_checked
            if not is_checked:
                self._checked(logits, batch.target)
                is_checked = True
            return objective(logits)

        return self.attack.maximize(
            self.model if network is None else network,
            batch.inputs,
            checked_objective,
            start_noise=start_noise,
            # On an accelerator the check waits for the device, so it runs in the first epoch only.
            check_inputs=self.device.type == "cpu" or self.current_epoch == 0,
            budgets=self._sample_budgets(batch.target),
        )

    def _sample_budgets(self, target: Tensor) -> Tensor | None:
        if self.budgets is None or not len(multiples := self.budgets.multiples):
            return None
        # The task explains a label that is out of range, at the attack's first pass.
        return multiples[cast(Tensor, self.task.classes(target)).long().clamp(0, len(multiples) - 1)]

    def _count_withstood(self, budgets: AdaptiveBudgets, adversarial: Batch) -> None:
        with isolated(self.model, self.device, full_precision=False), torch.no_grad():
            logits = self.task.outputs(self.model, adversarial.inputs)
        labels = cast(Tensor, self.task.classes(adversarial.target)).long()
        budgets.count(labels, is_right(two_logits(logits) if isinstance(self.task, Binary) else logits, labels))

    def _second_pass(self, inputs: Tensor) -> Tensor:
        """Logits with a gradient, from a pass that BatchNorm's statistics do not see.

        Called before `objective`, it draws the same dropout masks.
        """
        with frozen_statistics(self.model), forked_rng(self.device):
            return at_least_fp32(self.task.outputs(self.model, inputs))

    def _as_fitted(self, logits: Tensor) -> Tensor:
        """The logits whose softmax the criterion fits, for the other terms of a loss.

        Under Balanced Softmax, a divergence between plain logits is cheapest when they all name the rarest class.
        """
        logits = at_least_fp32(logits)
        return self.criterion.with_prior(logits) if isinstance(self.criterion, BalancedSoftmaxLoss) else logits

    def _perturb_weights(self, loss: Tensor) -> PerturbedNetwork:
        weights = dict(self.model.named_parameters())
        offsets, is_finite = {}, torch.ones((), dtype=torch.bool, device=loss.device)
        for name, gradient in weight_gradients(self.model, self.scaled(loss)).items():
            if gradient.ndim >= 2:
                length, wanted = gradient.norm(), self.weight_perturbation * weights[name].detach().norm()
                offsets[name] = gradient * torch.where(length > 0, wanted / length, 0.0)
                is_finite &= length.isfinite()
        return PerturbedNetwork(self.model, offsets, finite=is_finite)

    def _log_scores(self) -> None:
        super()._log_scores()
        if not isinstance(self.task, Multiclass):
            return
        angle = torch.tensor(torch.nan)
        with suppress(ValueError):  # A network without a linear head has no class vectors.
            angle = smallest_class_angle(class_vectors(self.model, self.head))
        log_figures(self, self._angle_figures(angle))

    def _angle_figures(self, angle: Tensor) -> dict[str, Tensor]:
        return {"smallest_class_angle": angle}


def kl_divergence(reference_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(softmax(reference) ‖ softmax(logits)) per sample, in log space so that no probability underflows."""
    reference = at_least_fp32(reference_logits).log_softmax(1)
    return (reference.exp() * (reference - at_least_fp32(logits).log_softmax(1))).sum(1)
