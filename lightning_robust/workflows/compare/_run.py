"""Methods × seeds on one dataset."""

import math
import re
import statistics
import traceback
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

from lightning_robust._checks import one_of, whole_number
from lightning_robust._files import PLOT, output_folder, write_json, write_text
from lightning_robust.config import Spec
from lightning_robust.config._fingerprint import fingerprint, is_yaml
from lightning_robust.config._specs import merged
from lightning_robust.penalties import Penalty
from lightning_robust.workflows._launch import Devices, launch
from lightning_robust.workflows._progress import RunProgress
from lightning_robust.workflows._ranks import Ranks
from lightning_robust.workflows._trial import Trial
from lightning_robust.workflows.compare._comparison import Comparison, direction, has_direction
from lightning_robust.workflows.compare._paper import write_paper_tables
from lightning_robust.workflows.compare._plots import write_plots
from lightning_robust.workflows.compare._tables import write_tables

_ENTRY_KEYS = ("class_path", "init_args", "dict_kwargs", "model", "data", "trainer", "candidates")
_HEADLINES = ("balanced_accuracy", "mean_average_precision", "mae", "mean_iou", "perplexity", "accuracy", "loss")
_MOST_RUNS = 100_000
_FILES = {
    "results.json": rb'{\s*"format_version": \d+,\s*"summary"',
    "results.csv": rb"method,metric,mean,low,high,seeds,difference,",
    "runs.csv": rb"method,seed,",
    "results.md": rb"\| method \|",
    "table.md": rb"\| method \| seeds \|",
    "table.tex": rb"% Written by lightning-robust",
    "results.png": PLOT,
    "tradeoff.png": PLOT,
}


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
    devices: Devices = None,
    num_nodes: int = 1,
    progress: bool = True,
) -> Comparison:
    """Train every method with every seed, score all the same way, and write tables and plots.

    Calling it again does only the runs that are missing, failed or changed. A failing run is reported in
    `Comparison.failures` and does not stop the others.

    Args:
        methods: By label, a class name, the path of a YAML config, a dict with ``class_path`` and ``init_args``,
            or a callable that makes a new module. A dict may also hold ``data`` and ``trainer`` (changes for
            this method alone) and ``candidates`` (sets of arguments, dotted or not, to choose from on validation
            data); it can then name the method under ``model``.
        data: The DataModule, in the same forms or ready-made.
        trainer: Options of Lightning's Trainer. Training lasts 30 epochs unless they say otherwise.
        shared: Arguments for every method, such as the network and the optimizer. A method's own win.
        seeds: The seeds, or how many.
        baseline: The label that paired differences are taken from. The first by default.
        output_dir: Where runs, tables and plots go.
        stage: Score on the ``test`` or the ``val`` set.
        metrics: The metrics to show. Files always hold all of them.
        select: The validation metric, or several to average, by which candidates are chosen. For a task without a
            balanced accuracy, the default is its mean average precision, MAE, mean IoU, perplexity, accuracy or
            loss. For a metric of your own, write ``min:name`` if less is better, and ``max:name`` if more is.
        tuning_seeds: The seeds on which candidates are tried, or how many of `seeds`.
        seeded_data_arguments: Arguments of the DataModule that take each run's seed, to vary the split too.
        devices: How many devices share the runs, or which. Under torchrun or srun, ``auto`` is the job's tasks.
        num_nodes: How many machines. They must all see `output_dir`.
        progress: Report on standard error.
    """
    seeds = _seed_list("seeds", seeds)
    tuning_seeds = seeds[:tuning_seeds] if isinstance(tuning_seeds, int) else tuning_seeds
    tuning_seeds = _seed_list("tuning_seeds", tuning_seeds)
    common = Spec.read(data, "data"), trainer or {}, shared or {}
    arms = [_read_arm(label, entry, *common) for label, entry in _labelled(methods).items()]
    labels = [arm.label for arm in arms]
    comparison = Comparison(
        methods=labels,
        baseline=one_of("baseline", baseline or labels[0], labels),
        stage=one_of("stage", stage, ("test", "val")),
        shown=None if metrics is None else list(metrics),
    )
    select = [select] if isinstance(select, str) else select
    study = _Study(comparison, arms, seeds, tuning_seeds, select, seeded_data_arguments, output_dir, progress)
    accelerator = "auto" if devices is None and num_nodes == 1 else (trainer or {}).get("accelerator", "auto")
    return launch(study, accelerator, devices, num_nodes)


@dataclass(frozen=True)
class _Arm:
    """One row of the table."""

    label: str
    model: Spec
    data: Spec
    trainer: Spec
    candidates: Sequence[Mapping[str, Any]]

    def folder(self, seed: int) -> Path:
        settings = fingerprint([part.digest for part in (self.model, self.data, self.trainer)])
        name = re.sub(r"[^A-Za-z0-9]+", "-", self.label).strip("-")[:40] or "method"
        return Path("runs", f"{name}-{settings}", f"seed-{seed}")


class _Run(NamedTuple):
    arm: _Arm
    seed: int
    stage: str
    note: str = ""


@dataclass
class _Study:
    """What each rank does. They take runs as they become free, and all end with the whole `comparison`."""

    comparison: Comparison
    arms: Sequence[_Arm]
    seeds: Sequence[int]
    tuning_seeds: Sequence[int]
    select: Sequence[str]
    seeded_data_arguments: Sequence[str]
    output_dir: str | Path
    progress: bool

    def __call__(self, ranks: Ranks) -> Comparison:
        self._ranks = ranks
        self._last_data: dict[str, LightningDataModule] = {}
        self._trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        ranks.require_same("methods, seeds or options", self._summary)
        total = sum(len(self.seeds) + len(arm.candidates) * len(self.tuning_seeds) for arm in self.arms)
        with ExitStack() as stack:
            self._folder = ranks.on_first(lambda: stack.enter_context(output_folder(self.output_dir, _FILES)))
            rank = None if ranks.size == 1 else ranks.rank
            self._bars = stack.enter_context(RunProgress(total, enabled=self.progress, rank=rank))
            if ranks.size > 1:
                ranks.on_each_node(self._download)
            chosen = [self._tune(arm) for arm in self.arms]
            # Seed by seed, so that a method that cannot run shows it early and an interrupted study is still paired.
            runs = [_Run(arm, seed, self.comparison.stage) for seed in self.seeds for arm in filter(None, chosen)]
            self.comparison.runs.extend(filter(None, self._results(runs)))
            # A study in which nothing ran must not replace the tables of one that did.
            if self.comparison.runs:
                ranks.on_first(self._write)
        return self.comparison

    def _summary(self) -> str:
        arms = [(str(arm.folder(0)), arm.candidates) for arm in self.arms]
        return fingerprint(arms, self.seeds, self.tuning_seeds, self.select, self.comparison, str(self.output_dir))

    def _download(self) -> None:
        """Before several runs try to at once. What fails here fails in each run again, and is reported there."""
        for spec in {arm.data.digest: arm.data for arm in self.arms}.values():
            with suppress(Exception):
                self._datamodule(spec).prepare_data()

    def _write(self) -> None:
        comparison, folder = self.comparison, self._folder
        write_json(folder / "results.json", comparison.to_dict())
        write_tables(comparison, folder)
        write_paper_tables(comparison, folder)
        write_plots(comparison, folder)
        if comparison.failures:
            return  # A missing metric may be that of the failed runs, whose errors say more.
        for metric in comparison.shown or ():
            one_of("metrics", metric, dict.fromkeys(name for run in comparison.runs for name in run["scores"]))

    def _tune(self, arm: _Arm) -> _Arm | None:
        """The arm with the candidate that is best on validation data; None if none could be scored."""
        if not arm.candidates:
            return arm
        seeds, select = self.tuning_seeds, self.select
        candidates = [replace(arm, model=arm.model.updated(arguments)) for arguments in arm.candidates]
        runs = [
            _Run(own, seed, "val", f", candidate {number}")
            for number, own in enumerate(candidates, 1)
            for seed in seeds
        ]
        scores = (_selection_score(result and result["scores"], select) for result in self._results(runs))
        trials: list[dict[str, Any]] = []
        for arguments in arm.candidates:
            plain = {key: value if is_yaml(value) else repr(value) for key, value in arguments.items()}
            trials.append({"arguments": plain, "score": statistics.fmean(islice(scores, len(seeds))), "chosen": False})
        self.comparison.tuning[arm.label] = trials
        scored = [index for index, trial in enumerate(trials) if math.isfinite(trial["score"])]
        if not scored:
            error = f"No candidate has a defined validation {', '.join(select)}."
            self.comparison.failures.append({"method": arm.label, "seed": seeds[0], "error": error})
            return None
        best = max(scored, key=lambda index: trials[index]["score"])
        trials[best]["chosen"] = True
        return candidates[best]

    def _results(self, runs: Sequence[_Run]) -> Iterator[dict[str, Any] | None]:
        """Each run's record, or None if it failed. A single process trains it only when it is asked for."""
        if self._ranks.size == 1:
            outcomes: Iterable[dict[str, Any]] = map(self._attempt, runs)
        else:
            # Runs with the same settings have one folder, which two ranks must not train in at once.
            folders = [run.arm.folder(run.seed) for run in runs]
            distinct = dict(zip(folders, runs, strict=True))
            found = dict(zip(distinct, self._ranks.map(self._attempt, [*distinct.values()]), strict=True))
            outcomes = [found[folder] | {"method": run.arm.label} for folder, run in zip(folders, runs, strict=True)]
        for outcome in outcomes:
            if "error" in outcome:
                self.comparison.failures.append(outcome)
            yield None if "error" in outcome else outcome

    def _attempt(self, run: _Run) -> dict[str, Any]:
        arm, seed, stage, note = run
        arm = replace(arm, data=arm.data.updated(dict.fromkeys(self.seeded_data_arguments, seed)))
        folder, options = self._folder / arm.folder(seed), dict(arm.trainer.source)
        if (device := self._ranks.device) is not None:
            options |= {"accelerator": device.type, "devices": [device.index] if device.type == "cuda" else 1}
        model, data = partial(self._new_module, arm.model), partial(self._datamodule, arm.data)
        trial = Trial(model, data, options, seed=seed, folder=folder, callbacks=[self._bars])
        self._bars.begin(f"{arm.label}{note}, seed {seed}")
        try:
            earlier = trial.stored_scores(stage)
            scores = earlier or trial.scores(stage)
        except Exception as error:
            message = " ".join(f"{type(error).__name__}: {error}".split())
            self._bars.finish(f"failed. {message}")
            write_text(folder / "error.txt", traceback.format_exc())
            return {"method": arm.label, "seed": seed, "error": message}
        (folder / "error.txt").unlink(missing_ok=True)
        self._bars.finish("done earlier" if earlier else f"trained in {scores['seconds']:.1f} s")
        return {"method": arm.label, "seed": seed, "folder": arm.folder(seed).as_posix(), "scores": scores}

    def _new_module(self, spec: Spec) -> LightningModule:
        module = spec.build(LightningModule)
        parts: list[Any] = [weight for weight in module.parameters() if weight.requires_grad]
        parts += [part for part in module.modules() if isinstance(part, Penalty)]
        if any(id(part) in self._trained for part in parts):
            raise ValueError(
                "This run was given a network or a penalty that an earlier run has trained. Build it inside the "
                "function, as in `lambda: ERM(MyNetwork())`, or pass a `copy.deepcopy` of it there."
            )
        self._trained.update({id(part): part for part in parts})
        return module

    def _datamodule(self, spec: Spec) -> LightningDataModule:
        if not isinstance(spec.source, Mapping):
            return spec.build(LightningDataModule)
        # Reading a dataset can take longer than training on it, so consecutive runs share one.
        if spec.digest not in self._last_data:
            self._last_data = {spec.digest: spec.build(LightningDataModule)}
        return self._last_data[spec.digest]


def _selection_score(scores: Mapping[str, float] | None, select: Sequence[str]) -> float:
    if scores is None:
        return math.nan
    if list(select) == ["balanced_accuracy"]:
        select = [next((metric for metric in _HEADLINES if metric in scores), *select)]
    return statistics.fmean(_signed(scores, metric) for metric in select)


def _signed(scores: Mapping[str, float], selected: str) -> float:
    """The score that `selected` names, with the sign under which more is better."""
    side, _, metric = selected.partition(":")
    if side in ("min", "max"):
        return scores[one_of("select", metric, scores)] * (-1 if side == "min" else 1)
    value = scores[one_of("select", selected, scores)]
    if not has_direction(selected):
        warnings.warn(
            f"The candidate with the highest {selected} is chosen. Write `select` as 'min:{selected}' if less is "
            f"better, or as 'max:{selected}' to silence this.",
            stacklevel=1,
        )
    return direction(selected) * value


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


def _read_arm(label: str, entry: Any, data: Spec, trainer: Mapping[str, Any], shared: Mapping[str, Any]) -> _Arm:
    entry = dict(entry) if isinstance(entry, Mapping) else {"model": entry}
    for key in entry:
        one_of(f"a key of methods.{label}", key, _ENTRY_KEYS)
    own_data, own_trainer, candidates = (entry.pop(key, None) or {} for key in ("data", "trainer", "candidates"))
    model = Spec.read(entry.pop("model", {}), "model")
    if isinstance(model.source, nn.Module):
        raise TypeError(f"Each seed needs a new module. Give {label!r} as a function that makes one: lambda: ERM(...).")
    if isinstance(model.source, Mapping):
        model = Spec(merged(model.source, entry))
    else:
        model = model.updated(entry.get("init_args", {}))
    own_data = Spec.read(own_data, "data").source
    is_whole = not isinstance(own_data, Mapping) or "class_path" in own_data
    data = Spec(own_data) if is_whole else data.updated(own_data.get("init_args", own_data))
    # Named now, before a run of another arm can change a DataModule that they share.
    _ = data.digest
    return _Arm(
        label, model.updated(shared, as_defaults=True), data, Spec({**trainer, **own_trainer}), list(candidates)
    )


def _seed_list(name: str, seeds: int | Sequence[int]) -> list[int]:
    seeds = range(whole_number(name, seeds, at_most=_MOST_RUNS)) if isinstance(seeds, int) else seeds
    listed = [whole_number(name, seed, at_least=0, at_most=2**32 - 1) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"`{name}` is {listed}. Give at least one seed, and none twice.")
    return listed
