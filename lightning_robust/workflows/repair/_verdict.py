"""From the paired audit of the test data to a verdict, as the plain values of ``repair.json``."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_robust.workflows.audit import AuditReport
from lightning_robust.workflows.audit._thresholds import headlines_of
from lightning_robust.workflows.audit._wording import figure_text, interval_text, quoted, unit_of
from lightning_robust.workflows.repair._scoring import FIGURES
from lightning_robust.workflows.repair._search import Attempt

_WORDS = {
    "no_change": "no change",
    "prior_offsets": "offsets that undo the class imbalance",
    "equalising_offsets": "offsets that even out the errors",
    "balanced_head": "the last layer refitted with balanced weights",
    "worst_case_head": "the last layer refitted for the worst case",
    "car_head": "the last layer refitted with a penalty on confusions",
    "held_out_head": "the last layer refitted with validation data",
    "error_weighted_head": "the last layer refitted with more weight on mistakes",
    "matched_head": "the last layer refitted to ignore the corruption",
    "fine_tune": "fine-tuning",
}
_TABLES = (
    ("classes", "rows", "class", "classes", "class {name}"),
    ("groups", "rows", "group", "groups", "group {name}"),
    ("groups", "by_class", "pair of group and class", "pairs", "class {class} in group {group}"),
    ("slices", "rows", "weak slice", "slices", "slice {name}"),
)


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
        f"a change of {figure_text(change, 'signed')} points (95% interval {interval_text(change, 'signed')})."
    )
    broken = [own["condition"] for own in after.figures["thresholds"] if not own["passed"]]
    reasons = [
        *doubts,
        *(["That is clearly worse: keep the original."] if most < 0 else []),
        *(["The interval does not rule out that nothing was gained."] if not least > 0 and not most < 0 else []),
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
    """The classes, groups and pairs of the two whose accuracy fell, the largest fall first."""
    rows = [row for part in breakdowns(after.figures) for row in part["rows"]]
    rows = [{"name": row["name"], "accuracy": row["accuracy"]} for row in rows]
    rows = [row for row in rows if row["accuracy"]["difference"]["value"] < 0]
    rows = [{**row, "is_clear": row["accuracy"]["difference"]["high"] < 0} for row in rows]
    return sorted(rows, key=lambda row: (not row["is_clear"], row["accuracy"]["difference"]["value"]))


def breakdowns(after: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The paired audit's tables. Each has the ``rows`` with test samples, the original's worst first."""
    parts = []
    for section, key, singular, plural, name in _TABLES:
        rows = [{**row, "name": name.format_map(_quoted_names(row))} for row in after.get(section, {}).get(key, ())]
        rows = [row for row in rows if row["accuracy"]["count"]]
        rows.sort(key=lambda row: row["accuracy"]["baseline"]["value"])
        parts.append({"singular": singular, "plural": plural, "rows": rows})
    return [part for part in parts if part["rows"]]


def _quoted_names(row: Mapping[str, Any]) -> dict[str, str]:
    return {key: quoted(value) for key, value in row.items() if isinstance(value, str)}
