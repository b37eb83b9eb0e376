"""An attempt to falsify the matching principle on the user's own data."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning.pytorch import LightningModule
from torch import nn

from lightning_robust._checks import number
from lightning_robust._files import PLOT, output_folder, printable, write_json, write_text
from lightning_robust.checkpoint import read_checkpoint
from lightning_robust.config import Spec
from lightning_robust.methods.base import RobustModule
from lightning_robust.methods.pmh import PMH
from lightning_robust.nuisance import Eigengap, IsotropicCovariance, IsotropicEstimator, eigengap, isotropic_control
from lightning_robust.workflows.compare._comparison import Comparison, Estimate, direction
from lightning_robust.workflows.compare._run import compare
from lightning_robust.workflows.compare._tables import format_estimate

FORMAT_VERSION = 1
_ARMS = {
    "matched": None,
    "augmentation": "augmentation",
    "isotropic": "isotropic",
    "wrong-W": "wrong",
    "signal-W": "signal",
    "content": "content",
}
#: The figure that stands for accuracy in the tasks that have none.
_FIGURES = {"regression": "mae", "segmentation": "mean_iou", "causal_lm": "perplexity"}
_FILES = {
    "controls.json": rb'{\s*"format_version": \d+,\s*"metric"',
    "controls.md": rb"\| prediction \|",
    "spectrum.png": PLOT,
}
_RIVALS = ("ERM", "isotropic", "wrong-W")
Outcome = Literal["held", "missed", "undecided"]


class Prediction(NamedTuple):
    """One of the theory's claims, and the paired difference over seeds that decides it."""

    claim: str
    outcome: Outcome
    difference: Estimate


@dataclass(frozen=True, kw_only=True)
class ControlsReport:
    """What :func:`controls` found. Print it for the predictions and the verdict.

    Attributes:
        comparison: The scores of every arm.
        metric: The score that the predictions are about.
        predictions: Each has ``claim``, ``outcome`` and ``difference``. The outcome is ``held`` or ``missed``
            if the whole 95% interval says so, else ``undecided``.
        eigengap: That of the matched arm's first seed, if its covariance was estimated; the narrowest of several.
    """

    comparison: Comparison
    metric: str
    predictions: tuple[Prediction, ...]
    eigengap: Eigengap | None

    @property
    def verdict(self) -> Outcome:
        """Whether the matched arm beat ERM and both controls that spend its trace elsewhere."""
        outcomes = {prediction.outcome for prediction in self.predictions[: len(_RIVALS)]}
        return "missed" if "missed" in outcomes else "undecided" if "undecided" in outcomes else "held"

    def __str__(self) -> str:
        rows = [
            f"| {claim} | {format_estimate(difference, self.metric, signed=True)} | {outcome} |"
            for claim, outcome, difference in self.predictions
        ]
        meaning = {
            "held": "Matching is the reason: the matched arm beats ERM, and the same penalty aimed elsewhere.",
            "missed": "Matching is not the reason: ERM or a control does at least as well as the matched arm.",
            "undecided": "These runs do not show that matching is the reason. More seeds narrow the intervals.",
        }[self.verdict]
        header = [f"| prediction | difference in {printable(self.metric)} | outcome |", "| --- | --- | --- |"]
        return "\n".join([*header, *rows, "", *([] if self.eigengap is None else [str(self.eigengap)]), meaning])


def controls(
    model: Any,
    data: Any,
    *,
    trainer: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] = 3,
    metric: str = "shifted_accuracy",
    tolerance: float = 0.05,
    candidates: Sequence[Mapping[str, Any]] = (),
    others: Mapping[str, Any] | None = None,
    output_dir: str | Path = "runs/controls",
    stage: str = "test",
    progress: bool = True,
) -> ControlsReport:
    """Train ERM, augmentation, the matched arm and its three controls over seeds, and say which predictions held.

    All arms share the network, the schedule, the seeds and the trace of Σ. Like :func:`compare`, whose files it
    also writes, it resumes when called again. A task without classes has the content control in place of signal-W.

    Args:
        model: The matched arm: a PMH with a covariance or an estimator, as a dict with ``class_path`` and
            ``init_args``, the path of a config, ``functools.partial(PMH, ...)``, or a function that
            passes its keywords on to a new PMH.
        data: The DataModule, in any form that `compare` takes.
        trainer: Options of Lightning's Trainer.
        seeds: The seeds, or how many. An interval takes at least two.
        metric: The score under the shift, without ``test/``. For a task without accuracy, the default stands for
            its shifted `mae`, `mean_iou` or `perplexity`; for a task of your own, its shifted loss.
        tolerance: How close wrong-W must be to isotropic, in `metric`, to count as acting like it.
        candidates: Sets of PMH's arguments. The best on validation data is used by the matched arm and the controls.
        others: Further methods to put in the table, as for `compare`. They get the matched arm's network, criterion
            and optimizer unless they name their own, or `model` is a function, which hides them. Their candidates
            are chosen the same way.
        output_dir: Where runs, tables, plots and the verdict go.
        stage: Score on the ``test`` or the ``val`` set.
        progress: Report on standard error.
    """
    tolerance = number("tolerance", tolerance, above=0)
    model = Spec(_network_by_keyword(Spec.read(model, "model").source))
    others = {label: _network_by_keyword(other) for label, other in (others or {}).items()}
    for arguments in candidates or [{}]:
        task = _check_matched(model.updated({"control": None, **arguments})).task
    figure = "accuracy" if task.has_classes else "loss" if task.name is None else _FIGURES.get(task.name, "accuracy")
    metric = f"shifted_{figure}" if metric == "shifted_accuracy" else metric
    unsuited = "content" if task.has_classes else "signal-W"
    controlled = {label: {"control": control} for label, control in _ARMS.items() if label != unsuited}
    if taken := sorted({"ERM", *controlled} & set(others)):
        raise ValueError(f"`others` has the label {taken[0]!r}, which is one of the arms. Give it another.")
    shared = {
        name: value for name, value in model.arguments.items() if name in inspect.signature(RobustModule).parameters
    }
    run = partial(compare, data=data, trainer=trainer, shared=shared, select=metric, progress=progress)
    with output_folder(output_dir, _FILES) as folder:
        if candidates:
            first_seed = 1 if isinstance(seeds, int) else seeds[:1]
            tuned = {"matched": {"model": model.source, "candidates": list(candidates)}}
            trial = run(tuned, seeds=first_seed, stage="val", output_dir=folder / "tuning")
            if not trial.runs:
                raise ValueError(f"No candidate could be scored. {trial.failures[0]['error']}")
            chosen = [tried["chosen"] for tried in trial.tuning["matched"]].index(True)
            model = model.updated(candidates[chosen])
        changes: dict[str, dict[str, Any]] = {
            "ERM": {"covariance": None, "weight": 0.0, "control": None},
            **controlled,
        }
        arms = {label: {"model": model.updated(change).source} for label, change in changes.items()}
        shown = list(dict.fromkeys([figure, metric]))
        comparison = run(arms | others, seeds=seeds, stage=stage, metrics=shown, output_dir=folder)
        if candidates:
            comparison.tuning |= trial.tuning
        matched = [folder / done["folder"] for done in comparison.runs if done["method"] == "matched"]
        if not matched:
            error = next(failure["error"] for failure in comparison.failures if failure["method"] == "matched")
            raise ValueError(f"The matched arm cannot run. {error}")
        # Where water-filling cut the matched arm's Σ further, augmentation still holds the estimate as it was.
        unfilled = [folder / done["folder"] for done in comparison.runs if done["method"] == "augmentation"]
        gaps = (_stored_eigengap(run_folder / "final.ckpt") for run_folder in (matched[0], *unfilled[:1]))
        report = ControlsReport(
            comparison=comparison,
            metric=metric,
            predictions=judge(comparison, metric, tolerance, has_classes=task.has_classes),
            eigengap=next(filter(None, gaps), None),
        )
        _write(report, folder)
    return report


def judge(comparison: Comparison, metric: str, tolerance: float, *, has_classes: bool = True) -> tuple[Prediction, ...]:
    def beats(claim: str, better: str, worse: str) -> Prediction:
        difference = comparison.difference(better, metric, worse)
        least, most = sorted(direction(metric) * end for end in (difference.low, difference.high))
        return Prediction(claim, _outcome(held=least > 0, missed=most <= 0), difference)

    gap = comparison.difference("wrong-W", metric, "isotropic")
    alike = _outcome(
        held=-tolerance <= gap.low and gap.high <= tolerance, missed=gap.low > tolerance or gap.high < -tolerance
    )
    within = format_estimate(Estimate(tolerance, math.nan, math.nan, 0), metric)
    return (
        *(beats(f"matched beats {rival}", "matched", rival) for rival in _RIVALS),
        Prediction(f"wrong-W is within {within} of isotropic", alike, gap),
        beats("ERM beats signal-W", "ERM", "signal-W")
        if has_classes
        else beats("matched beats content", "matched", "content"),
    )


def _outcome(*, held: bool, missed: bool) -> Outcome:
    return "held" if held else "missed" if missed else "undecided"


def _check_matched(spec: Spec) -> PMH:
    model = spec.source
    try:
        module = spec.build(LightningModule)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`model` must describe a PMH, such as functools.partial(PMH, ...). {error}") from error
    if not isinstance(module, PMH):
        raise TypeError(f"`model` is a {type(module).__name__}. The controls are for PMH.")
    if isinstance(model, partial) and any(
        isinstance(arg, nn.Module) for arg in (*model.args, model.keywords.get("model"))
    ):
        raise TypeError("Each run needs a new network. Name one, or pass a function that takes PMH's keywords.")
    # The placeholder that stands until an estimate is made is isotropic too.
    if module._estimator is None or isinstance(module._estimator, IsotropicEstimator):
        for covariance in module.matching._covariances:
            isotropic_control(covariance)
    return module


def _network_by_keyword(spec: Any) -> Any:
    """``partial(Method, "mlp")`` as ``partial(Method, model="mlp")``, in which form the network can be shared."""
    if isinstance(spec, Mapping) and "model" in spec:
        return {**spec, "model": _network_by_keyword(spec["model"])}
    is_method = isinstance(spec, partial) and isinstance(spec.func, type) and issubclass(spec.func, RobustModule)
    return partial(spec.func, model=spec.args[0], **spec.keywords) if is_method and len(spec.args) == 1 else spec


def _stored_eigengap(path: Path) -> Eigengap | None:
    """Of several layers' covariances, the narrowest gap."""
    state, gaps = read_checkpoint(path)["state_dict"], []
    for key in state:
        if key.startswith("matching.covariance.") and key.endswith(".spectrum") and len(state[key]):
            prefix, covariance = key.removesuffix("spectrum"), IsotropicCovariance()
            covariance.load_state_dict({name: state[prefix + name] for name in covariance.state_dict()})
            gaps.append(eigengap(covariance))
    return min(gaps, key=lambda gap: math.inf if math.isnan(gap.ratio) else gap.ratio, default=None)


def _write(report: ControlsReport, folder: Path) -> None:
    predictions = [{**row._asdict(), "difference": row.difference._asdict()} for row in report.predictions]
    content = {
        "metric": report.metric,
        "verdict": report.verdict,
        "predictions": predictions,
        "tuning": report.comparison.tuning,
    }
    gap = None if report.eigengap is None else asdict(report.eigengap)
    (folder / "spectrum.png").unlink(missing_ok=True)
    write_json(folder / "controls.json", {"format_version": FORMAT_VERSION, **content, "eigengap": gap})
    write_text(folder / "controls.md", f"{report}\n")
    if report.eigengap is not None:
        report.eigengap.plot(folder / "spectrum.png")
