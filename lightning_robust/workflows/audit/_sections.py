"""From tallies to the audit's figures, as the plain values that the JSON file holds and the page shows.

A figure is ``{value, low, high, count}``. With a baseline it also has ``baseline`` and ``difference``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from lightning_robust.evaluation._extremes import disparity, disparity_difference, worst, worst_difference
from lightning_robust.evaluation._proportions import Estimate, Sums, balanced, bounds, each, overall
from lightning_robust.workflows.audit._population import Population
from lightning_robust.workflows.audit._tallies import Tallies
from lightning_robust.workflows.audit._thresholds import HEADLINES

Plain = dict[str, Any]
_MOST_CONFUSIONS = 10


def sections(tallies: Tallies, population: Population) -> Plain:
    """Each section's figures, or ``{"skipped": reason}``, and the headline figures under ``summary``."""
    builders = {
        "classes": _classes,
        "confusions": _confusions,
        "groups": _groups,
        "corruptions": _corruptions,
        "attacks": _attacks,
        "drift": _drift,
    }
    built = {
        name: {"skipped": tallies.skipped[name]} if name in tallies.skipped else build(tallies, population)
        for name, build in builders.items()
    }
    summary = {name: built[section].pop(name, asdict(Estimate())) for name, (_, section) in HEADLINES.items()}
    return {"summary": summary, **built}


def _classes(tallies: Tallies, population: Population) -> Plain:
    views, counts = [cells.pooled(0) for cells in tallies.cells()], population.class_counts
    rows = [
        {"name": name, "training_count": None if counts is None else int(counts[index]), "accuracy": accuracy}
        for index, (name, accuracy) in enumerate(zip(population.class_names, _each(views), strict=True))
    ]
    return {
        "accuracy": _paired(overall, views),
        "balanced_accuracy": _paired(balanced, views),
        "worst_class_accuracy": _extreme(worst, worst_difference, views),
        **_ends(views, population),
        "note": population.why_no_ends if population.ends is None else None,
        "rows": rows,
    }


def _confusions(tallies: Tallies, population: Population) -> Plain:
    pairs = sorted(tallies.confusions[0])
    if not pairs:
        return {"skipped": "The model made no mistake on these samples."}
    sizes = tallies.cells()[0].pooled(0).count[[label for label, _ in pairs]]
    made = [np.array([counter[pair] for pair in pairs], dtype=float) for counter in tallies.confusions]
    views = [Sums(sizes, times, times) for times in made[:2]]
    if tallies.models == 2:
        views.append(Sums(sizes, made[0] - made[1], made[0] + made[1] - 2 * made[2], -1.0))
    # By the lower limit, so that one mistake in a class of two does not top the list.
    chosen = np.argsort(-bounds(views[0])[0], kind="stable")[:_MOST_CONFUSIONS]
    names = population.class_names
    rows = [
        {
            "label": names[pairs[index][0]],
            "predicted": names[pairs[index][1]] if pairs[index][1] >= 0 else None,
            "mistakes": int(made[0][index]),
            "rate": rate,
        }
        for index, rate in zip(chosen, _each([view[chosen] for view in views]), strict=True)
    ]
    return {"rows": sorted(rows, key=lambda row: -row["rate"]["value"])}


def _groups(tallies: Tallies, population: Population) -> Plain:
    cells = tallies.cells()
    views = [view.pooled(1) for view in cells]
    groups, labels = np.nonzero(cells[0].count)
    in_cells = zip(groups.tolist(), labels.tolist(), _each([view[groups, labels] for view in cells]), strict=True)
    return {
        "worst_group_accuracy": _extreme(worst, worst_difference, views),
        "rows": [{"name": population.group_name(i), "accuracy": figure} for i, figure in enumerate(_each(views))],
        "by_attribute": [
            {"name": name, "accuracy": _paired(overall, [view[members] for view in views])}
            for name, members in population.attributes.items()
        ],
        "by_class": [
            {"group": population.group_name(group), "class": population.class_names[label], "accuracy": figure}
            for group, label, figure in in_cells
        ],
    }


def _corruptions(tallies: Tallies, population: Population) -> Plain:
    has_groups = "groups" not in tallies.skipped
    rows = {}
    for name, tally in tallies.corrupted.items():
        hits, drops = tally.views(tallies.num_groups), tallies.drops[name].views(tallies.num_groups)
        by_group = zip(_each(hits), _each(drops[:2]), strict=True) if has_groups else ()
        rows[name] = {
            "name": name or "mean",
            "accuracy": _paired(overall, hits),
            "drop": _paired(overall, drops[:2]),
            "degradation_disparity": _extreme(disparity, disparity_difference, drops),
            "groups": [
                {"name": population.group_name(index), "accuracy": accuracy, "drop": drop}
                for index, (accuracy, drop) in enumerate(by_group)
            ],
        }
    mean = rows.pop(None)
    return {
        "corrupted_accuracy": mean["accuracy"],
        "degradation_disparity": mean["degradation_disparity"],
        "mean": mean,
        "rows": list(rows.values()),
    }


def _attacks(tallies: Tallies, population: Population) -> Plain:
    rows: list[Plain] = []
    for budget, tally in sorted(tallies.attacked.items()):
        views = tally.views(tallies.num_classes)
        figures = {"all": _paired(overall, views), "balanced": _paired(balanced, views), **_ends(views, population)}
        rows.append({"budget": budget, **figures})
    return {
        "robust_accuracy": rows[-1]["all"],
        "balanced_robust_accuracy": rows[-1]["balanced"],
        "tail_robust_accuracy": rows[-1].get("tail", asdict(Estimate())),
        "masked": dict(zip(("model", "baseline"), tallies.masked, strict=False)),
        "note": population.why_no_ends if population.ends is None else None,
        "rows": rows,
    }


def _drift(tallies: Tallies, population: Population) -> Plain:
    drift = tallies.drift.estimates()
    is_undefined = any(math.isnan(estimate.value) for estimate in drift)
    return {
        "flip_rate": _paired(overall, tallies.flips.views(1)),
        "tdi": _figure(drift),
        "note": "TDI needs a last nn.Linear layer with finite, non-zero inputs." if is_undefined else None,
    }


def _ends(views: Sequence[Sums], population: Population) -> Plain:
    """The mean accuracy of the classes at each end."""
    ends = zip(("head", "tail"), population.ends or (), strict=False)
    return {name: _paired(balanced, [view[end] for view in views]) for name, end in ends}


def _each(views: Sequence[Sums]) -> list[Plain]:
    return [_figure(estimates) for estimates in zip(*map(each, views), strict=True)]


def _paired(estimate: Callable[[Sums], Estimate], views: Sequence[Sums]) -> Plain:
    return _figure([estimate(view) for view in views])


def _extreme(estimate: Callable[[Sums], Estimate], change: Callable[..., Estimate], views: Sequence[Sums]) -> Plain:
    """For a figure that is no mean over samples, such as a minimum, and so has its own rule for a `change`."""
    return _figure([*map(estimate, views[:2]), *([change(*views)] if len(views) > 1 else [])])


def _figure(estimates: Sequence[Estimate]) -> Plain:
    others = zip(("baseline", "difference"), estimates[1:], strict=False)
    return {**vars(estimates[0]), **{name: dict(vars(estimate)) for name, estimate in others}}
