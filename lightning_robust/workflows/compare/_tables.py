"""A comparison as text: for the terminal, for Markdown and for spreadsheets."""

import math
import re
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from lightning_robust._files import printable, write_csv, write_text
from lightning_robust.workflows.compare._comparison import Comparison, Estimate, shown_metrics

_SHARES = ("accuracy", "disparity", "parity", "odds", "macro_f1", "average_precision", "_iou")


def is_share(metric: str) -> bool:
    """Whether `metric` lies in [0, 1] and reads best in percent."""
    return any(word in metric for word in _SHARES)


def heading(metric: str) -> str:
    return printable(metric.replace("_", " ")) + (" (%)" if is_share(metric) else "")


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", printable(text))


def failed_runs(comparison: Comparison, method: str) -> int:
    """Runs of candidates count too."""
    return sum(failure["method"] == method for failure in comparison.failures)


def format_estimate(value: Estimate, metric: str, *, signed: bool = False) -> str:
    if math.isnan(value.mean):
        return "–"
    scale, digits = (100, ".1f") if is_share(metric) else (1, ".3g")
    text = format(scale * value.mean, f"{'+' if signed else ''}z{digits}")
    return text if math.isnan(value.high) else f"{text} ± {scale * (value.high - value.mean):{digits}}"


def terminal_table(comparison: Comparison) -> Table:
    """One block per metric, which fits any number of metrics and methods into 80 columns."""
    caption = f"Mean ± 95% interval over seeds, on the {comparison.stage} set. Differences are paired by seed."
    table = Table(box=box.SIMPLE_HEAD, caption=caption)
    for name in ("metric", "method", "seeds", "mean", f"vs {printable(comparison.baseline)}"):
        is_text = name in ("metric", "method")
        table.add_column(Text(name), justify="left" if is_text else "right", overflow="fold")
    for metric in shown_metrics(comparison):
        for index, method in enumerate(comparison.methods):
            mean, difference = comparison.estimate(method, metric), comparison.difference(method, metric)
            versus = "" if method == comparison.baseline else format_estimate(difference, metric, signed=True)
            table.add_row(
                Text(heading(metric) if index == 0 else ""),
                Text(printable(method)),
                str(mean.seeds),
                format_estimate(mean, metric),
                Text(versus, style="bold" if difference.low > 0 or difference.high < 0 else ""),
                end_section=index + 1 == len(comparison.methods),
            )
    return table


def write_tables(comparison: Comparison, folder: Path) -> None:
    metrics = comparison.metrics
    write_csv(
        folder / "runs.csv",
        ["method", "seed", *metrics],
        ([run["method"], run["seed"], *(run["scores"].get(name) for name in metrics)] for run in comparison.runs),
    )
    write_csv(
        folder / "results.csv",
        ["method", "metric", *Estimate._fields, "difference", "difference_low", "difference_high", "paired_seeds"],
        (
            [method, metric, *comparison.estimate(method, metric)]
            + ([None] * 4 if method == comparison.baseline else [*comparison.difference(method, metric)])
            for method in comparison.methods
            for metric in metrics
        ),
    )
    write_text(folder / "results.md", _markdown(comparison))


def _markdown(comparison: Comparison) -> str:
    metrics = shown_metrics(comparison)
    rows = [["method", *(markdown_text(heading(metric)) for metric in metrics)], ["---"] * (len(metrics) + 1)]
    for method in comparison.methods:
        cells = [markdown_text(method) + (" †" if failed_runs(comparison, method) else "")]
        for metric in metrics:
            cell = format_estimate(comparison.estimate(method, metric), metric)
            difference = comparison.difference(method, metric)
            if method != comparison.baseline and difference.seeds and metric != "epsilon":
                cell += f" ({format_estimate(difference, metric, signed=True)})"
            cells.append(cell)
        rows.append(cells)
    notes = "\n† Some of its runs failed, and are left out.\n" if comparison.failures else ""
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + notes
