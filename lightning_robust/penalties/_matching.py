"""The matching penalty λ·E Tr(JᵀJ Σ)."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust._passes import frozen_statistics
from lightning_robust._precision import at_least_fp32
from lightning_robust.batch import call_network
from lightning_robust.facts import DataFacts
from lightning_robust.models._activations import changing_output, first_tensor, recording_outputs
from lightning_robust.models._head import find_layer, recording_inputs
from lightning_robust.models._recomputation import outside_checkpoints
from lightning_robust.nuisance import Covariance, IsotropicCovariance
from lightning_robust.nuisance._probes import Probes
from lightning_robust.nuisance._spectrum import warn_unless_good
from lightning_robust.penalties._base import Penalty, Step
from lightning_robust.penalties._features import capped, feature_reader, real_positions, without_padding
from lightning_robust.penalties._replay import Replay, uses_batch_statistics


@dataclass
class _Activations:
    """What the hooks saw during one forward pass."""

    layers: dict[str, Tensor]
    head_inputs: list[Tensor] = field(default_factory=list)
    # For each call of the layer `inject_at`, how often the head had run by then.
    earlier_head_calls: list[int] = field(default_factory=list)


class MatchingPenalty(Penalty):
    """Penalises how far features move under the nuisance: λ·E‖φ(x + h·δ) − φ(x)‖²/h², with δ ~ N(0, Σ).

    Alone, ``penalty(encoder, inputs)`` takes the encoder's output for φ. In a method's `penalties`, φ is the head's
    input, or the logits if nothing before the head is trained. Both passes share dropout masks and BatchNorm's
    batch statistics, and the second leaves the running statistics alone. Positions that an ``attention_mask`` marks
    as padding get no δ, and are left out of φ.

    Args:
        covariance: Σ; isotropic by default.
        weight: λ.
        cap: The most the penalty may be, as a share of the task loss. None for no cap.
        warmup: The share of training that passes without the penalty.
        ramp: The share of training, after that, over which the penalty rises to its full strength.
        probes: Draws of δ per sample, one pass each. ``all`` sums over a basis of Σ, which leaves no sampling noise.
        step: h.
        exact: Take the derivative J·δ in place of the finite difference.
        layers: Names of layers whose outputs to take for φ. The penalty is the mean over them.
        normalize: Scale φ to unit length first, so that shrinking the features does not help.
        inject_at: The name of a layer to whose output δ is added, in place of the inputs.
        broadcast: For a Σ that describes one position of a sequence: whether each position gets its own δ
            (``independent``), or a sample's positions all get the same (``shared``).

    >>> from lightning_robust.nuisance import DiagonalCovariance
    >>> penalty = MatchingPenalty(DiagonalCovariance([1.0, 4.0]), weight=0.5, probes="all")
    >>> penalty(lambda inputs: 3 * inputs, torch.zeros(5, 2))
    tensor(22.5000)
    """

    def __init__(
        self,
        covariance: Covariance | None = None,
        weight: float = 0.3,
        *,
        cap: float | None = 0.3,
        warmup: float = 0.1,
        ramp: float = 0.2,
        probes: int | Literal["all"] = 1,
        step: float = 1.0,
        exact: bool = False,
        layers: Sequence[str] = (),
        normalize: bool = False,
        inject_at: str | None = None,
        broadcast: Literal["independent", "shared"] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(covariance, Covariance | None):
            raise TypeError(
                f"`covariance` is a {type(covariance).__name__}. Pass a `nuisance.Covariance`, such as "
                "LowRankCovariance(factor), LowRankCovariance.from_matrix(matrix) or an estimator's result."
            )
        self.covariance: Covariance = IsotropicCovariance() if covariance is None else covariance
        warn_unless_good(self.covariance)
        self.weight = number("weight", weight, at_least=0)
        self.cap = None if cap is None else number("cap", cap, above=0)
        self.warmup = number("warmup", warmup, at_least=0, below=1)
        self.ramp = number("ramp", ramp, at_least=0, at_most=1)
        self.probes = probes if probes == "all" else whole_number("probes", probes)
        self.step = number("step", step, above=0)
        self.exact, self.normalize, self.inject_at = exact, normalize, inject_at
        self.layers = [layers] if isinstance(layers, str) else list(layers)
        self.broadcast = None if broadcast is None else one_of("broadcast", broadcast, ("independent", "shared"))
        self._head: str | None = None
        self._has_differentiated = False

    def forward(
        self,
        encoder: Callable[..., Any],
        inputs: Tensor | Mapping[str, Any],
        *,
        task_loss: Tensor | None = None,
        progress: float | None = None,
    ) -> Tensor:
        """The weighted penalty, from passes of its own that leave BatchNorm's running statistics alone.

        Args:
            encoder: Maps a batch to its features. To use BatchNorm or name layers, an nn.Module or its method.
            inputs: A batch, or a dict of keyword arguments. Without `inject_at`, δ is added to its one float tensor.
            task_loss: Turns the cap on.
            progress: The fraction of training done. Turns the warm-up on.
        """
        model = encoder if isinstance(encoder, nn.Module) else _Function(encoder)
        with frozen_statistics(model), self._watching(model, _device_of(model, inputs), head=None) as watched:
            output = call_network(model, inputs)
        return self._weighted(
            model, partial(call_network, model), inputs, output, watched, task_loss, progress, head=None
        )

    def prepare(self, model: nn.Module, facts: DataFacts, *, head: str | None = None) -> None:
        self._head = head
        for name in self._named_layers():
            find_layer(model, name)
        if self.inject_at is None and self.covariance.dimension is not None:
            try:
                shape = facts.input_shape
            except ValueError:
                # A mapping of inputs has no one shape. The first step checks it.
                return
            if shape:
                Probes(self.covariance, (1, *shape), self.broadcast)

    def watch(self, model: nn.Module) -> Any:
        return self._watching(model, _device_of(model, None), head=self._head_of(model))

    def penalize(self, step: Step) -> Tensor:
        head = self._head_of(step.model)
        return self._weighted(
            step.model, step.outputs, step.inputs, step.logits, step.watched, step.task_loss, step.progress, head
        )

    def _weighted(
        self,
        model: nn.Module,
        run: Callable[[Any], Any],
        inputs: Any,
        output: Any,
        watched: tuple[Replay, _Activations],
        task_loss: Tensor | None,
        progress: float | None,
        head: nn.Module | None,
    ) -> Tensor:
        replay, seen = watched
        # Checked during the warm-up too, so that a mistake shows in the first step.
        site = self._injection_site(model, inputs, seen)
        probes = Probes(self.covariance, site.shape, self.broadcast)
        strength = self._strength(progress)
        if self.weight == 0:
            return torch.zeros((), device=site.device)
        if not (seen.head_inputs and seen.head_inputs[-1].requires_grad):
            head = None
        if self.layers and torch.is_grad_enabled() and not any(seen.layers[n].requires_grad for n in self.layers):
            warnings.warn(f"Nothing up to {self.layers} is trained, so matching there has no effect.", stacklevel=2)
        moved_by = partial(self._features_with, model, run, inputs, head)
        if strength == 0:
            if self.probes == "all":
                probes.check_basis()
            if self.exact and not self._has_differentiated:
                with replay.replaying():
                    self._changes(moved_by, torch.zeros_like(site), self._features(seen, inputs, output, head))
            return torch.zeros((), device=site.device)
        clean, is_real = self._features(seen, inputs, output, head), real_positions(site, inputs)
        drift = torch.zeros((), device=site.device)
        for probe in probes.basis() if self.probes == "all" else probes.draws(int(self.probes)):
            with replay.replaying():
                changes = self._changes(
                    moved_by, probe.to(site) if is_real is None else probe.to(site) * is_real, clean
                )
            drift = drift + sum(change.square().sum() for change in changes) / (len(changes) * len(site))
        return strength * capped(self.weight * drift, self.cap, task_loss)

    def _changes(self, moved_by: Callable[..., list[Tensor]], probe: Tensor, clean: list[Tensor]) -> list[Tensor]:
        """J·δ for each feature map, exactly or by a finite difference."""
        if not self.exact:
            moved = moved_by(lambda values: values + self.step * probe)
            return [(after - before) / self.step for after, before in zip(moved, clean, strict=True)]
        try:
            with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
                moved = moved_by(lambda values: forward_ad.make_dual(values.contiguous(), probe))
                tangents = [forward_ad.unpack_dual(features).tangent for features in moved]
        except NotImplementedError as error:
            raise ValueError(f"A layer has no forward-mode derivative, so set `exact=False`. {error}") from error
        self._has_differentiated = True
        return [torch.zeros_like(like) if t is None else t for t, like in zip(tangents, clean, strict=True)]

    def _features_with(
        self,
        model: nn.Module,
        run: Callable[[Any], Any],
        inputs: Any,
        head: nn.Module | None,
        change: Callable[[Tensor], Tensor],
    ) -> list[Tensor]:
        with self._recording(model, self.layers, head) as seen:
            if self.inject_at is None:
                output = run(with_nuisance(model, inputs, change))
            else:
                with changing_output(model, self.inject_at, change):
                    output = run(inputs)
        return self._features(seen, inputs, output, head)

    def _features(self, seen: _Activations, inputs: Any, output: Any, head: nn.Module | None) -> list[Tensor]:
        found = [seen.layers[name] for name in self.layers]
        found = found or [first_tensor(output) if head is None else seen.head_inputs[-1]]
        found = [without_padding(part, inputs) for part in found]
        rows = [at_least_fp32(part).reshape(len(part), -1) for part in found]
        return [F.normalize(part) for part in rows] if self.normalize else rows

    def _injection_site(self, model: nn.Module, inputs: Any, seen: _Activations) -> Tensor:
        site = continuous_inputs(model, inputs) if self.inject_at is None else seen.layers[self.inject_at]
        if not site.is_floating_point():
            raise TypeError("Nuisance can only be added to a float tensor. Set `inject_at` to the embedding layer.")
        order = list(seen.layers)
        if self.inject_at is not None and order[0] != self.inject_at:
            raise ValueError(
                f"The layer {order[0]!r} runs before the nuisance enters at {self.inject_at!r}, so it would never "
                "move. Name later `layers`."
            )
        if self.inject_at is not None and self.layers == [self.inject_at] and not self.normalize:
            raise ValueError(f"At {self.inject_at!r} the features move by the nuisance itself. Name later `layers`.")
        if seen.head_inputs and seen.earlier_head_calls[:1] == [len(seen.head_inputs)]:
            raise ValueError(
                f"The nuisance enters at {self.inject_at!r}, after the head has read the features, so they would "
                "never move. Set `inject_at` to an earlier layer."
            )
        return site

    def _strength(self, progress: float | None) -> float:
        if progress is None or progress >= self.warmup + self.ramp:
            return 1.0
        return max(0.0, progress - self.warmup) / (self.ramp or math.inf)

    @contextmanager
    def _watching(self, model: nn.Module, device: torch.device, head: nn.Module | None) -> Iterator[Any]:
        replay = Replay(model, device)
        followed = [find_layer(model, name) for name in self.layers] + ([] if head is None else [head])
        with ExitStack() as hooks:
            hooks.enter_context(replay.recording())
            seen = hooks.enter_context(self._recording(model, self._named_layers(), head))
            hooks.enter_context(outside_checkpoints(followed, "the features", reentrant_only=True))
            if self.exact:
                hooks.enter_context(outside_checkpoints(model.modules(), "a layer that `exact=True` differentiates"))
            if self.inject_at is not None:
                site = find_layer(model, self.inject_at)
                hooks.enter_context(outside_checkpoints([site], repr(self.inject_at)))
                hooks.enter_context(
                    site.register_forward_hook(lambda *_: seen.earlier_head_calls.append(len(seen.head_inputs)))
                )
            yield replay, seen

    @contextmanager
    def _recording(self, model: nn.Module, names: Sequence[str], head: nn.Module | None) -> Iterator[_Activations]:
        with ExitStack() as hooks:
            seen = _Activations(hooks.enter_context(recording_outputs(model, names)))
            if head is not None:
                seen.head_inputs = hooks.enter_context(recording_inputs(head))
            yield seen

    def _named_layers(self) -> list[str]:
        return list(dict.fromkeys([*([] if self.inject_at is None else [self.inject_at]), *self.layers]))

    def _head_of(self, model: nn.Module) -> nn.Module | None:
        return None if self.layers else feature_reader(model, self._head)


class _Function(nn.Module):
    """A callable as a module. A module's method, such as `forward_features`, brings that module's layers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function
        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            self._modules.update(owner._modules)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        known, thread = set(self.modules()), threading.get_ident()

        def refuse_hidden_statistics(layer: nn.Module, _: Any) -> None:
            if uses_batch_statistics(layer) and layer not in known and threading.get_ident() == thread:
                raise ValueError(
                    "The encoder is a function that calls BatchNorm, whose statistics the two passes could not "
                    "share. Pass an nn.Module that holds the layers, or one of its methods."
                )

        with register_module_forward_pre_hook(refuse_hidden_statistics):
            return self._function(*args, **kwargs)


def continuous_inputs(model: nn.Module, inputs: Any) -> Tensor:
    """The tensor among `inputs` to which a nuisance is added."""
    given = [value for key, value in inputs.items() if "mask" not in key] if isinstance(inputs, Mapping) else [inputs]
    floats = [value for value in given if isinstance(value, Tensor) and value.is_floating_point()]
    if len(floats) == 1:
        return floats[0]
    tables = [name for name, layer in model.named_modules() if isinstance(layer, nn.Embedding)]
    layer = f"the embedding layer, as inject_at={tables[0]!r}" if tables else "the layer whose output should get it"
    raise TypeError(
        f"Nuisance can only be added to a float tensor, and the inputs have {len(floats) or 'none'}. "
        f"Set `inject_at` to {layer}, and give a `covariance` on the scale of its output."
    )


def with_nuisance(model: nn.Module, inputs: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`inputs` with `change` of their continuous tensor."""
    site = continuous_inputs(model, inputs)
    if isinstance(inputs, Mapping):
        return {key: change(value) if value is site else value for key, value in inputs.items()}
    return change(site)


def _device_of(model: nn.Module, inputs: Any) -> torch.device:
    return (inputs if isinstance(inputs, Tensor) else next(model.parameters(), torch.empty(0))).device
