"""Which class is taken for which."""

import heapq
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_robust._labels import hard_labels
from lightning_robust.evaluation._proportions import Sums, bounds
from lightning_robust.evaluation._scores import Table, mean_figure, paired
from lightning_robust.workflows.audit.checks._base import (
    Check,
    Skip,
    hits,
)

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Evaluator, Measurement

_MOST_CONFUSIONS = 10


class Mistake(NamedTuple):
    confidence: float
    label: int
    predicted: int
    image: Tensor


class Confusions(Check):
    name = "confusions"
    template = '{% include "sections/confusions.html" %}'

    def measure(self, evaluator: "Evaluator") -> list[list[Mistake]]:
        """Each model's most confident mistakes, if the page is to show any."""
        count = 0 if evaluator.inputs.why_not_images else evaluator.settings.examples
        return [
            heapq.nlargest(count, _mistakes(evaluator, index), key=lambda mistake: mistake[:3]) if count else []
            for index in range(len(evaluator.subjects))
        ]

    def section(self, measurement: "Measurement", results: list[list[Mistake]]) -> dict[str, Any]:
        table, names = measurement.clean[0], measurement.population.class_names
        wrong = np.stack([table["target"], table["preds"]], 1)[~hits(table)]
        if not len(wrong):
            raise Skip("The model made no mistake on these samples.")
        pairs, times = np.unique(wrong, axis=0, return_counts=True)
        # By the lower limit, so that one mistake in a class of two does not top the list.
        lows = bounds(Sums(np.bincount(table["target"])[pairs[:, 0]], times, times))[0]
        rows = []
        for index in np.argsort(-lows, kind="stable")[:_MOST_CONFUSIONS]:
            label, taken = pairs[index]
            views = paired(measurement.clean, partial(_is_taken_for, taken))
            rows.append(
                {
                    "label": names[label],
                    "predicted": names[taken] if taken >= 0 else None,
                    "mistakes": int(times[index]),
                    "rate": mean_figure(views, table["target"] == label),
                }
            )
        return {"rows": sorted(rows, key=lambda row: -row["rate"]["value"])}


def _is_taken_for(label: int, table: Table) -> np.ndarray:
    return table["preds"] == label


def _mistakes(evaluator: "Evaluator", index: int) -> Iterator[Mistake]:
    """Reads the misclassified samples again, so that the clean pass need keep no images."""
    subject, table = evaluator.subjects[index], evaluator.clean[index]
    with evaluator.leaving_no_trace():
        for batch, _ in evaluator.data.batches(table["position"][~hits(table)]):
            confidence, labels = subject.task.predict(subject(batch.inputs)).max(1)
            target = hard_labels(batch.target)
            for row in ((labels != target) & confidence.isfinite()).nonzero()[:, 0].tolist():
                image = batch.inputs[row].clamp(0, 1).cpu()
                yield Mistake(float(confidence[row]), int(target[row]), int(labels[row]), image)
