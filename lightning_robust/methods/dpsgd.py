"""DP-SGD (Abadi et al., 2016) with bounded adaptive clipping (arXiv 2506.01396)."""

import logging
import warnings
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import nn

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust._files import write_json
from lightning_robust.methods._checkpoint import RECORD_KEY
from lightning_robust.methods._private_budget import allowance, refuse_minimum_beyond, steps_left
from lightning_robust.methods._private_data import PoissonFeed
from lightning_robust.methods.base import RobustModule
from lightning_robust.privacy import BoundedAdaptiveClipping, Clipping, replace_batch_norm
from lightning_robust.privacy._accounting import Phase, default_delta
from lightning_robust.privacy._batch_norm import batch_norm_layers
from lightning_robust.privacy._gradients import ClippedSum
from lightning_robust.privacy._ledger import Ledger, Mechanism
from lightning_robust.privacy._randomness import Randomness
from lightning_robust.privacy._statement import privacy_statement, set_aside_if_higher

_log = logging.getLogger("lightning.pytorch.lightning_robust")
STATEMENT_FILE = "privacy_statement.json"
_DRAWS, _NOISE = 0, 1


class DPSGD(RobustModule):
    """Differentially private training: Poisson batches, a clipped gradient per record, Gaussian noise.

    Give `target_epsilon` to have the noise calibrated to the length of training, `noise_multiplier` to set it
    yourself, or both to stop when the budget is spent. `epsilon` is what has been spent over all fits, and
    `privacy_statement()` says what it covers.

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
        insecure_seed: Makes draws and noise reproducible, for tests. This voids the guarantee.
    """

    _private = True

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
        insecure_seed: int | None = None,
        **kwargs: Any,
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
        if clipping is not None and not isinstance(clipping, Clipping):
            raise TypeError(f"`clipping` is a {type(clipping).__name__}. Pass a rule such as ConstantClipping(1.0).")
        self.target_epsilon = _optional(number, "target_epsilon", target_epsilon, above=0)
        self.noise_multiplier = _optional(number, "noise_multiplier", noise_multiplier, at_least=0)
        self.target_delta = _optional(number, "target_delta", target_delta, above=0, below=1)
        self.clipping = BoundedAdaptiveClipping() if clipping is None else clipping
        self.max_physical_batch_size = _optional(whole_number, "max_physical_batch_size", max_physical_batch_size)
        self.sample_rate = _optional(number, "sample_rate", sample_rate, above=0, at_most=1)
        self.batch_norm = one_of("batch_norm", batch_norm, ("auto", "replace", "freeze"))
        self.insecure_seed = _optional(whole_number, "insecure_seed", insecure_seed, at_least=0)
        if insecure_seed is not None:
            warnings.warn("`insecure_seed` makes draws and noise reproducible: the run is not private.", stacklevel=2)
        self._randomness = Randomness(None if insecure_seed is None else (self.insecure_seed,))
        self.ledger = Ledger()
        self._feed: Any = None
        self._sum: ClippedSum | None = None
        self._statement_path: Path | None = None

    @property
    def epsilon(self) -> float:
        """The ε spent so far, at `delta`."""
        return self.ledger.spent(self.delta).epsilon

    @property
    def delta(self) -> float:
        """`target_delta`, or the default for the largest dataset that was trained on."""
        return self._delta_for(0)

    def privacy_statement(self) -> dict[str, Any]:
        """ε, δ, how they were reached, the unit protected and what is not covered, as plain values."""
        return privacy_statement(self.ledger, self.delta, type(self.clipping).__name__)

    # One step

    def _apply_batch_transfer_handler(self, *args: Any, **kwargs: Any) -> Any:
        # Lightning has no public hook between the last transfer hook and the callbacks. Unsealed batches are refused.
        batch = super()._apply_batch_transfer_handler(*args, **kwargs)
        if self._feed is not None and self.trainer.training:
            self._feed.seal(batch)
        return batch

    def training_step(self, batch: Any, batch_idx: int) -> None:
        if self._feed is None or self._steps_allowed < 1:
            raise ValueError("DPSGD takes steps only inside `Trainer.fit`, and only while its budget lasts.")
        if self._sum is None or batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._sum = ClippedSum(self.model, self.clipping, self.criterion)
            self._feed.start_step()
        super().training_step(batch, batch_idx)

    def _accumulate_gradients(self, batch: Any, *, takes_step: bool) -> None:
        assert self._sum is not None
        if self.insecure_seed is None:
            # Under a known seed, one more record would visibly shift the dropout masks of the others.
            self._randomness.seed_torch(self.device)
        self._feed.refuse_edits(batch)
        records = self._feed.admit(self.unpack_batch(batch))
        norms = self._sum.add(records.inputs, records.target, at_a_time=self.max_physical_batch_size)
        if isinstance(self.clipping, BoundedAdaptiveClipping):
            self._sum.flat[-1] += self.clipping.count(norms)
        if takes_step:
            total, self._sum = self._sum, None
            self._release(total)

    @torch.no_grad()
    def _release(self, total: ClippedSum) -> None:
        """Turn the sum and the count into the step's gradient and the next bound. Nothing else leaves a step."""
        mechanism, clipping = self._mechanism, self.clipping
        gradient, count = total.flat[:-1], total.flat[-1:]
        randomness = self._randomness.at(_NOISE, self.ledger.steps)
        self.ledger.record(mechanism)
        self._steps_allowed -= 1
        # One rank adds all the noise, so that the sum has as much as on a single process.
        if self.global_rank == 0 and (noise := mechanism.noise_multiplier):
            if isinstance(clipping, BoundedAdaptiveClipping):
                noise, count_noise = clipping.split_noise(noise)
                randomness.at(0).add_noise(count, count_noise)
            randomness.at(1).add_noise(gradient, noise * clipping.sensitivity)
        if self.trainer.world_size > 1:
            dist.all_reduce(total.flat)
        # The expected size of the batch: the size that was drawn is secret.
        total.flat /= mechanism.sample_rate * mechanism.records
        for weight, grad in zip(total.parameters.values(), total.by_name().values(), strict=True):
            fits = weight.is_contiguous() and weight.dtype == grad.dtype
            weight.grad = grad if fits else torch.empty_like(weight).copy_(grad)
        if isinstance(clipping, BoundedAdaptiveClipping):
            clipping.update(count[0])
        if self._steps_allowed < 1:
            self._stop()

    # Around the steps

    def adapt_model(self, model: nn.Module) -> nn.Module:
        if layers := len(batch_norm_layers(model)):
            is_trained = self._model_options["pretrained"] or self.freeze_backbone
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
            self._feed = PoissonFeed(self.trainer, self._randomness.at(_DRAWS), self.sample_rate)
            self._steps_allowed: float = 0

    def on_fit_start(self) -> None:
        if self.trainer.ckpt_path is not None:
            # A restored DataModule may have rebuilt its data since `setup`.
            self._feed.take_over()

    def on_train_start(self) -> None:
        super().on_train_start()
        for layer in batch_norm_layers(self.model):
            layer.eval()
        empty, self._first_epoch = self._feed.check(self, self.unpack_batch), self.current_epoch
        plan = ClippedSum(self.model, self.clipping, self.criterion).plan(empty.inputs, empty.target)
        if plan.general and self.global_rank == 0:
            _log.info(f"{len(plan.general)} parameters, such as {min(plan.general)}, take the slower per-record route.")
        sampler, latest = self._feed.loader.sampler, next(reversed(self.ledger.entries), None)
        if (delta := self._delta_for(sampler.records)) * sampler.records > 1:
            warnings.warn(f"δ = {delta:g} is above 1/N, which allows whole records to leak.", stacklevel=2)
        steps = steps_left(self.trainer, same_epochs=latest is None or latest.sample_rate == sampler.sample_rate)
        budget = {"target": self.target_epsilon, "noise": self.noise_multiplier, "delta": delta}
        noise, allowed = self.trainer.strategy.broadcast(allowance(self.ledger, sampler.sample_rate, steps, **budget))
        refuse_minimum_beyond(self.trainer, allowed)
        self._mechanism = Mechanism(sampler.sample_rate, noise, sampler.records, self.insecure_seed is None)
        self._steps_allowed, self._budget_ends_fit, self._sum = allowed, allowed < steps, None
        folder = self.trainer.log_dir
        if self.global_rank == 0 and folder is not None and "://" not in folder and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._statement_path = Path(folder) / STATEMENT_FILE
            if (aside := set_aside_if_higher(self._statement_path, self.epsilon)) is not None:
                _log.warning(f"This folder holds a run that spent more ε. Its statement is now {aside}.")
        if allowed < 1:
            self._stop()

    def on_train_epoch_start(self) -> None:
        if self.current_epoch != self._first_epoch:
            # A hook may start to mix records in a later epoch.
            self._feed.check_coupling(self, self.unpack_batch)
        super().on_train_epoch_start()

    def on_train_epoch_end(self) -> None:
        self.log("privacy/epsilon", self.epsilon, prog_bar=True, sync_dist=True, reduce_fx="max")
        self.log("privacy/clip_bound", float(self.clipping.bound), sync_dist=True, reduce_fx="max")
        self._save_statement()
        super().on_train_epoch_end()

    def on_train_end(self) -> None:
        self._save_statement()

    def teardown(self, stage: str) -> None:
        self._feed = self._sum = self._statement_path = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # Weight averaging saves the state of its own copy of the module, whose ledger is stale.
        checkpoint["state_dict"].update(self.ledger.state_dict(prefix="ledger."))
        checkpoint[RECORD_KEY]["privacy_statement"] = self.privacy_statement()
        # If the run dies within this epoch, the file must not state less than a checkpoint beside it has spent.
        self._save_statement()

    def __getstate__(self) -> dict[str, Any]:
        # A copy must carry neither the training data nor a sum that has no noise yet.
        return {**super().__getstate__(), "_feed": None, "_sum": None, "_statement_path": None}

    def _planned_steps(self) -> Phase:
        """The most that the fit now running will still do."""
        steps: Any = min(self._steps_allowed, self._total_steps - self.global_step)
        return Phase(self._mechanism.sample_rate, self._mechanism.noise_multiplier, steps)

    def _delta_for(self, records: int) -> float:
        return self.target_delta or default_delta(max([records, *(entry.records for entry in self.ledger.entries)]))

    def _stop(self) -> None:
        self.trainer.should_stop = True
        if self._budget_ends_fit:
            warnings.warn(f"The privacy budget ε = {self.target_epsilon:g} is spent, so training stops.", stacklevel=2)

    def _save_statement(self) -> None:
        if self._statement_path is not None:
            write_json(self._statement_path, self.privacy_statement())


def _optional(check: Any, name: str, value: Any, **limits: float) -> Any:
    return None if value is None else check(name, value, **limits)
