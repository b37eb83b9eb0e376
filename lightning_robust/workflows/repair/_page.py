"""The repair's page, for a reader who must decide whether to use the repaired model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator

from lightning_robust.workflows.audit._page import page_environment
from lightning_robust.workflows.audit._thresholds import Threshold
from lightning_robust.workflows.audit._wording import value_text
from lightning_robust.workflows.repair._scoring import FIGURES, points_after, unit_of
from lightning_robust.workflows.repair._verdict import breakdowns

_COMPARISONS = {">=": "at least", "<=": "at most", ">": "above", "<": "below"}
_WORST_OF = {
    "worst_class_accuracy": "classes",
    "worst_group_accuracy": "groups",
    "worst_group_mae": "groups",
    "worst_group_class_accuracy": "pairs",
}


def render_page(
    figures: Mapping[str, Any], after: Mapping[str, Any], constraints: Sequence[Threshold], *, is_wrapped: bool
) -> str:
    """`figures` are those of ``repair.json``, and `after` those of the paired audit.

    If the repaired model `is_wrapped` in a new layer, its weights do not fit the user's own class.
    """
    environment = page_environment(__package__)
    environment.filters.update(unit_of=unit_of, points_after=points_after, is_lower_better=_is_lower_better)
    titles = {row["name"]: row["title"] for row in figures["summary"]}
    parts = breakdowns(after)
    plural = _WORST_OF.get(figures["objective"])
    return environment.get_template("repair.html").render(
        figures,
        titles=titles,
        goal=after["summary"].get(figures["objective"]),
        objective_words=FIGURES[figures["objective"] or "accuracy"].words,
        is_wrapped=is_wrapped,
        breakdowns=parts,
        weakest=next((part["rows"][0] for part in parts if part["plural"] == plural), None),
        overall=next(row for row in figures["summary"] if row["name"] in ("accuracy", "mae")),
        constraint_words=[_in_words(own, titles) for own in constraints],
        trade_off=_trade_off(figures["trials"]),
    )


def _is_lower_better(metric: str) -> bool:
    return FIGURES[metric].sign < 0 if metric in FIGURES else metric == "tdi"


def _in_words(constraint: Threshold, titles: Mapping[str, str]) -> str:
    if constraint.metric == "epsilon":
        return f"The privacy loss ε must be {_COMPARISONS[constraint.comparison]} {constraint.limit:g}"
    title, unit = titles.get(constraint.metric, constraint.metric), unit_of(constraint.metric)
    ends = [f", at the {end} end of its interval" for end in ("low", "high") if end in constraint.parts]
    if "difference" not in constraint.parts:
        limit = value_text(constraint.limit, unit) + "%" * (unit == "percent")
        return f"{title} must be {_COMPARISONS[constraint.comparison]} {limit}{''.join(ends)}"
    is_floor = constraint.comparison.startswith(">")
    size = value_text(abs(constraint.limit), unit) + points_after(constraint.metric)
    if not constraint.limit:
        demand = f"must not {'fall' if is_floor else 'rise'}"
    elif is_floor == (constraint.limit < 0):
        demand = f"may {'fall' if is_floor else 'rise'} by at most {size}"
    else:
        demand = f"must {'rise' if is_floor else 'fall'} by at least {size}"
    return f"{title} {demand}{''.join(ends)}"


def _trade_off(trials: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """Each candidate's place between 0 and 1: its objective upwards, and what that may have cost across."""
    trials = [own for own in trials if all(map(math.isfinite, own["figures"].values()))]
    if len(trials) < 2:
        return None
    up, across = list(trials[0]["figures"])[:2]
    (xs, x_ticks), (ys, y_ticks) = (_axis([own["figures"][name] for own in trials], name) for name in (across, up))
    points: list[dict[str, Any]] = [{"x": x, "y": y, "trial": own} for x, y, own in zip(xs, ys, trials, strict=True)]
    curve: list[dict[str, Any]] = []
    for point in sorted(points, key=lambda own: (-own["x"], -own["y"])):
        if not curve or point["y"] > curve[-1]["y"]:
            curve.append(point)
    return {"up": up, "across": across, "points": points, "curve": curve, "x_ticks": x_ticks, "y_ticks": y_ticks}


def _axis(values: Sequence[float], metric: str) -> tuple[list[float], list[tuple[float, str]]]:
    """The places of `values`, and of round ticks with their texts. Better is always nearer 1."""
    is_fraction = unit_of(metric) in ("percent", "points")
    margin = max(0.08 * (max(values) - min(values)), 0.005 * (1 if is_fraction else max(values) or 1))
    low, high = min(values) - margin, max(values) + margin

    def place(value: float) -> float:
        return (high - value if _is_lower_better(metric) else value - low) / (high - low)

    ticks = [round(tick, 12) + 0.0 for tick in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)]
    ticks = [tick for tick in ticks if max(low, 0) <= tick <= (min(high, 1) if is_fraction else high)]
    texts = [f"{100 * tick:g}{'%' * (unit_of(metric) == 'percent')}" if is_fraction else f"{tick:g}" for tick in ticks]
    return list(map(place, values)), list(zip(map(place, ticks), texts, strict=True))
