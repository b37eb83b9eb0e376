"""The scores of methods over seeds, and their statistics."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 1
_LOWER_IS_BETTER = (
    *("loss", "disparity", "parity", "odds", "error", "gap", "drift", "tdi", "norm", "epsilon", "seconds"),
    *("mae", "rmse", "perplexity"),
)
_HIGHER_IS_BETTER = ("accuracy", "f1", "precision", "recall", "iou", "auroc", "auc")


class Estimate(NamedTuple):
    """A mean over seeds and its 95% Student-t interval, which is NaN for fewer than two seeds."""

    mean: float
    low: float
    high: float
    seeds: int


def estimate(values: Sequence[float]) -> Estimate:
    """Undefined values are skipped."""
    from scipy.stats import t

    defined = [value for value in values if math.isfinite(value)]
    count = len(defined)
    mean = statistics.fmean(defined) if defined else math.nan
    half = float(t.ppf(0.975, count - 1)) * statistics.stdev(defined) / math.sqrt(count) if count > 1 else math.nan
    return Estimate(mean, mean - half, mean + half, count)


def direction(metric: str) -> int:
    """1 if more of `metric` is better, -1 if less is."""
    return -1 if _words(metric) & set(_LOWER_IS_BETTER) else 1


def has_direction(metric: str) -> bool:
    """Whether the name tells which way is better, as that of a user's own figure may not."""
    return bool(_words(metric) & {*_LOWER_IS_BETTER, *_HIGHER_IS_BETTER})


def _words(metric: str) -> set[str]:
    return set(metric.replace("/", "_").split("_"))


@dataclass(kw_only=True)
class Comparison:
    """What `compare` found.

    Attributes:
        methods: The labels, in order.
        baseline: The label that differences are taken from.
        stage: ``test`` or ``val``.
        runs: One dict per finished run: ``method``, ``seed``, ``folder`` and ``scores``.
        failures: One dict per failed run: ``method``, ``seed`` and ``error``.
        tuning: By label, each candidate's ``arguments`` and validation ``score``, and whether it was ``chosen``.
        shown: The metrics in tables and plots. By default all that are defined, except loss and time.
    """

    methods: list[str]
    baseline: str
    stage: str
    runs: list[dict[str, Any]] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)
    tuning: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    shown: list[str] | None = None

    @property
    def metrics(self) -> list[str]:
        """Every metric that some run defines."""
        defined = (name for run in self.runs for name, value in run["scores"].items() if math.isfinite(value))
        return list(dict.fromkeys(defined))

    def values(self, method: str, metric: str) -> dict[int, float]:
        """The score of each finished seed."""
        if method not in self.methods:
            raise ValueError(f"No method is labelled {method!r}. The labels are: {', '.join(self.methods)}.")
        return {run["seed"]: run["scores"].get(metric, math.nan) for run in self.runs if run["method"] == method}

    def estimate(self, method: str, metric: str) -> Estimate:
        """The mean over seeds."""
        return estimate(list(self.values(method, metric).values()))

    def difference(self, method: str, metric: str, baseline: str | None = None) -> Estimate:
        """The mean of `method` minus the baseline, paired over the seeds that both finished."""
        ours, theirs = self.values(method, metric), self.values(baseline or self.baseline, metric)
        return estimate([value - theirs[seed] for seed, value in ours.items() if seed in theirs])

    def to_dict(self) -> dict[str, Any]:
        """The content of ``results.json``."""
        summary = {
            method: {
                metric: {
                    **self.estimate(method, metric)._asdict(),
                    "difference": None if method == self.baseline else self.difference(method, metric)._asdict(),
                }
                for metric in self.metrics
            }
            for method in self.methods
        }
        return {"format_version": FORMAT_VERSION, "summary": summary, **asdict(self)}

    @classmethod
    def load(cls, path: str | Path) -> "Comparison":
        """Read a ``results.json``."""
        stored = json.loads(Path(path).read_bytes())
        if not isinstance(stored, dict) or not {"format_version", "summary", "runs"} <= set(stored):
            raise ValueError(f"{path} is not a comparison. Pass the results.json that `compare` wrote.")
        if stored.pop("format_version") > FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer lightning_robust. Upgrade to read it.")
        del stored["summary"]
        for run in stored["runs"]:
            run["scores"] = {key: math.nan if value is None else value for key, value in run["scores"].items()}
        return cls(**stored)


def shown_metrics(comparison: Comparison) -> list[str]:
    if comparison.shown is not None:
        return [metric for metric in comparison.shown if metric in comparison.metrics]
    return [metric for metric in comparison.metrics if not metric.endswith(("loss", "seconds"))]
