"""The sum of clipped per-record gradients."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_robust._checks import indices_in_range
from lightning_robust.losses._base import CrossEntropyLoss, LossFunction
from lightning_robust.privacy._alone import gradients_alone, losses_alone
from lightning_robust.privacy._clipping import Clipping
from lightning_robust.privacy._forms import Dense, Form
from lightning_robust.privacy._plan import Plan, Planner, kept_buffers
from lightning_robust.privacy._trace import Trace

_CROSS_ENTROPY = CrossEntropyLoss()
# The general route holds at most this many gradient entries at a time: 1 GB in fp32.
_GENERAL_ELEMENTS = 2**28
# Book-keeping holds every layer's input and output gradient at once, and a CPU is no quicker on more records.
_RECORDS_ON_CPU = 1024
# A plan costs many passes, and `clipped_gradients` has no object of its own in which to keep one.
_planners: WeakKeyDictionary[nn.Module, Planner] = WeakKeyDictionary()


def clipped_gradients(
    model: nn.Module, inputs: Tensor, target: Tensor, clipping: Clipping, criterion: LossFunction | None = None
) -> tuple[dict[str, Tensor], Tensor]:
    """Clip each record's gradient and add them up. Nothing here is private until noise is added.

    The network's ``.grad``, buffers and the rule's bound are left alone. A record whose gradient is not finite adds
    nothing. A network or criterion that couples records is refused.

    Returns:
        The sum for each trainable parameter by name, in fp32 or wider, and the unclipped norms ``(B,)``.

    >>> from lightning_robust.privacy import ConstantClipping
    >>> sums, norms = clipped_gradients(nn.Linear(4, 2), torch.rand(3, 4), torch.tensor([0, 1, 1]), ConstantClipping())
    >>> sums["weight"].shape, norms.shape
    (torch.Size([2, 4]), torch.Size([3]))
    """
    total = ClippedSum(model, clipping, criterion, _planners.setdefault(model, Planner()))
    norms = total.add(inputs, target)
    return total.by_name(), norms


class ClippedSum:
    """A running sum over any number of batches. It takes up memory only once the first backward pass is over."""

    def __init__(
        self,
        model: nn.Module,
        clipping: Clipping,
        criterion: LossFunction | None = None,
        planner: Planner | None = None,
    ) -> None:
        self.model, self.clipping, self._planner = model, clipping, planner or Planner()
        self.criterion = _CROSS_ENTROPY if criterion is None else criterion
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

    def plan(self, inputs: Tensor, target: Tensor) -> Plan:
        """Check the network and the criterion for batches like this one, which may be empty."""
        if not isinstance(inputs, Tensor) or len(inputs) != len(target):
            raise ValueError("Private training needs the inputs as one tensor with a row for each label.")
        with torch.enable_grad():
            return self._planner.plan(self.model, self.criterion, self.parameters, inputs, target)

    def add(self, inputs: Tensor, target: Tensor, *, at_a_time: int | None = None) -> Tensor:
        """Add the records' clipped gradients, `at_a_time` of them per pass, and return their unclipped norms."""
        plan, sensitivity = self.plan(inputs, target), self.clipping.sensitivity
        self._sensitivities.append(sensitivity.clone() if isinstance(sensitivity, Tensor) else sensitivity)
        if len(inputs) == 0:
            return self.flat.new_zeros(0)
        if target.device.type == "cpu" and target.ndim == 1 and not target.is_floating_point():
            indices_in_range("label", target, max(2, plan.outputs))
        general = sum(self.parameters[name].numel() for name in plan.general)
        at_a_time = at_a_time or (_RECORDS_ON_CPU if self.device.type == "cpu" else len(inputs))
        size = min(at_a_time, max(1, _GENERAL_ELEMENTS // max(1, general)))
        # Anomaly detection would raise on a record whose gradient is NaN.
        with torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
            parts = zip(inputs.detach().split(size), target.split(size), strict=True)
            return torch.cat([self._add_part(plan, *part) for part in parts])

    def _add_part(self, plan: Plan, inputs: Tensor, target: Tensor) -> Tensor:
        with kept_buffers(self.model, self.criterion):
            forms = self._by_book_keeping(plan, inputs, target)
            general = {name: value for name, value in self.parameters.items() if forms is None or name in plan.general}
            forms = forms or {}
            if general:
                rows = gradients_alone(self.model, self.criterion, general, inputs, target)
                forms.update({name: Dense(values.to(self.dtype)) for name, values in rows.items()})
        with torch.no_grad(), _full_precision(self.device):
            squares = [form.squared_norms() for form in forms.values()] or [self.flat.new_zeros(len(inputs))]
            norms = torch.stack(squares).sum(0).sqrt()
            is_finite = norms.isfinite()
            weights = torch.where(is_finite, self.clipping.weights(norms), 0).to(norms.dtype)
            # Looking first saves a copy of every activation, but would make an accelerator wait.
            dropped = None if norms.device.type == "cpu" and is_finite.all() else ~is_finite
            for name in list(forms):
                forms.pop(name).add_to(self._totals[name], weights, dropped)
        return norms

    def _by_book_keeping(self, plan: Plan, inputs: Tensor, target: Tensor) -> dict[str, Form] | None:
        """None if this pass did not go as the plan says, so that nothing is known about its rows."""
        parameters = {name: weight for name, weight in self.parameters.items() if name not in plan.general}
        if not parameters:
            return {}
        with Trace(parameters, len(inputs), self.dtype) as trace:
            logits = self.model(inputs.clone() if plan.edits_inputs else inputs)
        if not trace.unsound and trace.layout == plan.layout and logits.shape[:1] == inputs.shape[:1]:
            with _full_precision(self.device):
                losses = losses_alone(self.criterion, logits.to(self.dtype), target)
                trace.backward(losses, torch.ones_like(losses))
            if not trace.unsound:
                return trace.forms
        return None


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
