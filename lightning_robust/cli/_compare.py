"""``lightning-robust compare``."""

from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningDataModule

from lightning_robust import reports
from lightning_robust.cli._outcome import print_outcome

DESCRIBED = {"data": LightningDataModule}


def compare(
    *,
    methods: dict[str, Any] | list[str],
    data: dict[str, Any],
    trainer: dict[str, Any] | None = None,
    shared: dict[str, Any] | None = None,
    seeds: int | list[int] = 3,
    baseline: str | None = None,
    output_dir: Path = Path("runs/compare"),
    stage: Literal["test", "val"] = "test",
    metrics: list[str] | None = None,
    select: list[str] | str = "balanced_accuracy",
    tuning_seeds: int | list[int] = 1,
    seeded_data_arguments: list[str] | None = None,
) -> int:
    """Train methods over seeds on one dataset. Run it again to resume.

    Args:
        methods: A list of class names or config files, or a dict of methods by label.
        data: The DataModule.
        trainer: Options of Lightning's Trainer.
        shared: Arguments for every method.
        seeds: The seeds, or how many.
        baseline: The label that paired differences are taken from. The first by default.
        output_dir: Where runs, tables and plots go.
        stage: The split to score on.
        metrics: The metrics to show.
        select: The validation metric, or several to average, by which a method's candidates are chosen.
        tuning_seeds: The seeds on which candidates are tried, or how many.
        seeded_data_arguments: Arguments of the DataModule that take each run's seed.
    """
    comparison = reports.compare(
        methods,
        data,
        trainer=trainer,
        shared=shared,
        seeds=seeds,
        baseline=baseline,
        output_dir=output_dir,
        stage=stage,
        metrics=metrics,
        select=select,
        tuning_seeds=tuning_seeds,
        seeded_data_arguments=seeded_data_arguments or (),
    )
    return print_outcome(comparison, output_dir)
