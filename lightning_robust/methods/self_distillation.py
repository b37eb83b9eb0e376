"""Long-Tailed Adversarial Training with Self-Distillation (Cho et al., 2025)."""

import copy
import warnings
from typing import Any, Unpack

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number
from lightning_robust._passes import evaluation_mode
from lightning_robust.batch import Batch
from lightning_robust.losses._balanced_softmax import BalancedSoftmaxLoss
from lightning_robust.methods._balanced_draws import BalancedDraws
from lightning_robust.methods._stages import training_length
from lightning_robust.methods.adversarial_training import AdversarialOptions, AdversarialTraining, kl_divergence
from lightning_robust.tasks import Multiclass


class SelfDistillation(AdversarialTraining):
    """Train a teacher adversarially on class-balanced draws, then a student on ℓ(x′) + α·KL(teacher(x)‖student(x′)).

    Both stages train `model`. Between them its weights move to `teacher`, and it starts again from its initial
    weights with a fresh optimizer state. A schedule from `lightning_robust.schedules` runs once in each stage.
    The criterion, Balanced Softmax by default, is the student's; the teacher's data is balanced already.

    Args:
        model: A network or the name of one.
        teacher_fraction: The first part of the optimizer steps, which is given to the teacher.
        distillation_weight: α.
    """

    supported_tasks = (Multiclass,)

    has_teacher: Tensor

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        teacher_fraction: float = 0.3,
        distillation_weight: float = 5.0,
        **kwargs: Unpack[AdversarialOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        if kwargs.get("criterion") is None:
            self.criterion = BalancedSoftmaxLoss()
        self.teacher_fraction = number("teacher_fraction", teacher_fraction, above=0, below=1)
        self.distillation_weight = number("distillation_weight", distillation_weight, at_least=0)
        self.teacher: nn.Module | None = None
        self.register_buffer("has_teacher", torch.tensor(False))
        # The buffer's value, where reading it does not wait for the device.
        self._is_distilling = False

    def training_loss(self, batch: Batch) -> Tensor:
        # The attack refuses inputs that are not one tensor.
        if not self._is_distilling and isinstance(batch.inputs, Tensor):
            drawn = move_data_to_device(self._draws.draw(len(batch.target)), self.device)
            batch = drawn._replace(inputs=drawn.inputs.to(batch.inputs.dtype))
        return super().training_loss(batch)

    def adversarial_loss(self, clean: Batch, adversarial: Batch, *, update: bool) -> Tensor:
        if not self._is_distilling or self.teacher is None:
            return self.objective(self.model, adversarial, update=update, task_loss=_cross_entropy)
        with torch.no_grad(), evaluation_mode(self.teacher):
            taught = self.teacher(clean.inputs)

        def student_loss(logits: Tensor, batch: Batch) -> Tensor:
            return self.task_loss(logits, batch) + self.distillation_weight * kl_divergence(taught, logits).mean()

        return self.objective(self.model, adversarial, update=update, task_loss=student_loss)

    def prepare(self) -> None:
        # Until the teacher is trained, its place holds the initial weights that the student will start from.
        if self.teacher is None or not self.has_teacher:
            self.teacher = copy.deepcopy(self.model).requires_grad_(False)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._draws = BalancedDraws(self, self.unpack_batch)

    def on_train_start(self) -> None:
        super().on_train_start()
        total = training_length(self.trainer)
        self._teacher_steps = max(1, round(self.teacher_fraction * total))
        self._is_distilling = bool(self.has_teacher)
        for schedule in self._schedules():
            stage_start = self.global_step - schedule.last_epoch
            schedule.set_total_steps(max(1, total - stage_start) if self._is_distilling else self._teacher_steps)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if not self._is_distilling and self.global_step >= self._teacher_steps:
            self._start_student()

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        # A stream seeded anew in each epoch is the same after a resume.
        self._draws.restart()

    def on_train_end(self) -> None:
        if not self._is_distilling:
            warnings.warn(
                f"Training ended after {self.global_step} steps, so `model` is still the teacher. Resume it, train "
                "without early stopping, or lower `teacher_fraction`.",
                stacklevel=1,
            )

    @torch.no_grad()
    def _start_student(self) -> None:
        assert self.teacher is not None
        initial = copy.deepcopy(self.teacher.state_dict())
        self.teacher.load_state_dict(self.model.state_dict())
        for name, layer in self.model.named_modules():
            # Only a cumulative average reads the count of batches; elsewhere it goes on counting the whole run.
            if getattr(layer, "momentum", None) and getattr(layer, "num_batches_tracked", None) is not None:
                initial[f"{name}.num_batches_tracked"] = layer.num_batches_tracked
        self.model.load_state_dict(initial)
        self.trainer.optimizers[0].state.clear()
        for schedule in self._schedules():
            schedule.last_epoch = 0
            schedule.set_total_steps(max(1, int(self._total_steps) - self.global_step))
        self.has_teacher.fill_(True)
        self._is_distilling = True
        self._draws.restart()


def _cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    return F.cross_entropy(logits, batch.target)
