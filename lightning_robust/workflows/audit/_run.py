"""`audit`: from a model and its data to a report on disk."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.seed import isolate_rng
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust import __version__
from lightning_robust._checks import one_of, whole_number
from lightning_robust._files import write_csv, write_json, write_text
from lightning_robust._passes import evaluation_mode, seed_generators
from lightning_robust.workflows._subject import Subject, restore_encoders
from lightning_robust.workflows._trial import DEFAULT_EPOCHS
from lightning_robust.workflows.audit._configs import ConfigWriter
from lightning_robust.workflows.audit._findings import find_weaknesses
from lightning_robust.workflows.audit._measure import Examiner
from lightning_robust.workflows.audit._page import render_page
from lightning_robust.workflows.audit._population import read_population
from lightning_robust.workflows.audit._report import CSV_HEADER, AuditReport, csv_rows
from lightning_robust.workflows.audit._samples import Samples
from lightning_robust.workflows.audit._sections import sections
from lightning_robust.workflows.audit._settings import Settings, choose_settings
from lightning_robust.workflows.audit._tallies import Tallies
from lightning_robust.workflows.audit._thresholds import read_thresholds
from lightning_robust.workflows.audit._wording import figure_text

FORMAT_VERSION = 1


def audit(
    model: nn.Module,
    datamodule: LightningDataModule | DataLoader,
    output_dir: str | Path = "runs/audit",
    *,
    baseline: nn.Module | None = None,
    thresholds: str | Sequence[str] = (),
    quick: bool = False,
    split: Literal["test", "val"] = "test",
    max_samples: int | None = None,
    corruptions: str | Sequence[str] | None = None,
    severity: int = 3,
    attack_budgets: float | str | Sequence[float | str] | None = None,
    class_names: Sequence[str] | None = None,
    group_names: Sequence[str] | None = None,
    class_counts: Sequence[int] | None = None,
    examples: int = 0,
    name: str | None = None,
    baseline_name: str | None = None,
    epochs: int | None = None,
    seed: int = 0,
    verbose: bool = True,
) -> AuditReport:
    """Find a classifier's weak classes, groups and conditions, and write a report with a config for each.

    The model runs on the device that it is on, and is left as it was.

    Args:
        model: Any nn.Module or LightningModule that returns logits.
        datamodule: A DataModule, or a DataLoader of held-out samples.
        output_dir: Where ``audit.html``, ``audit.json``, ``audit.csv`` and the configs go.
        baseline: A second model, shown beside `model`. Differences are `model` minus `baseline`.
        thresholds: Conditions such as ``worst_group_accuracy >= 0.7``, which decide the report's `passed`.
        quick: Use fewer samples, corruptions and attack steps.
        split: The DataModule's split to audit. Choose between models on ``val``.
        max_samples: The most samples that any section uses, in place of its own limit.
        corruptions: Names from `corruptions.CORRUPTIONS`. An empty list skips the section.
        severity: Of the corruptions, from 1 to 5.
        attack_budgets: ℓ∞ budgets in the inputs' units; for images 1, 2, 4 and 8/255. An empty list skips the section.
        class_names: Only needed where neither the data nor the model has them.
        group_names: Likewise.
        class_counts: Training samples per class; likewise.
        examples: How many of the most confident mistakes to embed in the page as images.
        name: What to call `model`.
        baseline_name: What to call `baseline`.
        epochs: The length of training in the configs. By default that of the model's own Trainer, else 30.
        seed: Decides the subsets, the corruptions and the noise.
        verbose: Show progress bars and print the summary.
    """
    settings = choose_settings(
        quick=quick,
        max_samples=max_samples,
        corruptions=corruptions,
        severity=severity,
        attack_budgets=attack_budgets,
        examples=examples,
        seed=seed,
    )
    gates = read_thresholds(thresholds, has_baseline=baseline is not None)
    subjects = [Subject(model), *([] if baseline is None else [Subject(baseline, "baseline")])]
    epochs = whole_number("epochs", subjects[0].epochs or DEFAULT_EPOCHS if epochs is None else epochs)
    one_of("split", split, ("test", "val"))
    restore_encoders(subjects, datamodule)
    folder = Path(output_dir)
    folder.mkdir(parents=True, exist_ok=True)

    with _leaving_no_trace(subjects, seed), _progress_bars(verbose) as bars:
        samples = Samples(datamodule, split, subjects, seed)
        given = {"class_names": class_names, "group_names": group_names, "class_counts": class_counts}
        population = read_population(subjects, samples, given)
        tallies = Tallies(len(subjects), len(population.class_names))
        examiner = Examiner(subjects, samples, settings, tallies, bars)
        examiner.clean(None if population.group_names is None else len(population.group_names))
        examiner.attacks()
        examiner.corruptions()
        examiner.drift()

    measured = sections(tallies, population)
    values = {
        "severity": severity,
        "bounds": [0.0, 1.0] if examiner.is_pixels else None,
        "has_tail": population.ends is not None,
    }
    writer = ConfigWriter(subjects[0], samples.datamodule, epochs, values)
    findings = [
        {key: value for key, value in asdict(finding).items() if key != "values"} | writer.write(finding, folder)
        for finding in find_weaknesses(tallies, population)
    ]
    privacy = subjects[0].privacy()
    if baseline is not None and subjects[1].is_private:
        privacy["baseline"] = subjects[1].privacy()
    outcomes = [gate.check({**measured, "privacy": privacy}) for gate in gates]
    figures = {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": subjects[0].describe(name),
        "baseline": None if baseline is None else subjects[1].describe(baseline_name),
        "data": _describe_data(samples, split, settings, tallies),
        "settings": _describe_settings(settings),
        "notes": list(_notes(samples, tallies, measured["summary"], examiner.is_pixels)),
        "passed": all(outcome["passed"] for outcome in outcomes),
        "thresholds": outcomes,
        "findings": findings,
        **measured,
        "privacy": privacy,
    }
    report = AuditReport(figures, folder / "audit.html")
    write_text(report.page, render_page(figures, tallies.mistakes))
    write_json(folder / "audit.json", figures)
    write_csv(folder / "audit.csv", CSV_HEADER, csv_rows(measured))
    if verbose:
        print(report)
    return report


@contextmanager
def _leaving_no_trace(subjects: Sequence[Subject], seed: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(isolate_rng(include_cuda=any(subject.device.type == "cuda" for subject in subjects)))
        stack.enter_context(torch.inference_mode(False))
        for subject in subjects:
            stack.enter_context(evaluation_mode(subject))
            seed_generators(seed, subject.device)
        yield


def _progress_bars(verbose: bool) -> Progress:
    console = Console(stderr=True)
    is_shown = verbose and (console.is_terminal or console.is_jupyter)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(
        *columns, console=console if is_shown else Console(quiet=True), transient=True, disable=not is_shown
    )


def _describe_data(samples: Samples, split: str, settings: Settings, tallies: Tallies) -> dict[str, Any]:
    holder = samples.datamodule or getattr(samples.loader, "dataset", samples.loader)
    holder = getattr(holder, "datamodule", holder)
    is_transfer = split == "test" and getattr(holder, "test_source", None) is not None
    source = getattr(holder, "test_source" if is_transfer else "source", holder)
    place = getattr(source, "path", None) or getattr(source, "root", None)
    return {
        "name": type(source).__name__ + (f" ({Path(place).name})" if isinstance(place, str | Path) else ""),
        "split": "held-out" if samples.datamodule is None else {"test": "test", "val": "validation"}[split],
        "samples": samples.count(settings.clean_limit),
        "available": samples.size,
        "classes": tallies.num_classes,
        "groups": 0 if "groups" in tallies.skipped else tallies.num_groups,
        "input_shape": list(tallies.input_shape),
    }


def _describe_settings(settings: Settings) -> dict[str, Any]:
    shown = {name: getattr(settings, name) for name in ("quick", "severity", "drift_noise", "seed")}
    return {**shown, "attack": f"ℓ∞ PGD, {settings.attack_steps} steps on cross-entropy and as many on the margin"}


def _notes(samples: Samples, tallies: Tallies, summary: Mapping[str, Any], is_pixels: bool) -> Iterator[str]:
    # Findings are about one model, and one that is evenly bad has none.
    for metric in ("accuracy", "worst_class_accuracy", "worst_group_accuracy"):
        if (change := summary[metric].get("difference")) is not None and change["high"] < 0:
            subject = metric.replace("_", " ").capitalize()
            yield f"{subject} is clearly below the baseline’s: {figure_text(change, 'signed')} points."
    if samples.loaders > 1:
        yield f"The split has {samples.loaders} dataloaders, and the first was audited."
    if tallies.non_finite:
        yield f"The model’s output is NaN for {tallies.non_finite:,} samples, which count as mistakes."
    if tallies.attacked and not is_pixels and len(tallies.input_shape) == 3:
        yield (
            "These images run from {:.3g} to {:.3g}, and attack budgets are in those units: the figures cannot be "
            "compared with those for pixels in [0, 1].".format(*tallies.input_range)
        )
    cells = tallies.cells()[0]
    for plural, sums in (("classes", cells.pooled(0)), ("groups", cells.pooled(1))):
        if empty := int(np.sum(sums.count == 0)):
            yield f"{empty:,} of {len(sums):,} {plural} have no samples here, so the audit says nothing about them."
