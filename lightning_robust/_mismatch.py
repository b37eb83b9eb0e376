"""Which ``task=`` to suggest when targets or outputs do not suit the one that was given."""

from typing import Any

from torch import Tensor


def shape_of(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def advice_for_targets(target: Any, task: str | None) -> str:
    """A sentence that names the tasks, other than `task`, that take such targets. Empty if there is none."""
    return _advice("targets", _taking_targets(target) if isinstance(target, Tensor) else [], task)


def advice_for_outputs(outputs: Any, task: str | None) -> str:
    """As :func:`advice_for_targets`, for what a network returned."""
    return _advice("outputs", _taking_outputs(outputs) if isinstance(outputs, Tensor) else [], task)


def _advice(kind: str, names: list[str], task: str | None) -> str:
    choices = " or ".join(f"task={name!r}" for name in names if name != task)
    return f" For such {kind} pass {choices}." if choices else ""


def _taking_targets(target: Tensor) -> list[str]:
    target = target.squeeze(1) if target.ndim > 1 else target
    values = target.double()
    is_whole, is_binary = values.eq(values.round()).all(), ((values == 0) | (values == 1)).all()
    if target.ndim == 1:
        return ["binary", "multiclass"] if is_binary else ["multiclass", "regression"] if is_whole else ["regression"]
    if target.ndim == 2:
        is_tokens = not target.is_floating_point()
        return ["multilabel"] if is_binary else ["causal_lm", "regression"] if is_tokens else ["regression"]
    if target.ndim == 3 and is_whole:
        return ["preference"] if target.shape[1] == 2 else ["segmentation"]
    return []


def _taking_outputs(outputs: Tensor) -> list[str]:
    if outputs.ndim == 1 or outputs.shape[1:] == (1,):
        return ["binary", "regression"]
    return {2: ["multiclass", "multilabel", "regression"], 3: ["causal_lm"], 4: ["segmentation"]}.get(outputs.ndim, [])
