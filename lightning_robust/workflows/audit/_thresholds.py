"""Conditions such as ``worst_group_accuracy >= 0.7``, which decide whether an audit passes."""

import difflib
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_robust._checks import number
from lightning_robust.workflows.audit.checks import Check, Headline

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_FORM = re.compile(r"\s*(\w+)((?:\.difference)?(?:\.low|\.high)?)\s*(>=|<=|>|<)\s*(\S+?)\s*(%?)\s*")


@dataclass(frozen=True)
class Threshold:
    metric: str
    parts: tuple[str, ...]
    comparison: str
    limit: float

    @property
    def text(self) -> str:
        return f"{'.'.join([self.metric, *self.parts])} {self.comparison} {self.limit:g}"

    def holds(self, value: float) -> bool:
        return bool(_COMPARISONS[self.comparison](value, self.limit))

    def check(self, figures: Mapping[str, Any], objection: str | None = None) -> dict[str, Any]:
        """The outcome. It fails on an undefined figure or an `objection`, so that a gate never opens by omission."""
        if self.metric == "epsilon":
            value = figures["privacy"]["epsilon"] if figures["privacy"].get("guarantee_holds") else math.nan
        else:
            figure = figures["summary"].get(self.metric, {})
            figure = figure.get("difference", {}) if "difference" in self.parts else figure
            value = figure.get(next((end for end in ("low", "high") if end in self.parts), "value"), math.nan)
        return {
            "condition": self.text,
            "value": value,
            "passed": objection is None and self.holds(value),
            "objection": objection,
        }


def read_thresholds(texts: str | Sequence[str], checks: Sequence[Check], *, has_baseline: bool) -> list[Threshold]:
    """Parse conditions, before any time is spent on measuring."""
    known = {**headlines_of(checks), "epsilon": Headline("Privacy ε", is_fraction=False)}
    return [_read(text, known, has_baseline) for text in ([texts] if isinstance(texts, str) else texts)]


def headlines_of(checks: Sequence[Check]) -> dict[str, Headline]:
    """The figures of the summary, in its order."""
    return {metric: headline for check in checks for metric, headline in check.headlines.items()}


def _read(text: str, known: Mapping[str, Headline], has_baseline: bool) -> Threshold:
    match = _FORM.fullmatch(text.replace("≥", ">=").replace("≤", "<=")) if isinstance(text, str) else None
    if match is None:
        raise ValueError(
            f"Cannot read the threshold {text!r}. Write it like 'worst_group_accuracy >= 0.7', in quotes on a "
            "command line."
        )
    metric, suffix, comparison, written, percent = match.groups()
    parts = tuple(suffix.split(".")[1:])
    if metric not in known:
        closest = difflib.get_close_matches(metric, known, n=len(known), cutoff=0)
        raise ValueError(f"The threshold {text!r} names no figure of the audit. Choose one of: {', '.join(closest)}.")
    if metric == "epsilon" and parts:
        raise ValueError(f"`epsilon` has no interval or difference, so {text!r} cannot be checked. Use 'epsilon <= 3'.")
    if "difference" in parts and not has_baseline:
        raise ValueError(f"The threshold {text!r} compares two models. Give the other one as `baseline`.")
    limit = number(f"the limit in {text}", written) / (100 if percent else 1)
    if abs(limit) > 1 and known[metric].is_fraction:
        raise ValueError(f"`{metric}` is a fraction, so {text!r} is out of range. Write 0.7 or 70%, not 70.")
    return Threshold(metric, parts, comparison, limit)
