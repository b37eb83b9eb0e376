"""Accuracy under each corruption, and how unequally the groups lose it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from lightning_robust._checks import one_of
from lightning_robust.corruptions._suite import Suite
from lightning_robust.evaluation import CorruptionProbe
from lightning_robust.evaluation._comparisons import Comparison, at_same_mix
from lightning_robust.evaluation._extremes import disparity, disparity_difference
from lightning_robust.evaluation._proportions import ALPHA, Estimate, overall
from lightning_robust.evaluation._scores import (
    Figure,
    Scores,
    Table,
    as_figure,
    extreme_figure,
    figures_by,
    mean_figure,
    paired,
)
from lightning_robust.workflows.audit._population import Population
from lightning_robust.workflows.audit._settings import Settings
from lightning_robust.workflows.audit._wording import corruption_text, points, quoted, value_text
from lightning_robust.workflows.audit.checks._base import (
    ALPHA_SHARE,
    LEAST_GAP,
    Check,
    Finding,
    Headline,
    Skip,
    absent_groups,
    gap_text,
    hits,
    nan_outputs,
)

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Evaluator, Measurement

_LEAST_DROP = 0.10


def corruption_suite(evaluator: "Evaluator") -> Suite:
    """The audit's corruptions. Skips the check if they do not suit the inputs."""
    settings = evaluator.settings
    if not settings.corruptions:
        raise Skip("No corruptions were asked for.")
    suite = Suite(settings.corruptions, settings.severity, None, "auto", settings.seed)
    if reason := evaluator.inputs.why_not(suite.modality):
        raise Skip(reason)
    return suite


class Corruptions(Check):
    """Each of the audit's corruptions at its severity.

    Args:
        disparity: The headline Δp: ``of_mean``, that of the mean drop over the corruptions, or ``mean``, the mean of
            each corruption's Δp, as `CorruptionEvaluation` logs it. Only in the first can two corruptions that hurt
            opposite groups cancel.
    """

    name = "corruptions"
    headlines: ClassVar = {
        "corrupted_accuracy": Headline("Under corruption"),
        "degradation_disparity": Headline("Group gap in loss, points"),
    }
    template = '{% include "sections/corruptions.html" %}'

    def __init__(self, *, disparity: Literal["of_mean", "mean"] = "of_mean") -> None:
        self.disparity = one_of("disparity", disparity, ("of_mean", "mean"))

    def describe(self, settings: Settings) -> dict[str, Any]:
        return {"severity": settings.severity, **({"disparity": "mean"} if self.disparity == "mean" else {})}

    def measure(self, evaluator: "Evaluator") -> list[Table]:
        probe = CorruptionProbe(corruption_suite(evaluator))
        return evaluator.run("Corruptions", probe, evaluator.settings.corruption_limit)

    def section(self, measurement: "Measurement", results: list[Table]) -> dict[str, Any]:
        names, group = measurement.population.group_names, results[0].get("group", np.zeros_like(results[0]["target"]))
        size, rows, outcomes = max(1, len(names)), {}, _outcomes(measurement, results)
        for name, (left, lost) in outcomes.items():
            by_group = zip(names, figures_by(left, group, size), figures_by(lost[:2], group, size), strict=False)
            rows[name] = {
                "name": name or "mean",
                "accuracy": mean_figure(left),
                "drop": mean_figure(lost[:2]),
                "degradation_disparity": extreme_figure(lost, group, size, disparity, disparity_difference),
                "groups": [{"name": own, "accuracy": accuracy, "drop": drop} for own, accuracy, drop in by_group],
            }
        mean = rows.pop(None)
        headline = mean["degradation_disparity"]
        if self.disparity == "mean":
            headline = _mean_disparity([outcomes[name][1] for name in rows], group, size)
        return {
            "corrupted_accuracy": mean["accuracy"],
            "degradation_disparity": headline,
            "mean": mean,
            "rows": list(rows.values()),
        }

    def findings(self, measurement: "Measurement", results: list[Table]) -> Iterator[Finding]:
        outcomes = _outcomes(measurement, results[:1])
        lost = {name: drops for name, (_, (drops,)) in outcomes.items()}
        if measurement.population.group_names:
            yield from self._unequal(measurement.population, results[0], lost)
        drops = {name: own.pooled() for name, own in lost.items() if name is not None}
        if clear := [
            name for name, sums in drops.items() if overall(sums, ALPHA_SHARE / len(drops)).low >= _LEAST_DROP
        ]:
            name = max(clear, key=lambda name: overall(drops[name]).value)
            drop = overall(drops[name])
            evidence = {"Accuracy left": overall(outcomes[name][0][0].pooled()), "Lost, points": drop}
            title = f"{corruption_text(name)} costs {points(drop.value)}"
            detail = f"{len(clear)} of the {len(drops)} corruptions tried clearly cost more than {points(_LEAST_DROP)}."
            yield Finding("degradation", self.name, title, detail, evidence, {"corruption": name})

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        if nans := nan_outputs(results[0]):
            yield f"Under corruption the model’s {nans}, which count as mistakes."
        if missing := self.unmeasured(measurement, results)["degradation_disparity"]:
            yield f"Δp is partial: {missing}."
        if len(results) > 1:
            yield from _clear_changes(measurement, results)

    def unmeasured(self, measurement: "Measurement", results: list[Table]) -> dict[str, str | None]:
        population = measurement.population
        return {"degradation_disparity": absent_groups(population, results[0]) if population.group_names else None}

    def _unequal(self, population: Population, table: Table, lost: Mapping[str | None, Scores]) -> Iterator[Finding]:
        group, target = table["group"], table["target"]
        shape, candidates = (len(population.group_names), len(population.class_names)), []
        level = ALPHA_SHARE / len(lost) / len(np.unique(group))
        for name, scores in lost.items():
            cells = scores.totals(group * shape[1] + target, shape[0] * shape[1]).reshape(*shape)
            own, others = at_same_mix(cells, cells.others())
            for index in np.flatnonzero((own.mean - others.mean >= LEAST_GAP) & (own.mean > 0)).tolist():
                found = Comparison(scores, group == index, within=target)
                if (low := found.lead(level).low) > 0:
                    candidates.append((low, name, index, found.part, found.rest))
        if candidates:
            _, name, index, part, rest = max(candidates, key=lambda candidate: candidate[0])
            who = quoted(population.group_names[index])
            evidence = {f"Lost by {who}": part, "Lost by others": rest}
            title = f"{corruption_text(name)} costs group {who} {gap_text(evidence)} more than the rest"
            detail = "Each loss is clean minus corrupted accuracy on the same samples, at the same mix of classes."
            values = {"corruption": name, "groups": [index]}
            yield Finding("unequal_degradation", self.name, title, detail, evidence, values)


def _clear_changes(measurement: "Measurement", results: list[Table]) -> Iterator[str]:
    """A fix for one corruption hardly shows in the mean over all."""
    names, outcomes = measurement.settings.corruptions, _outcomes(measurement, results)
    changes = {name: overall(outcomes[name][0][2].pooled(), ALPHA / len(names)) for name in names}
    for word, is_clear in (("above", lambda own: own.low > 0), ("below", lambda own: own.high < 0)):
        clear = sorted((name for name in names if is_clear(changes[name])), key=lambda name: -abs(changes[name].value))
        if listed := [f"{corruption_text(name)} {value_text(changes[name].value, 'signed')}" for name in clear]:
            yield f"Under these corruptions, accuracy is clearly {word} the baseline’s, in points: {', '.join(listed)}."


def _mean_disparity(lost: Sequence[list[Scores]], group: np.ndarray, size: int) -> Figure:
    """The corruptions share the chance of error, so all their intervals hold at once, and with them their mean."""
    alpha, rows = ALPHA / len(lost), []
    for views in lost:
        sums = [view.by(group, size) for view in views]
        change = [disparity_difference(sums[0], sums[1], sums[2], alpha)] if len(sums) > 1 else []
        rows.append([*(disparity(own, alpha) for own in sums[:2]), *change])
    means = np.mean([[(own.value, own.low, own.high) for own in row] for row in rows], 0).tolist()
    return as_figure(
        [Estimate(value, low, high, own.count) for (value, low, high), own in zip(means, rows[0], strict=True)]
    )


def _outcomes(measurement: "Measurement", tables: list[Table]) -> dict[str | None, tuple[list[Scores], list[Scores]]]:
    """The accuracy left and lost under each corruption, and under None their mean."""

    def under(columns: Any) -> tuple[list[Scores], list[Scores]]:
        left = paired(tables, lambda table: hits(table)[:, columns].mean(1))
        return left, paired(tables, lambda table: hits(table)[:, 0] - hits(table)[:, columns].mean(1), lowest=-1.0)

    names = measurement.settings.corruptions
    return {**{name: under([index]) for index, name in enumerate(names, 1)}, None: under(slice(1, None))}
