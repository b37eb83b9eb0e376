"""What a check is."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from lightning_robust.evaluation._proportions import ALPHA, Estimate
from lightning_robust.evaluation._scores import Table
from lightning_robust.workflows.audit._population import Population
from lightning_robust.workflows.audit._settings import Settings
from lightning_robust.workflows.audit._wording import points, quoted

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Evaluator, Measurement

#: The chance of a false alarm that one kind of finding gets, and divides among its candidates (Bonferroni). The six
#: kinds that run by default share 5%. It is fixed, so that adding or leaving out a check changes no other's findings.
ALPHA_SHARE = ALPHA / 6
#: With enough samples any gap is significant; this is the least that is worth a finding.
LEAST_GAP = 0.05


class Skip(Exception):
    """Raised by a check that does not apply, with the sentence that the report shows in place of its section."""


class Headline(NamedTuple):
    """A figure of the summary, which thresholds can name. Unless it `is_fraction`, its limits may exceed 1."""

    title: str
    is_fraction: bool = True


@dataclass(frozen=True)
class Finding:
    """A weakness that stands clear of noise.

    Attributes:
        kind: The built-in kinds get a config that addresses them.
        section: The name of the check, whose section shows the detail.
        evidence: A few figures by their labels.
        values: What the finding is about, as plain values, such as the corruption's name.
    """

    kind: str
    section: str
    title: str
    detail: str = ""
    evidence: Mapping[str, Estimate] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, reported: Mapping[str, Any]) -> "Finding":
        """The finding behind an entry of a report's `findings`."""
        evidence = {label: Estimate(**figure) for label, figure in reported["evidence"].items()}
        return replace(cls(**{own.name: reported[own.name] for own in fields(cls)}), evidence=evidence)


class Check:
    """One section of an audit. Only `measure` may read data, and any method may raise `Skip`.

    Attributes:
        name: Its key in the report and in ``audit(checks=)``, and capitalised its heading.
        headlines: The entries of its `section` that move to the summary.
        template: Its part of the page, in Jinja with the page's macros. `content` is its section, and `results` what
            it measured. By default the headlines.
        opt_in: For a built-in check that ``all`` leaves out, how to ask for it. Until then the summary lacks its
            headlines.
    """

    name: ClassVar[str] = ""
    headlines: ClassVar[Mapping[str, Headline]] = {}
    template: ClassVar[str] = "{{ headline(check.headlines) }}"
    opt_in: ClassVar[str] = ""

    @property
    def heading(self) -> str:
        return self.name.replace("_", " ").capitalize()

    def measure(self, evaluator: "Evaluator") -> list[Any]:
        """Something for each model, usually from ``evaluator.run(title, probe, limit)``. By default the clean pass."""
        return evaluator.clean

    def section(self, measurement: "Measurement", results: list[Any]) -> dict[str, Any]:
        """Its figures, as plain values, from the `results` of `measure`."""
        raise NotImplementedError

    def findings(self, measurement: "Measurement", results: list[Any]) -> Iterable[Finding]:
        """The weaknesses of the model, which is the first of `results`."""
        return ()

    def notes(self, measurement: "Measurement", results: list[Any]) -> Iterable[str]:
        """What a reader must know to read its figures rightly."""
        return ()

    def unmeasured(self, measurement: "Measurement", results: list[Any]) -> Mapping[str, str | None]:
        """By headline, what it should cover and does not. A threshold on such a figure fails."""
        return {}

    def describe(self, settings: Settings) -> dict[str, Any]:
        """Its entries in the report's ``settings``."""
        return {}


def hits(table: Table) -> np.ndarray:
    """Whether each prediction is right: ``(N,)``, or ``(N, conditions)``."""
    return (table["target"] == table["preds"].T).T


def gap_text(evidence: Mapping[str, Estimate]) -> str:
    first, second = evidence.values()
    return points(abs(first.value - second.value))


def absent(plural: str, names: Sequence[str], seen: np.ndarray, wanted: np.ndarray | bool = True) -> str | None:
    """Says which of `names`, or of the `wanted` ones, are not among the indices `seen`. None if all are."""
    missing = np.flatnonzero((np.bincount(seen, minlength=len(names)) == 0) & wanted)
    if not len(missing):
        return None
    shown = ", ".join(quoted(names[index]) for index in missing[:3]) + ", …" * (len(missing) > 3)
    return f"{len(missing):,} of {len(names):,} {plural} have no samples here ({shown})"


def absent_groups(population: Population, table: Table) -> str | None:
    """As `absent`, for the groups of the data and those that only training had."""
    return absent("groups", [*population.group_names, *population.lost_groups], table["group"])


def nan_outputs(table: Table) -> str | None:
    """Says how many samples got a NaN output, under any condition. None if none did."""
    count = int(table["is_nan"].reshape(len(table["is_nan"]), -1).any(1).sum())
    return f"output is NaN for {count:,} samples" if count else None
