"""DP-SGD (Abadi et al., 2016) with bounded adaptive clipping (arXiv 2506.01396)."""

import logging
import math
import uuid
import warnings
from pathlib import Path
from typing import Any, Literal, Self, Unpack
from weakref import WeakSet

from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust._lightning import attached_trainer, observe_delivered_batches, through_transfer_hooks
from lightning_robust.batch import Batch
from lightning_robust.checkpoint import RECORD_KEY
from lightning_robust.methods._private_budget import (
    RunPlan,
    allowance,
    refuse_minimum_beyond,
    steps_left,
    steps_per_epoch,
)
from lightning_robust.methods._private_data import PoissonFeed, refuse_settings
from lightning_robust.methods._side_data import has_transfer_hooks
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.privacy import BoundedAdaptiveClipping, Clipping, PrivateStep, replace_batch_norm
from lightning_robust.privacy._batch_norm import batch_norm_layers
from lightning_robust.privacy._clipping import clipping_rule
from lightning_robust.privacy._ledger import Caveat, Ledger
from lightning_robust.privacy._randomness import run_randomness
from lightning_robust.privacy._statement import declare, privacy_statement, save_statement
from lightning_robust.tasks._names import NAMED

_log = logging.getLogger("lightning.pytorch.lightning_robust")
# The networks that have taken private steps. Their ε is with their module.
_TRAINED: WeakSet[nn.Module] = WeakSet()


class DPSGD(RobustModule):
    """Differentially private training: Poisson batches, a clipped gradient per record, Gaussian noise.

    Give `target_epsilon` to have the noise calibrated to the length of training, `noise_multiplier` to set it
    yourself, or both to stop when the budget is spent. `epsilon` is what has been spent over all fits, and
    `privacy_statement()` says what it covers.

    An epoch is ⌈1/q⌉ steps at the sampling rate q, and an empty draw is a step of noise. With adaptive clipping the
    noise multiplier is σ = (σ_grad⁻² + σ_count⁻²)^−½. Between two steps you may change the learning rate, replace the
    optimizer, and freeze or thaw parameters.

    Args:
        model: A network or the name of one.
        target_epsilon: The budget for this module's whole life, resumed and repeated fits included.
        noise_multiplier: σ of the whole mechanism. Adaptive clipping pays for its count out of this.
        target_delta: δ. By default min(1e-5, 10^−⌈log₁₀ N⌉) for N records.
        clipping: The clipping rule; `BoundedAdaptiveClipping()` by default.
        max_physical_batch_size: The most records in one pass; 1,024 on a CPU unless set. It limits memory and
            changes no result.
        sample_rate: q. By default batch size × ranks × accumulation / N.
        batch_norm: Replace BatchNorm with GroupNorm, or freeze its statistics. ``auto`` freezes them with
            `pretrained` or `freeze_backbone`.
        augmentations: How many views of each drawn record to read, each with its own augmentation. Their gradients
            are averaged before clipping, which costs time and no privacy.
        insecure_seed: Makes draws and noise reproducible, for tests. This voids the guarantee.
    """

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        target_epsilon: float | None = None,
        noise_multiplier: float | None = None,
        target_delta: float | None = None,
        clipping: BoundedAdaptiveClipping | Clipping | None = None,
        max_physical_batch_size: int | None = None,
        sample_rate: float | None = None,
        batch_norm: Literal["auto", "replace", "freeze"] = "auto",
        augmentations: int = 1,
        insecure_seed: int | None = None,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        if target_epsilon is None and noise_multiplier is None:
            raise ValueError("DPSGD needs a privacy budget. Set `target_epsilon`, `noise_multiplier` or both.")
        if len(self.penalties):
            raise ValueError(
                "A penalty is one number for a whole batch, so it couples records and cannot be clipped by record. "
                "Leave out `penalties`; the optimizer's weight decay is safe."
            )
        for name in ("training_loss", "objective", "task_loss", "sample_losses"):
            if getattr(type(self), name) is not getattr(RobustModule, name):
                raise TypeError(
                    f"{type(self).__name__} overrides `{name}`, which a private step never calls. Pass the loss of "
                    "each record as `criterion`."
                )
        self.target_epsilon = _optional(number, "target_epsilon", target_epsilon, above=0)
        self.noise_multiplier = _optional(number, "noise_multiplier", noise_multiplier, at_least=0)
        self.target_delta = _optional(number, "target_delta", target_delta, above=0, below=1)
        self.clipping = clipping_rule(clipping)
        self.max_physical_batch_size = _optional(whole_number, "max_physical_batch_size", max_physical_batch_size)
        self.sample_rate = _optional(number, "sample_rate", sample_rate, above=0, at_most=1)
        self.batch_norm = one_of("batch_norm", batch_norm, ("auto", "replace", "freeze"))
        self.augmentations = whole_number("augmentations", augmentations)
        self.insecure_seed, self._randomness = insecure_seed, run_randomness(insecure_seed)
        self.ledger = Ledger()
        for ledger in _outermost_ledgers(self.model):
            self.ledger.include(ledger)
        self._feed: Any = None
        self._step: Any = None
        self._steps_allowed: float = 0
        self._budget_ends_fit, self._first_epoch = False, 0
        self._planned_for: tuple | None = None
        self._run: str | None = None
        self._statement_folder: Path | None = None

    @property
    def epsilon(self) -> float:
        """The ε spent so far, at `delta`."""
        return self.ledger.spent(self.delta).epsilon

    @property
    def delta(self) -> float:
        """`target_delta`, or the default for the largest dataset that was trained on."""
        return self.target_delta or self.ledger.default_delta()

    def privacy_statement(self) -> dict[str, Any]:
        """ε, δ, how they were reached, the unit protected and what is not covered, as plain values."""
        return privacy_statement(self.ledger, self.delta, type(self.clipping).__name__, self._run, self.record.repairs)

    def plan(self, trainer: Trainer, loader: DataLoader) -> RunPlan:
        """The `sample_rate`, `noise_multiplier`, `steps` and `delta` of a fit on `loader`, without starting one.

        It refuses the settings, data and budgets that the fit would. Once the module has been through a Trainer,
        as in `validate`, it also has a network and data hooks, and checks those.
        """
        refuse_settings(trainer, self.model)
        feed = PoissonFeed(trainer, loader, self._randomness, self.sample_rate, self.augmentations)
        plan = self._plan(trainer, feed)[0]
        if attached_trainer(self) is not None:
            if callable(prepare := getattr(self.criterion, "prepare", None)):
                prepare(self.facts)
            self._checked_step(feed, noise_multiplier=0)
        return plan._replace(steps=0) if 0 in (trainer.max_epochs, trainer.max_steps) else plan

    # One step

    def _seal(self, batch: Any) -> None:
        if self._feed is not None and self.trainer.training:
            self._feed.seal(batch)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        if self._step is None or self._steps_allowed < 1:
            raise ValueError("DPSGD takes steps only inside `Trainer.fit`, and only while its budget lasts.")
        if self._privacy_settings != self._planned_for:
            raise ValueError(
                "`target_epsilon`, `noise_multiplier`, `target_delta` or `sample_rate` changed during the fit, whose "
                "steps were planned at its start. Change it between two fits: ε adds up."
            )
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._step.discard()
        super().training_step(batch, batch_idx)

    def _accumulate_gradients(self, batch: Any, *, takes_step: bool) -> None:
        step = self._step
        # A callback may have replaced any of these.
        step.model, step.clipping, step.criterion = self.model, self.clipping, self.criterion
        step.max_physical_batch_size = self.max_physical_batch_size
        step.add(batch)
        if takes_step:
            step.release()
            _TRAINED.add(self.model)
            self._steps_allowed -= 1
            if self._steps_allowed < 1:
                self._stop()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._refuse_own_step()
        super().on_before_optimizer_step(optimizer)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._refuse_own_step()
        super().on_train_batch_end(outputs, batch, batch_idx)

    def _refuse_own_step(self) -> None:
        if self._feed.has_unclaimed_draw:
            raise ValueError(
                f"{type(self).__name__} skipped a batch or trained on it outside the private step, so no ε would "
                "hold. Let `training_step` call `super().training_step(batch, batch_idx)` for every batch."
            )

    # Around the steps

    def adapt_model(self, model: nn.Module) -> nn.Module:
        if layers := len(batch_norm_layers(model)):
            is_trained = self.network_spec.pretrained or self.freeze_backbone or self.network_spec.adapter
            if self.batch_norm == "replace" or (self.batch_norm == "auto" and not is_trained):
                replace_batch_norm(model)
            frozen = [layer.eval() for layer in batch_norm_layers(model)]
            warnings.warn(
                f"BatchNorm couples records. DPSGD replaced {layers - len(frozen)} such layers with GroupNorm, in "
                f"place, and froze the statistics of {len(frozen)}. Use batch_norm='freeze' for pretrained weights.",
                stacklevel=2,
            )
        return model

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in batch_norm_layers(self.model):
            layer.eval()
        return self

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            refuse_settings(self.trainer, self)
            self._feed = PoissonFeed.install(self.trainer, self._randomness, self.sample_rate, self.augmentations)

    def on_fit_start(self) -> None:
        if self.trainer.ckpt_path is not None:
            # A restored DataModule may have rebuilt its data since `setup`.
            self._feed = PoissonFeed.install(self.trainer, self._randomness, self.sample_rate, self.augmentations)

    def on_train_start(self) -> None:
        super().on_train_start()
        plan, self._budget_ends_fit = self.trainer.strategy.broadcast(self._plan(self.trainer, self._feed))
        self._step = self._checked_step(self._feed, plan.noise_multiplier if plan.steps else 0)
        if self.model in _TRAINED and not self.ledger.steps:
            warnings.warn(
                "Another DPSGD has trained this network, and this one's ε starts from zero, as if those weights were "
                "public. To go on counting, use `DPSGD.from_module(trained, ...)`.",
                stacklevel=1,
            )
        self._first_epoch, self._planned_for = self.current_epoch, self._privacy_settings
        self._run = self.trainer.strategy.broadcast(uuid.uuid4().hex)
        if (data := self._source_datamodule()) and data.stores_training_values():
            declare(self.ledger, Caveat.FITTED_ENCODERS, "For a table, set `fit_on` to a public one with its columns.")
        self._steps_allowed = math.inf if self.target_epsilon is None else plan.steps
        folder = self.trainer.log_dir
        if self.global_rank == 0 and folder is not None and "://" not in folder and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._statement_folder = Path(folder)
        if self._steps_allowed < 1:
            self._stop()

    def on_train_epoch_start(self) -> None:
        if self.current_epoch != self._first_epoch:
            # A hook may start to mix records in a later epoch.
            self._feed.check_coupling(self._deliver, is_plain=self._delivers_plainly)
        super().on_train_epoch_start()

    def on_train_epoch_end(self) -> None:
        self.log("privacy/epsilon", self.epsilon, prog_bar=True, sync_dist=True, reduce_fx="max")
        self.log("privacy/clip_bound", float(self.clipping.bound), sync_dist=True, reduce_fx="max")
        self._save_statement()
        super().on_train_epoch_end()

    def on_train_end(self) -> None:
        self._save_statement()

    def teardown(self, stage: str) -> None:
        self._feed = self._step = self._statement_folder = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # Weight averaging saves the state of its own copy of the module, whose ledger is stale.
        checkpoint["state_dict"].update(self.ledger.state_dict(prefix="ledger."))
        checkpoint[RECORD_KEY]["privacy_statement"] = self.privacy_statement()
        # If the run dies within this epoch, the file must not state less than a checkpoint beside it has spent.
        self._save_statement()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        # Statements of format 1 name no run. No file may be written under another fit's name.
        self._run = checkpoint[RECORD_KEY].get("privacy_statement", {}).get("run")
        self._statement_folder = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy must carry neither the training data nor a sum that has no noise yet.
        return {**super().__getstate__(), "_feed": None, "_step": None, "_statement_folder": None}

    @property
    def _privacy_settings(self) -> tuple[float | None, ...]:
        return self.target_epsilon, self.noise_multiplier, self.target_delta, self.sample_rate

    def _plan(self, trainer: Trainer, feed: PoissonFeed) -> tuple[RunPlan, bool]:
        """The plan, and whether the budget ends the fit early."""
        rate, latest = feed.sampler.sample_rate, next(reversed(self.ledger.entries), None)
        delta = self.target_delta or self.ledger.default_delta(len(feed.dataset))
        per_epoch = steps_per_epoch(trainer, len(feed))
        steps = steps_left(trainer, per_epoch, same_epochs=latest is None or latest.sample_rate == rate)
        budget = {"target": self.target_epsilon, "noise": self.noise_multiplier, "delta": delta}
        noise, allowed = allowance(self.ledger, rate, steps, **budget)
        refuse_minimum_beyond(trainer, per_epoch, allowed)
        return RunPlan(rate, noise, min(steps, allowed), delta), allowed < steps

    def _checked_step(self, feed: PoissonFeed, noise_multiplier: float) -> PrivateStep:
        for layer in batch_norm_layers(self.model):
            layer.eval()
        feed.check(self.unpack_batch, self._deliver, is_plain=self._delivers_plainly)
        return PrivateStep(
            self.model,
            feed,
            noise_multiplier=noise_multiplier,
            target_delta=self.target_delta,
            clipping=self.clipping,
            task=self.task,
            criterion=self.criterion,
            unpack=self.unpack_batch,
            ledger=self.ledger,
        )

    def _deliver(self, batch: Any) -> Batch:
        return self.unpack_batch(through_transfer_hooks(self, batch))

    @property
    def _delivers_plainly(self) -> bool:
        """Whether no code of the user's sees a batch between the loader and the step."""
        unpacks_as_usual = getattr(self.unpack_batch, "__func__", None) is RobustModule.unpack_batch
        return unpacks_as_usual and type(self.task) in NAMED.values() and not has_transfer_hooks(self)

    def _stop(self) -> None:
        self.trainer.should_stop = True
        if self._budget_ends_fit:
            warnings.warn(f"The privacy budget ε = {self.target_epsilon:g} is spent, so training stops.", stacklevel=2)

    def _save_statement(self) -> None:
        if (folder := self._statement_folder) and (aside := save_statement(folder, self.privacy_statement())):
            _log.warning(f"Another fit left its privacy statement in this folder. That one is now {aside}.")


observe_delivered_batches(DPSGD, DPSGD._seal)


def _outermost_ledgers(network: nn.Module) -> list[Ledger]:
    """Those of private modules inside `network`. Each already counts the ones inside itself."""
    if isinstance(network, DPSGD):
        return [network.ledger]
    return [ledger for child in network.children() for ledger in _outermost_ledgers(child)]


def _optional(check: Any, name: str, value: Any, **limits: float) -> Any:
    return None if value is None else check(name, value, **limits)
