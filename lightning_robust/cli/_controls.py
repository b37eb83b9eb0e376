"""``lightning-robust controls``."""

from typing import Any

from lightning.pytorch import LightningModule

from lightning_robust import reports
from lightning_robust.cli._flags import flags_of
from lightning_robust.cli._outcome import print_outcome

MODEL_CLASS = LightningModule


@flags_of(reports.controls, skip={"progress"})
def controls(**options: Any) -> int:
    """Train PMH beside ERM, augmentation and its controls, and say which of the theory's predictions held."""
    report = reports.controls(**options)
    return print_outcome(report.comparison, options["output_dir"], summary=str(report))
