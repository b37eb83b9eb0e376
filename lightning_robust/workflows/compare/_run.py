"""Methods × seeds on one dataset."""

import math
import statistics
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from lightning_robust._checks import one_of, whole_number
from lightning_robust._files import write_json, write_text
from lightning_robust.config._specs import is_yaml, merged, read_spec, with_arguments
from lightning_robust.workflows._progress import RunProgress
from lightning_robust.workflows._runs import Run, Runner
from lightning_robust.workflows.compare._comparison import Comparison, direction
from lightning_robust.workflows.compare._plots import write_plots
from lightning_robust.workflows.compare._tables import write_tables

_ENTRY_KEYS = ("class_path", "init_args", "dict_kwargs", "model", "data", "trainer", "candidates")
_MOST_RUNS = 100_000


def compare(
    methods: Mapping[str, Any] | Sequence[str],
    data: Any,
    *,
    trainer: Mapping[str, Any] | None = None,
    shared: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] = 3,
    baseline: str | None = None,
    output_dir: str | Path = "runs/compare",
    stage: str = "test",
    metrics: Sequence[str] | None = None,
    select: str | Sequence[str] = "balanced_accuracy",
    tuning_seeds: int | Sequence[int] = 1,
    seeded_data_arguments: Sequence[str] = (),
    progress: bool = True,
) -> Comparison:
    """Train every method with every seed, score all the same way, and write tables and plots.

    Calling it again does only the runs that are missing, failed or changed. A failing run is reported in
    `Comparison.failures` and does not stop the others.

    Args:
        methods: By label, a class name, the path of a YAML config, a dict with ``class_path`` and ``init_args``,
            or a callable that makes a new module. A dict may also hold ``data`` and ``trainer`` (changes for
            this method alone) and ``candidates`` (sets of arguments to choose from on validation data); it can
            then name the method under ``model``.
        data: The DataModule, in the same forms or ready-made.
        trainer: Options of Lightning's Trainer. Training lasts 30 epochs unless they say otherwise.
        shared: Arguments for every method, such as the network and the optimizer. A method's own win.
        seeds: The seeds, or how many.
        baseline: The label that paired differences are taken from. The first by default.
        output_dir: Where runs, tables and plots go.
        stage: Score on the ``test`` or the ``val`` set.
        metrics: The metrics to show. Files always hold all of them.
        select: The validation metric, or several to average, by which candidates are chosen.
        tuning_seeds: The seeds on which candidates are tried, or how many of `seeds`.
        seeded_data_arguments: Arguments of the DataModule that take each run's seed, to vary the split too.
        progress: Report on standard error.
    """
    seeds = _seed_list("seeds", seeds)
    tuning_seeds = seeds[:tuning_seeds] if isinstance(tuning_seeds, int) else tuning_seeds
    tuning_seeds = _seed_list("tuning_seeds", tuning_seeds)
    template = Run("", 0, None, read_spec(data, "data"), trainer or {})
    arms = [_read_arm(label, entry, template, shared or {}) for label, entry in _labelled(methods).items()]
    labels = [arm.run.label for arm in arms]
    comparison = Comparison(
        methods=labels,
        baseline=one_of("baseline", baseline or labels[0], labels),
        stage=one_of("stage", stage, ("test", "val")),
        shown=None if metrics is None else list(metrics),
    )
    folder = Path(output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    total = sum(len(seeds) + len(arm.candidates) * len(tuning_seeds) for arm in arms)
    with RunProgress(total, enabled=progress) as bars:
        study = _Study(comparison, Runner(folder / "runs", bars), bars, folder, seeded_data_arguments)
        chosen = [study.tune(arm, [select] if isinstance(select, str) else select, tuning_seeds) for arm in arms]
        # Seed by seed, so that a method that cannot run shows it early and an interrupted study is still paired.
        for seed in seeds:
            for run in filter(None, chosen):
                study.score(run, seed)
    # A study in which nothing ran must not replace the tables of one that did.
    if comparison.runs:
        write_json(folder / "results.json", comparison.to_dict())
        write_tables(comparison, folder)
        write_plots(comparison, folder)
        for metric in metrics or ():
            one_of("metrics", metric, dict.fromkeys(name for run in comparison.runs for name in run["scores"]))
    return comparison


@dataclass(frozen=True)
class _Arm:
    run: Run
    candidates: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class _Study:
    comparison: Comparison
    runner: Runner
    bars: RunProgress
    folder: Path
    seeded_data_arguments: Sequence[str]

    def tune(self, arm: _Arm, select: Sequence[str], seeds: Sequence[int]) -> Run | None:
        """The run with the candidate that is best on validation data; None if none could be scored."""
        if not arm.candidates:
            return arm.run
        runs = [replace(arm.run, model=with_arguments(arm.run.model, arguments)) for arguments in arm.candidates]
        trials: list[dict[str, Any]] = []
        for number, (run, arguments) in enumerate(zip(runs, arm.candidates, strict=True), start=1):
            results = [self._attempt(run, seed, "val", f", candidate {number}") for seed in seeds]
            score = statistics.fmean(_selection_score(result and result["scores"], select) for result in results)
            plain = {key: value if is_yaml(value) else repr(value) for key, value in arguments.items()}
            trials.append({"arguments": plain, "score": score, "chosen": False})
        self.comparison.tuning[arm.run.label] = trials
        scored = [index for index, trial in enumerate(trials) if math.isfinite(trial["score"])]
        if not scored:
            error = f"No candidate has a defined validation {', '.join(select)}."
            self.comparison.failures.append({"method": arm.run.label, "seed": seeds[0], "error": error})
            return None
        best = max(scored, key=lambda index: trials[index]["score"])
        trials[best]["chosen"] = True
        return runs[best]

    def score(self, run: Run, seed: int) -> None:
        if (result := self._attempt(run, seed, self.comparison.stage)) is not None:
            self.comparison.runs.append(result)

    def _attempt(self, run: Run, seed: int, stage: str, note: str = "") -> dict[str, Any] | None:
        run = replace(run, seed=seed, data=with_arguments(run.data, dict.fromkeys(self.seeded_data_arguments, seed)))
        folder = self.runner.folder_of(run)
        was_done = (folder / f"{stage}.json").exists()
        self.bars.begin(f"{run.label}{note}, seed {seed}")
        try:
            scores = self.runner.scores(run, stage)
        except Exception as error:
            message = " ".join(f"{type(error).__name__}: {error}".split())
            self.comparison.failures.append({"method": run.label, "seed": seed, "error": message})
            self.bars.finish(f"failed. {message}")
            write_text(folder / "error.txt", traceback.format_exc())
            return None
        (folder / "error.txt").unlink(missing_ok=True)
        self.bars.finish("done earlier" if was_done else f"trained in {scores['seconds']:.1f} s")
        return {
            "method": run.label,
            "seed": seed,
            "folder": folder.relative_to(self.folder).as_posix(),
            "scores": scores,
        }


def _selection_score(scores: Mapping[str, float] | None, select: Sequence[str]) -> float:
    if scores is None:
        return math.nan
    return statistics.fmean(direction(metric) * scores[one_of("select", metric, scores)] for metric in select)


def _labelled(methods: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    if isinstance(methods, str) or not methods:
        raise ValueError("`methods` must be a list of class names or configs, or a dict of them by label.")
    if isinstance(methods, Mapping):
        labelled = {str(label): entry for label, entry in methods.items()}
    elif all(isinstance(name, str | Path) for name in methods):
        labelled = {Path(name).stem if str(name).endswith((".yaml", ".yml")) else name: name for name in methods}
    else:
        raise ValueError("Give `methods` as a dict by label, unless each is a class name or the path of a config.")
    if len(labelled) < len(methods):
        raise ValueError("Two of `methods` have the same name. Give them as a dict with a label each.")
    return labelled


def _read_arm(label: str, entry: Any, template: Run, shared: Mapping[str, Any]) -> _Arm:
    entry = dict(entry) if isinstance(entry, Mapping) else {"model": entry}
    for key in entry:
        one_of(f"a key of methods.{label}", key, _ENTRY_KEYS)
    data, trainer, candidates = (entry.pop(key, None) or {} for key in ("data", "trainer", "candidates"))
    model = read_spec(entry.pop("model", {}), "model")
    if isinstance(model, nn.Module):
        raise TypeError(f"Each seed needs a new module. Give {label!r} as a function that makes one: lambda: ERM(...).")
    model = merged(model, entry) if isinstance(model, Mapping) else with_arguments(model, entry.get("init_args", {}))
    data = read_spec(data, "data")
    is_whole = not isinstance(data, Mapping) or "class_path" in data
    data = data if is_whole else with_arguments(template.data, data.get("init_args", data))
    model = with_arguments(model, shared, as_defaults=True)
    return _Arm(Run(label, 0, model, data, {**template.trainer, **trainer}), list(candidates))


def _seed_list(name: str, seeds: int | Sequence[int]) -> list[int]:
    seeds = range(whole_number(name, seeds, at_most=_MOST_RUNS)) if isinstance(seeds, int) else seeds
    listed = [whole_number(name, seed, at_least=0, at_most=2**32 - 1) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"`{name}` is {listed}. Give at least one seed, and none twice.")
    return listed
