"""Accuracy on each group, each attribute, and each pair of group and class."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from lightning_robust.evaluation._proportions import overall
from lightning_robust.evaluation._scores import Table, extreme_figure, figures_by, mean_figure, paired
from lightning_robust.workflows.audit._population import Population
from lightning_robust.workflows.audit._wording import quoted
from lightning_robust.workflows.audit.checks._base import ALPHA_SHARE, Check, Finding, Headline, Skip, gap_text, hits
from lightning_robust.workflows.audit.checks._lags import lagging

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Evaluator, Measurement


class Groups(Check):
    name = "groups"
    headlines: ClassVar = {"worst_group_accuracy": Headline("Worst group")}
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
        return islice(self._weaknesses(measurement.population, results[0], ALPHA_SHARE / 3), 1)

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        size = len(measurement.population.group_names)
        if empty := size - len(np.unique(results[0]["group"])):
            yield f"{empty:,} of {size:,} groups have no samples here, so the audit says nothing about them."

    def _weaknesses(self, population: Population, table: Table, alpha: float) -> Iterator[Finding]:
        shape = len(population.group_names), len(population.class_names)
        cells = paired([table], hits)[0].by(table["group"] * shape[1] + table["target"], shape[0] * shape[1])
        groups = cells.reshape(*shape).pooled(1)
        for index in lagging(groups, groups.others(), alpha):
            name = quoted(population.group_names[index])
            evidence = {f"Group {name}": overall(groups[index]), "Other groups": overall(groups.others()[index])}
            title = f"Group {name} is {gap_text(evidence)} behind the rest"
            detail = f"The gap is on clean data, and allows for having compared {groups.occupied:,} groups."
            yield Finding("group", self.name, title, detail, evidence, {"groups": [index]})
        for value, members in population.attributes.items():
            inside, outside = groups[members].pooled(), groups[np.delete(np.arange(len(groups)), members)].pooled()
            if lagging(inside, outside, alpha / len(population.attributes)):
                evidence = {quoted(value): overall(inside), "All others": overall(outside)}
                title = f"The groups with {quoted(value)} are {gap_text(evidence)} behind the rest"
                detail = "The gap shows once their intersections are pooled."
                yield Finding("group", self.name, title, detail, evidence, {"groups": members})
        # A cell is set against its own class in the other groups, or a weak class would be reported again here.
        others = cells.reshape(*shape).others().reshape(-1)
        for index in lagging(cells, others, alpha):
            group, label = divmod(index, shape[1])
            name, label_name = quoted(population.group_names[group]), quoted(population.class_names[label])
            evidence = {f"{label_name} in {name}": overall(cells[index]), "In other groups": overall(others[index])}
            title = f"Class {label_name} is {gap_text(evidence)} worse in group {name}"
            detail = f"The gap allows for having compared {cells.occupied:,} pairs of group and class."
            yield Finding("intersection", self.name, title, detail, evidence, {"groups": [group], "class": label})
