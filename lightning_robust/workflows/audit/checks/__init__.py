"""The audit's checks. Each owns its pass over the data, its section of the report and its findings."""

from collections.abc import Sequence
from typing import Any

from lightning_robust._checks import one_of
from lightning_robust.workflows.audit._scorecards import Scorecard
from lightning_robust.workflows.audit.checks._attacks import Attacks
from lightning_robust.workflows.audit.checks._base import Check, Finding, Headline, Skip
from lightning_robust.workflows.audit.checks._classes import Classes
from lightning_robust.workflows.audit.checks._confusions import Confusions
from lightning_robust.workflows.audit.checks._corruptions import Corruptions
from lightning_robust.workflows.audit.checks._drift import Drift
from lightning_robust.workflows.audit.checks._groups import Groups
from lightning_robust.workflows.audit.checks._scored import ScoredClasses, ScoredGroups
from lightning_robust.workflows.audit.checks._scored_conditions import ScoredAttacks, ScoredCorruptions
from lightning_robust.workflows.audit.checks._slices import Slices

__all__ = ["Attacks", "Check", "Corruptions", "Drift", "Finding", "Headline", "Skip", "Slices"]

#: In the order of the report.
BUILT_IN: tuple[Check, ...] = (Classes(), Confusions(), Groups(), Slices(), Corruptions(), Attacks(), Drift())
_REPORT_KEYS = "format_version version created model baseline data settings notes passed thresholds findings summary"


class _ForClasses(Check):
    """Stands in for a `check` that needs one class per sample."""

    def __init__(self, check: Check) -> None:
        self.name = check.name  # type: ignore[misc]
        self.opt_in = "This check is for one class per sample."  # type: ignore[misc]

    def measure(self, evaluator: Any) -> list[Any]:
        raise Skip(self.opt_in)


def choose_checks(
    checks: str | Check | Sequence[str | Check], card: Scorecard | None = None
) -> tuple[tuple[Check, ...], list[Check]]:
    """Every check that the report has a section for, and those of them that are to run.

    An object takes the place of the built-in check of its name, or else comes after the built-in ones. With a
    `card`, the built-in checks give way to those that report its figures.
    """
    known, names = {check.name: check for check in BUILT_IN}, set()
    for check in [checks] if isinstance(checks, str | Check) else checks:
        if not isinstance(check, Check):
            name = one_of("checks", check, ("all", *(own.name for own in BUILT_IN)))
            names |= {own.name for own in BUILT_IN if not own.opt_in} if name == "all" else {name}
        elif not check.name.isidentifier() or check.name in (*_REPORT_KEYS.split(), "next_step", "privacy"):
            raise ValueError(f"{type(check).__name__} has the name {check.name!r}. Give it a word of its own.")
        else:
            known[check.name] = check
            names.add(check.name)
    if card is not None:
        scored = {kind.name: kind(card) for kind in (ScoredClasses, ScoredGroups, ScoredCorruptions, ScoredAttacks)}
        built_in = [check for check in known.values() if isinstance(check, tuple(map(type, BUILT_IN)))]
        known |= {check.name: scored.get(check.name) or _ForClasses(check) for check in built_in}
    metrics = [metric for check in known.values() for metric in check.headlines]
    if repeated := [metric for metric in metrics if metrics.count(metric) > 1]:
        raise ValueError(f"Two checks have the headline {repeated[0]!r}. Rename one.")
    return tuple(known.values()), [check for name, check in known.items() if name in names]
