"""For each torch function that takes a parameter: per-record gradients from its input and its output's gradient.

Every function here treats the rows of its first axis separately. Whether those rows belong to records, in order,
is for the caller to establish.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust.privacy._convolution import Convolution, Geometry
from lightning_robust.privacy._forms import Dense, Form, Lookup, Outer

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    """How to handle one function.

    Attributes:
        names: The function's arguments, in order.
        roles: The arguments that may be parameters.
        form: From the arguments, a role, the output's gradient and the number of records.
        applies: Whether the rule holds for these arguments and this role.
    """

    names: Sequence[str]
    roles: Sequence[str]
    form: Callable[[Arguments, str, Tensor, int], Form]
    applies: Callable[[Arguments, str], bool] = lambda *_: True


def _linear(call: Arguments, role: str, grads: Tensor, records: int) -> Form:
    grads = grads.reshape(records, 1, -1, grads.shape[-1])
    if role == "bias":
        return Dense(grads.sum(2) if grads.shape[2] > 1 else grads)
    fan_in = call["input"].shape[-1]
    inputs = call["input"].reshape(records, 1, -1, fan_in)
    return Outer(inputs, grads, lambda rows: rows, fan_in).cheapest()


def _transposed_linear(call: Arguments, role: str, grads: Tensor, records: int) -> Form:
    """GPT-2's layers, whose weight is ``(inputs, outputs)``. The two factors change places."""
    if role == "input":
        return _linear(call, "bias", grads, records)
    return _linear({"input": grads}, "weight", call["mat1"].to(grads.dtype), records)


def _convolution(call: Arguments, role: str, grads: Tensor, records: int) -> Form:
    if role == "bias":
        return _per_channel(grads, records)
    options = {name: call[name] for name in ("stride", "padding", "dilation", "groups") if name in call}
    inputs, grads = (rows.unflatten(0, (records, -1)) for rows in (call["input"], grads))
    return Convolution(inputs, grads, Geometry.of(call["weight"], **options)).cheapest()


def _per_channel(values: Tensor, records: int) -> Form:
    values = values.sum(tuple(range(2, values.ndim))) if values.ndim > 2 else values
    return Dense(values.unflatten(0, (records, -1)).sum(1))


def _group_norm(call: Arguments, role: str, grads: Tensor, records: int) -> Form:
    if role == "weight":
        # Unlike F.group_norm, this accepts a single record with one value per group.
        grads = torch.group_norm(call["input"].to(grads.dtype), call["groups"], eps=call.get("eps", 1e-5)).mul_(grads)
    return _per_channel(grads, records)


def _fixed_batch_norm(call: Arguments, role: str, grads: Tensor, records: int) -> Form:
    if role == "weight":
        inputs, mean, variance = (call[name].to(grads.dtype) for name in ("input", "running_mean", "running_var"))
        grads = F.batch_norm(inputs, mean, variance, eps=call.get("eps", 1e-5)).mul_(grads)
    return _per_channel(grads, records)


def _layer_norm(call: Arguments, role: str, grads: Tensor, records: int) -> Form:
    shape = call[role].shape
    if role == "weight":
        grads = F.layer_norm(call["input"].to(grads.dtype), shape, eps=call.get("eps", 1e-5)).mul_(grads)
    return Dense(grads.reshape(records, -1, *shape).sum(1))


def _embedding(call: Arguments, _: str, grads: Tensor, records: int) -> Form:
    rows, width = call["weight"].shape
    indices, grads = call["input"].reshape(records, -1).long().contiguous(), grads.reshape(records, -1, width)
    if call.get("padding_idx") is not None:
        grads = grads.masked_fill((indices == call["padding_idx"] % rows)[..., None], 0)
    return Lookup(indices, grads, rows)


def _broadcast(call: Arguments, role: str, grads: Tensor, records: int) -> Form:
    shape = (1,) * (grads.ndim - call[role].ndim) + call[role].shape
    return Dense(grads.unflatten(0, (records, -1)).sum_to_size(records, *shape))


def _product(call: Arguments, role: str, grads: Tensor, records: int) -> Form:
    return _broadcast(call, role, grads * call[_partner(role)], records)


def _partner(role: str) -> str:
    return "other" if role == "input" else "input"


def _spans_rows(call: Arguments, role: str) -> bool:
    """Whether every row of the other operand meets the whole parameter."""
    parameter, other = call[role], call.get(_partner(role))
    if len(call) != 2 or not isinstance(other, Tensor) or other.ndim == 0:
        return False
    return parameter.ndim < other.ndim or (parameter.ndim == other.ndim and len(parameter) == 1)


def _copies_rows(call: Arguments, role: str) -> bool:
    return call[role].ndim > 0 and len(call[role]) == 1


def _by_autograd(function: Callable[..., Tensor], call: Arguments, role: str, grads: Tensor, records: int) -> Form:
    """The general route for a single call: differentiate it again for each record, vectorised."""
    fixed = {
        name: value.to(grads.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
        for name, value in call.items()
    }

    def gradient(inputs: Tensor, grad: Tensor) -> Tensor:
        def run(parameter: Tensor) -> Tensor:
            arguments = {**fixed, "input": inputs, role: parameter}
            return function(arguments.pop("input"), **arguments)

        return torch.func.vjp(run, fixed[role])[1](grad)[0]

    return Dense(torch.vmap(gradient)(*(rows.unflatten(0, (records, -1)) for rows in (fixed["input"], grads))))


def _is_batched(call: Arguments, _: str) -> bool:
    return call["input"].ndim == call["weight"].ndim


def _keeps_first_axis(call: Arguments, role: str) -> bool:
    return call["input"].ndim > call[role].ndim


def _general(function: Callable[..., Tensor], names: str, applies: Callable[[Arguments, str], bool]) -> Rule:
    return Rule(names.split(), _AFFINE, partial(_by_autograd, function), applies)


_AFFINE = ("weight", "bias")
_OPERANDS = ("input", "other")
_SUM = Rule((*_OPERANDS, "alpha"), _OPERANDS, _broadcast, _spans_rows)
_PRODUCT = Rule(_OPERANDS, _OPERANDS, _product, _spans_rows)
_CONVOLUTION = Rule(("input", *_AFFINE, "stride", "padding", "dilation", "groups"), _AFFINE, _convolution, _is_batched)
_TRANSPOSED = "input weight bias stride padding output_padding groups dilation"

RULES: dict[Callable[..., Any], Rule] = {
    F.linear: Rule(
        ("input", *_AFFINE), _AFFINE, _linear, lambda call, _: call["input"].ndim >= call["weight"].ndim == 2
    ),
    torch.addmm: Rule(
        ("input", "mat1", "mat2"),
        ("input", "mat2"),
        _transposed_linear,
        lambda call, _: len(call) == 3 and call["input"].shape == call["mat2"].shape[1:],
    ),
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], _CONVOLUTION),
    F.group_norm: Rule(("input", "groups", *_AFFINE, "eps"), _AFFINE, _group_norm),
    F.layer_norm: Rule(("input", "normalized_shape", *_AFFINE, "eps"), _AFFINE, _layer_norm, _keeps_first_axis),
    F.batch_norm: Rule(
        ("input", "running_mean", "running_var", *_AFFINE, "training", "momentum", "eps"),
        _AFFINE,
        _fixed_batch_norm,
        lambda call, _: not call.get("training"),
    ),
    F.embedding: Rule(
        ("input", "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"),
        ("weight",),
        _embedding,
        lambda call, _: call["input"].ndim > 0 and not call.get("scale_grad_by_freq"),
    ),
    # Position embeddings, layer scales and class tokens.
    **dict.fromkeys([torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__], _SUM),
    **dict.fromkeys([torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__], _PRODUCT),
    Tensor.expand: Rule(("input", *(f"size{axis}" for axis in range(8))), ("input",), _broadcast, _copies_rows),
    **{
        function: _general(function, _TRANSPOSED, _is_batched)
        for function in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
    },
    F.prelu: _general(F.prelu, "input weight", _keeps_first_axis),
    F.rms_norm: _general(F.rms_norm, "input normalized_shape weight eps", _keeps_first_axis),
    F.instance_norm: _general(
        F.instance_norm,
        "input running_mean running_var weight bias use_input_stats momentum eps",
        _keeps_first_axis,
    ),
}
