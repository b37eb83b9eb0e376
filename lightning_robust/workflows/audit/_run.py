"""`audit`: from a model and its data to a report on disk."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust._checks import one_of, whole_number
from lightning_robust._distributed import is_one_of_several_ranks
from lightning_robust._files import check_output_folder, output_folder, show
from lightning_robust.config._fingerprint import fingerprint
from lightning_robust.evaluation._autocast import Precision
from lightning_robust.tasks import Task
from lightning_robust.workflows._launch import Devices, launch
from lightning_robust.workflows._placement import placed
from lightning_robust.workflows._ranks import Ranks
from lightning_robust.workflows.audit._judge import judge
from lightning_robust.workflows.audit._measure import Evaluator
from lightning_robust.workflows.audit._report import AuditReport
from lightning_robust.workflows.audit._scorecards import built_in_scorecard
from lightning_robust.workflows.audit._task import choose_task, is_one_class
from lightning_robust.workflows.audit._thresholds import read_thresholds
from lightning_robust.workflows.audit._write import FILES, write_files
from lightning_robust.workflows.audit.checks import Check, Slices, choose_checks

_SHORT_PASS = 2_000


def audit(
    model: nn.Module,
    datamodule: LightningDataModule | DataLoader,
    output_dir: str | Path = "runs/audit",
    *,
    task: str | Task | None = None,
    baseline: nn.Module | None = None,
    thresholds: str | Sequence[str] = (),
    checks: str | Check | Sequence[str | Check] = "all",
    slices: bool | Sequence[Mapping[str, Any]] = False,
    quick: bool = False,
    split: Literal["test", "val"] = "test",
    max_samples: int | None = None,
    corruptions: str | Sequence[str] | None = None,
    severity: int = 3,
    attack_budgets: float | str | Sequence[float | str] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    class_names: Sequence[str] | None = None,
    group_names: Sequence[str] | None = None,
    class_counts: Sequence[int] | None = None,
    examples: int = 0,
    name: str | None = None,
    baseline_name: str | None = None,
    epochs: int | None = None,
    next_step: str | None = None,
    accelerator: str = "auto",
    devices: Devices = None,
    num_nodes: int = 1,
    precision: Precision = "32-true",
    seed: int = 0,
    verbose: bool = True,
) -> AuditReport:
    """Find a model's weak classes, groups and conditions, and write a report with a config for each.

    By default the model runs on the device that it is on. It is left as it was.

    Args:
        model: Any nn.Module or LightningModule that returns logits, or what its `task` takes.
        datamodule: A DataModule, or a DataLoader of held-out samples.
        output_dir: Where ``audit.html``, ``audit.json``, ``audit.csv`` and the configs go.
        task: What the model predicts: multiclass, binary, multilabel, regression, segmentation, causal_lm,
            preference, or a `Task`. By default a method's own, else multiclass.
        baseline: A second model, shown beside `model`. Differences are `model` minus `baseline`.
        thresholds: Conditions such as ``worst_group_accuracy >= 0.7``, which decide the report's `passed`.
        checks: The sections to measure: any of ``classes``, ``confusions``, ``groups``, ``corruptions``, ``attacks``
            and ``drift``, or ``all``. In Python, a `Check` object adds a section or replaces the one of its name.
        slices: Also search for weak slices, which need no group labels. Given an earlier report's `slices`, measure
            those instead.
        quick: Use fewer samples, corruptions and attack steps.
        split: The DataModule's split to audit. Choose between models on ``val``.
        max_samples: The most samples that any section uses, in place of its own limit.
        corruptions: Names from `corruptions.CORRUPTIONS`. An empty list skips the section.
        severity: Of the corruptions, from 1 to 5.
        attack_budgets: ℓ∞ budgets in the inputs' units; for images 1, 2, 4 and 8/255. An empty list skips the section.
        mean: If the loader normalises its images, the mean that it subtracts, one value or one per channel.
            Corruptions, attacks and noise then act on the pixels.
        std: The standard deviation that it divides by.
        class_names: Only needed where neither the data nor the model has them.
        group_names: Likewise.
        class_counts: Training samples per class; likewise.
        examples: How many of the most confident mistakes to embed in the page as images.
        name: What to call `model`.
        baseline_name: What to call `baseline`.
        epochs: The length of training in the configs. By default that of the model's own Trainer, else 30.
        next_step: What the report tells its reader to run if there are findings, under a task that `repair`
            serves. By default a call of `repair`.
        accelerator: The kind of `devices`, as in Lightning.
        devices: How many devices share the work, or which. Under torchrun or srun, ``auto`` is the job's tasks.
        num_nodes: How many machines.
        precision: ``bf16-mixed`` or ``16-mixed`` speeds up all but attacks, drift and slices.
        seed: Decides the subsets, the corruptions and the noise.
        verbose: Show progress bars and print the summary.
    """
    if slices is not False:
        checks = [
            *([checks] if isinstance(checks, str | Check) else checks),
            Slices(None if slices is True else slices),
        ]
    chosen = choose_task(task, [model, baseline])
    # Only the clean pass shows which figures a user's own task has.
    if (card := built_in_scorecard(chosen)) or is_one_class(chosen):
        read_thresholds(thresholds, choose_checks(checks, card)[0], has_baseline=baseline is not None)
    epochs = None if epochs is None else whole_number("epochs", epochs)
    one_of("split", split, ("test", "val"))
    options: dict[str, Any] = {"task": task, "split": split, "class_names": class_names, "group_names": group_names}
    options |= {"class_counts": class_counts, "quick": quick, "max_samples": max_samples, "corruptions": corruptions}
    options |= {"severity": severity, "attack_budgets": attack_budgets, "mean": mean, "std": std}
    options |= {"examples": examples, "precision": precision, "seed": seed}
    wording = {"name": name, "baseline_name": baseline_name, "next_step": next_step}
    work = _Audit(model, baseline, datamodule, output_dir, checks, thresholds, options, wording, epochs, verbose)
    return launch(work, accelerator, devices, num_nodes, models=[model, baseline])


@dataclass
class _Audit:
    """What each rank does. `options` are the Evaluator's, and `wording` is for `judge`."""

    model: nn.Module
    baseline: nn.Module | None
    data: Any
    output_dir: str | Path
    checks: str | Check | Sequence[str | Check]
    thresholds: str | Sequence[str]
    options: dict[str, Any]
    wording: dict[str, Any]
    epochs: int | None
    verbose: bool

    def __call__(self, ranks: Ranks) -> AuditReport:
        verbose = self.verbose and ranks.rank == 0
        ranks.require_same(
            "options", lambda: fingerprint(self.options, self.checks, str(self.output_dir), self.baseline is None)
        )
        with placed(self.model, ranks) as model, placed(self.baseline, ranks) as baseline:
            evaluator = Evaluator(model, self.data, baseline=baseline, verbose=verbose, ranks=ranks, **self.options)
            report = self._report(evaluator, ranks)
        if verbose:
            show(report)
        return report

    def _report(self, evaluator: Evaluator, ranks: Ranks) -> AuditReport:
        # Ranks that each make an audit of their own take turns in the folder, and so measure before they wait for it:
        # their models may have to run in step.
        takes_turns = ranks.size == 1 and is_one_of_several_ranks()
        # A fault in the input matters more than a taken file name, but is not worth a long pass that would be lost.
        if not takes_turns and evaluator.data.view.is_indexed and evaluator.data.size > _SHORT_PASS:
            ranks.on_first(lambda: check_output_folder(self.output_dir, FILES))
        # The clean pass shows up bad input before a folder is made; the costly passes wait until that is reserved.
        evaluator.measure(())
        known = choose_checks(self.checks, evaluator.scorecard)[0]
        read_thresholds(self.thresholds, known, has_baseline=self.baseline is not None)
        early = evaluator.measure(self.checks) if takes_turns else None
        with ExitStack() as stack:
            folder = ranks.on_first(lambda: stack.enter_context(output_folder(self.output_dir, FILES)))
            measurement = early or evaluator.measure(self.checks)

            def write() -> AuditReport:
                report = judge(measurement, thresholds=self.thresholds, **self.wording)
                return write_files(report, measurement, folder, self.epochs)

            return ranks.on_first(write)
