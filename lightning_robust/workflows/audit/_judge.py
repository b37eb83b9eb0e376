"""The second step of an audit: from what was measured to figures, findings and a verdict. It reads no data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from lightning_robust import __version__
from lightning_robust.evaluation._scores import as_figure
from lightning_robust.workflows.audit._measure import Measurement
from lightning_robust.workflows.audit._report import AuditReport
from lightning_robust.workflows.audit._thresholds import read_thresholds
from lightning_robust.workflows.audit._wording import figure_text
from lightning_robust.workflows.audit.checks import Skip

FORMAT_VERSION = 1
_NO_REMEDY: dict[str, Any] = {"method": None, "why": None, "config": None, "command": None}


def judge(
    measurement: Measurement,
    *,
    thresholds: str | Sequence[str] = (),
    name: str | None = None,
    baseline_name: str | None = None,
) -> AuditReport:
    """The report on `measurement`, without files: it has no page, and its findings have no configs yet."""
    model, *baselines = measurement.subjects
    summary: dict[str, Any] = {}
    sections, findings, notes = {}, [], list(measurement.notes)
    for check in measurement.checks:
        try:
            if isinstance(results := measurement.results[check.name], str):
                raise Skip(results)
            section = check.section(measurement, results)
            findings += [{**asdict(own), **_NO_REMEDY, "caveats": []} for own in check.findings(measurement, results)]
            notes += check.notes(measurement, results)
        except Skip as reason:
            section = {"skipped": str(reason)}
        summary |= {metric: section.pop(metric, as_figure()) for metric in check.headlines}
        sections[check.name] = section
    privacy = model.privacy()
    if baselines and baselines[0].is_private:
        privacy["baseline"] = baselines[0].privacy()
    gates = read_thresholds(thresholds, measurement.checks, has_baseline=bool(baselines))
    outcomes = [gate.check({"summary": summary, "privacy": privacy}) for gate in gates]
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
            "seed": measurement.settings.seed,
        },
        "notes": [*_notes(measurement, summary), *notes],
        "passed": all(outcome["passed"] for outcome in outcomes),
        "thresholds": outcomes,
        "findings": findings,
        "summary": summary,
        **sections,
        "privacy": privacy,
    }
    return AuditReport(figures, checks=measurement.checks)


def _notes(measurement: Measurement, summary: Mapping[str, Any]) -> Iterator[str]:
    # Findings are about one model, and one that is evenly bad has none.
    for metric in ("accuracy", "worst_class_accuracy", "worst_group_accuracy"):
        if (change := summary[metric].get("difference")) is not None and change["high"] < 0:
            subject = metric.replace("_", " ").capitalize()
            yield f"{subject} is clearly below the baseline’s: {figure_text(change, 'signed')} points."
    if count := int(measurement.clean[0]["is_nan"].sum()):
        yield f"The model’s output is NaN for {count:,} samples, which count as mistakes."
