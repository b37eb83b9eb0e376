"""The one training loop."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, TypedDict

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_robust._checks import number, one_of
from lightning_robust._distributed import broadcast_from_first_rank
from lightning_robust._lightning import (
    attached_trainer,
    averages_statistics_only,
    counting_step_afterwards,
    redraw_resumed_epoch,
)
from lightning_robust._passes import forked_rng, frozen_statistics
from lightning_robust._sharding import is_sharded, joined_over_ranks, whole
from lightning_robust._signatures import show_shared_arguments
from lightning_robust.batch import Batch
from lightning_robust.callbacks._attached import attach
from lightning_robust.checkpoint import RunRecord
from lightning_robust.checkpoint._arguments import pass_again_message
from lightning_robust.checkpoint._state import uncompiled_name
from lightning_robust.evaluation import Tally
from lightning_robust.losses._base import Criterion, LossFunction, per_sample_losses
from lightning_robust.methods._class_means import StartFromClassMeans, check_class_means
from lightning_robust.methods._loss_watch import NON_FINITE_REMEDY, LossWatch
from lightning_robust.methods._overrides import watch_overrides
from lightning_robust.methods._own_step import closure_of, run_own_optimizers, run_own_step
from lightning_robust.methods._prepared_state import prepare_for_state
from lightning_robust.methods._random_streams import seed_batch, seed_epoch
from lightning_robust.methods._sharded_perturbation import perturb_shards, restore_shards
from lightning_robust.methods._sharded_strategy import ShardedStrategy, support_sharding
from lightning_robust.methods._task_module import TaskModule
from lightning_robust.methods._task_support import check_pieces
from lightning_robust.methods._thawing import add_thawed, average_gradients
from lightning_robust.methods._trainer_support import (
    accumulation_scheduler,
    check_whole_weights,
    overrides_forward_alone,
    overrides_training_step,
    support_stock_callbacks,
    total_steps,
)
from lightning_robust.methods._wrap import refusal
from lightning_robust.models import Adapter
from lightning_robust.models._spec import NetworkSpec
from lightning_robust.penalties import Penalty, Step
from lightning_robust.schedules import ProgressSchedule
from lightning_robust.sharpness import PerturbedNetwork, perturb
from lightning_robust.tasks import Task


class OptionsBesideTask(TypedDict, total=False):
    """`MethodOptions` for a method that has another default task."""

    criterion: Criterion | nn.Module | LossFunction | None
    penalties: Sequence[Penalty]
    optimizer: Callable[[Iterable], AdamW] | Callable[[Iterable], Optimizer] | None
    scheduler: Callable[[Optimizer], LRScheduler] | None
    learning_rate: float | None
    scheduler_interval: Literal["epoch", "step"]
    scheduler_monitor: str
    num_classes: int | None
    pretrained: bool
    freeze_backbone: bool
    head: str | None
    model_options: dict[str, Any] | None
    adapter: Adapter | None
    checkpoint_weights: Literal["all", "trained"]
    cosine_head: bool | float


class MethodOptions(OptionsBesideTask, total=False):
    """The keywords of `RobustModule`, for editors to offer in every method's constructor."""

    task: str | Task


class RobustModule(TaskModule):
    """Base of every method. A subclass writes `training_loss`; this class takes the optimizer's steps.

    Optimization is manual, yet `gradient_clip_val`, `accumulate_grad_batches`, schedulers, mixed precision
    and DDP behave as they do under Lightning's automatic loop.

    Args:
        model: An nn.Module that returns logits, which is trained in place; or ``linear``, ``mlp``, ``cnn``,
            ``strided_cnn``, ``resnet32``, a timm name or ``hf:<id>``, built to fit the data.
            ``auto`` picks ``cnn`` or ``mlp``.
        task: What is predicted: ``multiclass``, ``binary``, ``multilabel``, ``regression``, ``segmentation``,
            ``causal_lm``, ``preference``, or an object from `lightning_robust.tasks`.
        criterion: Maps outputs and targets to one loss per sample. By default the task's, such as cross-entropy.
        penalties: Terms added to the loss.
        optimizer: Makes the optimizer from the trainable parameters. AdamW by default.
        scheduler: Makes a learning-rate scheduler from the optimizer.
        learning_rate: Replaces the optimizer's own rate. Lightning's learning-rate finder sets this.
        scheduler_interval: When the scheduler steps. Those in `lightning_robust.schedules` always step per step.
        scheduler_monitor: The logged key that ReduceLROnPlateau follows.
        num_classes: The number of outputs. Only needed where the data does not show it.
        pretrained: Start a timm or Hugging Face network from its published weights.
        freeze_backbone: Train the head alone, with the rest in eval mode.
        head: The name of the network's last layer, if it is not the last nn.Linear.
        model_options: Options of a named network, such as ``hidden`` or ``input_size``.
        adapter: Train `models.LoRA()` or `models.BiasOnly()` and the head, and freeze the rest.
        checkpoint_weights: ``trained`` leaves the base model's frozen weights out of checkpoints, and records which
            base that was.
        cosine_head: Put a cosine head in place of the linear one, and start each class's vector at the mean of its
            unit features, in one pass over the training data before the first fit. True, or the scale of the logits
            in place of 25. A method with a cosine head of its own keeps its own scale.
    """

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        task: str | Task = "multiclass",
        criterion: Criterion | nn.Module | LossFunction | None = None,
        penalties: Sequence[Penalty] = (),
        # With AdamW as the default value, jsonargparse would hand its weight decay on to any other optimizer.
        optimizer: Callable[[Iterable], AdamW] | Callable[[Iterable], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        learning_rate: float | None = None,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
        scheduler_monitor: str = "val/loss",
        num_classes: int | None = None,
        pretrained: bool = False,
        freeze_backbone: bool = False,
        head: str | None = None,
        model_options: dict[str, Any] | None = None,
        adapter: Adapter | None = None,
        checkpoint_weights: Literal["all", "trained"] = "all",
        cosine_head: bool | float = False,
    ) -> None:
        spec = NetworkSpec(
            model,
            pretrained=pretrained,
            options=model_options,
            freeze_backbone=freeze_backbone,
            head=head,
            adapter=adapter,
            checkpoint_weights=checkpoint_weights,
            cosine_head=cosine_head,
        )
        super().__init__(model, spec, task, num_classes)
        self.automatic_optimization = False
        if isinstance(criterion, type) or not (criterion is None or callable(criterion)):
            raise TypeError(f"`criterion` is {criterion!r:.80}. Pass an instance, such as BalancedSoftmaxLoss().")
        if not isinstance(penalties, Sequence | nn.ModuleList) or not all(
            isinstance(penalty, Penalty) for penalty in penalties
        ):
            raise TypeError("`penalties` must be a list of `lightning_robust.penalties.Penalty` objects.")
        for name, factory in (("optimizer", optimizer), ("scheduler", scheduler)):
            if factory is not None and not callable(factory):
                raise TypeError(
                    f"`{name}` is a {type(factory).__name__}, but must be a callable that makes one, such as "
                    "functools.partial(torch.optim.SGD, lr=0.1) for the optimizer."
                )
        self.criterion: LossFunction = self.task.criterion() if criterion is None else criterion
        self.penalties: Any = nn.ModuleList(penalties)
        check_pieces([criterion, *penalties], self.task)
        if spec.cosine_scale is not None:
            check_class_means(self)
            # Among the weights, so that whatever restores those also says that the head has been started.
            self.register_buffer("has_class_means", torch.tensor(False))
        self.register_load_state_dict_pre_hook(prepare_for_state)
        self.learning_rate = None if learning_rate is None else number("learning_rate", learning_rate, above=0)
        self.scheduler_interval = one_of("scheduler_interval", scheduler_interval, ("epoch", "step"))
        self.scheduler_monitor = scheduler_monitor
        self._make_optimizer, self._make_scheduler = optimizer or AdamW, scheduler
        self._total_steps = math.inf
        self._loss_watch = LossWatch()
        self._left_out: dict[str, nn.Parameter] = {}
        self._frozen_at_setup: list[nn.Parameter] = []
        self._unperturbed: dict[Tensor, Tensor] = {}
        self._optimizer_id: int | None = None
        self._stepped_at: int | None = None
        self._groups_seen: Tally | None = None
        self._has_run_seed = self._has_own_loss = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        show_shared_arguments(cls)
        watch_overrides(cls, training_step=run_own_step, configure_optimizers=run_own_optimizers)

    @classmethod
    def wrap(cls, *args: Any, **kwargs: Any) -> Any:
        """Apply the method inside your own LightningModule. `SAM` and `ERM` can; the others name a piece to use."""
        raise refusal(cls)

    # What a method writes or calls

    def training_loss(self, batch: Batch) -> Tensor:
        """The scalar whose gradient updates the weights. Take inner gradients with ``autograd.grad``."""
        raise NotImplementedError(f"{type(self).__name__} must define `training_loss(batch)`. Try ERM.")

    def task_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The loss before penalties: the mean of `sample_losses`, unless a method weighs samples otherwise."""
        return self.sample_losses(logits, batch.target).mean()

    def prepare(self) -> None:
        """Size the method's own state from `facts`. Runs before each fit, and before a checkpoint is restored."""

    def own_penalties(self) -> Sequence[Penalty]:
        """The method's own terms, each kept in an attribute. They are prepared and added before `penalties`."""
        return ()

    def sample_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        """The criterion's loss for each sample, ``(B,)``."""
        return per_sample_losses(self.criterion, logits, target)

    def objective(
        self,
        network: nn.Module | PerturbedNetwork,
        batch: Batch,
        *,
        update: bool = True,
        task_loss: Callable[[Tensor, Batch], Tensor] | None = None,
    ) -> Tensor:
        """One forward pass, the task loss and the penalties.

        Args:
            network: `model`, or `model` at perturbed weights.
            batch: The samples.
            update: False marks an extra pass, which leaves BatchNorm's statistics, the penalties' state and
                the random stream as they were. Exactly one pass per batch should update.
            task_loss: Replaces `self.task_loss` for this pass.
        """
        if isinstance(network, PerturbedNetwork):
            model = network.model
            return network.run(lambda: self.objective(model, batch, update=update, task_loss=task_loss))
        penalties = [*self.own_penalties(), *self.penalties]
        with ExitStack() as extra_pass:
            if not update:
                extra_pass.enter_context(frozen_statistics(network))
                extra_pass.enter_context(forked_rng(self.device))
            with ExitStack() as watching:
                watched = [watching.enter_context(penalty.watch(network)) for penalty in penalties]
                logits = self._checked(self.task.outputs(network, batch.inputs), batch.target)
            total = loss = (task_loss or self.task_loss)(logits, batch)
            seen = {"model": network, "logits": logits, "task_loss": loss, "task": self.task, **batch._asdict()}
            for penalty, recorded in zip(penalties, watched, strict=True):
                total = total + penalty.penalize(Step(**seen, progress=self.progress, update=update, watched=recorded))
        return total

    def scaled(self, loss: Tensor) -> Tensor:
        """`loss` times the fp16 loss scale, if there is one, so that an inner gradient does not underflow."""
        return loss if self._scaler is None else self._scaler.scale(loss)

    @property
    def progress(self) -> float:
        """The fraction of optimizer steps taken; 1 if training has no set end."""
        return 1.0 if math.isinf(self._total_steps) else min(1.0, self.global_step / max(1, self._total_steps))

    # Setting up

    def configure_callbacks(self) -> Sequence[Callback]:
        callbacks = super().configure_callbacks()
        if self.network_spec.cosine_scale is not None:
            attach(self.trainer, [StartFromClassMeans()], first=True)
        support_sharding(self.trainer, self)
        support_stock_callbacks(self.trainer, self.model)
        self._has_run_seed = False
        # Lightning rejects `gradient_clip_val` and `accumulate_grad_batches` for manual modules, in a check that
        # runs between this hook and `setup`. This loop honours both, so it is automatic for that check alone.
        self.automatic_optimization = True
        return callbacks

    def setup(self, stage: str) -> None:
        self.automatic_optimization = False
        check_whole_weights(self.trainer, type(self).__name__)
        if stage == "fit":
            if self.missing_objects:
                raise ValueError(pass_again_message(self.missing_objects))
            if overrides_training_step(self.model):
                name, method = type(self.model).__name__, type(self).__name__
                warnings.warn(
                    f"{method} uses {name} as a network: it trains `forward` on `criterion`, and calls neither its "
                    f"`training_step` nor its other hooks. To train on that step, use `SAM.wrap(module)`, or derive "
                    f"{name} from ERM or SAM in place of LightningModule. To silence this, pass the network inside it.",
                    stacklevel=1,
                )
            if overrides_forward_alone(self):
                warnings.warn(
                    f"The `forward` of {type(self).__name__} is used to score and to predict, but training calls "
                    "`self.model` directly. Put anything that training needs too, such as normalisation, into the "
                    "network, for instance by wrapping it in `adapt_model`.",
                    stacklevel=1,
                )
            # A callback may have had the module set up early.
            if not self._has_run_seed:
                self.record.run_seed = self.trainer.strategy.broadcast(int(torch.randint(2**62, ())))
            self._has_run_seed = True
            self._loss_watch = LossWatch()
        super().setup(stage)
        if stage == "fit":
            if callable(prepare_criterion := getattr(self.criterion, "prepare", None)):
                prepare_criterion(self.facts)
            for penalty in (*self.own_penalties(), *self.penalties):
                penalty.prepare(self.model, self.facts, head=self.head)
            self.prepare()
            self._frozen_at_setup = [weight for weight in self.parameters() if not weight.requires_grad]

    def configure_optimizers(self) -> Any:
        weights = {uncompiled_name(name): weight for name, weight in self.named_parameters()}
        # A resumed optimizer must hold the weights that the stored one did, whichever are frozen now.
        if getattr(attached_trainer(self), "ckpt_path", None) is None or self.record.left_out is None:
            self.record.left_out = [name for name, weight in weights.items() if not weight.requires_grad]
        self._left_out = {name: weights.pop(name) for name in self.record.left_out if name in weights}
        optimizer = self._new_optimizer(list(weights.values()))
        self._optimizer_id = id(optimizer)
        if self._make_scheduler is None:
            return optimizer
        scheduler = self._make_scheduler(optimizer)
        interval = "step" if isinstance(scheduler, ProgressSchedule) else self.scheduler_interval
        interval = "epoch" if isinstance(scheduler, ReduceLROnPlateau) else interval
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}

    def on_train_start(self) -> None:
        super().on_train_start()
        if accumulation_scheduler(self.trainer) is not None:
            self.automatic_optimization = False
        self._total_steps, self._stepped_at = total_steps(self.trainer), None
        self._groups_seen = None if "num_groups" in self.facts.known() else Tally()
        for schedule in self._schedules():
            if schedule.total_steps is None or math.isfinite(self._total_steps):
                self._size(schedule, self._total_steps)

    # The loop

    def on_train_epoch_start(self) -> None:
        seed_epoch(self._run_seed, self.current_epoch, self.global_rank)
        redraw_resumed_epoch(self.trainer)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._follow_last_step()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        seed_batch(self._run_seed, self.current_epoch, batch_idx, self.global_rank, self.device)
        return self._advance(batch_idx, partial(self._accumulate_gradients, batch))

    def _advance(self, batch_idx: int, accumulate: Callable[..., Tensor | None]) -> Tensor | None:
        """All that Lightning's automatic loop does around one batch's gradient."""
        trainer: Any = self.trainer
        epoch, optimizer = self.current_epoch, self._optimizer
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        takes_step = ends_epoch or (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        for schedule in self._schedules():
            if schedule.total_steps is None:  # A callback has just made it.
                self._size(schedule, self._total_steps - self.global_step)
        if batch_idx % trainer.accumulate_grad_batches == 0:
            for callback in trainer.callbacks:
                callback.on_before_zero_grad(trainer, self, optimizer.optimizer)
            self.on_before_zero_grad(optimizer.optimizer)
            self.optimizer_zero_grad(epoch, batch_idx, optimizer.optimizer)
        loss = accumulate(takes_step=takes_step)
        if takes_step:
            self._train_thawed(optimizer.optimizer)
            # A gradient scaler refuses a step whose batches were all skipped.
            if self._scaler is None or any(weight.grad is not None for weight in self.parameters()):
                # Autocast wraps the whole of a manual step, but an optimizer must not run under it.
                with torch.autocast(self.device.type, enabled=False):
                    closure = closure_of(loss, optimizer.optimizer)
                    step = partial(self.optimizer_step, epoch, batch_idx, optimizer, closure)
                    if type(self).optimizer_step is RobustModule.optimizer_step:
                        step()
                    else:
                        counting_step_afterwards(optimizer, step)
            self._step_schedulers("step", batch_idx)
            self._stepped_at = batch_idx
        if ends_epoch:
            self._step_schedulers("epoch", epoch)
        # Manual optimization switches off DDP's own broadcast of BatchNorm's statistics.
        broadcast_from_first_rank(self.model.buffers())
        return loss

    def _accumulate_gradients(self, batch: Any, *, takes_step: bool) -> Tensor | None:
        """Add this batch's share to ``.grad``; if `takes_step`, leave the gradient equal on all ranks."""
        unpacked = self.unpack_batch(batch)
        if self._groups_seen is not None and unpacked.group is not None:
            self._groups_seen.add({"group": unpacked.group})
        loss = self.training_loss(unpacked)
        self._backward(loss, takes_step=takes_step)
        if self._logs_now(takes_step):
            self.log("train/loss", loss.detach(), prog_bar=True, batch_size=1)
        return loss.detach()

    def _backward(self, loss: Tensor | None, *, takes_step: bool) -> None:
        if loss is None:
            return
        trainer: Any = self.trainer
        self._loss_watch.observe(loss.detach(), scaled=self._scaler is not None)
        if self._logs_now(takes_step) or self.device.type == "cpu":
            self._loss_watch.check(self.global_step)
        if is_distributed := isinstance(trainer.model, DistributedDataParallel):
            trainer.model.require_backward_grad_sync = takes_step
        with torch.autocast(self.device.type, enabled=False):
            self.manual_backward(loss / trainer.accumulate_grad_batches)
        restore_shards(self._unperturbed)
        if is_distributed and takes_step:
            average_gradients(self._frozen_at_setup)

    def _logs_now(self, takes_step: bool) -> bool:
        return takes_step and (self.global_step + 1) % max(1, self.trainer.log_every_n_steps) == 0  # type: ignore[attr-defined]

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if averages_statistics_only(self.trainer):
            optimizer.zero_grad()
        # Any earlier, fp16 gradients would still be scaled.
        self.configure_gradient_clipping(
            optimizer, self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm
        )

    def on_train_epoch_end(self) -> None:
        self._loss_watch.check(self.global_step)
        self._count_groups()
        self._groups_seen = None
        self._follow_last_step()
        if not self.automatic_optimization:
            self._step_schedulers("epoch", self.current_epoch, on_plateau=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not all(whole(weight).isfinite().all() for weight in self.model.parameters()):
            raise FloatingPointError(f"The weights are non-finite, so they were not saved. {NON_FINITE_REMEDY}")
        self._count_groups()
        super().on_save_checkpoint(checkpoint)

    def _count_groups(self) -> None:
        """From the first epoch, so that an audit misses a group even if it is the one with the highest number."""
        groups = None if self._groups_seen is None else self._groups_seen.columns().get("group")
        if groups is not None and len(groups):
            # The third element may be a sample index, even one that is drawn with replacement.
            count = int(groups.max()) + 1
            self.record.numbered_groups = count if count <= len(groups) / 4 else 0

    def restore(self, record: RunRecord) -> None:
        super().restore(record)
        self.prepare()

    @property
    def _run_seed(self) -> int:
        return self.record.run_seed

    @property
    def _optimizer(self) -> Any:
        if isinstance(optimizer := self.optimizers(), list):
            raise ValueError(
                f"{type(self).__name__} steps one optimizer, and `configure_optimizers` made {len(optimizer)}. "
                "Use one with several parameter groups."
            )
        return optimizer

    @property
    def _scaler(self) -> Any:
        return None if attached_trainer(self) is None else getattr(self.trainer.precision_plugin, "scaler", None)

    def _from_scalar_loss(self, loss: Tensor, repeat: Callable[[], Tensor]) -> Tensor | None:
        """What this method descends, given only a loss and a way to compute it again. None if it needs more."""
        return loss if type(self).training_loss is RobustModule.training_loss else None

    # What differs when the weights are sharded

    @property
    def _is_sharded(self) -> bool:
        return isinstance(getattr(attached_trainer(self), "strategy", None), ShardedStrategy) and is_sharded(self.model)

    def _perturbed(self, ascent: Tensor, rho: float, *, retain_graph: bool = False) -> nn.Module | PerturbedNetwork:
        """The network at SAM's weights, until this step's backward pass is over."""
        if not self._is_sharded:
            return perturb(self.model, self.scaled(ascent), rho, retain_graph=retain_graph)
        self._unperturbed = perturb_shards(self.model, ascent, rho)
        return self.model

    def _joined(self, values: Tensor) -> Tensor:
        """`values` of all the samples that share a perturbation: every rank's if sharded, else this rank's."""
        return joined_over_ranks(values) if self._is_sharded else values

    # The optimizer and its schedules

    def _new_optimizer(self, weights: Iterable) -> Optimizer:
        optimizer = self._make_optimizer(weights)
        if self.learning_rate is not None:
            for group in optimizer.param_groups:
                group["lr"] = self.learning_rate
        return optimizer

    def _train_thawed(self, optimizer: Optimizer) -> None:
        thawed = {weight for weight in self._left_out.values() if weight.requires_grad}
        if thawed and self._is_sharded:
            raise ValueError("A sharded weight cannot be unfrozen during a fit. Unfreeze it between two fits.")
        if thawed and id(optimizer) == self._optimizer_id:
            self._left_out = {name: weight for name, weight in self._left_out.items() if weight not in thawed}
            self.record.left_out, frozen = list(self._left_out), set(self._left_out.values())
            add_thawed(
                optimizer, [weight for weight in self.parameters() if weight not in frozen], thawed, self._new_optimizer
            )

    def _schedules(self) -> list[ProgressSchedule]:
        schedulers = (config.scheduler for config in self.trainer.lr_scheduler_configs)
        return [scheduler for scheduler in schedulers if isinstance(scheduler, ProgressSchedule)]

    def _size(self, schedule: ProgressSchedule, steps: float) -> None:
        if math.isinf(steps):
            raise ValueError(
                "The schedule needs the length of training. Set `max_steps`; `max_epochs` is enough only for a "
                "dataloader that has a length."
            )
        schedule.set_total_steps(max(1, int(steps)))

    def _step_schedulers(self, interval: str, index: int, *, on_plateau: bool = False) -> None:
        for config in self.trainer.lr_scheduler_configs:
            follows_metric = isinstance(config.scheduler, ReduceLROnPlateau)
            if (index + 1) % config.frequency or config.interval != interval or follows_metric != on_plateau:
                continue
            if not follows_metric:
                self.lr_scheduler_step(config.scheduler, None)
            elif interval == "step" or (index + 1) % (self.trainer.check_val_every_n_epoch or 1) == 0:
                self._step_on_plateau(config.scheduler)

    def _follow_last_step(self) -> None:
        """A ReduceLROnPlateau that steps per step waits for what the step, and any validation after it, logged."""
        if (batch_idx := self._stepped_at) is not None:
            self._stepped_at = None
            self._step_schedulers("step", batch_idx, on_plateau=True)

    def _step_on_plateau(self, scheduler: Any) -> None:
        logged = self.trainer.callback_metrics
        if self.scheduler_monitor not in logged:
            raise ValueError(
                f"ReduceLROnPlateau follows {self.scheduler_monitor!r}, which was not logged. Add validation data, "
                f"or set `scheduler_monitor` to one of: {', '.join(logged) or 'nothing is logged'}."
            )
        self.lr_scheduler_step(scheduler, logged[self.scheduler_monitor])


watch_overrides(RobustModule)
