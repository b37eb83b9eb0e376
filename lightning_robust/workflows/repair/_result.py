"""What a repair returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lightning_robust._files import printable
from lightning_robust.workflows.audit import AuditReport
from lightning_robust.workflows.audit._wording import figure_text, interval_text, unit_of

Verdict = Literal["repaired", "unproven", "unchanged"]


@dataclass(frozen=True)
class RepairResult:
    """The outcome of :func:`repair`. Printing it gives the terminal summary.

    Attributes:
        model: The model that validation chose, with the original's inputs and outputs. It is a copy of the original
            if the verdict is ``unchanged``.
        before: The original's audit on the test data.
        after: That of `model`, with the original as its baseline, so each figure has a paired ``difference``.
        figures: Everything in ``repair.json``, with NaN where that has null.
        page: The path of ``repair.html``.
    """

    model: nn.Module = field(repr=False)
    before: AuditReport = field(repr=False)
    after: AuditReport = field(repr=False)
    figures: dict[str, Any] = field(repr=False)
    page: Path

    @property
    def verdict(self) -> Verdict:
        """``repaired`` if the test data confirms gain and constraints, ``unproven`` if not, or ``unchanged``."""
        return self.figures["verdict"]

    @property
    def objective(self) -> str | None:
        """The figure that was to be improved, or None if the audit found nothing to fix."""
        return self.figures["objective"]

    @property
    def trials(self) -> list[dict[str, Any]]:
        """Each candidate's ``fix``, ``settings`` and ``figures`` on validation data. The first is no change."""
        return self.figures["trials"]

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        figures = self.figures
        yield f"{figures['verdict'].upper()}: {figures['sentence']}"
        yield from (f"  Found: {title}." for title in figures["findings"])
        if figures["fix"] is not None:
            yield f"  Fix: {figures['fix']['words']} ({figures['fix']['fix']}), of {len(self.trials) - 1} tried."
            yield ""
            yield f"  {'On test data':<28}{'before':>8}{'after':>8}  change (95% interval)"
            for row in figures["summary"]:
                change, unit = row["difference"], unit_of(row["name"])
                yield (
                    f"  {row['title']:<28}{figure_text(row['baseline'], unit):>8}{figure_text(row, unit):>8}  "
                    f"{figure_text(change, 'signed')} ({interval_text(change, 'signed')})"
                )
            yield ""
            for row in figures["worse_off"][:3]:
                change = row[row["measure"]]["difference"]
                yield f"  Worse off: {row['name']}, {figure_text(change, 'signed')} ({interval_text(change, 'signed')})"
        for outcome in figures["constraints"]:
            detail = outcome["objection"] or f"is {outcome['value']:.4g}"
            yield f"  {'held' if outcome['passed'] else 'BROKEN'}: {outcome['condition']} ({detail})"
        yield from (f"Note: {note}" for note in figures["notes"])
        if (checkpoint := figures["files"].get("checkpoint")) is not None:
            yield f"Model: {self.page.with_name(checkpoint)}"
        yield f"Report: {self.page}"
