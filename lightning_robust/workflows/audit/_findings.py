"""The weaknesses that stand clear of noise.

Each of the checks below looks at many candidates and reports the worst. So each gets an equal share of the
5% chance of a false alarm, and divides it again among its candidates (Bonferroni).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_robust.evaluation._proportions import ALPHA, Estimate, Sums, difference, each, lag_p_values, overall
from lightning_robust.workflows.audit._population import Population
from lightning_robust.workflows.audit._tallies import Tallies
from lightning_robust.workflows.audit._wording import budget_text, corruption_text, percent, points, quoted

# With enough samples any gap is significant; these are the least that is worth a finding.
LEAST_GAP = 0.05
LEAST_DROP = 0.10
LEAST_FLIP_RATE = 0.05


@dataclass(frozen=True)
class Finding:
    """`kind` is a key of the table of remedies, and `section` is where the page shows the detail."""

    kind: str
    section: str
    title: str
    detail: str
    evidence: Mapping[str, Estimate]
    # What the remedy's settings refer to.
    values: Mapping[str, Any] = field(default_factory=dict)


def find_weaknesses(tallies: Tallies, population: Population) -> list[Finding]:
    """At most one finding per check, about the audited model and not its baseline."""
    checks = (_classes, _groups, _unequal_degradation, _degradation, _flips, _attacks)
    alpha = ALPHA / len(checks)
    return [finding for check in checks if (finding := next(check(tallies, population, alpha), None))]


def _classes(tallies: Tallies, population: Population, alpha: float) -> Iterator[Finding]:
    classes = tallies.cells()[0].pooled(0)
    weak = _lagging(classes, classes.others(), alpha / 2)
    if weak:
        index, name = weak[0], quoted(population.class_names[weak[0]])
        detail = f"The gap allows for having compared {classes.occupied:,} classes."
        if len(weak) > 1:
            detail = f"{len(weak):,} of {classes.occupied:,} classes lag by more than chance explains."
        mistakes = {taken: n for (label, taken), n in tallies.confusions[0].items() if label == index and taken >= 0}
        if mistakes:
            rival = population.class_names[max(mistakes, key=mistakes.__getitem__)]
            detail += f" This one is most often taken for {quoted(rival)}."
        if population.class_counts is not None:
            counts = population.class_counts
            detail += f" It has {counts[index]:,} training samples, and the largest class {counts.max():,}."
        evidence = {f"Class {name}": overall(classes[index]), "Other classes": overall(classes.others()[index])}
        yield Finding("class", "classes", f"Class {name} is {_gap(evidence)} behind the others", detail, evidence)
    if population.ends is not None:
        head, tail = (classes[end].pooled() for end in population.ends)
        if _lagging(tail, head, alpha / 2):
            evidence = {"Tail classes": overall(tail), "Head classes": overall(head)}
            title = f"The rarest classes are {_gap(evidence)} behind the commonest"
            yield Finding("class", "classes", title, "Each end holds a third of the classes.", evidence)


def _groups(tallies: Tallies, population: Population, alpha: float) -> Iterator[Finding]:
    cells = tallies.cells()[0]
    groups = cells.pooled(1)
    for index in _lagging(groups, groups.others(), alpha / 3):
        name = quoted(population.group_name(index))
        evidence = {f"Group {name}": overall(groups[index]), "Other groups": overall(groups.others()[index])}
        detail = f"The gap is on clean data, and allows for having compared {groups.occupied:,} groups."
        yield Finding("group", "groups", f"Group {name} is {_gap(evidence)} behind the rest", detail, evidence)
    for value, members in population.attributes.items():
        inside, outside = groups[members].pooled(), groups[np.delete(np.arange(len(groups)), members)].pooled()
        if _lagging(inside, outside, alpha / 3 / len(population.attributes)):
            evidence = {quoted(value): overall(inside), "All others": overall(outside)}
            title = f"The groups with {quoted(value)} are {_gap(evidence)} behind the rest"
            yield Finding("group", "groups", title, "The gap shows once their intersections are pooled.", evidence)
    # A cell is set against its own class in the other groups, or a weak class would be reported again here.
    cells, others = cells.reshape(-1), cells.others().reshape(-1)
    for index in _lagging(cells, others, alpha / 3):
        group, label = divmod(index, tallies.num_classes)
        name, label_name = quoted(population.group_name(group)), quoted(population.class_names[label])
        evidence = {f"{label_name} in {name}": overall(cells[index]), "In other groups": overall(others[index])}
        title = f"Class {label_name} is {_gap(evidence)} worse in group {name}"
        detail = f"The gap allows for having compared {cells.occupied:,} pairs of group and class."
        yield Finding("intersection", "groups", title, detail, evidence)


def _unequal_degradation(tallies: Tallies, population: Population, alpha: float) -> Iterator[Finding]:
    drops = {name: tally.views(tallies.num_groups)[0] for name, tally in tallies.drops.items()}
    level = alpha / max(1, sum(sums.occupied for sums in drops.values()))
    candidates = [
        (gap.low, name, group)
        for name, sums in drops.items()
        for group, gap in enumerate(map(difference, each(sums, level), each(sums.others(), level)))
        if gap.low > 0 and gap.value >= LEAST_GAP and sums.mean[group] > 0
    ]
    if candidates:
        _, name, group = max(candidates, key=lambda candidate: candidate[0])
        who = quoted(population.group_name(group))
        evidence = {
            f"Lost by {who}": overall(drops[name][group]),
            "Lost by others": overall(drops[name].others()[group]),
        }
        title = f"{corruption_text(name)} costs group {who} {_gap(evidence)} more than the rest"
        detail = "Each loss is clean minus corrupted accuracy on the same images."
        yield Finding("unequal_degradation", "corruptions", title, detail, evidence)


def _degradation(tallies: Tallies, population: Population, alpha: float) -> Iterator[Finding]:
    drops = {name: tally.views(tallies.num_groups)[0] for name, tally in tallies.drops.items() if name is not None}
    clear = [name for name, sums in drops.items() if overall(sums, alpha / len(drops)).low >= LEAST_DROP]
    if clear:
        name = max(clear, key=lambda name: overall(drops[name]).value)
        drop = overall(drops[name])
        evidence = {"Accuracy left": overall(tallies.corrupted[name].views(1)[0]), "Lost, points": drop}
        detail = f"{len(clear)} of the {len(drops)} corruptions tried clearly cost more than {points(LEAST_DROP)}."
        yield Finding(
            "degradation",
            "corruptions",
            f"{corruption_text(name)} costs {points(drop.value)}",
            detail,
            evidence,
            {"corruption": name},
        )


def _flips(tallies: Tallies, population: Population, alpha: float) -> Iterator[Finding]:
    flips = tallies.flips.views(1)[0]
    if overall(flips, alpha).low >= LEAST_FLIP_RATE:
        title = f"Faint noise changes {percent(overall(flips).value)} of the predictions"
        detail = "The features move with changes of the input that carry no meaning."
        yield Finding("drift", "drift", title, detail, {"Predictions changed": overall(flips)})


def _attacks(tallies: Tallies, population: Population, alpha: float) -> Iterator[Finding]:
    by_budget = {budget: tally.views(tallies.num_classes)[0] for budget, tally in sorted(tallies.attacked.items())}
    if len(by_budget) < 2:
        return
    clean, level = by_budget.pop(0.0), alpha / 2 / len(by_budget)
    # Among the samples that were right to begin with, so that a weak class is not reported again here.
    survivors = {budget: Sums(clean.total, sums.total, sums.total) for budget, sums in by_budget.items()}
    for budget, sums in reversed(survivors.items()):
        if population.ends is not None:
            head, tail = (sums[end].pooled() for end in population.ends)
            if _lagging(tail, head, level):
                evidence = {"Tail answers that survive": overall(tail), "Head answers that survive": overall(head)}
                title = f"An attack of {budget_text(budget)} hurts the rarest classes most"
                detail = f"Of the answers that were right, the share that survives is {_gap(evidence)} lower there."
                yield Finding("tail_attack", "attacks", title, detail, evidence, {"budget": budget_text(budget)})
    for budget, sums in survivors.items():
        if overall(sums, level).high < 0.5:
            evidence = {"Under attack": overall(by_budget[budget]), "Without": overall(clean)}
            title = f"An attack of {budget_text(budget)} overturns most right answers"
            detail = "This matters where somebody can choose the inputs. Defending usually costs clean accuracy."
            if tallies.masked[0] > clean.total.sum() / 2:
                title = f"The model’s gradients cannot show that it withstands an attack of {budget_text(budget)}"
            if tallies.masked[0]:
                detail += f" {tallies.masked[0]:,} samples count as fooled because they gave no usable gradient."
            kind = "attack" if population.ends is None else "tail_attack"
            yield Finding(kind, "attacks", title, detail, evidence, {"budget": budget_text(budget)})


def _lagging(part: Sums, rest: Sums, alpha: float) -> list[int]:
    """The strata that are clearly and materially below their rest, the largest gap first."""
    gaps = rest.mean - part.mean
    is_clear = lag_p_values(part, rest) <= alpha / max(1, part.occupied)
    return sorted(np.flatnonzero(is_clear & (gaps >= LEAST_GAP)).tolist(), key=lambda index: -gaps[index])


def _gap(evidence: Mapping[str, Estimate]) -> str:
    first, second = evidence.values()
    return points(abs(first.value - second.value))
