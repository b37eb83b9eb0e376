"""The sum of clipped per-record gradients."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_robust._checks import indices_in_range
from lightning_robust.batch import Batch, map_inputs
from lightning_robust.losses._base import CrossEntropyLoss, LossFunction
from lightning_robust.models._text import encode_inputs
from lightning_robust.privacy._alone import Outputs, copied, gradients_alone, losses_alone
from lightning_robust.privacy._clipping import Clipping
from lightning_robust.privacy._forms import Dense, Form
from lightning_robust.privacy._padding import Padding, padding_token, without_text
from lightning_robust.privacy._plan import Plan, Planner, kept_buffers
from lightning_robust.privacy._trace import Trace
from lightning_robust.tasks import Multiclass, Task
from lightning_robust.tasks._names import as_task

_CROSS_ENTROPY = CrossEntropyLoss()
# The general route holds at most this many gradient entries at a time: 1 GB in fp32.
_GENERAL_ELEMENTS = 2**28
# Book-keeping holds every layer's input and output gradient at once, and a CPU is no quicker on more records.
_RECORDS_ON_CPU = 1024
# A plan costs many passes, and `clipped_gradients` has no object of its own in which to keep one.
_planners: WeakKeyDictionary[nn.Module, Planner] = WeakKeyDictionary()


def clipped_gradients(
    model: nn.Module,
    inputs: Any,
    target: Tensor,
    clipping: Clipping,
    criterion: LossFunction | None = None,
    *,
    task: str | Task = "multiclass",
) -> tuple[dict[str, Tensor], Tensor]:
    """Clip each record's gradient and add them up. Nothing here is private until noise is added.

    The network's ``.grad``, buffers and the rule's bound are left alone. A record whose gradient is not finite adds
    nothing. A network or criterion that couples records is refused. `inputs` are a tensor or a mapping of tensors.

    One backward pass serves Linear, Conv, GroupNorm, LayerNorm, Embedding and frozen BatchNorm layers, class tokens,
    position embeddings and layer scales. Transposed convolutions, PReLU, RMSNorm and InstanceNorm have that one call
    differentiated per record. Other parameters take a second pass, each record alone and with its own dropout masks. So
    do all parameters of a network that branches on tensor values or uses activation checkpointing.

    Returns:
        The sum for each trainable parameter by name, in fp32 or wider, and the unclipped norms ``(B,)``.

    >>> from lightning_robust.privacy import ConstantClipping
    >>> sums, norms = clipped_gradients(nn.Linear(4, 2), torch.rand(3, 4), torch.tensor([0, 1, 1]), ConstantClipping())
    >>> sums["weight"].shape, norms.shape
    (torch.Size([2, 4]), torch.Size([3]))
    """
    total = ClippedSum(model, clipping, criterion, _planners.setdefault(model, Planner()), task=as_task(task))
    norms = total.add(without_text(encode_inputs(model, inputs)), target)
    return total.by_name(), norms


class ClippedSum:
    """A running sum over any number of batches. It takes up memory only once the first backward pass is over."""

    def __init__(
        self,
        model: nn.Module,
        clipping: Clipping,
        criterion: LossFunction | None = None,
        planner: Planner | None = None,
        *,
        task: Task | None = None,
        padding: Padding | None = None,
        views: int = 1,
    ) -> None:
        """A record has `views` rows in a row, whose gradients are averaged before they are clipped."""
        self.model, self.clipping, self._planner = model, clipping, planner or Planner()
        self._padding, self._views = padding or Padding(), views
        # With a criterion of the user's, the default task leaves the outputs' shape open.
        task = None if type(task) is Multiclass else task
        self._outputs = Outputs(model, task)
        self.criterion = criterion if criterion is not None else _CROSS_ENTROPY if task is None else task.criterion()
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not self.parameters:
            raise ValueError("The network has no trainable parameters. Set `requires_grad` on those to train.")
        weights = list(self.parameters.values())
        if any(weight.is_complex() for weight in weights):
            raise ValueError("Complex parameters cannot be clipped here. Store them as pairs of real numbers.")
        self.dtype = torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32
        self.device = weights[0].device
        self._sensitivities: list[Tensor | float] = []

    @property
    def sensitivity(self) -> Tensor | float:
        """The most that one record has moved the sum, even if the rule's bound has been lowered since."""
        return max(self._sensitivities)

    def continues(self, other: "ClippedSum") -> bool:
        """Whether both clip the same parameters by the same rule."""
        mine, theirs = ([total.clipping, *total.parameters.values()] for total in (self, other))
        return len(mine) == len(theirs) and all(map(operator.is_, mine, theirs))

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.parameters.values())

    @cached_property
    def flat(self) -> Tensor:
        """All parameters' sums end to end, then one spare entry, so that a count can share their all-reduce."""
        return torch.zeros(self.size + 1, dtype=self.dtype, device=self.device)

    @cached_property
    def _totals(self) -> dict[str, Tensor]:
        sizes = [weight.numel() for weight in self.parameters.values()]
        return dict(zip(self.parameters, self.flat[:-1].split(sizes), strict=True))

    def by_name(self) -> dict[str, Tensor]:
        """Views of `flat` in the parameters' shapes."""
        return {name: total.view(self.parameters[name].shape) for name, total in self._totals.items()}

    def plan(self, inputs: Any, target: Tensor) -> Plan:
        """Check the network and the criterion for batches like this one, which may be empty."""
        batch = _as_rows(inputs, target)
        self._is_regrouped(batch)
        return self._plan(batch)

    def add(self, inputs: Any, target: Tensor, *, at_a_time: int | None = None) -> Tensor:
        """Add the records' clipped gradients, `at_a_time` rows per pass, and return their unclipped norms."""
        batch, sensitivity = _as_rows(inputs, target), self.clipping.sensitivity
        self._sensitivities.append(sensitivity.clone() if isinstance(sensitivity, Tensor) else sensitivity)
        if len(target) == 0:
            return self.flat.new_zeros(0)
        if not self._is_regrouped(batch):
            return self._add_alike(batch, at_a_time)
        norms = torch.empty(len(target) // self._views, dtype=self.dtype, device=self.device)
        for records, alike in self._padding.by_width(batch, self._views, padding_token(self.model)):
            norms[records] = self._add_alike(alike, at_a_time)
        return norms

    def _plan(self, batch: Batch) -> Plan:
        with torch.enable_grad():
            return self._planner.plan(self._outputs, self.criterion, self.parameters, batch)

    def _is_regrouped(self, batch: Batch) -> bool:
        """Whether the batch has padding that may be changed. If it is read, batches must be of one width."""
        padding = self._padding
        if not padding.observe(batch):
            return False
        widest = padding.at_width(batch.select(slice(0)), max(padding.widths), 0)
        with torch.enable_grad(), _full_precision(self.device):
            if self._planner.ignores_padding(self._outputs, self.criterion, self.parameters, widest, padding):
                return True
        if len(padding.widths) > 1:
            raise ValueError(
                "The network or the loss changes with the amount of padding, so padding to the longest couples "
                "records. Leave out the positions where `attention_mask` is 0 or the label is -100, or pad every "
                "record to one fixed length."
            )
        return False

    def _add_alike(self, batch: Batch, at_a_time: int | None) -> Tensor:
        plan, target, task = self._plan(batch), batch.target, self._outputs.task
        if target.device.type == "cpu":
            if task is not None:
                task.check_targets(torch.zeros(()).expand(len(target), *plan.output_shape), target)
            elif target.ndim == 1 and not target.is_floating_point():
                indices_in_range("label", target, max((2, *plan.output_shape[-1:])))
        general = sum(self.parameters[name].numel() for name in plan.general)
        at_a_time = at_a_time or (_RECORDS_ON_CPU if self.device.type == "cpu" else len(target))
        rows = self._views * max(1, min(at_a_time, _GENERAL_ELEMENTS // max(1, general)) // self._views)
        # Anomaly detection would raise on a record whose gradient is NaN.
        with torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
            parts = (batch.select(slice(start, start + rows)) for start in range(0, len(target), rows))
            return torch.cat([self._add_part(plan, part.inputs, part.target) for part in parts])

    def _add_part(self, plan: Plan, inputs: Any, target: Tensor) -> Tensor:
        with kept_buffers(self.model, self.criterion):
            forms = self._by_book_keeping(plan, inputs, target)
            general = {name: value for name, value in self.parameters.items() if forms is None or name in plan.reasons}
            forms = forms or {}
            if general:
                for name, rows in gradients_alone(self._outputs, self.criterion, general, inputs, target).items():
                    rows = rows.to(self.dtype)
                    forms[name] = Dense(rows if self._views == 1 else rows.unflatten(0, (-1, self._views)).mean(1))
        with torch.no_grad(), _full_precision(self.device):
            squares = [form.squared_norms() for form in forms.values()] or [
                self.flat.new_zeros(len(target) // self._views)
            ]
            norms = torch.stack(squares).sum(0).sqrt()
            is_finite = norms.isfinite()
            weights = torch.where(is_finite, self.clipping.weights(norms), 0).to(norms.dtype)
            # Looking first saves a copy of every activation, but would make an accelerator wait.
            dropped = None if norms.device.type == "cpu" and is_finite.all() else ~is_finite
            for name in list(forms):
                forms.pop(name).add_to(self._totals[name], weights, dropped)
        return norms

    def _by_book_keeping(self, plan: Plan, inputs: Any, target: Tensor) -> dict[str, Form] | None:
        """None if this pass did not go as the plan says, so that nothing is known about its rows."""
        parameters = {name: weight for name, weight in self.parameters.items() if name not in plan.reasons}
        if not parameters:
            return {}
        with Trace(parameters, len(target) // self._views, self.dtype, self._views) as trace:
            logits = self._outputs(copied(inputs) if plan.edits_inputs else inputs)
        if not trace.unsound and trace.layout == plan.layout and logits.shape[:1] == target.shape[:1]:
            with _full_precision(self.device):
                losses = losses_alone(self.criterion, logits.to(self.dtype), target)
                trace.backward(losses, torch.full_like(losses, 1 / self._views))
            if not trace.unsound:
                return trace.forms
        return None


def _as_rows(inputs: Any, target: Tensor) -> Batch:
    inputs = map_inputs(Tensor.detach, inputs)
    if not all(isinstance(values, Tensor) and values.shape[:1] == target.shape[:1] for values in tree_leaves(inputs)):
        raise ValueError("Private training needs the inputs as a tensor, or a mapping of them, with a row per target.")
    return Batch(inputs, target)


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Norms must describe the very sums they bound, so neither may use autocast, TF32 or bf16 products."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        # The older switch must stay in step with the newer ones. It cannot be read once a program has set those.
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        library: Any = torch.backends.cudnn if device.type == "cuda" else torch.backends.mkldnn
        matmul = torch.backends.cuda.matmul if device.type == "cuda" else library.matmul
        for operation in (matmul, library.conv, library.rnn):
            if (precision := operation.fp32_precision) not in ("ieee", "none"):
                stack.callback(_restore_precision, operation, precision)
                operation.fp32_precision = "ieee"
        yield


def _restore_precision(operation: Any, precision: str) -> None:
    # An operation that only inherited its setting must go on following its backend's.
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
