"""The last step of an audit: the page, the figures and a config for each finding, in a folder."""

from dataclasses import replace
from pathlib import Path

from lightning_robust._files import output_folder, write_csv, write_json, write_text
from lightning_robust.workflows._trial import DEFAULT_EPOCHS
from lightning_robust.workflows.audit._configs import ConfigWriter, config_name
from lightning_robust.workflows.audit._measure import Measurement
from lightning_robust.workflows.audit._page import render_page
from lightning_robust.workflows.audit._remedies import REMEDIES
from lightning_robust.workflows.audit._report import CSV_HEADER, AuditReport, csv_rows
from lightning_robust.workflows.audit.checks import Finding

#: Every file that an audit may write, and how it begins.
FILES = {
    "audit.json": rb'{\s*"format_version": \d+,\s*"version": "[^"]*",\s*"created"',
    "audit.html": rb"\s*<!doctype html>.*<title>Audit of ",
    "audit.csv": rb"figure,of,value,low,high,count,",
    **{config_name(kind): rb"# .*\nseed_everything: 0\s+model:" for kind in REMEDIES},
}
_NEED_PIXELS = ("degradation", "attack", "tail_attack")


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
        "severity": measurement.settings.severity,
        "bounds": [0.0, 1.0] if measurement.inputs.are_pixels else None,
        "has_tail": measurement.population.ends is not None,
    }
    writer = ConfigWriter(model, measurement.datamodule, epochs or model.epochs or DEFAULT_EPOCHS, values)
    findings = [
        own | writer.write(Finding.of(own), folder) if own["kind"] in REMEDIES else own for own in report.findings
    ]
    for own in findings if measurement.settings.normalisation else ():
        if own["kind"] in _NEED_PIXELS:
            own["caveats"].append("This config needs pixels in [0, 1]: move the normalisation into the network first.")
    figures, page = {**report.figures, "findings": findings}, folder / "audit.html"
    write_text(page, render_page(figures, measurement))
    write_json(folder / "audit.json", figures)
    sections = {name: figures[name] for name in ("summary", *(check.name for check in measurement.checks))}
    write_csv(folder / "audit.csv", CSV_HEADER, csv_rows(sections))
    return replace(report, figures=figures, page=page)
