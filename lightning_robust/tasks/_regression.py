"""One real value per sample, or several."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_robust._labels import unwrap_logits
from lightning_robust._precision import at_least_fp32
from lightning_robust.tasks._base import Columns, Task, worst_group, wrong_outputs, wrong_targets


class Regression(Task):
    """Outputs and targets ``(B,)`` or ``(B, T)``, trained on the squared error.

    Errors are in the targets' own units, and means run over samples and targets alike.

    >>> import torch
    >>> Regression().scores(torch.tensor([[1.0, 5.0]]), torch.tensor([[2.0, 2.0]]))["absolute_error"]
    tensor([2.])
    """

    name = "regression"

    def read_target(self, target: Tensor) -> Tensor:
        if not isinstance(target, Tensor) or target.ndim not in (1, 2):
            raise wrong_targets(self, target, "numbers of shape (batch,) or (batch, targets)")
        return at_least_fp32(target)

    def read_outputs(self, returned: Any) -> Tensor:
        values = unwrap_logits(returned)
        if not isinstance(values, Tensor) or values.ndim > 2:
            raise wrong_outputs(self, values, "one value per target, (batch,) or (batch, targets)")
        return values if values.ndim == 2 else values.reshape(-1, 1)

    def check_targets(self, outputs: Tensor, target: Tensor) -> None:
        if (len(target), target[0].numel()) != outputs.shape:
            raise wrong_targets(self, target, f"one target for each of the outputs, {tuple(outputs.shape)}")
        if not target.isfinite().all():
            raise ValueError("A regression target is NaN or infinite. Leave that sample out, or fill in its target.")

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        return _errors(outputs, target).square().mean(1)

    def scores(self, outputs: Tensor, target: Tensor) -> Columns:
        errors = _errors(outputs, target)
        return {
            "loss": self.losses(outputs, target),
            "absolute_error": errors.abs().mean(1),
            "squared_error": errors.square().mean(1),
        }

    def summarise(self, columns: Columns) -> Mapping[str, Tensor | float]:
        return {
            "loss": columns["loss"].mean(),
            "mae": columns["absolute_error"].mean(),
            "rmse": columns["squared_error"].mean().sqrt(),
            "worst_group_mae": worst_group(columns, lambda own: own["absolute_error"].mean(), highest=True),
        }

    def predict(self, outputs: Tensor) -> Tensor:
        """The values, ``(B, T)``."""
        return at_least_fp32(outputs)


def _errors(outputs: Tensor, target: Tensor) -> Tensor:
    return (at_least_fp32(outputs) - target.reshape(outputs.shape)).reshape(len(target), -1)
