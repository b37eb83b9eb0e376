"""``lightning-robust controls``."""

from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningDataModule, LightningModule

from lightning_robust import reports
from lightning_robust.cli._outcome import print_outcome

DESCRIBED = {"model": LightningModule, "data": LightningDataModule}


def controls(
    *,
    model: dict[str, Any],
    data: dict[str, Any],
    trainer: dict[str, Any] | None = None,
    seeds: int | list[int] = 3,
    metric: str = "shifted_accuracy",
    tolerance: float = 0.05,
    candidates: list[dict[str, Any]] | None = None,
    others: dict[str, Any] | None = None,
    output_dir: Path = Path("runs/controls"),
    stage: Literal["test", "val"] = "test",
) -> int:
    """Train PMH beside ERM, augmentation and its controls, and say which of the theory's predictions held.

    Args:
        model: The matched arm: PMH with a covariance or an estimator.
        data: The DataModule.
        trainer: Options of Lightning's Trainer.
        seeds: The seeds, or how many.
        metric: The score under the shift.
        tolerance: How close wrong-W must be to isotropic to count as acting like it.
        candidates: Sets of PMH's arguments to choose from on validation data.
        others: Further methods for the table, by label.
        output_dir: Where runs, tables, plots and the verdict go.
        stage: The split to score on.
    """
    report = reports.controls(
        model,
        data,
        trainer=trainer,
        seeds=seeds,
        metric=metric,
        tolerance=tolerance,
        candidates=candidates or (),
        others=others,
        output_dir=output_dir,
        stage=stage,
    )
    return print_outcome(report.comparison, output_dir, summary=str(report))
