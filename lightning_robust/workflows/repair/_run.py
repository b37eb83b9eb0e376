"""`repair`: from a model and its data to a better model, and the evidence that it is one."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.seed import isolate_rng
from rich.progress import Progress
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust import __version__
from lightning_robust._checks import one_of, whole_number
from lightning_robust._files import output_folder, show, write_json, write_text
from lightning_robust._passes import seed_generators
from lightning_robust.config._fingerprint import fingerprint
from lightning_robust.evaluation._autocast import Precision
from lightning_robust.methods import RobustModule
from lightning_robust.privacy._statement import repair_caveat
from lightning_robust.protocols import is_private
from lightning_robust.tasks import Task
from lightning_robust.workflows._launch import Devices, launch
from lightning_robust.workflows._placement import copy_from_first_rank, placed
from lightning_robust.workflows._ranks import Ranks
from lightning_robust.workflows._subject import Subject, restore_encoders
from lightning_robust.workflows.audit import AuditReport, judge
from lightning_robust.workflows.audit._measure import progress_bars
from lightning_robust.workflows.audit._scorecards import built_in_scorecard
from lightning_robust.workflows.audit._settings import QUICK_CORRUPTIONS, choose_settings
from lightning_robust.workflows.audit._task import choose_task, is_one_class, task_name
from lightning_robust.workflows.audit._thresholds import Threshold, read_thresholds
from lightning_robust.workflows.audit._write import FILES as AUDIT_FILES
from lightning_robust.workflows.audit._write import write_files
from lightning_robust.workflows.audit.checks import Slices, choose_checks
from lightning_robust.workflows.repair._last_layer import copy_of
from lightning_robust.workflows.repair._own_fixes import Fix
from lightning_robust.workflows.repair._page import render_page
from lightning_robust.workflows.repair._proof import measure_pair
from lightning_robust.workflows.repair._result import RepairResult
from lightning_robust.workflows.repair._save import CHECKPOINT, CONFIG, WEIGHTS, is_saved_in, save_config, save_model
from lightning_robust.workflows.repair._selection import FINE_TUNE, Selection
from lightning_robust.workflows.repair._splits import Splits
from lightning_robust.workflows.repair._strategy import Strategy, strategy_for
from lightning_robust.workflows.repair._verdict import decide, describe_attempt, summary_rows, worse_off

FORMAT_VERSION = 1
_FILES = dict.fromkeys(("repair.json", "repair.html", CHECKPOINT, WEIGHTS, CONFIG))
_WORK = ".repair-work"


def repair(
    model: nn.Module,
    data: LightningDataModule | Mapping[str, DataLoader] | DataLoader,
    output_dir: str | Path = "runs/repair",
    *,
    task: str | Task | None = None,
    objective: str = "auto",
    effort: Literal["head", "fine_tune"] = "head",
    constraints: str | Sequence[str] | None = None,
    fixes: str | Fix | Sequence[str | Fix] = "auto",
    head: str | None = None,
    fine_tune_steps: int | None = None,
    corruptions: str | Sequence[str] | None = None,
    severity: int = 3,
    attack_budget: float | str | None = None,
    max_samples: int = 2000,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    class_names: Sequence[str] | None = None,
    group_names: Sequence[str] | None = None,
    origin: Mapping[str, Any] | None = None,
    accelerator: str = "auto",
    devices: Devices = None,
    num_nodes: int = 1,
    precision: Precision = "32-true",
    seed: int = 0,
    verbose: bool = True,
) -> RepairResult:
    """Find a model's weakness on validation data, choose a fix there, and test it against the original.

    By default the model runs on the device that it is on. It is left as it was. The test data chooses nothing.

    Args:
        model: Any nn.Module or LightningModule that returns logits, or for regression values.
        data: A DataModule, or loaders under ``train``, ``val`` and ``test``. Training data may be missing.
        output_dir: Where the page, the figures, the repaired model and its config go.
        task: multiclass, binary, multilabel or regression. By default a method's own, else multiclass.
        objective: The figure to improve, such as ``worst_group_class_accuracy``. ``auto`` follows the findings.
        effort: ``head`` changes the last layer alone. ``fine_tune`` also tries training the whole network further.
        constraints: Conditions like the audit's thresholds, in which ``.difference`` is repaired minus original. By
            default balanced accuracy may fall by 2 points; for multilabel, accuracy or macro F1 may; and for
            regression the mean absolute error may grow by 5%.
        fixes: The fixes to try, by name or as your own `Fix` objects. ``auto`` stands for those that suit.
        head: The name of the network's last layer, if it is not found.
        fine_tune_steps: Batches of 64 to fine-tune for. By default two passes over the data, and at least 200.
        corruptions: Corruptions that the model must withstand. By default six are tried if clean data shows no
            weakness. An empty list leaves them out.
        severity: Of the corruptions, from 1 to 5.
        attack_budget: An ℓ∞ budget, such as 8/255, that the model must withstand. It needs ``fine_tune``.
        max_samples: The most held-out samples that are corrupted or attacked.
        mean: With `std`, what the loader has normalised the images by.
        std: See `mean`.
        class_names: Only needed where neither the data nor the model has them.
        group_names: Likewise.
        origin: The command line's flags that name `model`, such as ``{"ckpt_path": ...}``, for the saved config.
        accelerator: The kind of `devices`, as in Lightning.
        devices: How many devices share the passes, or which. Under torchrun or srun, ``auto`` is the job's tasks.
        num_nodes: How many machines.
        precision: ``bf16-mixed`` or ``16-mixed`` speeds up all but attacks and training.
        seed: Decides the folds, the corruptions and the order of fine-tuning.
        verbose: Show progress bars and print the summary.
    """
    chosen_task = choose_task(task, [model])
    strategy = strategy_for(chosen_task)
    one_of("objective", objective, ("auto", *strategy.scorer.objectives))
    tried = _read_fixes(fixes, one_of("effort", effort, ("head", FINE_TUNE)), strategy)
    if not is_one_class(chosen_task) and (FINE_TUNE in tried or corruptions or attack_budget is not None):
        raise ValueError(
            f"A {chosen_task.name} model is repaired in its last layer, on clean data. Leave out `effort`, "
            "`corruptions` and `attack_budget`; `audit` writes configs that train afresh for those."
        )
    steps = None if fine_tune_steps is None else whole_number("fine_tune_steps", fine_tune_steps)
    _read_constraints(constraints, chosen_task)
    settings: dict[str, Any] = {
        "corruptions": QUICK_CORRUPTIONS if corruptions is None else corruptions,
        "severity": severity,
        "attack_budgets": attack_budget,
        "max_samples": max_samples,
        "mean": mean,
        "std": std,
        "precision": precision,
        "seed": seed,
    }
    choose_settings(**settings)
    if Path((origin or {}).get("ckpt_path", "")).expanduser().resolve() in {
        Path(output_dir, name).expanduser().resolve() for name in (CHECKPOINT, WEIGHTS)
    }:
        raise ValueError(
            f"The model to repair is in {output_dir}, where it would be replaced. Use another `output_dir`."
        )
    options: dict[str, Any] = {"objective": objective, "effort": effort, "constraints": constraints}
    options |= {"fixes": tried, "head": head, "fine_tune_steps": steps}
    options |= {"corruptions": corruptions, "severity": severity, "attack_budget": attack_budget}
    options |= {"max_samples": max_samples, "mean": mean, "std": std, "seed": seed}
    options |= {} if task is None else {"task": task_name(chosen_task) or task}
    options |= {} if precision == "32-true" else {"precision": precision}
    settings |= {"task": task, "class_names": class_names, "group_names": group_names}
    asked = [name for name, is_given in (("corrupted", corruptions), ("attacked", attack_budget)) if is_given]
    device = Subject(model).device
    work = _Repair(model, data, output_dir, options, settings, asked, origin or {}, verbose)
    result = launch(work, accelerator, devices, num_nodes, models=[model])
    if Subject(result.model).device != device:
        with torch.inference_mode(False):
            result.model.to(device)
    return result


@dataclass
class _Repair:
    """What each rank does. They share the passes over the data, and each then searches the same features.

    Attributes:
        config: The options as the saved config has them.
        settings: Those of every Evaluator.
    """

    model: nn.Module
    data: Any
    output_dir: str | Path
    config: dict[str, Any]
    settings: dict[str, Any]
    asked: list[str]
    origin: Mapping[str, Any]
    verbose: bool

    def __call__(self, ranks: Ranks) -> RepairResult:
        verbose = self.verbose and ranks.rank == 0
        ranks.require_same("options", lambda: fingerprint(self.config, self.settings, str(self.output_dir)))
        with placed(self.model, ranks) as model:
            working = copy_of(model)
        with ExitStack() as stack:
            folder = ranks.on_first(lambda: stack.enter_context(_reserved(self.output_dir)))
            stack.enter_context(_leaving_no_trace(self.settings["seed"], Subject(working).device))
            # Machines need not share a disk, so each keeps its own features.
            work = folder / (f"{_WORK}-{first}" if (first := ranks.rank - ranks.local_rank) else _WORK)
            # The copy has no Trainer, whose DataModule may be all that knows how the training data was divided.
            restore_encoders([Subject(model)], self.data, training=True)
            selection = self._select(working, work, stack.enter_context(progress_bars(verbose)), ranks)
            result = self._prove(selection, folder, ranks)
        ranks.on_each_node(lambda: shutil.rmtree(work, ignore_errors=True))
        if verbose:
            show(result)
        return result

    def _select(self, working: nn.Module, work: Path, bars: Progress, ranks: Ranks) -> Selection:
        config, task = self.config, choose_task(self.settings["task"], [working])
        return Selection(
            model=working,
            splits=Splits(working, self.data, {**self.settings, "verbose": bars, "ranks": ranks}),
            objective=config["objective"],
            strategy=strategy_for(task),
            constraints=_read_constraints(config["constraints"], task),
            fixes=config["fixes"],
            asked=self.asked,
            head=config["head"],
            steps=config["fine_tune_steps"],
            folder=work,
            bars=bars,
        ).best()

    def _prove(self, selection: Selection, folder: Path, ranks: Ranks) -> RepairResult:
        working, splits, bars = selection.model, selection.splits, selection.bars
        search, diagnosis, layer = selection.search, selection.diagnosis, selection.layer
        gates, constraints = selection.gates, self.config["constraints"]
        texts = [own.text for own in gates] if constraints is None else constraints
        attempts, chosen = ([], None) if search is None else (search.attempts, search.chosen())
        is_changed = chosen is not None and chosen is not attempts[0]
        repaired = chosen.build() if chosen is not None else copy_of(working)
        trials = [describe_attempt(own, chosen=own is chosen) for own in attempts]
        choices = [(own["fix"], own["chosen"]) for own in trials]
        ranks.require_same("kinds of processor, and so chose different fixes", lambda: repr(choices))
        copy_from_first_rank(repaired, ranks)

        shared_head = layer.original if chosen is None else chosen.candidate.head() if chosen.layer is layer else None
        checks = diagnosis.checks_for(gates)
        measurement = measure_pair(splits, repaired, layer, shared_head, checks, bars)
        fix = next(own for own in trials if own["chosen"]) if is_changed else None
        record = _record(diagnosis.objective, fix, selection)
        after = judge(measurement, thresholds=texts, name="repaired", baseline_name="original", next_step="")
        if is_changed and isinstance(repaired, RobustModule):
            repaired.record.repairs = [*repaired.record.repairs, record]

        def write(after: AuditReport) -> tuple[dict[str, Any], AuditReport]:
            leaks = splits.leaks(working)
            kept = {CHECKPOINT, WEIGHTS} if not is_changed and is_saved_in(folder, working) else set()
            for name in _FILES.keys() - kept:
                # An earlier run's model would pass for this one's, and its verdict for this model's.
                (folder / name).unlink(missing_ok=True)
            files = save_model(repaired, measurement, record, folder) if is_changed else {}
            after = write_files(after, measurement, folder / "audit", None)
            options = {**self.config, "constraints": [own.text for own in gates]}
            files["config"] = save_config(self.origin, splits.datamodule, options, folder)
            figures = {
                "format_version": FORMAT_VERSION,
                "version": __version__,
                "created": datetime.now(UTC).isoformat(timespec="seconds"),
                "model": layer.subject.describe(None),
                "data": {**measurement.data, "validation_samples": selection.validation.data.size},
                **decide(after, diagnosis.objective, trials, leaks["test"]),
                "objective": diagnosis.objective,
                "findings": [finding["title"] for finding in diagnosis.report.findings],
                "fix": fix,
                "summary": summary_rows(after, diagnosis.objective),
                "constraints": after.figures["thresholds"],
                "worse_off": worse_off(after),
                "trials": trials,
                "notes": [
                    *splits.notes,
                    *(f"Validation data: {note}" for note in leaks["val"]),
                    *selection.notes,
                    *(note for note in measurement.notes if note not in leaks["test"] or not fix),
                    *_privacy_notes(working, record, fix),
                ],
                "files": {**files, "audit": "audit/audit.html"},
            }
            write_text(
                folder / "repair.html",
                render_page(figures, after.figures, gates, is_wrapped=type(repaired) is not type(working)),
            )
            write_json(folder / "repair.json", figures)
            return figures, after

        figures, after = ranks.on_first(lambda: write(after))
        return RepairResult(repaired, judge(measurement.only(1)), after, figures, folder / "repair.html")


def _read_constraints(constraints: str | Sequence[str] | None, task: Task) -> Sequence[Threshold] | None:
    known = choose_checks(["all", Slices()], built_in_scorecard(task))[0]
    return None if constraints is None else read_thresholds(constraints, known, has_baseline=True)


def _read_fixes(fixes: str | Fix | Sequence[str | Fix], effort: str, strategy: Strategy) -> list[str | Fix]:
    listed = [fixes] if isinstance(fixes, str | Fix) else list(fixes)
    for fix in listed:
        if isinstance(fix, str):
            one_of("fixes", fix, ("auto", *strategy.fix_names, FINE_TUNE))
        elif isinstance(fix, type) or not isinstance(fix, Fix):
            raise TypeError(f"`fixes` holds {fix!r:.80}. Pass names, or objects that have `fits_on` and `apply`.")
        else:
            one_of("fits_on", fix.fits_on, ("train", "val"))
    return [*listed, FINE_TUNE] if effort == FINE_TUNE and FINE_TUNE not in listed else listed


def _record(objective: str | None, fix: Mapping[str, Any] | None, selection: Selection) -> dict[str, Any]:
    """What the checkpoint remembers of this repair."""
    chosen = {name: fix[name] for name in ("fix", "settings", "fitted_on")} if fix else {}
    return {"objective": objective, **chosen, "validation_samples": selection.validation.data.size}


def _privacy_notes(model: nn.Module, record: Mapping[str, Any], fix: Mapping[str, Any] | None) -> list[str]:
    return [repair_caveat(record)] if fix and is_private(model) else []


@contextmanager
def _reserved(output_dir: str | Path) -> Iterator[Path]:
    with output_folder(output_dir, _FILES) as folder, output_folder(folder / "audit", AUDIT_FILES):
        yield folder


@contextmanager
def _leaving_no_trace(seed: int, device: torch.device) -> Iterator[None]:
    with isolate_rng(include_cuda=device.type == "cuda"), torch.inference_mode(False), torch.enable_grad():
        seed_generators(seed, device)
        yield
