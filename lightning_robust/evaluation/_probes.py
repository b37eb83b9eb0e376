"""What is measured of each sample. Whatever is random is keyed by the sample, never by its batch or rank."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust.attacks import PGD, Attack
from lightning_robust.attacks._isolation import ordinary
from lightning_robust.attacks._objectives import two_logits
from lightning_robust.batch import Batch, map_inputs
from lightning_robust.corruptions._suite import Suite
from lightning_robust.evaluation._predictor import Predictor
from lightning_robust.metrics._drift import layer_energies
from lightning_robust.models._activations import first_tensor
from lightning_robust.nuisance import Covariance
from lightning_robust.nuisance._probes import Probes
from lightning_robust.tasks import Binary
from lightning_robust.tasks._base import Columns, Task
from lightning_robust.tasks._network import continuous_part, with_continuous_part


class Probe:
    """Turns a batch into a few values per sample. It keeps no state, so its results merge in any order."""

    #: Whether an audit's `precision` applies. Gradients and faint noise need float32.
    allows_autocast: ClassVar[bool] = False

    def measure(self, predictor: Predictor, batch: Batch, positions: Tensor) -> Columns:
        """Columns with one row per sample. `positions` identify the samples in their loader."""
        raise NotImplementedError

    def measure_each(self, predictors: Sequence[Predictor], batch: Batch, positions: Tensor) -> list[Columns]:
        """`measure` for several models, which see the very same inputs."""
        return [self.measure(predictor, batch, positions) for predictor in predictors]


def score_outputs(task: Task, outputs: Tensor, target: Tensor) -> Columns:
    """The task's scores, and ``is_nan`` for the samples whose outputs hold a NaN."""
    return {**task.scores(outputs, target), "is_nan": outputs.isnan().reshape(len(outputs), -1).any(1)}


@dataclass
class CleanProbe(Probe):
    """The `score` of the samples as they are."""

    allows_autocast: ClassVar[bool] = True
    score: Callable[[Task, Tensor, Tensor], Columns] = score_outputs

    def measure(self, predictor: Predictor, batch: Batch, positions: Tensor) -> Columns:
        return self.read(predictor.task, predictor(batch.inputs), batch.target)

    def read(self, task: Task, outputs: Tensor, target: Tensor) -> Columns:
        """As `measure`, from `outputs` that are already there."""
        task.check_targets(outputs, target)
        return self.score(task, outputs, target)


@dataclass
class CorruptionProbe(Probe):
    """The `score` when clean, then under each corruption at each level, along the second axis of every column."""

    allows_autocast: ClassVar[bool] = True
    suite: Suite
    score: Callable[[Task, Tensor, Tensor], Columns] = score_outputs

    def measure(self, predictor: Predictor, batch: Batch, positions: Tensor) -> Columns:
        return self.measure_each([predictor], batch, positions)[0]

    def measure_each(self, predictors: Sequence[Predictor], batch: Batch, positions: Tensor) -> list[Columns]:
        scores = [CleanProbe(self.score).measure_each(predictors, batch, positions)]
        for name in self.suite.corruptions:
            for level in self.suite.levels:
                images = self.suite.images(batch, positions, name, level)
                scores.append([self.score(predictor.task, predictor(images), batch.target) for predictor in predictors])
        return [
            {name: torch.stack([condition[name] for condition in own], 1) for name in own[0]}
            for own in zip(*scores, strict=True)
        ]


@dataclass
class AttackProbe(Probe):
    """Attacks in turn, each on the samples that withstood all before it.

    The columns are ``correct`` ``(B,)``, ``robust`` ``(B, attacks)``, and ``masked`` ``(B,)`` for the samples that
    count as fooled because they gave no usable gradient.
    """

    attacks: Sequence[Attack]
    seed: int = 0
    #: Whether the inputs are pixels, which resizing may have pushed just outside [0, 1].
    clamps: bool = False
    #: The names of the attacks behind the latest result.
    names: tuple[str, ...] = field(default=(), init=False)

    def measure(self, predictor: Predictor, batch: Batch, positions: Tensor) -> Columns:
        inputs, is_binary = continuous_part(batch.inputs), isinstance(predictor.task, Binary)
        if isinstance(batch.inputs, Mapping) and len(batch.inputs) > 1 and len(inputs) > 1:
            # An attack drops samples as it goes, and the other inputs could not follow.
            alone = (slice(row, row + 1) for row in range(len(inputs)))
            parts = [self.measure(predictor, batch.select(row), positions[row]) for row in alone]
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        if batch.target.ndim > 1 or is_binary:
            predictor.task.check_targets(predictor(batch.inputs), batch.target)
        network = _Attacked(predictor, batch.inputs, two_logits if is_binary else nn.Identity())
        inputs = inputs.clamp(0, 1) if self.clamps else inputs
        first = self.attacks[0].evaluate(network, inputs, batch.target, seed=self.seed)
        robust, masked, self.names = [first.robust], first.masked.clone(), first.attacks
        for attack in self.attacks[1:]:
            robust.append(holds := robust[-1].clone())
            if len(rows := holds.nonzero()[:, 0]):
                result = attack.evaluate(network, inputs[rows], batch.target[rows], seed=self.seed)
                holds[rows], masked[rows] = result.robust, result.masked
        return {"correct": first.correct, "robust": torch.stack(robust, 1), "masked": masked}


@dataclass
class WorstCaseProbe(Probe):
    """The task's scores at the worst input that `attack` finds, for tasks whose samples are not just right or wrong."""

    attack: PGD
    seed: int = 0
    #: Whether the inputs are pixels, which resizing may have pushed just outside [0, 1].
    clamps: bool = False
    score: Callable[[Task, Tensor, Tensor], Columns] = score_outputs

    def measure(self, predictor: Predictor, batch: Batch, positions: Tensor) -> Columns:
        task, inputs = predictor.task, continuous_part(batch.inputs)
        task.check_targets(predictor(batch.inputs), batch.target)
        with torch.inference_mode(False):
            target = ordinary(batch.target)
        outputs = self.attack.worst_case(
            _Attacked(predictor, batch.inputs, nn.Identity()),
            inputs.clamp(0, 1) if self.clamps else inputs,
            lambda outputs: task.attack_objective(outputs, target),
            seed=self.seed,
        )
        return self.score(task, outputs, target)


class _Attacked(nn.Module):
    """`predictor` as a function of the continuous part of `inputs`."""

    def __init__(self, predictor: Predictor, inputs: Any, finish: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        with torch.inference_mode(False):
            self.predictor, self.inputs, self.finish = predictor, map_inputs(ordinary, inputs), finish

    def forward(self, part: Tensor) -> Tensor:
        return self.finish(self.predictor(with_continuous_part(self.inputs, part)))


class DriftProbe(Probe):
    """How far features move under noise, as `layer_energies` ``(B, 2, layers)`` for each kind of noise.

    There is always ``isotropic`` noise. A `covariance` adds ``nuisance``, and ``inside`` and ``outside`` if it has a
    low-rank part. `DriftEvaluation` describes the arguments. With `scored`, the task's scores before and after the
    isotropic noise come too, along a second axis; without it the probe needs neither labels nor a task.
    """

    def __init__(
        self,
        covariance: Covariance | None = None,
        *,
        layers: Sequence[str] = (),
        features: Literal["trained", "head_input"] = "trained",
        broadcast: Literal["independent", "shared"] | None = None,
        noise_std: float = 0.01,
        seed: int = 0,
        scored: bool = False,
    ) -> None:
        if not isinstance(covariance, Covariance | None):
            raise TypeError(f"`covariance` is a {type(covariance).__name__}. Pass a `nuisance.Covariance`.")
        self.covariance, self.scored = covariance, scored
        self.layers = [layers] if isinstance(layers, str) else list(layers)
        self.features = one_of("features", features, ("trained", "head_input"))
        self.broadcast = None if broadcast is None else one_of("broadcast", broadcast, ("independent", "shared"))
        self.noise_std = number("noise_std", noise_std, above=0)
        self.seed = whole_number("seed", seed, at_least=0)
        self._basis = covariance.eigenpairs()[1].cpu() if covariance is not None and covariance.rank else None

    def measure(self, predictor: Predictor, batch: Batch, positions: Tensor) -> Columns:
        inputs, task, columns = batch.inputs, predictor.task, {}
        if not isinstance(inputs, Tensor) or not inputs.is_floating_point():
            kind = inputs.dtype if isinstance(inputs, Tensor) else f"a {type(inputs).__name__}"
            raise TypeError(f"Drift adds noise to the inputs, which are {kind}. Give it a tensor of floats.")
        # Half precision's rounding is as large as the noise.
        with torch.autocast(inputs.device.type, enabled=False):
            returned, clean = self._features(predictor, inputs.clone())
            for name, noise in self._noises(positions, inputs.shape[1:]).items():
                noisy, moved = self._features(predictor, inputs + noise.to(inputs).view(inputs.shape))
                columns[name] = layer_energies(clean, moved)
                if self.scored and name == "isotropic":
                    old, new = (score_outputs(task, task.read_outputs(own), batch.target) for own in (returned, noisy))
                    columns |= {key: torch.stack([old[key], new[key]], 1) for key in old}
        return columns

    def _features(self, predictor: Predictor, inputs: Tensor) -> tuple[object, list[Tensor]]:
        returned, features = predictor.with_features(inputs, self.layers)
        # Features that training cannot change say nothing about the training.
        if self.features == "trained" and not self.layers and (not features or predictor.trains_only_head):
            return returned, [first_tensor(returned)]
        return returned, features or [torch.full((len(inputs), 1), torch.nan)]

    def _noises(self, positions: Tensor, shape: torch.Size) -> dict[str, Tensor]:
        size = shape.numel()
        generators = [torch.Generator().manual_seed(self.seed * 1_000_003 + row) for row in positions.tolist()]
        noise = torch.stack([torch.randn(size, generator=generator) for generator in generators])
        noises = {"isotropic": self.noise_std * noise}
        if self.covariance is not None:
            nuisance = Probes(self.covariance, (1, *shape), self.broadcast)
            noises["nuisance"] = torch.cat([next(nuisance.draws(1, each)) for each in generators])
        if self._basis is not None and self._basis.shape[1] < len(self._basis):
            inside = noise.view(len(noise), -1, len(self._basis)) @ self._basis @ self._basis.T
            if self.broadcast == "shared":
                inside = inside.mean(1, keepdim=True).expand_as(inside)
            inside, norm = inside.flatten(1), self.noise_std * math.sqrt(size)
            noises.update(inside=norm * F.normalize(inside), outside=norm * F.normalize(noise - inside))
        return noises
