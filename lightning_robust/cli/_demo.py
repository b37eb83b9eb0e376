"""``lightning-robust demo``."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from lightning_robust.data import LongTailedDataModule
from lightning_robust.methods import ERM
from lightning_robust.reports import Comparison, compare, repair
from lightning_robust.workflows._trial import Trial
from lightning_robust.workflows.compare._tables import format_estimate


@dataclass(frozen=True)
class _Problem:
    name: str
    metric: str
    #: The baseline, then the method.
    methods: Mapping[str, Any]
    data: Mapping[str, Any]
    shared: Mapping[str, Any]
    epochs: int = 20


def _spec(name: str, **arguments: Any) -> dict[str, Any]:
    return {"class_path": name, "init_args": arguments}


_ADAM = {"learning_rate": 5e-3, "scheduler": "CosineDecay"}
_PROBLEMS = (
    _Problem(
        "corruption",
        "worst_group_corrupted_accuracy",
        {"SAM": "SAM", "FairSAM": "FairSAM"},
        _spec("CorruptedDataModule", corruptions=["gaussian_noise", "impulse_noise"], severities=[5]),
        _ADAM,
    ),
    _Problem(
        "long tail",
        "worst_class_accuracy",
        {"ERM": "ERM", "CAR": "CAR"},
        _spec("LongTailedDataModule", imbalance_ratio=20, batch_size=32),
        {**_ADAM, "model": "linear", "learning_rate": 0.03},
    ),
    _Problem(
        "attack",
        "balanced_robust_accuracy",
        {"PGD training": "AdversarialTraining", "MCAT": "MCAT"},
        _spec("LongTailedDataModule", imbalance_ratio=10, batch_size=32),
        {**_ADAM, "attack": _spec("PGD", eps=0.1, steps=5)},
    ),
    _Problem(
        "privacy",
        "worst_class_accuracy",
        {
            "unbounded clipping": _spec("DPSGD", clipping=_spec("BoundedAdaptiveClipping", lower_bound=0.0)),
            "bounded clipping": "DPSGD",
        },
        _spec("LongTailedDataModule", profile="single", rare_class=8, imbalance_ratio=3, batch_size=256),
        {
            "model": "linear",
            "model_options": {"mean": 0.3, "std": 0.4},
            "target_epsilon": 8.0,
            "optimizer": _spec("SGD", lr=2.0),
            "scheduler": "CosineDecay",
        },
        epochs=60,
    ),
    _Problem(
        "lighting shift",
        "shifted_accuracy",
        {"ERM": "ERM", "PMH": _spec("PMH", covariance=_spec("PairEstimator", rank=8))},
        _spec("ShiftedDataModule"),
        _ADAM,
    ),
)


def demo(*, seeds: int = 3, output_dir: Path | None = None) -> int:
    """Repair a model, then train each of the five methods beside its baseline, on the 8×8 digits. Needs no download.

    Args:
        seeds: How many seeds to average.
        output_dir: Keep the checkpoints, tables and plots here. By default nothing is kept.
    """
    console = Console(highlight=False)
    table = Table(
        box=box.SIMPLE_HEAD,
        caption=f"Test accuracy in percent: mean ± 95% interval over {seeds} seed{'s' * (seeds != 1)}. The digits "
        "are tiny and have no demographics (light and heavy strokes stand in), so this shows how the methods run, "
        "not which is best.",
    )
    for heading in ("problem, measure", "method", "overall", "measure", "gain"):
        table.add_column(heading, justify="left" if "method" in heading or "," in heading else "right")
    failed = False
    with TemporaryDirectory() as scratch:
        console.print("repair: a linear model that was trained on long-tailed digits", style="bold")
        _repair((output_dir or Path(scratch)) / "repair", console, is_kept=output_dir is not None)
        for problem in _PROBLEMS:
            console.print(f"{problem.name}: {' against '.join(reversed(list(problem.methods)))}", style="bold")
            comparison = compare(
                problem.methods,
                problem.data,
                shared=problem.shared,
                trainer={"max_epochs": problem.epochs, "limit_val_batches": 0, "accelerator": "cpu"},
                seeds=seeds,
                output_dir=(output_dir or Path(scratch)) / problem.name.replace(" ", "_"),
            )
            _add_rows(table, problem, comparison)
            failed |= bool(comparison.failures)
    console.print(table)
    return int(failed)


def _repair(folder: Path, console: Console, *, is_kept: bool) -> None:
    data = LongTailedDataModule(imbalance_ratio=30, val_fraction=0.2)
    options = {"max_epochs": 20, "limit_val_batches": 0, "accelerator": "cpu"}
    model = Trial(partial(ERM, "linear", learning_rate=0.01), data, options).fit()
    lines = str(repair(model, data, folder, verbose=False)).splitlines()
    # The last two name the files.
    console.print("\n".join(lines if is_kept else lines[:-2]) + "\n", markup=False)


def _add_rows(table: Table, problem: _Problem, comparison: Comparison) -> None:
    metric = problem.metric
    labels = (problem.name, metric.removesuffix("_accuracy").replace("_", " "))
    for label, method in zip(labels, comparison.methods, strict=True):
        is_baseline = method == comparison.baseline
        table.add_row(
            label,
            method,
            format_estimate(comparison.estimate(method, "accuracy"), "accuracy"),
            format_estimate(comparison.estimate(method, metric), metric),
            "" if is_baseline else format_estimate(comparison.difference(method, metric), metric, signed=True),
            end_section=not is_baseline,
        )
