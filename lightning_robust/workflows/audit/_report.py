"""What an audit returns, and its forms as a table and in the terminal."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

from lightning_robust import methods
from lightning_robust._files import printable
from lightning_robust.config import Spec
from lightning_robust.config._arguments import revive
from lightning_robust.methods import RobustModule
from lightning_robust.workflows.audit._priorities import opening, shown_metrics
from lightning_robust.workflows.audit._thresholds import headlines_of
from lightning_robust.workflows.audit._wording import (
    budget_text,
    difference_unit,
    epsilon_text,
    figure_text,
    interval_text,
    method_text,
    shortened,
    unit_of,
)
from lightning_robust.workflows.audit.checks import BUILT_IN, Check

_ENDS = ("value", "low", "high")
_BUILDING_ARGUMENTS = ("model", "model_options", "pretrained")
_NAMING_KEYS = ("name", "group", "class", "label", "predicted", "budget")
CSV_HEADER = (
    "figure",
    "of",
    *_ENDS,
    "count",
    *(f"{side}_{end}" for side in ("baseline", "difference") for end in _ENDS),
)


@dataclass(frozen=True)
class AuditReport:
    """The outcome of :func:`audit`. Printing it gives the terminal summary.

    Attributes:
        figures: Everything in ``audit.json``, with NaN where that has null.
        page: The path of ``audit.html``, or None for a report that was not written.
        checks: Those behind its sections.
    """

    figures: dict[str, Any] = field(repr=False)
    page: Path | None
    checks: tuple[Check, ...] = field(default=BUILT_IN, repr=False, compare=False, kw_only=True)

    @property
    def summary(self) -> dict[str, dict[str, Any]]:
        """The headline figures by name, each with ``value``, ``low``, ``high`` and ``count``."""
        return self.figures["summary"]

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The weaknesses, worst first, each with a ``title``, a ``method`` and a ``config``."""
        return self.figures["findings"]

    @property
    def slices(self) -> list[dict[str, Any]]:
        """The confirmed slices, or all that were given, each with a ``name``, a ``class`` and an ``accuracy``."""
        section = self.figures.get("slices", {})
        return [row for row in section.get("rows", ()) if row["confirmed"] or not section["searched"]]

    @property
    def passed(self) -> bool:
        """Whether every threshold is met."""
        return self.figures["passed"]

    def remedy(self, kind: str, model: nn.Module | None = None) -> RobustModule:
        """The method of a finding's config, to fit in Python: for a network or data that no config can name.

        Args:
            kind: The finding's ``kind``, such as ``class``.
            model: A network to train, in place, instead of the config's. Pass a new one to start afresh.
        """
        configs = {finding["kind"]: finding["config"] for finding in self.findings}
        if kind not in configs:
            raise ValueError(f"The audit has no finding of the kind {kind!r}. Its findings are {list(configs)}.")
        if self.page is None or configs[kind] is None:
            raise ValueError(f"The finding {kind!r} has no config. A written report has one for each built-in kind.")
        spec = Spec.read(self.page.with_name(configs[kind]), "model")
        if model is None:
            return spec.build(RobustModule)
        # Not through the parser, which would train a copy of `model`.
        own = {name: value for name, value in spec.arguments.items() if name not in _BUILDING_ARGUMENTS}
        return getattr(methods, spec.source["class_path"])(model, **revive(own))

    def __getstate__(self) -> dict[str, Any]:
        # A check may hold what cannot be pickled, and printing needs only this of it.
        outlines = (SimpleNamespace(name=check.name, headlines=dict(check.headlines)) for check in self.checks)
        return {**vars(self), "checks": tuple(outlines)}

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        figures = self.figures
        names = [shortened(method_text(figures[who]["name"])) for who in ("model", "baseline") if figures[who]]
        yield from (opening(figures, headlines_of(self.checks)), "")
        yield f"Model: {' against '.join(names)}, on {shortened(figures['data']['name'])}"
        yield f"  {'':<26}{'':>8}  {'95% interval':<20}{'samples':>8}" + ("  baseline  difference" if names[1:] else "")
        titles = {metric: headline.title for metric, headline in headlines_of(self.checks).items()}
        for metric in shown_metrics(figures):
            yield _summary_line(titles.get(metric, metric), unit_of(metric), self.summary[metric])
        if "rows" in (attacks := figures["attacks"]):
            budget, attack = budget_text(attacks["rows"][-1]["budget"]), figures["settings"]["attack"]
            yield f"  Attack: {budget} at most on each input value, by projected gradient descent ({attack})"
        if "epsilon" in (privacy := figures["privacy"]):
            caveat = "" if privacy["guarantee_holds"] else ", but the guarantee does not hold"
            yield f"  {'Privacy loss ε':<26}{epsilon_text(privacy['epsilon']):>8}  at δ = {privacy['delta']:g}{caveat}"
        for name in (*(check.name for check in self.checks), "privacy"):
            if "skipped" in figures.get(name, {}):
                yield f"  Skipped {name}: {figures[name]['skipped']}"
        yield from figures["notes"]
        yield ""
        if self.findings:
            yield "Findings, worst first:"
            yield from (f"{rank:>3}. {_finding_line(finding)}" for rank, finding in enumerate(self.findings, 1))
            yield ""
        if next_step := figures.get("next_step"):
            yield f"Next step: {next_step}"
        if configs := [finding["config"] for finding in self.findings if finding["config"]]:
            yield f"To train afresh instead, see the report's notes on {', '.join(dict.fromkeys(configs))}."
        for threshold in figures["thresholds"]:
            measured = "not measured" if math.isnan(threshold["value"]) else f"is {threshold['value']:.4g}"
            measured += f", but {threshold['objection']}" if threshold.get("objection") else ""
            yield f"{'passed' if threshold['passed'] else 'FAILED'}: {threshold['condition']} ({measured})"
        if self.page is not None:
            yield f"Report: {self.page}"


def csv_rows(node: Any, path: tuple[str, ...] = (), names: tuple[str, ...] = ()) -> Iterator[list[Any]]:
    """One row per figure under `node`."""
    if isinstance(node, list):
        for item in node:
            yield from csv_rows(item, path, names)
    elif isinstance(node, Mapping) and "count" in node:
        others = [node.get(side, {}).get(end, math.nan) for side in ("baseline", "difference") for end in _ENDS]
        yield [".".join(path), " / ".join(names), *(node[key] for key in (*_ENDS, "count")), *others]
    elif isinstance(node, Mapping):
        names = (*names, *(str(node[key]) for key in _NAMING_KEYS if key in node))
        for key, item in node.items():
            yield from csv_rows(item, path if key == "rows" else (*path, key), names)


def _summary_line(title: str, unit: str, figure: Mapping[str, Any]) -> str:
    line = f"  {title:<26}{figure_text(figure, unit):>8}  {interval_text(figure, unit):<20}"
    line += f"{figure['count']:>8,}"
    if "difference" in figure:
        change, signed = figure["difference"], difference_unit(unit)
        line += f"  {figure_text(figure['baseline'], unit):>8}"
        line += f"  {figure_text(change, signed)} ({interval_text(change, signed)})"
    return line


def _finding_line(finding: Mapping[str, Any]) -> str:
    is_ambiguous = finding.get("values", {}).get("ambiguous")
    return finding["title"] + (", but are only ambiguous samples near the boundary." if is_ambiguous else ".")
