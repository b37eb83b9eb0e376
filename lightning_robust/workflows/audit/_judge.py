"""The second step of an audit: from what was measured to figures, findings and a verdict. It reads no data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from lightning_robust import __version__
from lightning_robust.evaluation._scores import as_figure
from lightning_robust.tasks import Multiclass
from lightning_robust.workflows.audit._measure import Measurement
from lightning_robust.workflows.audit._priorities import harm
from lightning_robust.workflows.audit._report import AuditReport
from lightning_robust.workflows.audit._task import can_repair, is_one_class
from lightning_robust.workflows.audit._thresholds import Threshold, headlines_of, read_thresholds
from lightning_robust.workflows.audit._wording import figure_text
from lightning_robust.workflows.audit.checks import Skip
from lightning_robust.workflows.audit.checks._base import nan_outputs

FORMAT_VERSION = 1
_COMPARED = ("accuracy", "worst_class_accuracy", "worst_group_accuracy", "worst_group_class_accuracy")
_NO_REMEDY: dict[str, Any] = {"method": None, "why": None, "config": None, "command": None}


def judge(
    measurement: Measurement,
    *,
    thresholds: str | Sequence[str] = (),
    name: str | None = None,
    baseline_name: str | None = None,
    next_step: str | None = None,
) -> AuditReport:
    """The report on `measurement`, without files: it has no page, and its findings have no configs yet.

    Its `next_step` is by default a call of `repair`. An empty one leaves that out.
    """
    model, *baselines = measurement.subjects
    summary: dict[str, Any] = {}
    unmeasured: dict[str, str | None] = {}
    notes: list[str] = []
    sections, findings = {}, []
    for check in measurement.checks:
        try:
            if isinstance(results := measurement.results[check.name], str):
                raise Skip(results)
            section = check.section(measurement, results)
            findings += [{**asdict(own), **_NO_REMEDY, "caveats": []} for own in check.findings(measurement, results)]
            notes += check.notes(measurement, results)
            unmeasured |= check.unmeasured(measurement, results)
        except Skip as reason:
            section = {"skipped": str(reason)}
        if section.get("skipped") != check.opt_in:
            summary |= {metric: section.pop(metric, as_figure()) for metric in check.headlines}
        sections[check.name] = section
    privacy = model.privacy()
    if baselines and baselines[0].is_private:
        privacy["baseline"] = baselines[0].privacy()
    gates = read_thresholds(thresholds, measurement.checks, has_baseline=bool(baselines))
    outcomes = [
        gate.check({"summary": summary, "privacy": privacy}, _objection(gate, measurement, unmeasured))
        for gate in gates
    ]
    can_gain = can_repair(measurement.task) and any(not finding["values"].get("ambiguous") for finding in findings)
    figures = {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": model.describe(name),
        "baseline": baselines[0].describe(baseline_name) if baselines else None,
        "data": measurement.data,
        "settings": {
            "quick": measurement.settings.quick,
            **{key: own for check in measurement.checks for key, own in check.describe(measurement.settings).items()},
            "precision": measurement.settings.precision,
            "seed": measurement.settings.seed,
            **{name: getattr(measurement.settings.normalisation, name, None) for name in ("mean", "std")},
        },
        "notes": [*measurement.notes, *_notes(measurement, summary), *notes],
        "passed": all(outcome["passed"] for outcome in outcomes),
        "thresholds": outcomes,
        "findings": sorted(findings, key=harm, reverse=True),
        "next_step": (next_step or _repair_call(measurement)) if can_gain and next_step != "" else None,
        "summary": summary,
        **sections,
        "privacy": privacy,
    }
    return AuditReport(figures, None, checks=measurement.checks)


def _repair_call(measurement: Measurement) -> str:
    given, task = measurement.settings.normalisation, measurement.task
    is_known = isinstance(task, Multiclass) or getattr(measurement.subjects[0].module, "task", None) is task
    options = "" if is_known else f", task={task.name!r}"
    return f"repair(model, data{options}{'' if given is None else f', mean={given.mean}, std={given.std}'})"


def _objection(gate: Threshold, measurement: Measurement, unmeasured: Mapping[str, str | None]) -> str | None:
    """Why `gate` must fail whatever its figure is: NaN outputs behind it, or a class or group that it missed."""
    own = [measurement.results[check.name] for check in measurement.checks if gate.metric in check.headlines]
    for tables in (measurement.clean, *(results for results in own if not isinstance(results, str))):
        for who, table in zip(
            ("model", "baseline") if "difference" in gate.parts else ("model",), tables, strict=False
        ):
            if isinstance(table, Mapping) and "is_nan" in table and (nans := nan_outputs(table)):
                return f"the {who}’s {nans}"
    return unmeasured.get(gate.metric)


def _notes(measurement: Measurement, summary: Mapping[str, Any]) -> Iterator[str]:
    # Findings are about one model, and one that is evenly bad has none.
    counts_mistakes = is_one_class(measurement.task)
    for metric, headline in {} if counts_mistakes else headlines_of(measurement.checks).items():
        change, better = (summary.get(metric, {}).get(key) for key in ("difference", "better"))
        if change and {"higher": change["high"] < 0, "lower": change["low"] > 0}.get(better):
            amount = figure_text(change, "signed") + " points" * headline.is_fraction
            yield f"Clearly worse than the baseline: {headline.title} ({amount})."
    for metric in _COMPARED if counts_mistakes else ():
        if (change := summary[metric].get("difference")) is not None and change["high"] < 0:
            subject = metric.replace("_", " ").capitalize()
            yield f"{subject} is clearly below the baseline’s: {figure_text(change, 'signed')} points."
    for who, table in zip(("model", "baseline"), measurement.clean, strict=False):
        if nans := nan_outputs(table):
            yield f"The {who}’s {nans}{', which count as mistakes' * counts_mistakes}."
