"""Finding out, on made-up records, whether a network keeps records apart and which parameters book-keeping suits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from lightning_robust._passes import evaluation_mode, forked_rng, seed_generators
from lightning_robust._precision import at_least_fp32
from lightning_robust.batch import Batch, select_inputs
from lightning_robust.losses._base import CrossEntropyLoss, LossFunction, per_sample_losses
from lightning_robust.privacy._alone import Outputs, copied, is_row_wise, losses_alone, losses_in_turn
from lightning_robust.privacy._made_up import (
    RECORDS,
    made_up_inputs,
    made_up_lengths,
    made_up_targets,
    map_values,
    with_record,
)
from lightning_robust.privacy._padding import MASK, Padding, padding_token
from lightning_robust.privacy._rules import Arguments, Rule
from lightning_robust.privacy._trace import ROWS_ARE_NOT_RECORDS, Layout, Trace

_PLANS_PER_NETWORK = 64
_REJECTIONS = (RuntimeError, ValueError, IndexError, AssertionError)


@dataclass(frozen=True)
class Plan:
    """`reasons` says why parameters take the general route; `layout` is what a pass must show for the rest."""

    reasons: dict[str, str]
    layout: Layout
    output_shape: torch.Size
    edits_inputs: bool = True

    @property
    def general(self) -> frozenset[str]:
        return frozenset(self.reasons)


class Planner:
    """Keeps the plans of one network, and makes a new one whenever what they rest on has changed.

    Of a batch, only shapes and types are read.
    """

    def __init__(self) -> None:
        self._loss: tuple = ()
        self._found: dict[tuple, Any] = {}

    def plan(self, outputs: Outputs, criterion: LossFunction, parameters: Mapping[str, Tensor], batch: Batch) -> Plan:
        """The plan for the network as it is now."""
        key = self._key(outputs, criterion, parameters, batch)
        if key not in self._found:
            self._found[key] = _make_plan(outputs, criterion, parameters, batch)
        return self._found[key]

    def ignores_padding(
        self,
        outputs: Outputs,
        criterion: LossFunction,
        parameters: Mapping[str, Tensor],
        batch: Batch,
        padding: Padding,
    ) -> bool:
        """Whether a record has the same gradient with and without padding to this batch's width."""
        key = (*self._key(outputs, criterion, parameters, batch), frozenset(padding.keys))
        if key not in self._found:
            self._found[key] = _ignores_padding(outputs, criterion, parameters, batch, padding)
        return self._found[key]

    def _key(self, outputs: Outputs, criterion: LossFunction, parameters: Mapping[str, Tensor], batch: Batch) -> tuple:
        if (criterion, outputs.task) != self._loss or len(self._found) > _PLANS_PER_NETWORK:
            self._loss, self._found = (criterion, outputs.task), {}
        return (
            tuple((ref(module), module.training) for module in outputs.network.modules()),
            tuple(parameters),
            tuple((values.shape[1:], values.dtype, values.device) for values in tree_leaves(batch[:2])),
        )


def _make_plan(outputs: Outputs, criterion: LossFunction, parameters: Mapping[str, Tensor], batch: Batch) -> Plan:
    model, weight = outputs.network, next(iter(parameters.values()))
    _build_lazy_layers(outputs, batch, weight.dtype)
    _refuse_layers(model)
    with _trial(model, criterion, weight.device):
        probe = made_up_inputs(batch.inputs, weight.dtype)
        others = made_up_inputs(batch.inputs, weight.dtype, other_lengths=True)
        _refuse_absorbing(outputs, probe, weight.device)
        _refuse_remembering(outputs, probe, weight.device)
        logits = _check_network(outputs, probe, others, weight.device)
        _check_criterion(criterion, logits, batch.target, logits[0].numel() if outputs.task is None else 2)
        return _attribute(outputs, parameters, probe, logits.shape[1:])


def _ignores_padding(
    outputs: Outputs, criterion: LossFunction, parameters: Mapping[str, Tensor], batch: Batch, padding: Padding
) -> bool:
    weights, width, token = list(parameters.values()), batch.inputs[MASK].shape[-1], padding_token(outputs.network)

    def gradient(record: Batch, width: int) -> Tensor:
        inputs, target, _ = padding.at_width(record, width, token)
        logits = outputs(inputs)
        losses = losses_alone(criterion, at_least_fp32(logits), target)
        # A loss that compares two outputs can cancel to a gradient of nothing but rounding errors.
        grads = torch.autograd.grad(
            losses.sum() + logits.flatten()[0], weights, allow_unused=True, materialize_grads=True
        )
        return torch.cat([grad.to_dense().flatten() for grad in grads])

    _build_lazy_layers(outputs, batch, weights[0].dtype)
    with _trial(outputs.network, criterion, weights[0].device), evaluation_mode(outputs.network):
        probe = Batch(made_up_inputs(batch.inputs, weights[0].dtype), made_up_targets(batch.target, RECORDS))
        tolerance = max(1e-3, 8 * torch.finfo(weights[0].dtype).eps)

        def is_same(record: Batch, length: int) -> bool:
            return length == width or _agree(gradient(record, width), gradient(record, length), tolerance)

        records = [probe.select(slice(row, row + 1)) for row in range(RECORDS)]
        try:
            if not all(map(is_same, records, made_up_lengths(width))):
                return False
        except torch.OutOfMemoryError:
            raise
        except _REJECTIONS:
            # The network takes one width only.
            return False
        # A maximum over all positions shows best beside a single token. A network may reject so short a text.
        for record, word in zip(records, (0, 1, 2) if "input_ids" in probe.inputs else (), strict=False):
            record.inputs["input_ids"].fill_(word)
            record.inputs[MASK][..., 1:] = 0
            with suppress(*_REJECTIONS):
                if word != token and not is_same(record, 1):
                    return False
    return True


def _build_lazy_layers(outputs: Outputs, batch: Batch, dtype: torch.dtype) -> None:
    if any(map(nn.parameter.is_lazy, outputs.parameters())):
        with torch.no_grad(), evaluation_mode(outputs.network):
            outputs(made_up_inputs(batch.inputs, dtype))


@contextmanager
def _trial(model: nn.Module, criterion: LossFunction, device: torch.device) -> Iterator[None]:
    with forked_rng(device), torch.autocast(device.type, enabled=False):
        seed_generators(0, device)
        with _without_faint_weights(model), kept_buffers(model, criterion, refuse_changes=True):
            yield


@contextmanager
def kept_buffers(*owners: object, refuse_changes: bool = False) -> Iterator[None]:
    """Put back every buffer afterwards: one that a pass has changed would hold records without noise."""
    saved = [
        (module, name, buffer, buffer.clone())
        for owner in owners
        if isinstance(owner, nn.Module)
        for module in owner.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    changed = []
    try:
        yield
    finally:
        for module, name, buffer, value in saved:
            if refuse_changes and not _agree(module._buffers[name], value, 0):
                changed.append(f"`{name}` of {type(module).__name__}")
            module._buffers[name], buffer.data = buffer, value
    if changed:
        raise ValueError(
            f"A training pass changes the buffer {changed[0]}, which would absorb private records without noise. "
            "Switch its running statistics off, or keep that layer in eval mode."
        )


def _refuse_layers(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        where = f"The layer {name!r}" if name else "The network"
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise ValueError(
                f"{where} is a BatchNorm that uses the batch's statistics, which couples records. Replace it with "
                "`privacy.replace_batch_norm(model)`, or keep it in eval mode."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise ValueError(f"{where} rewrites the rows that records look up, without noise. Set `max_norm=None`.")
        if hasattr(layer, "_orig_mod") or layer._compiled_call_impl is not None:
            raise ValueError(f"{where} is compiled, which hides its calls from clipping. Leave out `torch.compile`.")


@torch.no_grad()
def _refuse_absorbing(outputs: Outputs, probe: Any, device: torch.device) -> None:
    """A pass may rewrite weights, as a max-norm constraint does, but not with values that come from its records."""
    model = outputs.network
    saved = {name: weight.clone() for name, weight in model.named_parameters()}
    outcomes = []
    for inputs in (copied(probe), map_values(torch.ones_like, probe)):
        seed_generators(0, device)
        with kept_buffers(model, refuse_changes=True):
            outputs(inputs)
        changed = {name: weight for name, weight in model.named_parameters() if not torch.equal(weight, saved[name])}
        outcomes.append({name: weight.clone() for name, weight in changed.items()})
        for name, weight in changed.items():
            weight.data = saved[name].clone()
    first, second = outcomes
    for name in first | second:
        if not _agree(first.get(name, saved[name]), second.get(name, saved[name]), 0):
            raise ValueError(
                f"A training pass writes to the parameter `{name}`, which would absorb private records without "
                "noise. Let the optimizer alone change it, or keep that layer in eval mode."
            )


@torch.no_grad()
def _refuse_remembering(outputs: Outputs, probe: Any, device: torch.device) -> None:
    """Statistics can also live in plain attributes, from where they reach predictions or the extra state."""
    model, traces = outputs.network, []
    for inputs in (copied(probe), map_values(torch.ones_like, probe)):
        seed_generators(0, device)
        outputs(inputs)
        extra = [value for key, value in model.state_dict().items() if key.endswith("_extra_state")]
        kept = [torch.as_tensor(leaf).clone() for leaf in tree_leaves(extra) if isinstance(leaf, Tensor | float)]
        seed_generators(0, device)
        with evaluation_mode(model):
            traces.append([*kept, *(leaf for leaf in tree_leaves(outputs(copied(probe))) if isinstance(leaf, Tensor))])
    first, second = traces
    if len(first) != len(second) or not all(_agree(a, b, _rounding(b)) for a, b in zip(first, second, strict=True)):
        raise ValueError(
            "The network remembers a training pass outside its parameters, so it would absorb private records "
            "without noise. Switch its running statistics off, or keep that layer in eval mode."
        )


@contextmanager
def _without_faint_weights(model: nn.Module) -> Iterator[None]:
    """A weight that starts at or near zero, such as a layer scale, would hide its whole branch from the checks."""
    faint = [(weight, weight.data) for weight in model.parameters() if weight.requires_grad and _is_faint(weight)]
    for weight, data in faint:
        weight.data = 0.1 * torch.rand_like(data) + 0.05
    try:
        yield
    finally:
        for weight, data in faint:
            weight.data = data


def _is_faint(weight: Tensor) -> bool:
    # The entries of a wide matrix are small by design.
    return bool((weight.detach().abs() < (1e-2 if weight.squeeze().ndim < 2 else 1e-4)).all())


def _rounding(values: Tensor) -> float:
    """How far two passes over batches of one shape may differ. In bf16, 16 rounding steps would hide a coupling."""
    return min(16 * torch.finfo(values.dtype).eps, 1e-2) if values.is_floating_point() else 0


@torch.no_grad()
def _check_network(outputs: Outputs, probe: Any, others: Any, device: torch.device) -> Tensor:
    def run(inputs: Any) -> Tensor:
        seed_generators(0, device)
        logits = outputs(copied(inputs))
        if not isinstance(logits, Tensor) or logits.shape[:1] != tree_leaves(inputs)[0].shape[:1]:
            raise ValueError("The network must return a tensor of logits with one row per record, (batch, classes).")
        return logits

    logits = run(probe)
    is_apart = True
    # Squares have other statistics than the records they replace.
    others = map_values(lambda values: values.square() if values.is_floating_point() else values, others)
    for kept in range(RECORDS):
        is_apart &= _agree(run(with_record(others, probe, kept))[kept], logits[kept], _rounding(logits))
    # Random records share their extremes, above all integer ones. A faint record among blank ones does not.
    faint = map_values(
        lambda values: (values / 2).to(values.dtype) if values.dtype != torch.bool else values.zero_(), probe
    )
    beside_others, alone = (with_record(rest, faint, 0) for rest in (probe, map_values(torch.zeros_like, probe)))
    # A network may reject blank records, for instance as sequences of nothing but padding.
    with suppress(RuntimeError, IndexError):
        is_apart &= _agree(run(alone)[0], run(beside_others)[0], _rounding(logits))
    # Nor may a record's output depend on its place or on the batch's size. Kernels do round by size.
    loose = max(5e-3, 16 * torch.finfo(logits.dtype).eps)
    fewer = select_inputs(probe, torch.tensor([2, 0], device=device))
    if not _agree(run(fewer), logits[[2, 0]], loose):
        # Dropout gives other masks in another batch, so a network that draws any is compared without them.
        after_pass = torch.rand(4, device=device)
        seed_generators(0, device)
        is_apart &= not torch.equal(after_pass, torch.rand(4, device=device))
        with evaluation_mode(outputs.network):
            is_apart &= _agree(run(fewer), run(probe)[[2, 0]], loose)
    if not is_apart:
        raise ValueError(
            "The network couples records: its output for one depends on the others in the batch, so clipping cannot "
            "bound a record's influence. Remove whatever works across the batch axis, such as a mean or a maximum."
        )
    return logits


def _check_criterion(criterion: LossFunction, like: Tensor, target: Tensor, classes: int) -> None:
    if isinstance(criterion, nn.Module) and any(weight.requires_grad for weight in criterion.parameters()):
        raise ValueError("The criterion has trainable parameters, which are not clipped. Move them into the network.")
    if type(criterion) is CrossEntropyLoss and (like.ndim < 2 or like.shape[1] < 2):
        raise ValueError(
            "The network returns one logit per record. Give it one per class, or pass task='binary' or 'regression'."
        )
    if is_row_wise(criterion):
        return
    dtype = torch.promote_types(like.dtype, torch.float32)
    logits = torch.randn(8, *like.shape[1:], dtype=dtype, device=like.device, requires_grad=True)
    labels = made_up_targets(target, 8, max(2, classes))
    together, alone = per_sample_losses(criterion, logits, labels), losses_in_turn(criterion, logits, labels)
    weights = torch.rand_like(together)
    grads = [torch.autograd.grad(losses, logits, weights)[0] for losses in (together, alone)]
    if not (_agree(together, alone, 1e-4) and _agree(grads[0], grads[1], 1e-4)):
        name = getattr(criterion, "__name__", type(criterion).__name__)
        raise ValueError(
            f"The criterion {name} couples records: a record's loss depends on the rest of the batch, so clipping "
            "cannot bound its influence. Use a loss of each record alone, such as cross-entropy."
        )


class _Attribution(Trace):
    """Checks that the gradient of one record's output arrives in that record's rows of every call, and only there."""

    record = 0

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(parameters, RECORDS, torch.float32)
        self.arrived: dict[int, tuple[Mapping[str, str], bool]] = {}

    def receive(self, rule: Rule, call: Arguments, names: Mapping[str, str], grads: Tensor) -> None:
        touched = grads.reshape(RECORDS, -1).ne(0).any(1).tolist()
        is_own = touched.pop(self.record)
        self.arrived[id(names)] = (names, is_own or self.arrived.get(id(names), (names, False))[1])
        if any(touched):
            self.give_up(names.values(), ROWS_ARE_NOT_RECORDS)

    def release(self, call: Arguments) -> None:
        """Every record takes a backward pass through the same graph."""


def _attribute(outputs: Outputs, parameters: Mapping[str, Tensor], probe: Any, shape: torch.Size) -> Plan:
    trace, inputs = _Attribution(parameters), copied(probe)
    try:
        with trace:
            logits = outputs(inputs)
        for trace.record in range(RECORDS):
            grads = torch.zeros_like(logits)
            grads[trace.record] = torch.randn_like(logits[0])
            trace.backward(logits, grads, retain_graph=True)
    except RuntimeError:
        # Activation checkpointing, for one, repeats the forward pass outside the trace.
        reason = "the pass cannot be followed, as under activation checkpointing"
        return Plan(dict.fromkeys(parameters, reason), {}, shape)
    for names, has_arrived in trace.arrived.values():
        if not has_arrived:
            trace.give_up(names.values(), "its gradient was zero on the trial records, so they showed nothing")
    layout = {name: shapes for name, shapes in trace.layout.items() if name not in trace.unsound}
    return Plan(trace.unsound, layout, shape, edits_inputs=any(values._version for values in tree_leaves(inputs)))


def _agree(first: Tensor | None, second: Tensor, tolerance: float) -> bool:
    """Whether two tensors differ by at most `tolerance` times their largest entry."""
    if first is None or first.shape != second.shape:
        return False
    scale = float(second.detach().nan_to_num(0, 0, 0).abs().max()) if tolerance else 0.0
    return torch.allclose(first, second.to(first.dtype), rtol=0, atol=tolerance * scale, equal_nan=True)
