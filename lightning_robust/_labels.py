"""The rules of single-label classification, for the default task and for the pieces that serve only that task."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_robust._mismatch import advice_for_outputs, advice_for_targets, shape_of


def hard_labels(target: Tensor) -> Tensor:
    """Class indices ``(B,)``. A soft label counts as its likeliest class."""
    if target.ndim == 1:
        return target
    if target.device.type == "cpu":  # Elsewhere the check waits for the device, and is left to the task.
        check_soft_labels(target)
    return target.argmax(1)


def check_soft_labels(target: Tensor) -> None:
    """Refuse rows that are not probabilities of classes, as MixUp's and smoothed labels are."""
    rows = target.detach().float()
    # The margin is for labels that were cast to half precision.
    is_right = (rows >= -1e-3).all(1) & ((rows.sum(1) - 1).abs() <= 0.02)
    if not is_right.all():
        kind = "multi-label" if ((rows == 0) | (rows == 1)).all() else "real-valued"
        raise ValueError(
            f"The targets look {kind}: a row of soft labels must be probabilities that sum to 1. The multiclass task "
            f"takes one class per sample.{advice_for_targets(target, 'multiclass')}"
        )


def is_unanswered(preds: Tensor) -> Tensor:
    """Where a label, or any score along the class axis, is NaN. That is never a right answer."""
    return preds.isnan().any(1) if preds.ndim > 1 else preds.isnan()


def predicted_labels(logits: Tensor) -> Tensor:
    """The class of each row, with -1 for a NaN output, which argmax would pick."""
    return logits.argmax(1).masked_fill(is_unanswered(logits), -1)


def unwrap_logits(returned: Any) -> Any:
    """The ``logits`` of a mapping or of an output object, as Hugging Face networks return; else `returned`.

    torchvision's segmentation networks call them ``out``.
    """
    if isinstance(returned, Mapping):
        return returned.get("logits", returned.get("out", returned))
    return getattr(returned, "logits", returned)


def check_logits(returned: Any) -> Tensor:
    """The logits in what a network `returned`, if they are one score per sample and class."""
    logits = unwrap_logits(returned)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        raise ValueError(
            f"The network returned {shape_of(logits)}. It must return a tensor with one logit per class, "
            f"(batch, classes), also for two classes.{advice_for_outputs(logits, 'multiclass')}"
        )
    return logits
