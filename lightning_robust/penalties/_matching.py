"""The matching penalty λ·E Tr(JᵀJ Σ)."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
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
from lightning_robust.batch import REWRITTEN, call_network
from lightning_robust.facts import DataFacts
from lightning_robust.models._activations import changing_output, first_tensor, recording_outputs
from lightning_robust.models._head import find_layer, recording_inputs
from lightning_robust.models._recomputation import outside_checkpoints
from lightning_robust.nuisance import Covariance, IsotropicCovariance
from lightning_robust.nuisance._probes import Probes
from lightning_robust.nuisance._spectrum import warn_unless_good
from lightning_robust.penalties._base import Penalty, Step
from lightning_robust.penalties._features import capped, channels_last, feature_reader, without_padding
from lightning_robust.penalties._replay import Replay, uses_batch_statistics
from lightning_robust.penalties._site import Site
from lightning_robust.tasks import Segmentation
from lightning_robust.tasks._preference import REFERENCE


@dataclass
class _Activations:
    """What the hooks saw during one forward pass."""

    layers: dict[str, Tensor]
    head_inputs: list[Tensor] = field(default_factory=list)
    # For each layer of `inject_at`, how often the head had run before its first call, and what that returned.
    injected: dict[str, tuple[int, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Pass:
    """The forward pass that the penalty repeats."""

    model: nn.Module
    run: Callable[[Any], Any]
    inputs: Any
    output: Any
    head: nn.Module | None
    # Mappings whose masks mark the positions that get a δ, and those that a dense penalty counts.
    masks: Any
    scored: Any


class MatchingPenalty(Penalty):
    """Penalises how far features move under the nuisance: λ·E‖φ(x + h·δ) − φ(x)‖²/h², with δ ~ N(0, Σ).

    Alone, ``penalty(encoder, inputs)`` takes the encoder's output for φ. In a method's `penalties`, φ is the head's
    input; it is the logits if nothing before the head is trained, or if δ is added to the head's input. Both passes
    share dropout masks and BatchNorm's batch statistics, and the second leaves the running statistics alone.
    Positions that an ``attention_mask`` or a ``pixel_mask`` marks as padding get no δ, and are left out of φ.

    Args:
        covariance: Σ; isotropic by default. For several layers of `inject_at`, a list with one Σ for each.
        weight: λ.
        cap: The most the penalty may be, as a share of the task loss. None for no cap.
        warmup: The share of training that passes without the penalty.
        ramp: The share of training, after that, over which the penalty rises to its full strength.
        probes: Draws of δ per sample, one pass each. ``all`` sums over a basis of Σ, which leaves no sampling noise.
        step: h.
        exact: Take the derivative J·δ in place of the finite difference.
        layers: Names of layers whose outputs to take for φ. The penalty is the mean over them.
        normalize: Scale φ to unit length first, so that shrinking the features does not help.
        inject_at: The name of a layer to whose output δ is added, in place of the inputs. Each layer of a list
            gets a δ of its own, in the same pass.
        broadcast: For a Σ that describes one position of a sequence: whether each position gets its own δ
            (``independent``), or a sample's positions all get the same (``shared``).
        dense: Treat feature maps and sequences position by position, given where their channels are:
            ``channels_first`` or ``channels_last``. Σ at `inject_at` then describes the channels, `normalize` acts on
            each position, and the penalty is the mean over positions, less padding and pixels without a label.

    >>> from lightning_robust.nuisance import DiagonalCovariance
    >>> penalty = MatchingPenalty(DiagonalCovariance([1.0, 4.0]), weight=0.5, probes="all")
    >>> penalty(lambda inputs: 3 * inputs, torch.zeros(5, 2))
    tensor(22.5000)
    """

    def __init__(
        self,
        covariance: Covariance | list[Covariance] | None = None,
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
        inject_at: str | list[str] | None = None,
        broadcast: Literal["independent", "shared"] | None = None,
        dense: Literal["channels_first", "channels_last"] | None = None,
    ) -> None:
        super().__init__()
        self.inject_at = inject_at if isinstance(inject_at, str | None) else list(inject_at)
        #: One Σ, or an nn.ModuleList of them if `inject_at` is a list.
        self.covariance: Any = _one_for_each(covariance, self.inject_at)
        for own in self._covariances:
            warn_unless_good(own)
        self.weight = number("weight", weight, at_least=0)
        self.cap = None if cap is None else number("cap", cap, above=0)
        self.warmup = number("warmup", warmup, at_least=0, below=1)
        self.ramp = number("ramp", ramp, at_least=0, at_most=1)
        self.probes = probes if probes == "all" else whole_number("probes", probes)
        self.step = number("step", step, above=0)
        self.exact, self.normalize = exact, normalize
        self.layers = [layers] if isinstance(layers, str) else list(layers)
        self.broadcast = None if broadcast is None else one_of("broadcast", broadcast, ("independent", "shared"))
        self.dense = None if dense is None else one_of("dense", dense, ("channels_first", "channels_last"))
        self._head: str | None = None
        self._has_differentiated = False

    @property
    def _covariances(self) -> list[Covariance]:
        """Σ for each layer of `inject_at`, or for the inputs."""
        held = self.covariance if isinstance(self.covariance, nn.ModuleList) else [self.covariance]
        return [own for own in held if isinstance(own, Covariance)]

    @property
    def _entries(self) -> list[str | None]:
        """Where each Σ enters. None stands for the inputs."""
        return [*self.inject_at] if isinstance(self.inject_at, list) else [self.inject_at]

    def forward(
        self,
        encoder: Callable[..., Any],
        inputs: Tensor | Mapping[str, Any],
        *,
        task_loss: Tensor | None = None,
        progress: float | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The weighted penalty, from passes of its own that leave BatchNorm's running statistics alone.

        Args:
            encoder: Maps a batch to its features. To use BatchNorm or name layers, an nn.Module or its method.
            inputs: A batch, or a dict of keyword arguments. Without `inject_at`, δ is added to its one float tensor.
            task_loss: Turns the cap on.
            progress: The fraction of training done. Turns the warm-up on.
            mask: Zero at padding: ``(B, T)`` for sequences, or ``(B, H, W)`` for images.
        """
        model = encoder if isinstance(encoder, nn.Module) else _Function(encoder)
        with frozen_statistics(model), self._watching(model, _device_of(model, inputs), head=None) as watched:
            output = call_network(model, inputs)
        masks = inputs
        if mask is not None:
            if mask.ndim not in (2, 3):
                raise ValueError(
                    f"`mask` has shape {tuple(mask.shape)}. Give (batch, length) or (batch, height, width)."
                )
            given = inputs if isinstance(inputs, Mapping) else {"inputs": inputs}
            masks = {**given, "attention_mask" if mask.ndim == 2 else "pixel_mask": mask}
        first = _Pass(model, partial(call_network, model), inputs, output, None, masks, masks)
        return self._weighted(first, watched, task_loss, progress)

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
        scored = step.inputs
        if self.dense and isinstance(step.task, Segmentation):
            scored = {"pixel_mask": (step.target >= 0) & (step.target != step.task.ignore_index)}
        first = _Pass(
            step.model, step.outputs, step.inputs, step.logits, self._head_of(step.model), step.inputs, scored
        )
        return self._weighted(first, step.watched, step.task_loss, step.progress)

    def _weighted(
        self, first: _Pass, watched: tuple[Replay, _Activations], task_loss: Tensor | None, progress: float | None
    ) -> Tensor:
        replay, seen = watched
        # Checked during the warm-up too, so that a mistake shows in the first step.
        self._check_order(seen)
        sites = [
            self._site(
                index, continuous_inputs(first.model, first.inputs) if at is None else seen.layers[at], first.masks
            )
            for index, at in enumerate(self._entries)
        ]
        strength, drift = self._strength(progress), torch.zeros((), device=sites[0].values.device)
        if self.weight == 0:
            return drift
        if not (seen.head_inputs and seen.head_inputs[-1].requires_grad) or self._moves_only_the_head(seen):
            first = replace(first, head=None)
        if self.layers and torch.is_grad_enabled() and not any(seen.layers[n].requires_grad for n in self.layers):
            warnings.warn(f"Nothing up to {self.layers} is trained, so matching there has no effect.", stacklevel=2)
        if strength == 0:
            for site in sites if self.probes == "all" else ():
                site.probes.check_basis()
            if self.exact and not self._has_differentiated:
                with replay.replaying():
                    zeros = [torch.zeros_like(site.values) for site in sites]
                    self._changes(first, zeros, self._features(first, seen, first.output))
            return drift
        clean = self._features(first, seen, first.output)
        for probes in self._probes(sites):
            with replay.replaying():
                changes = self._changes(first, probes, clean)
            drift = drift + sum(change.square().sum() for change in changes) / (len(changes) * len(sites[0].values))
        return strength * capped(self.weight * drift, self.cap, task_loss)

    def _site(self, index: int, values: Tensor, masks: Any) -> Site:
        if not values.is_floating_point():
            raise TypeError("Nuisance can only be added to a float tensor. Set `inject_at` to the embedding layer.")
        layout = None if self.inject_at is None else self.dense
        return Site(values, self._covariances[index], masks, broadcast=self.broadcast, layout=layout)

    def _probes(self, sites: list[Site]) -> Iterator[Sequence[Tensor]]:
        """For each pass, the δ of every site."""
        if self.probes != "all":
            yield from zip(*(site.draws(int(self.probes)) for site in sites), strict=True)
            return
        for moved in sites:
            for probe in moved.basis():
                yield [probe if site is moved else torch.zeros_like(site.values) for site in sites]

    def _changes(self, first: _Pass, probes: Sequence[Tensor], clean: list[Tensor]) -> list[Tensor]:
        """J·δ for each feature map, exactly or by a finite difference."""
        if not self.exact:
            moved = self._features_with(first, [self.step * probe for probe in probes])
            return [(after - before) / self.step for after, before in zip(moved, clean, strict=True)]
        try:
            with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
                duals = [forward_ad.make_dual(probe.new_zeros(probe.shape), probe) for probe in probes]
                tangents = [forward_ad.unpack_dual(features).tangent for features in self._features_with(first, duals)]
        except NotImplementedError as error:
            raise ValueError(f"A layer has no forward-mode derivative, so set `exact=False`. {error}") from error
        self._has_differentiated = True
        return [torch.zeros_like(like) if t is None else t for t, like in zip(tangents, clean, strict=True)]

    def _features_with(self, first: _Pass, shifts: Sequence[Tensor]) -> list[Tensor]:
        changes = [partial(torch.add, other=shift) for shift in shifts]
        with (
            self._recording(first.model, self.layers, first.head) as seen,
            changed_at(first.model, first.inputs, self._entries, changes) as inputs,
        ):
            output = first.run(inputs)
        return self._features(first, seen, output)

    def _features(self, first: _Pass, seen: _Activations, output: Any) -> list[Tensor]:
        found = [seen.layers[name] for name in self.layers]
        found = found or [first_tensor(output) if first.head is None else seen.head_inputs[-1]]
        if self.dense is not None:
            layout = "channels_last" if isinstance(first.head, nn.Linear) else self.dense
            return [self._dense_rows(*channels_last(at_least_fp32(part), first.scored, layout)) for part in found]
        rows = [at_least_fp32(without_padding(part, first.masks)).reshape(len(part), -1) for part in found]
        return [F.normalize(part) for part in rows] if self.normalize else rows

    def _dense_rows(self, values: Tensor, is_real: Tensor) -> Tensor:
        """Scaled so that a row's squared length is the mean over its real positions."""
        values = (F.normalize(values, dim=-1) if self.normalize else values).masked_fill(~is_real, 0)
        return values.flatten(1) / is_real.flatten(1).sum(1, keepdim=True).clamp(min=1).to(values).sqrt()

    def _moves_only_the_head(self, seen: _Activations) -> bool:
        """Whether the head reads what δ is added to, which would then move by δ whatever the weights."""
        return (
            not self.normalize
            and all(own is seen.head_inputs[-1] for _, own in seen.injected.values())
            and bool(seen.injected)
        )

    def _check_order(self, seen: _Activations) -> None:
        if self.inject_at is None:
            return
        order, entries = list(seen.layers), self._entries
        if order[0] not in entries or (self.layers and order[-1] not in self.layers):
            early = next(name for name in order if name in self.layers)
            raise ValueError(
                f"The layer {early!r} runs before the nuisance enters at {self.inject_at!r}, so it would never "
                "move. Name later `layers`."
            )
        if len(entries) == 1 and self.layers == entries and not self.normalize:
            raise ValueError(f"At {self.inject_at!r} the features move by the nuisance itself. Name later `layers`.")
        for name, (earlier_calls, _) in seen.injected.items():
            if seen.head_inputs and earlier_calls == len(seen.head_inputs):
                raise ValueError(
                    f"The nuisance enters at {name!r}, after the head has read the features, so they would "
                    "never move. Set `inject_at` to an earlier layer."
                )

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

            def note(name: str, _: nn.Module, args: Any, output: Any) -> None:
                seen.injected.setdefault(name, (len(seen.head_inputs), output))

            for name in filter(None, self._entries):
                site = find_layer(model, name)
                hooks.enter_context(outside_checkpoints([site], repr(name)))
                hooks.enter_context(site.register_forward_hook(partial(note, name)))
            yield replay, seen

    @contextmanager
    def _recording(self, model: nn.Module, names: Sequence[str], head: nn.Module | None) -> Iterator[_Activations]:
        with ExitStack() as hooks:
            seen = _Activations(hooks.enter_context(recording_outputs(model, names)))
            if head is not None:
                seen.head_inputs = hooks.enter_context(recording_inputs(head))
            yield seen

    def _named_layers(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, self._entries), *self.layers]))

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
    named = inputs.items() if isinstance(inputs, Mapping) else [("", inputs)]
    given = [value for key, value in named if "mask" not in key and not key.startswith((REWRITTEN, REFERENCE))]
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


@contextmanager
def changed_at(
    model: nn.Module, inputs: Any, layers: Sequence[str | None], changes: Sequence[Callable[[Tensor], Tensor]]
) -> Iterator[Any]:
    """Inside the block, each layer's output is changed. It yields the inputs, changed where a layer is None."""
    with ExitStack() as hooks:
        for layer, change in zip(layers, changes, strict=True):
            if layer is None:
                inputs = with_nuisance(model, inputs, change)
            else:
                hooks.enter_context(changing_output(model, layer, change))
        yield inputs


def _one_for_each(covariance: Any, inject_at: str | list[str] | None) -> nn.Module:
    given = list(covariance) if isinstance(covariance, list | tuple | nn.ModuleList) else [covariance]
    if not all(isinstance(own, Covariance | None) for own in given):
        raise TypeError(
            f"`covariance` is a {type(covariance).__name__}. Pass a `nuisance.Covariance`, such as "
            "LowRankCovariance(factor), LowRankCovariance.from_matrix(matrix) or an estimator's result."
        )
    layers = inject_at if isinstance(inject_at, list) else [inject_at]
    if not layers or len(set(layers)) < len(layers) or len(given) not in (1, len(layers)):
        raise ValueError(
            f"There are {len(given)} covariances, and `inject_at` is {inject_at!r}. List each layer once, and give "
            "one covariance for each."
        )
    found = [IsotropicCovariance() if own is None else own for own in given]
    # Copies, since a checkpoint may restore another Σ into each.
    found += [deepcopy(found[0]) for _ in layers[len(found) :]]
    return nn.ModuleList(found) if isinstance(inject_at, list) else found[0]


def _device_of(model: nn.Module, inputs: Any) -> torch.device:
    return (inputs if isinstance(inputs, Tensor) else next(model.parameters(), torch.empty(0))).device
