"""``lightning-robust audit``."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_robust import reports
from lightning_robust.cli._flags import flags_of
from lightning_robust.cli._model_and_data import model_and_data, placement
from lightning_robust.cli._next_step import repair_command
from lightning_robust.cli._saved_models import open_model
from lightning_robust.methods._same_data import restore_states

_PYTHON_ONLY = {"datamodule", "class_names", "group_names", "class_counts", "epochs", "next_step", "verbose"}
_PYTHON_ONLY |= {"accelerator"}


def from_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    return {"next_step": repair_command(arguments)}


@flags_of(reports.audit, skip=_PYTHON_ONLY)
@flags_of(model_and_data)
def audit(
    *,
    baseline_ckpt_path: str | None = None,
    baseline: nn.Module | str | None = None,
    checks: list[str] | str = "all",
    slices: bool = False,
    **options: Any,
) -> int:
    """Find a model's weak classes, groups and conditions. The exit status is 1 if a threshold fails.

    Args:
        baseline_ckpt_path: As `ckpt_path`, for a second model to show beside the first.
        baseline: As `model`, for the second model.
        checks: The sections to measure, such as [classes,groups].
        slices: Also search for weak slices, which need no group labels.
    """
    device = placement(options["device"], options)[0]
    saved, data, options = model_and_data(**options)
    if baseline_ckpt_path is not None or baseline is not None:
        other = open_model(baseline_ckpt_path, baseline, data, task=options.get("task"))
        restore_states([saved.data_state(data), other.data_state(data)], data)
        options = {"baseline": other.module.to(device), "baseline_name": other.name, **options}
    options = {"name": saved.name, **options}
    report = reports.audit(saved.module, data, checks=checks, slices=slices, epochs=saved.epochs, **options)
    return 0 if report.passed else 1
