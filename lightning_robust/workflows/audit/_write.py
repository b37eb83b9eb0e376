"""The last step of an audit: the page, the figures and a config for each finding, in a folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_robust._files import output_folder, write_csv, write_json, write_text
from lightning_robust.config import Spec
from lightning_robust.config._arguments import NotPlainError
from lightning_robust.tasks import Multiclass, Task
from lightning_robust.workflows._trial import DEFAULT_EPOCHS
from lightning_robust.workflows.audit._configs import ConfigWriter, config_name
from lightning_robust.workflows.audit._measure import Measurement
from lightning_robust.workflows.audit._page import render_page
from lightning_robust.workflows.audit._remedies import REMEDIES, class_remedy
from lightning_robust.workflows.audit._report import CSV_HEADER, AuditReport, csv_rows
from lightning_robust.workflows.audit._task import task_name
from lightning_robust.workflows.audit.checks import Finding

#: Every file that an audit may write, and how it begins.
FILES = {
    "audit.json": rb'{\s*"format_version": \d+,\s*"version": "[^"]*",\s*"created"',
    "audit.html": rb"\s*<!doctype html>.*<title>Audit of ",
    "audit.csv": rb"figure,of,value,low,high,count,",
    **{config_name(kind): rb"# .*\nseed_everything: 0\s+model:" for kind in REMEDIES},
}
_FOR_ANY_TASK = ("group", "degradation", "unequal_degradation", "attack")


def _described(task: Task) -> Any:
    """`task` as a config names it, or None if none can."""
    try:
        return task_name(task) or Spec.of(task).source
    except NotPlainError:
        return None


def write(
    report: AuditReport, measurement: Measurement, output_dir: str | Path, *, epochs: int | None = None
) -> AuditReport:
    """Write the `report` that `judge` made of `measurement`, and return it with its page and remedies."""
    with output_folder(output_dir, FILES) as folder:
        return write_files(report, measurement, folder, epochs)


def write_files(report: AuditReport, measurement: Measurement, folder: Path, epochs: int | None) -> AuditReport:
    """As `write`, in a `folder` that is already reserved."""
    model = measurement.subjects[0]
    values = {
        # For a finding about all of them together.
        "corruption": list(measurement.settings.corruptions),
        **{name: report.figures["settings"][name] for name in ("mean", "std")},
        "severity": measurement.settings.severity,
        "bounds": [0.0, 1.0] if measurement.inputs.are_pixels else None,
        "class_remedy": class_remedy(measurement.population.class_counts),
    }
    task = None if isinstance(measurement.task, Multiclass) else _described(measurement.task)
    writer = ConfigWriter(model, measurement.datamodule, epochs or model.epochs or DEFAULT_EPOCHS, values, task)
    kinds = set(REMEDIES if isinstance(measurement.task, Multiclass) else _FOR_ANY_TASK)
    if not isinstance(measurement.task, Multiclass) and task is None:
        kinds.clear()
    findings = [own | writer.write(Finding.of(own), folder) if own["kind"] in kinds else own for own in report.findings]
    figures, page = {**report.figures, "findings": findings}, folder / "audit.html"
    write_text(page, render_page(figures, measurement))
    write_json(folder / "audit.json", figures)
    sections = {name: figures[name] for name in ("summary", *(check.name for check in measurement.checks))}
    write_csv(folder / "audit.csv", CSV_HEADER, csv_rows(sections))
    return replace(report, figures=figures, page=page)
