"""Classes and groups under any task, from its scorecard."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_robust.evaluation._jackknife import Blocks, Replicates
from lightning_robust.evaluation._proportions import Estimate
from lightning_robust.evaluation._scores import Table
from lightning_robust.workflows.audit._scorecards import Measure, Scorecard
from lightning_robust.workflows.audit._wording import points, quoted, value_text
from lightning_robust.workflows.audit.checks._base import ALPHA_SHARE, LEAST_GAP, Check, Finding, Headline, absent
from lightning_robust.workflows.audit.checks._groups import Groups

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Evaluator, Measurement

# An error has no points, so the least gap worth a finding is this share of the others' error.
_LEAST_EXCESS = 0.1
# Likewise for a bias, as a share of the mean absolute error.
_LEAST_BIAS = 0.2


class Gap(NamedTuple):
    """The figure at `place`, which is clearly worse than the `other`. `among` were compared, and `clear` are so."""

    measure: Measure
    place: int
    own: Estimate
    other: Estimate
    among: int
    clear: int

    @property
    def text(self) -> str:
        gap = abs(self.own.value - self.other.value)
        amount = points(gap) if self.measure.is_fraction else value_text(gap, "number")
        return f"{amount} {'higher' if self.own.value > self.other.value else 'lower'}"

    def values(self, weight: float = 1.0, **about: Any) -> dict[str, Any]:
        """For a finding. Its harm is the share that goes wrong, or the share of an error that is in excess."""
        own, other = self.own.value, self.other.value
        if self.measure.is_fraction:
            return {**about, "harm": weight * (1 - own)}
        return {**about, "harm": weight * abs(own - other) / max(abs(own), abs(other)), "unit": "number"}


def widest_gap(measure: Measure, own: Replicates, other: Replicates, alpha: float, times: float = 1.0) -> Gap | None:
    """Of the figures that are clearly and materially worse in `own`, the furthest behind. They share `alpha`."""
    behind = own - other if measure.better == "lower" else other - own
    among = int(np.count_nonzero(~np.isnan(behind.value)))
    least = times * (LEAST_GAP if measure.is_fraction else _LEAST_EXCESS * abs(other.value))
    is_clear = (behind.bounds(alpha / max(1, among))[0] > 0) & (behind.value >= least)
    if not is_clear.any():
        return None
    index = int(np.where(is_clear, behind.value, -np.inf).argmax())
    return Gap(measure, index, own.estimates()[index], other.estimates()[index], among, int(is_clear.sum()))


class Scored(Check):
    """A check whose figures are those of `card`."""

    template = '{% include "sections/scored.html" %}'

    def __init__(self, card: Scorecard) -> None:
        self.card = card

    def rows(
        self, names: Sequence[str], measures: Sequence[Measure], tables: Sequence[Table], blocks: Blocks
    ) -> list[dict[str, Any]]:
        columns = {own.key: own.figures([own.compute(table, blocks) for table in tables]) for own in measures}
        return [{"name": name, **{key: own[index] for key, own in columns.items()}} for index, name in enumerate(names)]

    def tables(self, content: dict[str, Any]) -> list[tuple[str, list[dict[str, Any]], Sequence[Measure]]]:
        """For the page: each table's heading, rows and columns."""
        raise NotImplementedError

    def _biased(
        self, measurement: "Measurement", table: Table, blocks: Blocks, who: Sequence[str]
    ) -> Iterator[Finding]:
        if self.card.bias is None:
            return
        bias, names = self.card.bias.compute(table, blocks), measurement.population.class_names
        error = self.card.by_class[0].compute(table, blocks).value
        low, high = bias.bounds(ALPHA_SHARE / 2 / np.count_nonzero(bias.count))
        shares = np.where((low > 0) | (high < 0), abs(bias.value) / np.maximum(error, 1e-300), 0).ravel()
        if shares.max() >= _LEAST_BIAS:
            own, (stratum, target) = bias.estimates()[shares.argmax()], divmod(int(shares.argmax()), len(names))
            title = f"Predictions{f' of {quoted(names[target])}' * (len(names) > 1)}{who[stratum]} are "
            title += f"{value_text(abs(own.value), 'number')} too {'high' if own.value > 0 else 'low'} on average"
            detail = f"Their mean absolute error is {value_text(error[stratum, target], 'number')}."
            values = {"class": target, "harm": float(shares.max()) / 2, "unit": "number"}
            values |= {"groups": [stratum]} if who[stratum] else {}  # type: ignore[dict-item]
            yield Finding("bias", self.name, title, detail, {self.card.bias.title: own}, values)


class ScoredClasses(Scored):
    """The overall figures, and those of each class, label or target."""

    name = "classes"

    def __init__(self, card: Scorecard) -> None:
        super().__init__(card)
        worst = {card.worst_class: Headline(f"Worst {card.noun}")} if card.worst_class else {}
        self.headlines = {own.key: Headline(own.title, own.is_fraction) for own in card.overall} | worst  # type: ignore[misc]

    @property
    def heading(self) -> str:
        return self.card.plural.capitalize()

    def section(self, measurement: "Measurement", results: list[Table]) -> dict[str, Any]:
        card, blocks, population = self.card, Blocks(results[0]), measurement.population
        (section,) = self.rows([""], card.overall, results, blocks)
        del section["name"]
        if not card.by_class:
            return {**section, "skipped": "This task has no classes."}
        if card.worst_class:
            section[card.worst_class] = card.by_class[0].worst([card.by_class[0].compute(t, blocks) for t in results])
        return {**section, "rows": self.rows(population.class_names, card.by_class, results, blocks)}

    def tables(self, content: dict[str, Any]) -> list[tuple[str, list[dict[str, Any]], Sequence[Measure]]]:
        return [(self.card.noun.capitalize(), content["rows"], self.card.by_class)]

    def findings(self, measurement: "Measurement", results: list[Table]) -> Iterator[Finding]:
        card, population, blocks = self.card, measurement.population, Blocks(results[0])
        yield from self._biased(measurement, results[0], blocks, [""])
        if card.present is None:
            return
        measure = card.by_class[0]
        own = measure.compute(results[0], blocks)
        # A class that no sample has scores 0 if it is predicted once, which says nothing about the class.
        own = replace(own, values=np.where(card.present(results[0]).any(0), own.values, np.nan))
        if gap := widest_gap(measure, own, own.mean(blocks.samples, of_others=True), ALPHA_SHARE):
            name = f"{card.noun.capitalize()} {quoted(population.class_names[gap.place])}"
            title = f"{name} is {gap.text} in {measure.words} than the others"
            detail = f"Of {gap.among:,} {card.plural}, {gap.clear:,} fall behind by more than chance explains."
            if (counts := population.class_counts) is not None:
                detail += f" This one occurs {counts[gap.place]:,} times in training, the commonest {counts.max():,}."
            evidence = {name: gap.own, f"Other {card.plural}": gap.other}
            yield Finding("class", self.name, title, detail, evidence, gap.values(**{"class": gap.place}))

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        if missing := self._missing(measurement, results[0]):
            yield f"{missing}, so the audit says nothing about them."

    def unmeasured(self, measurement: "Measurement", results: list[Table]) -> dict[str, str | None]:
        return {key: self._missing(measurement, results[0]) for key in self.headlines if key != "accuracy"}

    def _missing(self, measurement: "Measurement", table: Table) -> str | None:
        if self.card.present is None:
            return None
        names = measurement.population.class_names
        wanted = np.arange(len(names)) != getattr(measurement.task, "ignore_index", -1)
        return absent(self.card.plural, names, np.flatnonzero(self.card.present(table).any(0)), wanted)


class ScoredGroups(Scored):
    """Each group's figures, and those of each label or target within it."""

    name = "groups"

    def __init__(self, card: Scorecard) -> None:
        super().__init__(card)
        self.headlines = {  # type: ignore[misc]
            key: Headline(
                f"Worst group’s {'error' if own.key == 'mae' else own.words.split('(')[-1].rstrip(')')}",
                own.is_fraction,
            )
            for key, own in card.worst_groups.items()
        } | ({"worst_group_class_accuracy": Headline("Worst group × label")} if card.cells else {})

    def measure(self, evaluator: "Evaluator") -> list[Table]:
        return Groups().measure(evaluator)

    def section(self, measurement: "Measurement", results: list[Table]) -> dict[str, Any]:
        card, names = self.card, measurement.population.group_names
        blocks = Blocks(results[0], results[0]["group"], len(names))
        worst = {**card.worst_groups, **({"worst_group_class_accuracy": card.cells} if card.cells else {})}
        section: dict[str, Any] = {
            key: own.worst([own.compute(table, blocks) for table in results]) for key, own in worst.items()
        }
        section["rows"] = self.rows(names, card.by_group, results, blocks)
        if inner := card.cells or card.bias:
            pairs = [(group, own) for group in names for own in self._inner_names(measurement)]
            figures = inner.figures([inner.compute(table, blocks) for table in results])
            section["by_class"] = [
                {"group": group, "class": own, inner.key: figure}
                for (group, own), figure in zip(pairs, figures, strict=True)
                if figure["count"]
            ]
        return section

    def tables(self, content: dict[str, Any]) -> list[tuple[str, list[dict[str, Any]], Sequence[Measure]]]:
        inner = self.card.cells or self.card.bias
        pairs = [(f"Group × {self.card.noun}", content["by_class"], [inner])] if inner else []
        return [("Group", content["rows"], self.card.by_group), *pairs]

    def findings(self, measurement: "Measurement", results: list[Table]) -> Iterator[Finding]:
        card, table, names = self.card, results[0], list(map(quoted, measurement.population.group_names))
        sides = [Blocks(table, table["group"], len(names), of_rest=of_rest) for of_rest in (False, True)]
        measure = card.by_group[0]
        if gap := widest_gap(measure, *(measure.compute(table, side) for side in sides), ALPHA_SHARE):  # type: ignore[call-arg, arg-type]
            title = f"{measure.title} is {gap.text} for group {names[gap.place]} than for the rest"
            detail = f"The gap allows for having compared {gap.among:,} groups."
            evidence = {f"Group {names[gap.place]}": gap.own, "Other groups": gap.other}
            yield Finding("group", self.name, title, detail, evidence, gap.values(groups=[gap.place]))
        yield from islice(self._biased(measurement, table, sides[0], [f" for group {name}" for name in names]), 1)
        if card.cells and (gap := widest_gap(card.cells, *(card.cells.compute(table, s) for s in sides), ALPHA_SHARE)):  # type: ignore[call-arg, arg-type]
            labels = measurement.population.class_names
            group, is_absent, label = map(int, np.unravel_index(gap.place, (len(names), 2, len(labels))))
            mistake = "wrongly given" if is_absent else "missed"
            more = points(gap.other.value - gap.own.value)
            title = f"Label {quoted(labels[label])} is {mistake} {more} more often in group {names[group]}"
            detail = f"The figures are the accuracy on the samples that {'lack' if is_absent else 'have'} this label."
            evidence = {f"In {names[group]}": gap.own, "In other groups": gap.other}
            values = gap.values(**{"groups": [group], "class": label, "present": not is_absent})  # type: ignore[arg-type]
            yield Finding("intersection", self.name, title, detail, evidence, values)

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        if missing := self._missing(measurement, results[0]):
            yield f"{missing}, so the audit says nothing about them."

    def unmeasured(self, measurement: "Measurement", results: list[Table]) -> dict[str, str | None]:
        table, names = results[0], measurement.population.group_names
        missing = self._missing(measurement, table)
        reasons: dict[str, str | None] = dict.fromkeys(self.headlines, missing)
        if self.card.cells and not missing:
            counts = self.card.cells.compute(table, Blocks(table, table["group"], len(names))).count
            pairs = [f"{group}, {own}" for group in names for own in self._inner_names(measurement)]
            reasons["worst_group_class_accuracy"] = absent("pairs of group and label", pairs, np.flatnonzero(counts))
        return reasons

    def _missing(self, measurement: "Measurement", table: Table) -> str | None:
        """A group whose every token or pixel is ignored has no samples either."""
        names = measurement.population.group_names
        counts = self.card.by_group[0].compute(table, Blocks(table, table["group"], len(names))).count
        return absent("groups", [*names, *measurement.population.lost_groups], np.flatnonzero(counts))

    def _inner_names(self, measurement: "Measurement") -> list[str]:
        names = measurement.population.class_names
        return [f"{side} {name}" for side in ("with", "without") for name in names] if self.card.cells else names
