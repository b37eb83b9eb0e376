"""Book-keeping (Bu et al., 2023): one forward and one backward pass that yield per-record gradients.

A call that has a rule runs on a detached copy of its parameter, so autograd spends nothing on weight gradients.
That also makes any other use of the parameter visible: autograd then still reaches it.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_robust.privacy._forms import Dense, Form
from lightning_robust.privacy._rules import RULES, Arguments, Rule

Layout = dict[str, list[tuple[int, ...]]]
ROWS_ARE_NOT_RECORDS = "the first axis of its layer's input does not run over the records"

_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.unsqueeze, torch.reshape, torch.unsqueeze}
_READS_VALUES = {
    *(getattr(Tensor, name) for name in ("__bool__", "__int__", "__float__", "__index__", "__array__")),
    *(getattr(Tensor, name) for name in ("item", "tolist", "numpy", "equal", "allclose", "nonzero")),
    *(torch.equal, torch.allclose, torch.nonzero),
}
# Hugging Face looks whether a mask hides anything only to pick between attention kernels that give one result.
_READS_HARMLESSLY = "transformers.masking_utils"
# For each function that sorts, the place of `dim` among its arguments.
_SORTS = {
    getattr(owner, name): place
    for owner in (torch, Tensor)
    for name, place in (("sort", 1), ("argsort", 1), ("topk", 2))
}
_PICKS_ROWS = {
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("msort", "unique", "argwhere", "masked_select")),
    torch.randperm,
}


class Trace(TorchFunctionMode):
    """Run the network inside this context, then call `backward`.

    Attributes:
        layout: For each parameter, the output shape per view of every call that used it.
        unsound: Parameters whose gradient this pass cannot give, each with the reason.
        forms: The per-record gradients of the others, after `backward`.
    """

    def __init__(self, parameters: Mapping[str, Tensor], records: int, dtype: torch.dtype, views: int = 1) -> None:
        super().__init__()
        self.parameters, self.records, self.dtype = parameters, records, dtype
        self.layout: Layout = defaultdict(list)
        self.unsound: dict[str, str] = {}
        self.forms: dict[str, Form] = {}
        # The tensors are kept so that their ids are not reused.
        self._known = {id(parameter): (name, parameter) for name, parameter in parameters.items()}
        self._anchor = torch.zeros((), requires_grad=True)
        self._rows, self._rows_are_in_order = records * views, True
        self._looked_up = torch.Size()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and len(args) > 1:
            args = (self._for_each_row(*args[:2]), *args[1:])
        if (rule := RULES.get(func)) is not None and len(args) <= len(rule.names):
            call = {**dict(zip(rule.names, args, strict=False)), **kwargs}
            names = {
                role: self._known[id(call[role])][0]
                for role in rule.roles
                if id(call.get(role)) in self._known and rule.applies(call, role)
            }
            if names and torch.is_grad_enabled():
                return self._record(func, rule, call, names, len(args))
        result = func(*args, **kwargs)
        if func in _RESHAPES and args and id(args[0]) in self._known and result.requires_grad:
            self._known[id(result)] = (self._known[id(args[0])][0], result)
        elif func in _READS_VALUES:
            # Python now holds a value of the batch, so one record may decide the path of the others.
            if (caller := _caller()) != _READS_HARMLESSLY:
                self.give_up(self.parameters, f"{caller} reads a tensor's value, on which the pass may branch")
        elif _may_move_rows(func, args, kwargs):
            self._rows_are_in_order = False
        return result

    def backward(self, outputs: Tensor, grads: Tensor, *, retain_graph: bool = False) -> None:
        """Propagate `grads`, the gradient at `outputs`."""
        if outputs.requires_grad:
            sources = [self._anchor, *self.parameters.values()]
            reached = torch.autograd.grad(outputs, sources, grads, allow_unused=True, retain_graph=retain_graph)
            names = [name for name, grad in zip(self.parameters, reached[1:], strict=True) if grad is not None]
            self.give_up(names, "it is used in an operation that has no rule for per-record gradients")

    def give_up(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            self.unsound.setdefault(name, reason)

    def receive(self, rule: Rule, call: Arguments, names: Mapping[str, str], grads: Tensor) -> None:
        """Take the gradient at one call's output."""
        grads = grads.to(self.dtype)
        for role, name in names.items():
            form = rule.form(call, role, grads, self.records)
            self.forms[name] = Dense(self.forms[name].dense() + form.dense()) if name in self.forms else form

    def _for_each_row(self, indices: Tensor, table: Tensor) -> Tensor:
        """Positions ``(1, T)`` that follow tokens ``(B, T)`` are looked up per row, so their gradients stay apart."""
        tokens, self._looked_up = self._looked_up, indices.shape
        is_shared = indices.ndim == 2 and indices.shape == (1, *tokens[1:])
        return indices.expand(tokens) if is_shared and id(table) in self._known else indices

    def _record(self, func: Any, rule: Rule, call: Arguments, names: Mapping[str, str], positional: int) -> Tensor:
        call.update({role: call[role].detach() for role in names})
        values = list(call.values())
        keywords = dict(list(call.items())[positional:])
        # An in-place operation on a view takes the view's own node, and its hook, out of the graph.
        is_folded = func is F.linear and positional > 0 and call["input"].ndim > 2
        if is_folded:
            values[0] = values[0].flatten(0, -2)
            call["input"] = values[0].view(call["input"].shape)
        output = func(*values[:positional], **keywords)
        output = output.clone() if output._is_view() else output
        shape = (*call["input"].shape[:-1], output.shape[-1]) if is_folded else tuple(output.shape)
        if not self._rows_are_in_order:
            self.give_up(names.values(), "its layer follows a sort or a selection of rows")
        elif shape[0] % self._rows or output.numel() == 0:
            self.give_up(names.values(), ROWS_ARE_NOT_RECORDS)
        else:
            for name in names.values():
                self.layout[name].append((shape[0] // self._rows, *shape[1:]))
            output = _Attach.apply(output, self._anchor)
            kept = {name: value.detach() if isinstance(value, Tensor) else value for name, value in call.items()}
            output.register_hook(partial(self._on_gradient, rule, kept, _versions(kept), names))
        return output.view(shape) if is_folded else output

    def _on_gradient(
        self, rule: Rule, call: Arguments, versions: list[int], names: Mapping[str, str], grads: Tensor | None
    ) -> None:
        if _versions(call) != versions:
            self.give_up(names.values(), "its layer's input is later changed in place")
        elif grads is not None:
            self.receive(rule, dict(call), names, grads)
        self.release(call)

    def release(self, call: Arguments) -> None:
        """Let go of a call's input as soon as it has been used."""
        call.clear()


class _Attach(torch.autograd.Function):
    """Makes a tensor depend on the anchor without a copy, so that the backward pass must come by it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grads, None


def _caller() -> str:
    """The module, outside torch and this file, whose code is running."""
    frame = inspect.currentframe()
    while frame is not None and ((name := frame.f_globals.get("__name__", "")) == __name__ or name[:6] == "torch."):
        frame = frame.f_back
    return name


def _may_move_rows(func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether rows may now be arranged by their values, such as by length. Made-up records need not show that."""
    if func in _SORTS:
        values, place = args[0] if args else kwargs["input"], _SORTS[func]
        return (args[place] if len(args) > place else kwargs.get("dim", -1)) in (0, -values.ndim)
    if func is Tensor.__getitem__:
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        return isinstance(index, Tensor) and index.dtype == torch.bool
    return func in _PICKS_ROWS or (func is torch.where and len(args) + len(kwargs) == 1)


def _versions(call: Arguments) -> list[int]:
    return [value._version for value in call.values() if isinstance(value, Tensor)]
