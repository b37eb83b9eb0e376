"""The HTML page. Its charts are markup rather than pictures, so they fit any width and names stay text."""

import base64
import html
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from torch import Tensor

from lightning_robust._files import printable
from lightning_robust.workflows.audit import _wording
from lightning_robust.workflows.audit._measure import Measurement
from lightning_robust.workflows.audit._priorities import opening, shown_metrics
from lightning_robust.workflows.audit._scorecards import Measure
from lightning_robust.workflows.audit._thresholds import headlines_of

_MOST_ROWS = 12
_MOST_COLUMNS = 8
_THUMBNAIL_SIDE = 128
_GLOSSARY = {
    **dict.fromkeys(("multiclass", "binary"), "Balanced accuracy gives each class the same weight."),
    "multilabel": "F1 is high when a label is seldom missed and seldom wrongly given. Average precision is high when "
    "the samples that have it rank first. Accuracy is over all samples and labels, so rare labels hardly move it.",
    "regression": "Errors are in the targets’ own units, and lower is better.",
    "segmentation": "A class’s overlap (IoU) is the pixels that both have it and are given it, over those with either.",
    "causal_lm": "Perplexity is how many tokens the model is in effect choosing between, and lower is better.",
    "preference": "Accuracy is how often the chosen answer gets the higher reward.",
}


def page_environment(*packages: str) -> jinja2.Environment:
    """Jinja with the filters, ``macros.html`` and ``page.css`` of every page, and the templates of `packages`."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in (*packages, __package__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    wording = (
        "figure_text",
        "epsilon_text",
        "interval_text",
        "budget_text",
        "corruption_text",
        "method_text",
        "shortened",
        "unit_of",
        "difference_unit",
    )
    environment.filters.update({name: getattr(_wording, name) for name in wording})
    environment.filters.update(commas="{:,}".format, position=_position, worst_first=_worst_first, with_code=_with_code)
    environment.tests["number"] = lambda value: not math.isnan(value)
    environment.filters["printable"] = printable
    environment.globals["most_rows"] = _MOST_ROWS
    return environment


def render_page(figures: Mapping[str, Any], measurement: Measurement) -> str:
    environment = page_environment()
    environment.filters.update(
        scatter=_scatter, map_columns=_map_columns, darkest=_darkest, png=_png, worst_first_by=_worst_first_by
    )
    sections = [
        (check, figures[check.name], measurement.results[check.name], environment.from_string(check.template))
        for check in measurement.checks
        if "skipped" not in figures[check.name]
    ]
    has_privacy = "skipped" not in figures["privacy"] or "baseline" in figures["privacy"]
    headings = {check.name: check.heading for check in measurement.checks}
    headings |= {} if has_privacy else {"privacy": "Privacy"}
    return environment.get_template("page.html").render(
        figures,
        shown=shown_metrics(figures),
        opening=opening(figures, headlines_of(measurement.checks)),
        sections=sections,
        skipped=[(name, own, figures[name]["skipped"]) for name, own in headings.items() if "skipped" in figures[name]],
        has_privacy=has_privacy,
        glossary=_GLOSSARY,
        headlines=headlines_of(measurement.checks),
        class_names=measurement.population.class_names,
        shared_caveats=_shared_caveats(figures["findings"]),
    )


def _position(fraction: float) -> str:
    return f"{100 * fraction:.2f}%"


def _with_code(sentence: str) -> str:
    """Escaped HTML, in which an argument's name is code."""
    return re.sub(r"`([\w=-]+)`", r"<code>\1</code>", html.escape(sentence))


def _shared_caveats(findings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Those of every finding, which are said once."""
    first, *others = [finding["caveats"] for finding in findings if finding["method"]] or [[]]
    return [caveat for caveat in first if others and all(caveat in other for other in others)]


def _darkest(corruptions: Mapping[str, Any]) -> float:
    """The loss that gets the map's darkest shade. It has a floor, so that small losses stay pale."""
    cells = (cell for row in corruptions.get("rows", ()) for cell in (row, *row["groups"]))
    return max([0.5, *(cell["drop"]["value"] for cell in cells if cell["drop"]["count"])])


def _worst_first(rows: Sequence[Mapping[str, Any]], by: str = "value") -> list[Mapping[str, Any]]:
    return sorted(rows, key=lambda row: row["accuracy"][by] if row["accuracy"]["count"] else math.inf)


def _worst_first_by(rows: Sequence[Mapping[str, Any]], measure: Measure) -> list[Mapping[str, Any]]:
    """A figure with no better side, such as a bias, is worst when furthest from zero."""

    def merit(row: Mapping[str, Any]) -> float:
        value = row[measure.key]["value"]
        return math.inf if math.isnan(value) else {"higher": value, "lower": -value, None: -abs(value)}[measure.better]

    return sorted(rows, key=merit)


def _scatter(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """Each class along a logarithmic axis of training counts, on which a count of 0 sits just below 1."""
    rows = [row for row in rows if row["training_count"] is not None and row["accuracy"]["count"]]
    logs = [math.log10(max(row["training_count"], 0.5)) for row in rows]
    if len(set(logs)) < 2:
        return None
    margin = max(0.05 * (max(logs) - min(logs)), 0.02)
    start, span = min(logs) - margin, max(logs) - min(logs) + 2 * margin
    steps = (1,) if span > 3 else (1, 3) if span > 1.8 else (1, 2, 5)
    ticks = [step * 10**power for power in range(10) for step in steps if 0 < math.log10(step) + power - start < span]
    if len(ticks) < 2:
        ticks = [max(1, round(10 ** min(logs))), round(10 ** max(logs))]
    points = [((log - start) / span, row) for log, row in zip(logs, rows, strict=True)]
    return {
        "points": points,
        "lowest": min(points, key=lambda point: point[1]["accuracy"]["value"]),
        "ticks": [((math.log10(tick) - start) / span, tick) for tick in ticks],
    }


def _map_columns(corruptions: Mapping[str, Any]) -> list[int]:
    """The groups that the corruption map has room for: those that most surely lose most."""
    drops = [group["drop"] for group in corruptions.get("mean", {}).get("groups", ())]
    seen = [index for index, drop in enumerate(drops) if drop["count"]]
    return sorted(sorted(seen, key=lambda index: -drops[index]["low"])[:_MOST_COLUMNS])


def _png(image: Tensor) -> str:
    from torchvision.transforms.functional import to_pil_image

    picture, buffer = to_pil_image(image.float()), io.BytesIO()
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    picture.save(buffer, format="PNG")
    return base64.b64encode(buffer.getvalue()).decode()
