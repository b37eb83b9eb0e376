"""Accuracy on each group, each attribute, and each pair of group and class."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from lightning_robust.evaluation._comparisons import Comparison, at_same_mix, lagging
from lightning_robust.evaluation._proportions import Sums
from lightning_robust.evaluation._scores import (
    Scores,
    Table,
    extreme_figure,
    figures_by,
    mean_figure,
    paired,
)
from lightning_robust.workflows.audit._population import Population
from lightning_robust.workflows.audit._wording import points, quoted
from lightning_robust.workflows.audit.checks._base import (
    ALPHA_SHARE,
    LEAST_GAP,
    Check,
    Finding,
    Headline,
    Skip,
    absent,
    absent_groups,
    gap_text,
    hits,
)

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Evaluator, Measurement

# Groups, attributes and pairs of group and class each get a third.
_ALPHA = ALPHA_SHARE / 3
_SAME_MIX = "Both sides are weighted to the same mix of classes."


class Groups(Check):
    name = "groups"
    headlines: ClassVar = {
        "worst_group_accuracy": Headline("Worst group"),
        "worst_group_class_accuracy": Headline("Worst group × class"),
    }
    template = '{% include "sections/groups.html" %}'

    def measure(self, evaluator: "Evaluator") -> list[Table]:
        if not evaluator.population.group_names:
            raise Skip("The batches carry no groups. Yield (inputs, target, group) to audit them.")
        return evaluator.clean

    def section(self, measurement: "Measurement", results: list[Table]) -> dict[str, Any]:
        population, views, group = measurement.population, paired(results, hits), results[0]["group"]
        names, classes = population.group_names, population.class_names
        occurring, cells = np.unique(group * len(classes) + results[0]["target"], return_inverse=True)
        return {
            "worst_group_accuracy": extreme_figure(views, group, len(names)),
            "worst_group_class_accuracy": extreme_figure(views, cells, len(occurring)),
            "rows": [
                {"name": name, "accuracy": figure}
                for name, figure in zip(names, figures_by(views, group, len(names)), strict=True)
            ],
            "by_attribute": [
                {"name": name, "accuracy": mean_figure(views, np.isin(group, members))}
                for name, members in population.attributes.items()
            ],
            "by_class": [
                {"group": names[cell // len(classes)], "class": classes[cell % len(classes)], "accuracy": figure}
                for cell, figure in zip(occurring, figures_by(views, cells, len(occurring)), strict=True)
            ],
        }

    def findings(self, measurement: "Measurement", results: list[Table]) -> Iterator[Finding]:
        population, table = measurement.population, results[0]
        scores, shape = paired([table], hits)[0], (len(population.group_names), len(population.class_names))
        cells = scores.totals(table["group"] * shape[1] + table["target"], shape[0] * shape[1]).reshape(*shape)
        for search in (self._weak_groups, self._weak_cells):
            yield from islice(search(population, table, scores, cells), 1)

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        names, table = measurement.population.group_names, results[0]
        if missing := absent_groups(measurement.population, table):
            yield f"{missing}, so the audit says nothing about them."
        scores, group = paired([table], hits)[0], table["group"]
        groups = scores.totals(group, len(names))
        for index, plain in lagging(
            groups, groups.others(), lambda g: Comparison(scores, group == g), _ALPHA, LEAST_GAP
        ):
            gap = Comparison(scores, group == index, within=table["target"]).gap
            behind = f"Group {quoted(names[index])} is {points(plain.gap)} behind the rest overall"
            if math.isnan(gap):
                yield f"{behind}, but shares no class with them, so its classes may be the cause."
                return
            if gap < LEAST_GAP:
                within = f"{100 * abs(gap):.1f} points {'behind' if gap > 0 else 'ahead'}"
                explains = "explains" if gap < plain.gap / 2 else "explains in part"
                yield f"{behind}, which its mix of classes {explains}: class for class it is {within}."
                return

    def unmeasured(self, measurement: "Measurement", results: list[Table]) -> dict[str, str | None]:
        population, group, target = measurement.population, results[0]["group"], results[0]["target"]
        groups = absent_groups(population, results[0])
        cells = groups or absent("classes", population.class_names, target)
        is_missing = np.ones((len(population.group_names), len(population.class_names)), dtype=bool)
        # A pair that training never had either is taken not to exist.
        if population.cell_counts is not None and population.cell_counts.shape == is_missing.shape:
            is_missing = population.cell_counts > 0
        is_missing[group, target] = False
        if not cells and is_missing.any():
            first = np.argwhere(is_missing)[0]
            example = f"{quoted(population.class_names[first[1]])} in {quoted(population.group_names[first[0]])}"
            cells = f"{is_missing.sum():,} pairs of group and class have no samples here, such as {example}"
        return {"worst_group_accuracy": groups, "worst_group_class_accuracy": cells}

    def _weak_groups(self, population: Population, table: Table, scores: Scores, cells: Sums) -> Iterator[Finding]:
        group, target = table["group"], table["target"]

        def group_against_rest(index: int) -> Comparison:
            return Comparison(scores, group == index, within=target)

        for index, found in lagging(*at_same_mix(cells, cells.others()), group_against_rest, _ALPHA, LEAST_GAP):
            name = quoted(population.group_names[index])
            evidence = {f"Group {name}": found.part, "Other groups": found.rest}
            title = f"Group {name} is {gap_text(evidence)} behind the rest"
            detail = f"{_SAME_MIX} The gap allows for having compared {cells.pooled(1).occupied:,} groups."
            yield Finding("group", self.name, title, detail, evidence, {"groups": [index]})
        for value, members in population.attributes.items():
            found = Comparison(scores, np.isin(group, members), within=target)
            if found.gap >= LEAST_GAP and found.lags(_ALPHA / len(population.attributes)):
                evidence = {quoted(value): found.part, "All others": found.rest}
                title = f"The groups with {quoted(value)} are {gap_text(evidence)} behind the rest"
                detail = f"{_SAME_MIX} The gap shows once their intersections are pooled."
                yield Finding("group", self.name, title, detail, evidence, {"groups": members})

    def _weak_cells(self, population: Population, table: Table, scores: Scores, cells: Sums) -> Iterator[Finding]:
        """A cell is set against its own class in the other groups, or a weak class would be reported again here."""
        group, target, classes = table["group"], table["target"], len(population.class_names)

        def cell_against_class(index: int) -> Comparison:
            in_group, in_class = group == index // classes, target == index % classes
            return Comparison(scores, in_class & in_group, in_class & ~in_group)

        for index, found in lagging(
            cells.reshape(-1), cells.others().reshape(-1), cell_against_class, _ALPHA, LEAST_GAP
        ):
            own, label = divmod(index, classes)
            name, label_name = quoted(population.group_names[own]), quoted(population.class_names[label])
            evidence = {f"{label_name} in {name}": found.part, "In other groups": found.rest}
            title = f"Class {label_name} is {gap_text(evidence)} worse in group {name}"
            detail = f"The gap allows for having compared {cells.occupied:,} pairs of group and class."
            yield Finding("intersection", self.name, title, detail, evidence, {"groups": [own], "class": label})
