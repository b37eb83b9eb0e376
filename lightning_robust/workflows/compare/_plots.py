"""A comparison as pictures: intervals per metric, and trade-offs with their Pareto front."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_robust._files import replacing
from lightning_robust.workflows._plot_text import drawable
from lightning_robust.workflows.compare._comparison import Comparison, Estimate, direction, shown_metrics
from lightning_robust.workflows.compare._tables import heading, is_share

_TRADE_OFFS = (
    ("balanced_accuracy", "worst_class_accuracy"),
    ("accuracy", "demographic_parity"),
    ("mae", "worst_group_mae"),
    ("mean_iou", "worst_class_iou"),
    ("perplexity", "worst_group_perplexity"),
)
_BLUE, _GREY = "#1f5fa8", "#777777"


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The indices, from left to right, of the points that no other beats when more is better on both axes.

    >>> pareto_front([(1, 3), (2, 2), (1, 1), (3, 0)])
    [0, 1, 3]
    """
    unbeaten = [
        index
        for index, (x, y) in enumerate(points)
        if not any(u >= x and v >= y and (u, v) != (x, y) for u, v in points)
    ]
    return sorted(unbeaten, key=lambda index: points[index])


def write_plots(comparison: Comparison, folder: Path) -> None:
    from matplotlib.figure import Figure

    # Left by an earlier study with other metrics, either would pass for this one's.
    for name in ("results.png", "tradeoff.png"):
        (folder / name).unlink(missing_ok=True)
    if metrics := shown_metrics(comparison):
        columns = min(3, len(metrics))
        rows = math.ceil(len(metrics) / columns)
        size = (2 + 3.2 * columns, rows * (1.1 + 0.32 * len(comparison.methods)))
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(rows, columns, squeeze=False, sharey=True).flatten()
        for axes, metric in zip(panels, metrics, strict=False):
            _draw_intervals(axes, comparison, metric)
        for axes in panels[len(metrics) :]:
            axes.set_visible(False)
        _save(figure, folder / "results.png")
    if pairs := [pair for pair in _TRADE_OFFS if set(pair) <= set(comparison.metrics)]:
        figure = Figure(figsize=(6 * len(pairs), 4.5), layout="constrained")
        for axes, pair in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
            _draw_trade_off(axes, comparison, *pair)
        _save(figure, folder / "tradeoff.png")


def _draw_intervals(axes: Any, comparison: Comparison, metric: str) -> None:
    scale = 100 if is_share(metric) else 1
    for row, method in enumerate(comparison.methods):
        colour = _GREY if method == comparison.baseline else _BLUE
        value, seeds = comparison.estimate(method, metric), comparison.values(method, metric).values()
        axes.plot([scale * seed for seed in seeds], [row] * len(seeds), "|", color=colour, alpha=0.5)
        axes.errorbar(scale * value.mean, row, xerr=scale * _half_width(value), fmt="o", color=colour)
    labels, font = drawable(*comparison.methods)
    axes.set_yticks(range(len(labels)), labels, **font)
    axes.set_ylim(len(comparison.methods) - 0.5, -0.5)
    (label,), font = drawable(heading(metric))
    axes.set_xlabel(label, **font)
    axes.grid(axis="x", alpha=0.3)


def _draw_trade_off(axes: Any, comparison: Comparison, across: str, up: str) -> None:
    points = {name: (comparison.estimate(name, across), comparison.estimate(name, up)) for name in comparison.methods}
    points = {name: (x, y) for name, (x, y) in points.items() if x.seeds and y.seeds}
    means = [(100 * x.mean, 100 * y.mean) for x, y in points.values()]
    front = pareto_front([(direction(across) * x, direction(up) * y) for x, y in means])
    axes.plot([means[i][0] for i in front], [means[i][1] for i in front], "--", color=_BLUE, label="Pareto front")
    for index, (name, (x, y)) in enumerate(points.items()):
        colour = _BLUE if index in front else _GREY
        errors = {"xerr": 100 * _half_width(x), "yerr": 100 * _half_width(y)}
        axes.errorbar(*means[index], **errors, fmt="o", color=colour, elinewidth=0.6)
        (label,), font = drawable(name)
        axes.annotate(label, means[index], (5, 5), textcoords="offset points", size=9, **font)
    axes.set(xlabel=heading(across), ylabel=heading(up) + (", lower is better" if direction(up) < 0 else ""))
    axes.margins(0.15)
    axes.grid(alpha=0.3)
    axes.legend()


def _half_width(value: Estimate) -> float:
    return 0.0 if math.isnan(value.high) else value.high - value.mean


def _save(figure: Any, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, dpi=130)
