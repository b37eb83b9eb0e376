"""Finding out, on made-up records, whether a network keeps records apart and which parameters book-keeping suits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from lightning_robust._passes import evaluation_mode, forked_rng, seed_generators
from lightning_robust.losses._base import CrossEntropyLoss, LossFunction, per_sample_losses
from lightning_robust.privacy._alone import losses_in_turn
from lightning_robust.privacy._rules import Arguments, Rule
from lightning_robust.privacy._trace import Layout, Trace

_RECORDS = 3
_PLANS_PER_NETWORK = 16


@dataclass(frozen=True)
class Plan:
    """`general` names the parameters that need the general route; `layout` is what a pass must show for the rest."""

    general: frozenset[str]
    layout: Layout
    outputs: int
    edits_inputs: bool = True


class Planner:
    """Keeps the plans of one network, and makes a new one whenever what they rest on has changed."""

    def __init__(self) -> None:
        self._criterion: LossFunction | None = None
        self._plans: dict[tuple, Plan] = {}

    def plan(
        self,
        model: nn.Module,
        criterion: LossFunction,
        parameters: Mapping[str, Tensor],
        inputs: Tensor,
        target: Tensor,
    ) -> Plan:
        """The plan for the network as it is now. Of `inputs` and `target` only shapes and types are read."""
        key = (
            tuple((ref(module), module.training) for module in model.modules()),
            tuple(parameters),
            (inputs.shape[1:], inputs.dtype, inputs.device, target.shape[1:], target.dtype),
        )
        if criterion is not self._criterion or len(self._plans) > _PLANS_PER_NETWORK:
            self._criterion, self._plans = criterion, {}
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = _make_plan(model, criterion, parameters, inputs, target)
        return plan


def _make_plan(
    model: nn.Module, criterion: LossFunction, parameters: Mapping[str, Tensor], inputs: Tensor, target: Tensor
) -> Plan:
    dtype = next(iter(parameters.values())).dtype
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad(), evaluation_mode(model):
            model(_made_up(inputs, dtype))
    _refuse_layers(model)
    with forked_rng(inputs.device), torch.autocast(inputs.device.type, enabled=False):
        seed_generators(0, inputs.device)
        with _without_faint_weights(model), kept_buffers(model, criterion, refuse_changes=True):
            probe, others = _made_up(inputs, dtype), _made_up(inputs, dtype)
            _refuse_absorbing(model, probe)
            _refuse_remembering(model, probe)
            logits = _check_network(model, probe, others)
            _check_criterion(criterion, logits, target)
            return _attribute(model, parameters, probe, logits.shape[-1])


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
def _refuse_absorbing(model: nn.Module, probe: Tensor) -> None:
    """A pass may rewrite weights, as a max-norm constraint does, but not with values that come from its records."""
    saved = {name: weight.clone() for name, weight in model.named_parameters()}
    outcomes = []
    for inputs in (probe.clone(), torch.ones_like(probe)):
        seed_generators(0, inputs.device)
        with kept_buffers(model, refuse_changes=True):
            model(inputs)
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
def _refuse_remembering(model: nn.Module, probe: Tensor) -> None:
    """Statistics can also live in plain attributes, from where they reach predictions or the extra state."""
    traces = []
    for inputs in (probe.clone(), torch.ones_like(probe)):
        seed_generators(0, probe.device)
        model(inputs)
        extra = [value for key, value in model.state_dict().items() if key.endswith("_extra_state")]
        kept = [torch.as_tensor(leaf).clone() for leaf in tree_leaves(extra) if isinstance(leaf, Tensor | float)]
        seed_generators(0, probe.device)
        with evaluation_mode(model):
            traces.append([*kept, *(leaf for leaf in tree_leaves(model(probe.clone())) if isinstance(leaf, Tensor))])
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


def _made_up(inputs: Tensor, dtype: torch.dtype) -> Tensor:
    shape = (_RECORDS, *inputs.shape[1:])
    if inputs.is_floating_point():
        return torch.rand(shape, dtype=dtype, device=inputs.device)
    # 0 and 1 are in every vocabulary.
    return torch.randint(256 if inputs.dtype == torch.uint8 else 2, shape, device=inputs.device).to(inputs.dtype)


@torch.no_grad()
def _check_network(model: nn.Module, probe: Tensor, others: Tensor) -> Tensor:
    def run(inputs: Tensor) -> Tensor:
        seed_generators(0, inputs.device)
        logits = model(inputs.clone())
        if not isinstance(logits, Tensor) or logits.shape[:1] != inputs.shape[:1]:
            raise ValueError("The network must return a tensor of logits with one row per record, (batch, classes).")
        return logits

    logits = run(probe)
    is_apart = True
    for kept in range(_RECORDS):
        # Squares have other statistics than the records they replace.
        mixed = others.square() if others.is_floating_point() else others.clone()
        mixed[kept] = probe[kept]
        is_apart &= _agree(run(mixed)[kept], logits[kept], _rounding(logits))
    # Random records share their extremes, above all integer ones. A faint record among blank ones does not.
    beside_others, alone = probe.clone(), torch.zeros_like(probe)
    beside_others[0] = alone[0] = (probe[0] / 2).to(probe.dtype) if probe.dtype != torch.bool else False
    # A network may reject blank records, for instance as sequences of nothing but padding.
    with suppress(RuntimeError, IndexError):
        is_apart &= _agree(run(alone)[0], run(beside_others)[0], _rounding(logits))
    # Nor may a record's output depend on its place or on the batch's size. Kernels do round by size.
    loose = max(5e-3, 16 * torch.finfo(logits.dtype).eps)
    if not _agree(run(probe[[2, 0]]), logits[[2, 0]], loose):
        # Dropout gives other masks in another batch, so a network that draws any is compared without them.
        after_pass = torch.rand(4, device=probe.device)
        seed_generators(0, probe.device)
        is_apart &= not torch.equal(after_pass, torch.rand(4, device=probe.device))
        with evaluation_mode(model):
            is_apart &= _agree(run(probe[[2, 0]]), run(probe)[[2, 0]], loose)
    if not is_apart:
        raise ValueError(
            "The network couples records: its output for one depends on the others in the batch, so clipping cannot "
            "bound a record's influence. Remove whatever works across the batch axis, such as a mean or a maximum."
        )
    return logits


def _check_criterion(criterion: LossFunction, like: Tensor, target: Tensor) -> None:
    if isinstance(criterion, nn.Module) and any(weight.requires_grad for weight in criterion.parameters()):
        raise ValueError("The criterion has trainable parameters, which are not clipped. Move them into the network.")
    if type(criterion) is CrossEntropyLoss and (like.ndim < 2 or like.shape[1] < 2):
        raise ValueError("The network returns one logit per record. Give it one per class, also for two classes.")
    dtype = torch.promote_types(like.dtype, torch.float32)
    logits = torch.randn(8, *like.shape[1:], dtype=dtype, device=like.device, requires_grad=True)
    if target.is_floating_point():
        labels = torch.rand(8, *target.shape[1:], device=like.device).to(target.dtype)
        labels = labels.softmax(-1) if labels.ndim > 1 else labels
    else:
        classes = torch.tensor([0, 0, 0, 1, 1, 0, 2, -1], device=like.device) % max(2, like.shape[1:].numel())
        labels = classes.view(8, *[1] * (target.ndim - 1)).expand(8, *target.shape[1:]).to(target.dtype)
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
        super().__init__(parameters, _RECORDS, torch.float32)
        self.arrived: dict[int, tuple[Mapping[str, str], bool]] = {}

    def receive(self, rule: Rule, call: Arguments, names: Mapping[str, str], grads: Tensor) -> None:
        touched = grads.reshape(_RECORDS, -1).ne(0).any(1).tolist()
        is_own = touched.pop(self.record)
        self.arrived[id(names)] = (names, is_own or self.arrived.get(id(names), (names, False))[1])
        if any(touched):
            self.unsound.update(names.values())

    def release(self, call: Arguments) -> None:
        """Every record takes a backward pass through the same graph."""


def _attribute(model: nn.Module, parameters: Mapping[str, Tensor], probe: Tensor, outputs: int) -> Plan:
    trace, inputs = _Attribution(parameters), probe.clone()
    try:
        with trace:
            logits = model(inputs)
        for trace.record in range(_RECORDS):
            grads = torch.zeros_like(logits)
            grads[trace.record] = torch.randn_like(logits[0])
            trace.backward(logits, grads, retain_graph=True)
    except RuntimeError:
        # Activation checkpointing, for one, repeats the forward pass outside the trace.
        return Plan(frozenset(parameters), {}, outputs)
    # A call whose gradient was zero throughout has shown nothing.
    general = trace.unsound.union(*(names.values() for names, has_arrived in trace.arrived.values() if not has_arrived))
    layout = {name: shapes for name, shapes in trace.layout.items() if name not in general}
    return Plan(frozenset(general), layout, outputs, edits_inputs=inputs._version > 0)


def _agree(first: Tensor | None, second: Tensor, tolerance: float) -> bool:
    """Whether two tensors differ by at most `tolerance` times their largest entry."""
    if first is None or first.shape != second.shape:
        return False
    scale = float(second.detach().nan_to_num(0, 0, 0).abs().max()) if tolerance else 0.0
    return torch.allclose(first, second.to(first.dtype), rtol=0, atol=tolerance * scale, equal_nan=True)
