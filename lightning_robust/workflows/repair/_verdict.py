"""From the paired audit of the test data to a verdict, as the plain values of ``repair.json``."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_robust.workflows.audit import AuditReport
from lightning_robust.workflows.audit._thresholds import headlines_of
from lightning_robust.workflows.audit._wording import figure_text, interval_text, quoted
from lightning_robust.workflows.repair._scoring import FIGURES, points_after, unit_of
from lightning_robust.workflows.repair._search import Attempt

_WORDS = {
    "no_change": "no change",
    "prior_offsets": "offsets that undo the class imbalance",
    "equalising_offsets": "offsets that even out the errors",
    "label_thresholds": "a threshold of its own for each label",
    "balanced_head": "the last layer refitted with balanced weights",
    "worst_case_head": "the last layer refitted for the worst case",
    "car_head": "the last layer refitted with a penalty on confusions",
    "held_out_head": "the last layer refitted with validation data",
    "error_weighted_head": "the last layer refitted with more weight on mistakes",
    "matched_head": "the last layer refitted to ignore the corruption",
    "fine_tune": "fine-tuning",
}
# By task: the audit's section and its list, the figure, what a row is in the singular and the plural, and its name.
_TABLES = {
    "multiclass": (
        ("classes", "rows", "accuracy", "class", "classes", "class {name}"),
        ("groups", "rows", "accuracy", "group", "groups", "group {name}"),
        ("groups", "by_class", "accuracy", "pair of group and class", "pairs", "class {class} in group {group}"),
        ("slices", "rows", "accuracy", "weak slice", "slices", "slice {name}"),
    ),
    "multilabel": (
        ("classes", "rows", "f1", "label", "labels", "F1 of label {name}"),
        ("groups", "rows", "accuracy", "group", "groups", "group {name}"),
        ("groups", "by_class", "accuracy", "pair of group and label", "pairs", "samples {class} in group {group}"),
    ),
    "regression": (
        ("classes", "rows", "mae", "target", "targets", "target {name}"),
        ("groups", "rows", "mae", "group", "groups", "group {name}"),
    ),
}


def describe_attempt(attempt: Attempt, *, chosen: bool) -> dict[str, Any]:
    return {
        "fix": attempt.fix,
        "words": ", then ".join(_WORDS.get(part, part) for part in attempt.fix.split(" + ")),
        "settings": attempt.settings,
        "fitted_on": sorted(attempt.reads),
        "figures": attempt.figures,
        "merit": float(attempt.merit.mean()),
        "meets_constraints": not attempt.broken,
        "chosen": chosen,
    }


def decide(
    after: AuditReport, objective: str | None, trials: Sequence[Mapping[str, Any]], doubts: Sequence[str]
) -> dict[str, Any]:
    """The ``verdict``, ``sentence`` and ``doubts``. Those given are reasons why the test data can prove nothing."""
    if objective is None:
        sentence = "The validation data shows no weakness that stands clear of noise."
        return {"verdict": "unchanged", "sentence": sentence, "doubts": []}
    words = FIGURES[objective].words
    if trials[0]["chosen"]:
        would_help = any(own["merit"] > trials[0]["merit"] + 0.02 and not own["meets_constraints"] for own in trials)
        sentence = f"On validation data, no fix clearly improved {words}{' within the constraints' * would_help}."
        return {"verdict": "unchanged", "sentence": sentence, "doubts": []}
    figure, sign = after.summary[objective], FIGURES[objective].sign
    change, unit = figure["difference"], unit_of(objective)
    least, most = sorted((sign * change["low"], sign * change["high"]))
    moved = (
        f"{words[0].upper()}{words[1:]} went from {figure_text(figure['baseline'], unit)} to "
        f"{figure_text(figure, unit)} on test data, "
        f"a change of {figure_text(change, 'signed')}{points_after(objective)} "
        f"(95% interval {interval_text(change, 'signed')})."
    )
    broken = [own["condition"] for own in after.figures["thresholds"] if not own["passed"]]
    reasons = [
        *doubts,
        *(["That is clearly worse: keep the original."] if most < 0 else []),
        *(["A change of that size could be chance."] if not least > 0 and not most < 0 else []),
        *([f"The constraint {broken[0]} does not hold there."] if broken else []),
    ]
    return {
        "verdict": "unproven" if reasons else "repaired",
        "sentence": " ".join([moved, *reasons]),
        "doubts": reasons,
    }


def summary_rows(after: AuditReport, objective: str | None) -> list[dict[str, Any]]:
    """The figures that were measured, the objective first."""
    titles = headlines_of(after.checks)
    rows = [{"name": name, "title": titles[name].title, **own} for name, own in after.summary.items() if own["count"]]
    is_repeat = after.figures["data"]["classes"] <= 10 and objective != "worst_tenth_accuracy"
    rows = [row for row in rows if not (is_repeat and row["name"] == "worst_tenth_accuracy")]
    return sorted(rows, key=lambda row: row["name"] != objective)


def worse_off(after: AuditReport) -> list[dict[str, Any]]:
    """The classes, groups and pairs that lost, the largest loss first. ``measure`` names each one's figure."""
    losses = []
    for row in (row for part in breakdowns(after.figures) for row in part["rows"]):
        measure = row["measure"]
        value, *ends = (_sign(measure) * row[measure]["difference"][end] for end in ("value", "low", "high"))
        if value < 0:
            is_clear = all(end < 0 for end in ends)
            own = {"name": row["name"], "measure": measure, measure: row[measure], "is_clear": is_clear}
            losses.append((not is_clear, value, own))
    return [own for *_, own in sorted(losses, key=lambda loss: loss[:2])]


def breakdowns(after: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The paired audit's tables. Each has the ``rows`` with test samples, the original's worst first."""
    parts, tables = [], _TABLES.get(after["data"].get("task"), _TABLES["multiclass"])
    for section, key, measure, singular, plural, name in tables:
        rows = [row for row in after.get(section, {}).get(key, ()) if row[measure]["count"]]
        rows = [{**row, "name": name.format_map(_quoted_names(row)), "measure": measure} for row in rows]
        rows.sort(key=lambda row: _sign(row["measure"]) * row[row["measure"]]["baseline"]["value"])
        parts.append({"singular": singular, "plural": plural, "measure": measure, "rows": rows})
    # One target's error is the summary's.
    return [part for part in parts if len(part["rows"]) > (part["plural"] == "targets")]


def _sign(measure: str) -> int:
    return FIGURES[measure].sign if measure in FIGURES else 1


def _quoted_names(row: Mapping[str, Any]) -> dict[str, str]:
    return {key: quoted(value) for key, value in row.items() if isinstance(value, str)}
