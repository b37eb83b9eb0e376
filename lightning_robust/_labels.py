"""The rules of single-label classification, for the default task and for the pieces that serve only that task."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def hard_labels(target: Tensor) -> Tensor:
    """Class indices ``(B,)``. A soft label counts as its likeliest class."""
    return target if target.ndim == 1 else target.argmax(1)


def predicted_labels(logits: Tensor) -> Tensor:
    """The class of each row, with -1 for a NaN output, which is never a right answer."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)


def unwrap_logits(returned: Any) -> Any:
    """The ``logits`` of a mapping or of an output object, as Hugging Face networks return; else `returned`."""
    return returned.get("logits", returned) if isinstance(returned, Mapping) else getattr(returned, "logits", returned)


def check_logits(returned: Any) -> Tensor:
    """The logits in what a network `returned`, if they are one score per sample and class."""
    logits = unwrap_logits(returned)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ValueError(
            f"The network returned {got}. It must return a tensor with one logit per class, (batch, classes), "
            "also for two classes."
        )
    return logits
