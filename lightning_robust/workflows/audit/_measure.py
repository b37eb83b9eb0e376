"""The first step of an audit: the passes over the data. Each batch is reduced to a few numbers per sample."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn

from lightning_robust._checks import one_of
from lightning_robust._labels import hard_labels
from lightning_robust._passes import evaluation_mode, seed_generators
from lightning_robust.batch import Batch
from lightning_robust.evaluation import AttackProbe, CleanProbe, Probe, Tally
from lightning_robust.evaluation._autocast import DTYPES
from lightning_robust.evaluation._probes import score_outputs
from lightning_robust.evaluation._scores import Table
from lightning_robust.tasks import Binary, Multiclass, Multilabel
from lightning_robust.tasks._base import Columns, Task
from lightning_robust.tasks._names import check_suits
from lightning_robust.workflows._ranks import Ranks
from lightning_robust.workflows._subject import Subject, restore_encoders
from lightning_robust.workflows.audit._held_out import HeldOut
from lightning_robust.workflows.audit._inputs import Inputs
from lightning_robust.workflows.audit._population import Population, read_population
from lightning_robust.workflows.audit._scorecards import Scorecard, built_in_scorecard, own_scorecard, score_samples
from lightning_robust.workflows.audit._settings import Settings, choose_settings
from lightning_robust.workflows.audit._task import choose_task, is_one_class
from lightning_robust.workflows.audit.checks import Check, Skip, choose_checks


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """All that was measured of one model, or of a model and its baseline. Every list has an entry for each.

    Attributes:
        clean: The scores of the samples as they are: ``preds``, ``target``, ``group``, ``position`` and more.
        results: By a check's name, what it measured, or the reason why it did not.
        data: What the report says about the data.
    """

    task: Task
    subjects: list[Subject]
    checks: tuple[Check, ...]
    clean: list[Table]
    results: dict[str, list[Any] | str]
    population: Population
    inputs: Inputs
    settings: Settings
    datamodule: Any
    data: dict[str, Any]
    notes: tuple[str, ...]

    def only(self, index: int) -> "Measurement":
        """The part about the model (0) or the baseline (1), as if that had been measured alone."""
        results = {name: own if isinstance(own, str) else [own[index]] for name, own in self.results.items()}
        return replace(self, subjects=[self.subjects[index]], clean=[self.clean[index]], results=results)


class Evaluator:
    """Sets up one split of the data for a model and perhaps a baseline, and measures them on it as often as asked.

    The arguments are those of `audit`; `settings` are its options from `quick` to `seed`. The `ranks` share
    every pass, and each gets the whole result.

    Attributes:
        data: The samples. ``data.batches()`` yields them as the models take them, with their positions.
        clean: The latest clean pass, for the checks to build on.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        baseline: nn.Module | None = None,
        task: str | Task | None = None,
        split: Literal["test", "val", "train"] = "test",
        class_names: Sequence[str] | None = None,
        group_names: Sequence[str] | None = None,
        class_counts: Sequence[int] | None = None,
        verbose: bool | Progress = False,
        ranks: Ranks | None = None,
        **settings: Any,
    ) -> None:
        self.settings, self._verbose, self.ranks = choose_settings(**settings), verbose, ranks or Ranks()
        models = {"model": model} | ({} if baseline is None else {"baseline": baseline})
        self.task = choose_task(task, list(models.values()))
        check_suits(self.task, data)
        # One logit is scored as two classes.
        scored = Multiclass() if isinstance(self.task, Binary) else self.task
        # Each classifier keeps a multiclass task of its own.
        tasks = [
            None if task is None and isinstance(getattr(own, "task", None), Multiclass) else scored
            for own in models.values()
        ]
        self.subjects = [
            Subject(own, role, task=its, normalise=self.settings.normalisation)
            for (role, own), its in zip(models.items(), tasks, strict=True)
        ]
        restore_encoders(self.subjects, data)
        given = {"class_names": class_names, "group_names": group_names, "class_counts": class_counts}
        with self.leaving_no_trace():
            one_of("split", split, ("test", "val", "train"))
            self.data = HeldOut(
                data, split, self.subjects, self.settings, names_groups=group_names is not None, ranks=self.ranks
            )
            self.population = read_population(self.subjects, self.data, given)
        self.settings = self.settings.for_modality(getattr(self.data.datamodule, "modality", None))
        self.inputs = Inputs()
        self.clean: list[Table] = []

    def measure(
        self, checks: str | Check | Sequence[str | Check] = "all", *, outputs: Sequence[Batch] | None = None
    ) -> Measurement:
        """Score the clean samples, then let each of `checks` measure what it needs.

        Args:
            checks: As in `audit`.
            outputs: In place of the clean pass, ``Batch(outputs, target, group)`` for each model, with every sample in
                the order of ``data.batches()``. The outputs are as its subject returns them.
        """
        choose_checks(checks)
        self.clean = self.own_clean if outputs is None else self._read_clean(outputs)
        self.settings = self.settings.for_modality(self.inputs.other)
        known, wanted = choose_checks(checks, self.scorecard)
        results: dict[str, list[Any] | str] = {}
        for check in known:
            try:
                unwanted = check.opt_in or "This check was not asked for."
                results[check.name] = check.measure(self) if check in wanted else unwanted
            except Skip as reason:
                results[check.name] = str(reason)
        return Measurement(
            task=self.task,
            subjects=self.subjects,
            checks=known,
            clean=self.clean,
            results=results,
            population=self.population,
            inputs=self.inputs,
            settings=self.settings,
            datamodule=self.data.datamodule,
            data=self._describe_data(),
            notes=(*self.data.notes(), *self._precision_notes()),
        )

    @cached_property
    def scorecard(self) -> Scorecard | None:
        """The task's figures, unless each sample has one class. A user's own task shows them in the clean pass."""
        if is_one_class(self.task):
            return None
        return built_in_scorecard(self.task) or own_scorecard(self.task, (self.clean or self.own_clean)[0])

    def run(self, title: str, probe: Probe, limit: int | None = None) -> list[Table]:
        """One pass of `probe` over at most `limit` samples. Each model's table also says which they were."""
        with self.leaving_no_trace():
            subset = self.data.subset(limit)

        def measure(batch: Batch, positions: Tensor) -> tuple[Inputs, list[Columns], Columns]:
            inputs, columns = Inputs.of(batch.inputs), probe.measure_each(self.subjects, batch, positions)
            found = inputs, columns, self._identify(batch, positions)
            return found if self.ranks.size == 1 else (inputs, [*map(_on_host, columns)], _on_host(found[2]))

        with self.leaving_no_trace(), progress_bars(self._verbose) as bars, ExitStack() as stack:
            precision = self.settings.precision if probe.allows_autocast else "32-true"
            for subject in self.subjects:
                # An attack is most of an audit's time, and gives only counts.
                stack.enter_context(subject.computing_in(precision, any_layout=isinstance(probe, AttackProbe)))
            total = limit if subset else self.data.size if self.data.view.is_indexed else None
            bar = bars.add_task(title, total=total)

            def measured() -> Iterator[tuple[list[Columns], Columns]]:
                for inputs, columns, samples in self.data.map(measure, subset[0] if subset else None):
                    self.inputs = self.inputs.including(inputs)
                    yield columns, samples
                    bars.advance(bar, len(samples["position"]))

            return self._tabulate(measured(), subset)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Inside, the models are in eval mode without gradients, and the random state is the seed's."""
        with ExitStack() as stack:
            stack.enter_context(isolate_rng(include_cuda=any(own.device.type == "cuda" for own in self.subjects)))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            for subject in self.subjects:
                stack.enter_context(evaluation_mode(subject))
                seed_generators(self.settings.seed, subject.device)
            yield

    @cached_property
    def own_clean(self) -> list[Table]:
        """The models' scores on the samples as they are. Whatever is wrong with the data comes to light here."""
        probe = CleanProbe(_score_clean if is_one_class(self.task) else score_samples)
        tables = self.run("Classes and groups", probe, self.settings.clean_limit)
        for subject, table in zip(self.subjects, tables, strict=True):
            is_logit = isinstance(getattr(subject.module, "task", None), Binary)
            if isinstance(self.task, Multilabel) and not subject.is_method and _are_probabilities(table.get("logits")):
                raise ValueError(
                    f"The outputs of {subject.title} are always between 0 and 1, like probabilities. Read as logits, "
                    "they would give every sample every label. Remove the final sigmoid."
                )
            if subject.has_one_output and not is_logit and table["is_in_unit_range"].all():
                raise ValueError(
                    f"The one output of {subject.title} is always between 0 and 1, like a probability. Read as a "
                    "logit, it would always mean the second class. Remove the final sigmoid, or return a column per "
                    "class."
                )
        self.settings.check_budgets(self.inputs.are_pixels and self.inputs.is_float)
        return self._with_groups(tables)

    def _read_clean(self, outputs: Sequence[Batch]) -> list[Table]:
        shape = self.data.size, len(self.population.class_names)
        axes = None if is_one_class(self.task) else 1
        if [tuple(own.inputs.shape)[:axes] for own in outputs] != [shape[:axes]] * len(self.subjects):
            raise ValueError(f"`outputs` must hold logits of shape {shape} for each of {len(self.subjects)} models.")
        if not self.inputs.shape:
            with self.leaving_no_trace():
                self.inputs = Inputs.of(next(self.data.batches())[0].inputs)
        probe = CleanProbe() if is_one_class(self.task) else CleanProbe(score_samples)
        columns = [probe.read(self.subjects[0].task, own.inputs, own.target) for own in outputs]
        return self._with_groups(self._tabulate([(columns, self._identify(outputs[0], torch.arange(self.data.size)))]))

    def _identify(self, batch: Batch, positions: Tensor) -> Columns:
        groups = {} if batch.group is None else {"group": batch.group}
        classes = {"target": hard_labels(batch.target)} if is_one_class(self.task) else {}
        return {"position": positions, **classes, **groups}

    def _with_groups(self, tables: list[Table]) -> list[Table]:
        self.population = self.population.with_groups(tables[0].get("group"))
        return tables

    def _tabulate(
        self, parts: Iterable[tuple[list[Columns], Columns]], subset: tuple[Tensor, Tensor] | None = None
    ) -> list[Table]:
        tallies, samples = [Tally() for _ in self.subjects], Tally()
        for measured, identities in parts:
            samples.add(identities)
            for tally, columns in zip(tallies, measured, strict=True):
                tally.add(columns)
        shared = samples.columns()
        if subset is not None:
            shared["weight"] = subset[1][torch.searchsorted(subset[0], shared["position"])]
        elif (
            self.data.note_labels(shared.get("target", torch.zeros_like(shared["position"])), shared.get("group"))[1]
            is None
        ):
            shared.pop("group", None)
        if self.data.units is not None:
            shared["unit"] = self.data.units[shared["position"]]
        return [{name: own.numpy() for name, own in (tally.columns() | shared).items()} for tally in tallies]

    def _precision_notes(self) -> Iterator[str]:
        if DTYPES[self.settings.precision] is not None:
            yield (
                f"Clean and corrupted samples were scored in {self.settings.precision} precision, so a few answers may "
                "differ from float32’s. Attacks, drift and slices do not use it."
            )

    def _describe_data(self) -> dict[str, Any]:
        data = self.data
        holder = data.datamodule or getattr(data.view.loader, "dataset", data.view.loader)
        holder = getattr(holder, "datamodule", holder)
        is_transfer = data.split == "test" and getattr(holder, "test_source", None) is not None
        source = getattr(holder, "test_source" if is_transfer else "source", holder)
        place = getattr(source, "root" if getattr(source, "path", None) is None else "path", None)
        split = {"test": "test", "val": "validation", "train": "training"}[data.split]
        return {
            "name": type(source).__name__ + (f" ({Path(place).name})" if isinstance(place, str | Path) else ""),
            "split": "held-out" if data.datamodule is None else split,
            "samples": len(self.clean[0]["position"]),
            "available": data.size,
            "units": None if data.units is None else len(np.unique(self.clean[0]["unit"])),
            "classes": len(self.population.class_names),
            "groups": len(self.population.group_names or ()),
            "input_shape": list(self.inputs.shape),
            **({} if isinstance(self.task, Multiclass) else {"task": self.task.name or type(self.task).__name__}),
        }


def _on_host(columns: Columns) -> Columns:
    # Copies, since a view would be sent with all that it is a view of.
    return {name: values.detach().to("cpu", copy=True) for name, values in columns.items()}


def _score_clean(task: Task, logits: Tensor, target: Tensor) -> Columns:
    return {**score_outputs(task, logits, target), "is_in_unit_range": ((logits >= 0) & (logits <= 1)).all(1)}


def _are_probabilities(values: np.ndarray | None) -> bool:
    return values is not None and bool(((values >= 0) & (values <= 1)).all() and values.any())


def progress_bars(verbose: bool | Progress) -> AbstractContextManager[Progress]:
    """A display of their own, or that of a caller who has one already."""
    if isinstance(verbose, Progress):
        return nullcontext(verbose)
    console = Console(stderr=True)
    is_shown = verbose and (console.is_terminal or console.is_jupyter)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(
        *columns, console=console if is_shown else Console(quiet=True), transient=True, disable=not is_shown
    )
