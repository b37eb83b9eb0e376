"""``lightning-robust search``."""

import json
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningDataModule

from lightning_robust import reports
from lightning_robust._files import printable
from lightning_robust.methods import DPSGD

DESCRIBED = {"model": DPSGD, "data": LightningDataModule}


def search(
    *,
    model: dict[str, Any],
    data: dict[str, Any],
    candidates: list[dict[str, Any]] | dict[str, list[Any]],
    trainer: dict[str, Any] | None = None,
    mean_runs: float = 10.0,
    distribution: Literal["logarithmic", "geometric", "poisson"] = "logarithmic",
    monitor: str = "val/balanced_accuracy",
    mode: Literal["max", "min"] = "max",
    output_dir: Path = Path("runs/search"),
) -> None:
    """Tune DPSGD privately: train a random number of candidates, keep the best, and report the total ε.

    Args:
        model: DPSGD, with the budget of one run.
        data: The DataModule. Its validation data must be public.
        candidates: Arguments of the model: a list of dicts, or a dict of lists whose every combination is one.
        trainer: Options of Lightning's Trainer.
        mean_runs: The expected number of runs.
        distribution: Of the number of runs.
        monitor: The logged key that ranks the runs.
        mode: Whether its largest or smallest value wins.
        output_dir: Where the best checkpoint and its privacy statement go.
    """
    print("Searching. No progress is shown, because the number of runs is secret.", flush=True)
    result = reports.private_search(
        model,
        data,
        candidates,
        trainer=trainer,
        mean_runs=mean_runs,
        distribution=distribution,
        monitor=monitor,
        mode=mode,
        output_dir=output_dir,
    )
    print(f"The search spent ε = {result.epsilon:.3f} at δ = {result.delta:g}.")
    if result.module is None:
        print("It drew no run. Searching again spends that ε again.")
    else:
        print(printable(f"Best: {json.dumps(result.candidate, default=str)}, with {monitor} = {result.score:.4f}"))
        print(printable(f"The checkpoint and its privacy statement are in {output_dir}"))
