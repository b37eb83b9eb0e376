"""One step of DP-SGD: draw, clip, add noise, count."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_robust._checks import number, whole_number
from lightning_robust._distributed import broadcast_from_first_rank, rank, world_size
from lightning_robust.batch import Batch, map_inputs
from lightning_robust.losses._base import LossFunction
from lightning_robust.models._text import encode_batch
from lightning_robust.privacy._clipping import BoundedAdaptiveClipping, Clipping, clipping_rule
from lightning_robust.privacy._gradients import ClippedSum
from lightning_robust.privacy._ledger import Ledger, Mechanism
from lightning_robust.privacy._padding import Padding
from lightning_robust.privacy._plan import Planner
from lightning_robust.privacy._randomness import NoiseDrawnAhead, Randomness, run_randomness
from lightning_robust.privacy._sampling import PoissonLoader, Unpack
from lightning_robust.privacy._statement import declare, privacy_statement
from lightning_robust.tasks import Task
from lightning_robust.tasks._names import NAMED, as_task

_log = logging.getLogger("lightning.pytorch.lightning_robust")


class PrivateStep:
    """DP-SGD for a loop of your own: it draws the batches, sets each ``.grad`` to a noisy gradient and counts ε.

    In a process group every rank gives the same data and its own bare network, which starts from rank 0's weights.

    Args:
        model: The network, already on its device.
        loader: Gives the records, and by its batch size the expected size of a draw on each rank.
        noise_multiplier: σ of the whole mechanism, for instance from :func:`calibrate_noise`.
        target_delta: δ. By default min(1e-5, 10^−⌈log₁₀ N⌉) for N records.
        clipping: The clipping rule; `BoundedAdaptiveClipping()` by default.
        task: What is predicted: a name, or a `lightning_robust.tasks.Task`.
        criterion: Maps outputs and targets to one loss per record. By default the task's, such as cross-entropy.
        augmentations: How many views of each drawn record to read, and to average before clipping.
        max_physical_batch_size: The most records in one pass. It limits memory and changes no result.
        sample_rate: q. By default batch size × ranks / N.
        unpack: Makes a :class:`Batch` of what the loader yields, if that is no tuple or dict with the usual keys.
        ledger: The `ledger` of an earlier step on this network, whose ε then keeps adding up.
        insecure_seed: Makes draws and noise reproducible, for tests. This voids the guarantee.

    >>> from torch.utils.data import TensorDataset
    >>> model, records = nn.Linear(4, 2), TensorDataset(torch.rand(64, 4), torch.arange(64) % 2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    >>> step = PrivateStep(model, DataLoader(records, 8), noise_multiplier=1.0)
    >>> for batch in step.batches():
    ...     step.add(batch)
    ...     step.release()
    ...     optimizer.step()
    >>> round(step.epsilon)
    3
    """

    def __init__(
        self,
        model: nn.Module,
        loader: DataLoader | PoissonLoader,
        *,
        noise_multiplier: float,
        target_delta: float | None = None,
        clipping: Clipping | None = None,
        task: str | Task = "multiclass",
        criterion: LossFunction | None = None,
        augmentations: int = 1,
        max_physical_batch_size: int | None = None,
        sample_rate: float | None = None,
        unpack: Unpack | None = None,
        ledger: Ledger | None = None,
        insecure_seed: int | None = None,
    ) -> None:
        self.model, self.clipping, self.criterion = model, clipping_rule(clipping), criterion
        self.noise_multiplier = number("noise_multiplier", noise_multiplier, at_least=0)
        self.target_delta = None if target_delta is None else number("target_delta", target_delta, above=0, below=1)
        size = max_physical_batch_size
        self.max_physical_batch_size = None if size is None else whole_number("max_physical_batch_size", size)
        self.ledger = Ledger() if ledger is None else ledger
        self._task, self._planner, self._padding = as_task(task), Planner(), Padding()
        self._unpack = unpack or self._unpack_as_usual
        self._sum: ClippedSum | None = None
        self._parts: set[int] = set()
        self._noise: NoiseDrawnAhead | None = None
        if not isinstance(loader, PoissonLoader):
            rate = None if sample_rate is None else number("sample_rate", sample_rate, above=0, at_most=1)
            shares = {"parts": 1, "rank": rank(), "ranks": world_size()}
            device, views = ClippedSum(model, self.clipping).device, whole_number("augmentations", augmentations)
            loader = PoissonLoader(
                loader, run_randomness(insecure_seed), sample_rate=rate, device=device, views=views, **shares
            )
            loader.check(self._unpack, self._unpack, is_plain=unpack is None and type(self._task) in NAMED.values())
            broadcast_from_first_rank([*model.parameters(), *model.buffers()])
        self._loader = loader
        total = self._new_sum()
        self.clipping.to(total.device)
        for example in loader.examples:
            self._padding.observe(example)
        #: The parameters whose gradients take a second pass, one record at a time: by name, with the reason.
        self.slow_parameters = total.plan(*_on(total.device, loader.examples[0])).reasons
        if self.slow_parameters and loader.sampler.rank == 0:
            name, reason = next(iter(self.slow_parameters.items()))
            _log.warning(
                f"{len(self.slow_parameters)} of {len(total.parameters)} trained parameters take the slower "
                f"per-record route, such as {name}: {reason}."
            )
        for caveat, most in loader.dataset.known_repeats().items():
            declare(self.ledger, caveat, f"Here k is up to {most}. Keep one record of each for ε to cover it.")
        if self.delta * len(loader.dataset) > 1:
            warnings.warn(f"δ = {self.delta:g} is above 1/N, which allows whole records to leak.", stacklevel=2)

    @property
    def epsilon(self) -> float:
        """The ε spent so far, at `delta`."""
        return self.ledger.spent(self.delta).epsilon

    @property
    def delta(self) -> float:
        """`target_delta`, or the default for the largest dataset that was trained on."""
        return self.target_delta or self.ledger.default_delta(len(self._loader.dataset))

    def privacy_statement(self) -> dict[str, Any]:
        """ε, δ, how they were reached, the unit protected and what is not covered, as plain values."""
        return privacy_statement(self.ledger, self.delta, type(self.clipping).__name__)

    def batches(self) -> Iterator[Any]:
        """One epoch of ⌈1/q⌉ Poisson draws, in the loader's format. A draw may have no rows."""
        self._loader.sampler.set_epoch(self.ledger.steps)
        for batch in self._loader:
            steps = self.ledger.steps
            yield batch
            if self.ledger.steps == steps:
                raise ValueError(
                    "A draw was skipped, which shows something about its records. Call `add` and `release` for "
                    "every batch, also for one without rows."
                )

    def add(self, batch: Any) -> None:
        """Clip and add up the gradients of the latest draw. Pass it as it came: this moves it to the device."""
        records = self._loader.claim(batch, self._unpack, self._parts)
        total = self._new_sum()
        if self._sum is None:
            self._sum = total
            # A CPU's cores are busy with the passes, and it has no upload to wait for.
            if total.device.type != "cpu" and self._loader.sampler.rank == 0:
                self._noise = NoiseDrawnAhead(self._noise_stream.at(1), total.size, total.dtype)
        elif not total.continues(self._sum):
            raise ValueError(
                "The trainable parameters or the clipping rule changed between the batches of one private step. "
                "Change them after an optimizer step, for instance at the start of an epoch."
            )
        total = self._sum
        if self._randomness.key is None:
            # Under a known seed, one more record would visibly shift the dropout masks of the others.
            self._randomness.seed_torch(total.device)
        norms = total.add(*_on(total.device, records), at_a_time=self.max_physical_batch_size)
        if isinstance(total.clipping, BoundedAdaptiveClipping):
            total.flat[-1] += total.clipping.count(norms)

    @torch.no_grad()
    def release(self) -> None:
        """Count the step, set ``.grad`` to the noisy mean and move an adaptive bound. Nothing else leaves a step."""
        if (total := self._sum) is None:
            raise ValueError("There is nothing to release. Call `add(batch)` first, also for a batch without rows.")
        randomness = self._noise_stream
        gradient_noise = self._noise or randomness.at(1)
        self.discard()
        sampler, clipping = self._loader.sampler, total.clipping
        noise = number("noise_multiplier", self.noise_multiplier, at_least=0)
        gradient, count = total.flat[:-1], total.flat[-1:]
        self.ledger.record(Mechanism(sampler.sample_rate, noise, sampler.records, randomness.key is None))
        # One rank adds all the noise, so that the sum has as much as on a single process.
        if sampler.rank == 0 and noise:
            if isinstance(clipping, BoundedAdaptiveClipping):
                noise, count_noise = clipping.split_noise(noise)
                randomness.at(0).add_noise(count, count_noise)
            gradient_noise.add_noise(gradient, noise * total.sensitivity)
        if sampler.ranks > 1:
            dist.all_reduce(total.flat)
        # The expected size of the batch: the size that was drawn is secret.
        total.flat /= sampler.sample_rate * sampler.records
        for weight, grad in zip(total.parameters.values(), total.by_name().values(), strict=True):
            fits = weight.is_contiguous() and weight.dtype == grad.dtype
            weight.grad = grad if fits else torch.empty_like(weight).copy_(grad)
        if isinstance(clipping, BoundedAdaptiveClipping):
            clipping.update(count[0])

    def discard(self) -> None:
        """Drop what was added since the last release."""
        self._sum, self._noise, self._parts = None, None, set()

    def state_dict(self) -> dict[str, Tensor]:
        """The ledger and the clip bound. Save this with the weights, or their ε is lost."""
        return self._state().state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore `state_dict()`. This never takes a step off the ledger."""
        self._state().load_state_dict(state)

    @property
    def _randomness(self) -> Randomness:
        return self._loader.randomness

    @property
    def _noise_stream(self) -> Randomness:
        return self._randomness.at(1, self.ledger.steps)

    def _unpack_as_usual(self, batch: Any) -> Batch:
        return self._task.unpack(encode_batch(self.model, batch))

    def _state(self) -> nn.Module:
        return nn.ModuleDict({"ledger": self.ledger, "clipping": self.clipping})

    def _new_sum(self) -> ClippedSum:
        views = self._loader.dataset.views
        return ClippedSum(
            self.model,
            self.clipping,
            self.criterion,
            self._planner,
            task=self._task,
            padding=self._padding,
            views=views,
        )


def _on(device: torch.device, batch: Batch) -> tuple[Any, Tensor]:
    return map_inputs(lambda values: values.to(device), batch.inputs), batch.target.to(device)
