"""Accuracy on each class, and on the head and the tail."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from lightning_robust.evaluation._comparisons import Comparison, lagging
from lightning_robust.evaluation._scores import (
    Figure,
    Scores,
    Table,
    balanced_figure,
    extreme_figure,
    figures_by,
    mean_figure,
    paired,
    worst_mean_figure,
)
from lightning_robust.workflows.audit._population import Population
from lightning_robust.workflows.audit._wording import quoted
from lightning_robust.workflows.audit.checks._base import (
    ALPHA_SHARE,
    LEAST_GAP,
    Check,
    Finding,
    Headline,
    absent,
    gap_text,
    hits,
)

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Measurement


class Classes(Check):
    name = "classes"
    headlines: ClassVar = {
        "accuracy": Headline("Accuracy"),
        "balanced_accuracy": Headline("Balanced accuracy"),
        "worst_class_accuracy": Headline("Worst class"),
        "worst_tenth_accuracy": Headline("Worst tenth of classes"),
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
            "worst_tenth_accuracy": worst_mean_figure(views, target, len(names), -(-len(names) // 10)),
            **end_figures(views, target, population),
            "note": population.why_no_ends,
            "rows": rows,
        }

    def findings(self, measurement: "Measurement", results: list[Table]) -> Iterator[Finding]:
        population, table = measurement.population, results[0]
        return islice(chain(self._weak_class(population, table), self._weak_tail(population, table)), 1)

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        if missing := absent("classes", measurement.population.class_names, results[0]["target"]):
            yield f"{missing}, so the audit says nothing about them."
        names = measurement.population.class_names
        is_sorted_as_text = all(map(str.isdecimal, names)) and names == sorted(names) != sorted(names, key=int)
        if is_sorted_as_text and not all("class_names" in subject.facts for subject in measurement.subjects):
            yield (
                f"The classes are numbers sorted as text ({', '.join(names[:4])}, …), and the model names none. If its "
                "outputs are in numeric order the figures are wrong: give this library's ImageFolder "
                "`class_order='numeric'`, or your own dataset a `target_transform`."
            )

    def unmeasured(self, measurement: "Measurement", results: list[Table]) -> dict[str, str | None]:
        missing = absent("classes", measurement.population.class_names, results[0]["target"])
        return {metric: missing for metric in self.headlines if metric != "accuracy"}

    def _weak_class(self, population: Population, table: Table) -> Iterator[Finding]:
        scores, target = paired([table], hits)[0], table["target"]
        classes = scores.totals(target, len(population.class_names))
        found = lagging(
            classes, classes.others(), lambda k: Comparison(scores, target == k), ALPHA_SHARE / 2, LEAST_GAP
        )
        if not (weak := [(index, comparison.part, comparison.rest) for index, comparison in found]):
            return
        (index, own, others), name = weak[0], quoted(population.class_names[weak[0][0]])
        detail = f"The gap allows for having compared {classes.occupied:,} classes."
        if len(weak) > 1:
            detail = f"{len(weak):,} of {classes.occupied:,} classes lag by more than chance explains."
        if len(taken := table["preds"][(table["target"] == index) & ~hits(table) & ~table["is_nan"]]):
            detail += (
                f" This one is most often taken for {quoted(population.class_names[np.bincount(taken).argmax()])}."
            )
        if (counts := population.class_counts) is not None:
            detail += f" It has {counts[index]:,} training samples, and the largest class {counts.max():,}."
        evidence = {f"Class {name}": own, "Other classes": others}
        title = f"Class {name} is {gap_text(evidence)} behind the others"
        yield Finding("class", self.name, title, detail, evidence, {"class": index})

    def _weak_tail(self, population: Population, table: Table) -> Iterator[Finding]:
        if population.ends is not None:
            head, tail = (end[table["target"]] for end in population.ends)
            ends = Comparison(paired([table], hits)[0], tail, head)
            if ends.gap >= LEAST_GAP and ends.lags(ALPHA_SHARE / 2):
                evidence = {"Tail classes": ends.part, "Head classes": ends.rest}
                title = f"The rarest classes are {gap_text(evidence)} behind the commonest"
                yield Finding("class", self.name, title, "Each end holds a third of the classes.", evidence)


def end_figures(views: Sequence[Scores], target: np.ndarray, population: Population) -> dict[str, Figure]:
    """The mean accuracy of the classes at each end."""
    ends = zip(("head", "tail"), population.ends or (), strict=False)
    return {name: balanced_figure(views, target, len(end), end[target]) for name, end in ends}
