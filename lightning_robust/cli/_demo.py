"""``lightning-robust demo``."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.console import Console

from lightning_robust._checks import whole_number
from lightning_robust._files import printable
from lightning_robust.data import LongTailedDataModule
from lightning_robust.methods import ERM
from lightning_robust.reports import Comparison, compare, repair
from lightning_robust.workflows._trial import Trial
from lightning_robust.workflows.compare._comparison import Estimate


@dataclass(frozen=True)
class _Problem:
    name: str
    metric: str
    #: The metric in words.
    measure: str
    #: The baseline, then the method.
    methods: Mapping[str, Any]
    data: Mapping[str, Any]
    shared: Mapping[str, Any]
    epochs: int = 8


def _spec(name: str, **arguments: Any) -> dict[str, Any]:
    return {"class_path": name, "init_args": arguments}


_LINEAR = {"model": "linear", "learning_rate": 0.05, "scheduler": "CosineDecay"}
_SMALL_MLP = {**_LINEAR, "model": "mlp", "model_options": {"hidden": [64]}, "learning_rate": 0.02}
_PROBLEMS = (
    _Problem(
        "long tail",
        "worst_class_accuracy",
        "Accuracy on the worst class",
        {"ordinary training": "ERM", "CAR": "CAR"},
        _spec("LongTailedDataModule", imbalance_ratio=20),
        {**_LINEAR, "learning_rate": 0.1},
        epochs=15,
    ),
    _Problem(
        "lighting shift",
        "shifted_accuracy",
        "Accuracy in uneven light",
        {"ordinary training": "ERM", "PMH": _spec("PMH", covariance=_spec("PairEstimator", rank=8))},
        _spec("ShiftedDataModule", batch_size=128),
        _SMALL_MLP,
    ),
    _Problem(
        "corruption",
        "worst_group_corrupted_accuracy",
        "The worst group's accuracy on noisy images",
        {"SAM": "SAM", "FairSAM": "FairSAM"},
        _spec("CorruptedDataModule", corruptions=["impulse_noise"], severities=[5], resamples=0),
        _LINEAR,
        epochs=4,
    ),
    _Problem(
        "attack",
        "balanced_robust_accuracy",
        "Balanced accuracy under attack",
        {"PGD training": "AdversarialTraining", "MCAT": "MCAT"},
        _spec("LongTailedDataModule", imbalance_ratio=10),
        {**_SMALL_MLP, "attack": _spec("PGD", eps=0.1, steps=2)},
    ),
    _Problem(
        "privacy",
        "worst_class_accuracy",
        "Accuracy on the worst class at ε = 8",
        {
            "unbounded clipping": _spec("DPSGD", clipping=_spec("BoundedAdaptiveClipping", lower_bound=0.0)),
            "bounded clipping": "DPSGD",
        },
        _spec("LongTailedDataModule", profile="single", rare_class=8, imbalance_ratio=1.5, batch_size=128),
        {
            "model": "linear",
            "model_options": {"mean": 0.3, "std": 0.4},
            "target_epsilon": 8.0,
            "optimizer": _spec("SGD", lr=2.0),
            "scheduler": "CosineDecay",
        },
    ),
)
_TRAINER = {"limit_val_batches": 0, "accelerator": "cpu"}


def demo(*, seeds: int = 3, output_dir: Path | None = None) -> int:
    """Repair a model, then train each of the five methods beside its baseline, on the 8×8 digits. Needs no download.

    Args:
        seeds: How many seeds to average.
        output_dir: Keep the checkpoints, tables and plots here. By default nothing is kept.
    """
    whole_number("seeds", seeds)
    console = Console(highlight=False, markup=False, emoji=False)
    failed = False
    with TemporaryDirectory() as scratch:
        folder = output_dir or Path(scratch)
        console.print("1. Repair a trained model", style="bold")
        console.print(
            "A linear model learns scikit-learn's 8×8 digits, with 30 times as many zeros as nines. Light and heavy "
            "strokes stand in for groups of people.\n"
        )
        _repair(folder / "repair", console, is_kept=output_dir is not None)
        console.print("\n2. Train with each method, beside its baseline", style="bold")
        console.print(
            f"Test figures, averaged over {seeds} seed{'s' * (seeds != 1)}. These runs are tiny and short, so they "
            "show how the methods run, not which is best."
        )
        for problem in _PROBLEMS:
            console.print(
                f"\n{problem.name.capitalize()}: {' against '.join(list(problem.methods)[::-1])}", style="bold"
            )
            comparison = compare(
                problem.methods,
                problem.data,
                shared=problem.shared,
                trainer={**_TRAINER, "max_epochs": problem.epochs},
                seeds=seeds,
                output_dir=folder / problem.name.replace(" ", "_"),
                progress=False,
            )
            console.print("\n".join(f"  {printable(line)}" for line in _outcome(problem, comparison)))
            failed |= bool(comparison.failures)
    kept = "--output_dir keeps the pages, tables and models." if output_dir is None else f"All is in {output_dir}."
    console.print(f"\n{printable(kept)}\nFor a model of your own, start with `lightning-robust repair --help`.")
    return int(failed)


def _repair(folder: Path, console: Console, *, is_kept: bool) -> None:
    data = LongTailedDataModule(imbalance_ratio=30, val_fraction=0.2)
    # Trained until it fits, so that the repair gets no credit for merely finishing the training.
    model = Trial(partial(ERM, "linear", learning_rate=0.1), data, {**_TRAINER, "max_epochs": 30}).fit()
    lines = str(repair(model, data, folder, objective="worst_class_accuracy", verbose=False)).splitlines()
    console.print("\n".join(line for line in lines if is_kept or not line.startswith(("Model: ", "Report: "))))


def _outcome(problem: _Problem, comparison: Comparison) -> Iterator[str]:
    for failure in comparison.failures:
        yield f"Failed: {failure['method']}, seed {failure['seed']}. {failure['error']}"
    baseline, method = comparison.methods
    difference = comparison.difference(method, problem.metric)
    if not difference.seeds:
        return
    ours, theirs, overall, theirs_overall = (
        f"{comparison.estimate(label, metric).mean:.1%}"
        for metric in (problem.metric, "accuracy")
        for label in (method, baseline)
    )
    yield f"{problem.measure}: {ours} against {theirs}."
    yield _verdict(difference)
    yield f"Plain accuracy: {overall} against {theirs_overall}."


def _verdict(difference: Estimate) -> str:
    mean, low, high = (f"{100 * value:+z.1f}".replace("-", "−") for value in difference[:3])
    if difference.seeds < 2:
        return f"One seed cannot tell a gain from luck: {mean} points."
    word = "A gain" if difference.low > 0 else "A loss" if difference.high < 0 else "No clear difference"
    return f"{word}: {mean} points (95% interval {low} to {high})."
