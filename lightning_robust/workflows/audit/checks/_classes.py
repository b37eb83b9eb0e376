"""Accuracy on each class, and on the head and the tail."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from lightning_robust.evaluation._proportions import overall
from lightning_robust.evaluation._scores import (
    Figure,
    Scores,
    Table,
    balanced_figure,
    extreme_figure,
    figures_by,
    mean_figure,
    paired,
)
from lightning_robust.workflows.audit._population import Population
from lightning_robust.workflows.audit._wording import quoted
from lightning_robust.workflows.audit.checks._base import ALPHA_SHARE, Check, Finding, Headline, gap_text, hits
from lightning_robust.workflows.audit.checks._lags import lagging

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Measurement


class Classes(Check):
    name = "classes"
    headlines: ClassVar = {
        "accuracy": Headline("Accuracy"),
        "balanced_accuracy": Headline("Balanced accuracy"),
        "worst_class_accuracy": Headline("Worst class"),
    }
    template = '{% include "sections/classes.html" %}'

    def section(self, measurement: "Measurement", results: list[Table]) -> dict[str, Any]:
        population, views, target = measurement.population, paired(results, hits), results[0]["target"]
        names, counts = population.class_names, population.class_counts
        rows = [
            {"name": names[index], "training_count": None if counts is None else int(counts[index]), "accuracy": figure}
            for index, figure in enumerate(figures_by(views, target, len(names)))
        ]
        return {
            "accuracy": mean_figure(views),
            "balanced_accuracy": balanced_figure(views, target, len(names)),
            "worst_class_accuracy": extreme_figure(views, target, len(names)),
            **end_figures(views, target, population),
            "note": population.why_no_ends,
            "rows": rows,
        }

    def findings(self, measurement: "Measurement", results: list[Table]) -> Iterator[Finding]:
        population, table = measurement.population, results[0]
        return islice(chain(self._weak_class(population, table), self._weak_tail(population, table)), 1)

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        size = len(measurement.population.class_names)
        if empty := size - len(np.unique(results[0]["target"])):
            yield f"{empty:,} of {size:,} classes have no samples here, so the audit says nothing about them."

    def _weak_class(self, population: Population, table: Table) -> Iterator[Finding]:
        classes = paired([table], hits)[0].by(table["target"], len(population.class_names))
        if not (weak := lagging(classes, classes.others(), ALPHA_SHARE / 2)):
            return
        index, name = weak[0], quoted(population.class_names[weak[0]])
        detail = f"The gap allows for having compared {classes.occupied:,} classes."
        if len(weak) > 1:
            detail = f"{len(weak):,} of {classes.occupied:,} classes lag by more than chance explains."
        if len(taken := table["preds"][(table["target"] == index) & ~hits(table) & ~table["is_nan"]]):
            detail += (
                f" This one is most often taken for {quoted(population.class_names[np.bincount(taken).argmax()])}."
            )
        if (counts := population.class_counts) is not None:
            detail += f" It has {counts[index]:,} training samples, and the largest class {counts.max():,}."
        evidence = {f"Class {name}": overall(classes[index]), "Other classes": overall(classes.others()[index])}
        title = f"Class {name} is {gap_text(evidence)} behind the others"
        yield Finding("class", self.name, title, detail, evidence, {"class": index})

    def _weak_tail(self, population: Population, table: Table) -> Iterator[Finding]:
        if population.ends is not None:
            head, tail = (paired([table], hits)[0][end[table["target"]]].pooled() for end in population.ends)
            if lagging(tail, head, ALPHA_SHARE / 2):
                evidence = {"Tail classes": overall(tail), "Head classes": overall(head)}
                title = f"The rarest classes are {gap_text(evidence)} behind the commonest"
                yield Finding("class", self.name, title, "Each end holds a third of the classes.", evidence)


def end_figures(views: Sequence[Scores], target: np.ndarray, population: Population) -> dict[str, Figure]:
    """The mean accuracy of the classes at each end."""
    ends = zip(("head", "tail"), population.ends or (), strict=False)
    return {name: balanced_figure(views, target, len(end), end[target]) for name, end in ends}
