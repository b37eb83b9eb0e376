"""From an audit of the validation data to the figure that a repair should raise."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_robust.batch import Batch
from lightning_robust.evaluation.slices import Slice
from lightning_robust.workflows.audit import AuditReport, Evaluator, judge
from lightning_robust.workflows.audit._remedies import FEW_CLASSES
from lightning_robust.workflows.audit._thresholds import Threshold
from lightning_robust.workflows.audit.checks import Slices
from lightning_robust.workflows.repair._scoring import FIGURES

CLEAN_CHECKS = ("classes", "confusions", "groups")
CHECK_OF = {"corrupted": "corruptions", "attacked": "attacks"}
# With more classes, the single worst is too noisy to choose by or to prove.
# From this ratio of the largest class to the smallest, the tail explains weak slices better than they explain it.
_LONG_TAIL = 10
_SUSPECT_GAP = 0.25
_CONDITION_OF = {
    "degradation": "corrupted",
    "unequal_degradation": "corrupted",
    "attack": "attacked",
    "tail_attack": "attacked",
}


@dataclass
class Diagnosis:
    """`objective` is None if there is nothing to fix. `rival` is another that may turn out to gain more."""

    objective: str | None
    report: AuditReport
    slices: list[Slice] = field(default_factory=list)
    rival: str | None = None

    def has_measured(self, condition: str) -> bool:
        return "skipped" not in self.report.figures[CHECK_OF[condition]]

    def checks_for(self, constraints: Sequence[Threshold]) -> list[Any]:
        """What the test data must show: the objective, the constraints, and all that was found wrong."""
        metrics = {self.objective, *(own.metric for own in constraints)}
        found = {finding["section"] for finding in self.report.findings}
        wanted = [
            own.name
            for own in self.report.checks
            if own.name in (*CLEAN_CHECKS, *found) or metrics & set(own.headlines)
        ]
        return [*(name for name in wanted if name != Slices.name), *([Slices(self.slices)] if self.slices else [])]

    @property
    def kinds(self) -> set[str]:
        return {finding["kind"] for finding in self.report.findings}


def diagnose(
    evaluator: Evaluator,
    outputs: Batch,
    objective: str,
    *,
    asked: Sequence[str],
    also: Collection[str],
    can_train: bool,
) -> Diagnosis:
    """Run the cheap checks first, and the costly ones only while those have found nothing.

    Args:
        evaluator: Of the validation data.
        outputs: The model's logits on it.
        objective: The user's, or ``auto``.
        asked: The conditions, ``corrupted`` or ``attacked``, that the user gave settings for.
        also: Those that a constraint names.
        can_train: Whether the whole network may be trained, which is the only cure for an attack.
    """
    wanted = None if objective == "auto" else FIGURES[objective]
    conditions = [name for name in CHECK_OF if name in asked or (wanted and wanted.condition == name)]
    checks: list[Any] = [*CLEAN_CHECKS, *(check for name, check in CHECK_OF.items() if name in (*conditions, *also))]

    def audited(*more: Any) -> AuditReport:
        return judge(evaluator.measure([*checks, *more], outputs=[outputs]))

    report, slices = audited(), []
    has_tail = _has_long_tail(evaluator) and any(finding["kind"] == "class" for finding in report.findings)
    searches = wanted.strata == "slice" if wanted else not (outputs.group is not None or conditions or has_tail)
    if searches:
        report = audited(Slices())
        rows = [row for row in report.slices if row["confirmed"] and (wanted or not row["ambiguous"])]
        slices = [Slice.from_dict(row["definition"]) for row in rows]
    if wanted is not None:
        return Diagnosis(objective if slices or wanted.strata != "slice" else None, report, slices)
    chosen = _choose(report.findings, evaluator, conditions, can_train)
    if slices:
        # A weak class and the slices within it can be one weakness, and only trying shows which is the cause.
        return Diagnosis("worst_slice_accuracy", report, slices, rival=chosen)
    for name in [name for name in CHECK_OF if name not in conditions and (can_train or name != "attacked")]:
        if chosen is None and not asked:
            checks.append(CHECK_OF[name])
            report = audited()
            chosen = _choose(report.findings, evaluator, [name], can_train)
    return Diagnosis(chosen or _suspected(report, evaluator), report, slices)


def _suspected(report: AuditReport, evaluator: Evaluator) -> str | None:
    """An objective for a class that is far behind, on too few samples to be a finding. The test data still decides."""
    are_few = len(evaluator.population.class_names) <= FEW_CLASSES
    worst = "worst_class_accuracy" if are_few else "worst_tenth_accuracy"
    mean, lowest = (report.summary[name]["value"] for name in ("balanced_accuracy", worst))
    return worst if None not in (mean, lowest) and mean - lowest >= _SUSPECT_GAP else None


def _choose(
    findings: Sequence[Mapping[str, Any]], evaluator: Evaluator, conditions: Sequence[str], can_train: bool
) -> str | None:
    kinds, are_few = [finding["kind"] for finding in findings], len(evaluator.population.class_names) <= FEW_CLASSES
    found = {_CONDITION_OF.get(kind) for kind in kinds} & set(conditions)
    if "attacked" in found and can_train:
        return "balanced_robust_accuracy" if "tail_attack" in kinds else "robust_accuracy"
    if "corrupted" in found:
        return "corrupted_accuracy"
    clean = [kind for kind in kinds if kind in ("class", "group", "intersection")]
    if are_few and clean:
        return "worst_group_class_accuracy" if evaluator.population.group_names else "worst_class_accuracy"
    if clean:
        return "worst_tenth_accuracy" if clean[0] == "class" else "worst_group_accuracy"
    return None


def _has_long_tail(evaluator: Evaluator) -> bool:
    counts = evaluator.population.class_counts
    return counts is not None and (len(counts) > FEW_CLASSES or counts.max() >= _LONG_TAIL * counts.min())
