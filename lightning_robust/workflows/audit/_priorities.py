"""What a report puts first: the most harmful finding, one opening sentence, and the figures worth showing."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from lightning_robust.workflows.audit._wording import figure_text, percent, quoted

# From a finding's evidence, the share of the affected samples that go wrong. Mistakes on the data as it is count in
# full, those that need a corruption or noise count half, and those that need an attacker a quarter.
_HARM: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("class", "group", "intersection", "slice"), lambda accuracy, *_: 1 - accuracy),
    "degradation": lambda _, lost: lost / 2,
    "unequal_degradation": lambda lost, _: lost / 2,
    "drift": lambda changed: changed / 2,
    "attack": lambda attacked, clean: (clean - attacked) / 4,
    "tail_attack": lambda attacked, rest: (rest - attacked) / 4,
}


def harm(finding: Mapping[str, Any]) -> float:
    """From 0 to 1. It is 0 for what no repair would lift, and for the kinds of a user's own checks."""
    if "harm" in finding["values"]:
        return finding["values"]["harm"]
    if finding["kind"] not in _HARM or finding["values"].get("ambiguous"):
        return 0.0
    try:
        return _HARM[finding["kind"]](*(figure["value"] for figure in finding["evidence"].values()))
    except TypeError:  # A user's check has borrowed a built-in kind, with evidence of its own.
        return 0.0


def opening(figures: Mapping[str, Any], headlines: Mapping[str, Any] | None = None) -> str:
    """The first figure and the worst finding, for a reader who goes no further."""
    metric, figure = next(iter(figures["summary"].items()))
    if metric != "accuracy" and "accuracy" in figures["summary"] and "task" not in figures["data"]:
        metric, figure = "accuracy", figures["summary"]["accuracy"]
    accuracy = figure["value"]
    overall = f"The model is right {percent(accuracy)} of the time"
    if metric != "accuracy" or "unit" in figure:
        words = headlines[metric].title if headlines else metric.replace("_", " ")
        overall = f"The model’s {words[0].lower()}{words[1:]} is {figure_text(figure, 'percent')}"
    overall = "" if math.isnan(accuracy) else overall
    if not figures["findings"]:
        return (
            f"{overall}, and no weakness stands clear of chance." if overall else "No weakness stands clear of chance."
        )
    worst = figures["findings"][0]
    title = worst["title"]
    if not overall:
        return f"{title}."
    if who := _affected(worst, figures):
        own = next(iter(worst["evidence"].values()))["value"]
        if own < accuracy:
            return f"{overall}, but only {percent(own)} of the time for {who}."
    return f"{overall}, but {title if title[1:2].isupper() else title[:1].lower() + title[1:]}."


def shown_metrics(figures: Mapping[str, Any]) -> list[str]:
    """The summary's figures that are defined. Of ten classes or fewer, the worst tenth is only the worst class."""
    repeated = "worst_tenth_accuracy" if figures["data"]["classes"] <= 10 else None
    return [name for name, figure in figures["summary"].items() if not math.isnan(figure["value"]) and name != repeated]


def _affected(finding: Mapping[str, Any], figures: Mapping[str, Any]) -> str | None:
    """Whose accuracy the finding's first figure is, if that is one class, one class in a group, or a slice."""
    values = finding.get("values", {})
    if finding["kind"] == "slice":
        return values.get("who", "") + (", which are ambiguous" if values.get("ambiguous") else "")
    if finding["section"] not in ("classes", "groups") or "class" not in values or "harm" in values:
        return None
    groups = [f" in group {quoted(figures['groups']['rows'][index]['name'])}" for index in values.get("groups", ())]
    return f"class {quoted(figures['classes']['rows'][values['class']]['name'])}{''.join(groups)}"
