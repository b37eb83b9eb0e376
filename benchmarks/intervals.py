"""How often the audit's intervals cover the truth, and how often it reports a weakness that is not there.

The outcomes of two models are simulated with known chances, and judged by the audit's own code.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import ndtr
from torch import nn

from benchmarks._task_intervals import CASES, simulate_task
from benchmarks.harness import Figure
from lightning_robust.evaluation._subsets import stratified_subset
from lightning_robust.workflows.audit import Evaluator, Measurement, judge

RUNS = 1000
_GROUPS = 4
# The baseline is right this much less often, as a share of the model's accuracy.
_BASELINE = 0.95
# The chances that a right answer survives a corruption and an attack, and that faint noise flips one.
_WITHSTANDS, _SURVIVES, _FLIPS = 0.9, 0.6, 0.04


@dataclass(frozen=True)
class Scenario:
    """No group is weaker than another. With `hard_classes`, some classes are, and the groups hold unequal shares."""

    units: int
    rows: int = 10
    #: Of the luck behind a unit's samples.
    correlation: float = 1.0
    classes: int = 2
    one_class_each: bool = False
    uneven: bool = False
    hard_classes: bool = False
    subset: int | None = None


SCENARIOS = {
    "1,000 independent samples": Scenario(1000, rows=1, classes=5),
    "100 people, 10 identical rows each": Scenario(100, one_class_each=True),
    "200 people, 10 related rows each over 20 classes": Scenario(200, correlation=0.5, classes=20),
    "150 people with very unequal numbers of rows": Scenario(150, correlation=0.7, classes=3, uneven=True),
    "30 people, 20 related rows each": Scenario(30, rows=20, correlation=0.5),
    "a stratified subset, with hard classes unequally spread": Scenario(
        2000, rows=3, correlation=0.5, classes=12, hard_classes=True, subset=1500
    ),
}


def run(device: torch.device) -> Iterator[Figure]:
    for name, scenario in SCENARIOS.items():
        alarms, coverage = simulate(scenario, RUNS)
        yield Figure(f"audits with a false finding: {name}", 100 * alarms, "%", at_most=5)
        lowest = min(coverage, key=coverage.__getitem__)
        yield Figure(f"lowest coverage, that of `{lowest}`: {name}", 100 * coverage[lowest], "%", at_least=93)
    for name, case in CASES.items():
        alarms, coverage = simulate_task(case, RUNS)
        yield Figure(f"audits with a false finding: {name}", 100 * alarms, "%", at_most=5)
        lowest = min(coverage, key=coverage.__getitem__)
        yield Figure(f"lowest coverage, that of `{lowest}`: {name}", 100 * coverage[lowest], "%", at_least=93)


def simulate(scenario: Scenario, runs: int, *, with_units: bool = True) -> tuple[float, dict[str, float]]:
    """The share of audits with a false finding, and the coverage of every headline figure and its difference."""
    generator, template = np.random.default_rng(0), _template(scenario.classes)
    rates = np.linspace(0.9, 0.5, scenario.classes) if scenario.hard_classes else np.full(scenario.classes, 0.8)
    mixes = np.ones((_GROUPS, scenario.classes))
    if scenario.hard_classes:
        mixes = np.linspace(0.6, 0.95, _GROUPS)[:, None] ** np.arange(scenario.classes)
    mixes /= mixes.sum(1, keepdims=True)
    truths, alarms, covered = _truths(rates, mixes), 0, defaultdict(int)
    for _ in range(runs):
        report = judge(_draw(template, scenario, rates, mixes, generator, with_units))
        alarms += any(own["kind"] != "class" or not scenario.hard_classes for own in report.findings)
        for metric, truth in truths.items():
            figure, change = report.summary[metric], 0.0 if metric == "flip_rate" else truth * (1 - _BASELINE)
            covered[metric] += figure["low"] <= truth <= figure["high"]
            covered[f"{metric}.difference"] += figure["difference"]["low"] <= change <= figure["difference"]["high"]
    return alarms / runs, {metric: count / runs for metric, count in covered.items()}


def _truths(rates: np.ndarray, mixes: np.ndarray) -> dict[str, float]:
    by_group = mixes @ rates
    return {
        "accuracy": by_group.mean(),
        "balanced_accuracy": rates.mean(),
        "worst_class_accuracy": rates.min(),
        "worst_tenth_accuracy": np.sort(rates)[: -(-len(rates) // 10)].mean(),
        "worst_group_accuracy": by_group.min(),
        "worst_group_class_accuracy": rates.min(),
        "corrupted_accuracy": by_group.mean() * _WITHSTANDS,
        "degradation_disparity": np.ptp(by_group) * (1 - _WITHSTANDS),
        "robust_accuracy": by_group.mean() * _SURVIVES,
        "balanced_robust_accuracy": rates.mean() * _SURVIVES,
        "flip_rate": _FLIPS,
        "tdi": 0.01,
    }


def _template(classes: int) -> Measurement:
    """A real measurement, whose per-sample outcomes each run replaces."""
    model, labels = nn.Sequential(nn.Flatten(), nn.Linear(16, classes)), torch.arange(_GROUPS)
    data = [(torch.rand(_GROUPS, 1, 4, 4), labels % classes, labels)]
    return Evaluator(model, data, baseline=model, corruptions=["fog"], attack_budgets=0.1, quick=True).measure()


def _draw(
    template: Measurement,
    scenario: Scenario,
    rates: np.ndarray,
    mixes: np.ndarray,
    generator: np.random.Generator,
    with_units: bool,
) -> Measurement:
    sizes = generator.geometric(1 / scenario.rows, scenario.units) if scenario.uneven else scenario.rows
    unit = np.repeat(np.arange(scenario.units), sizes)
    group = generator.integers(_GROUPS, size=scenario.units)[unit]

    def luck(correlation: float = scenario.correlation) -> np.ndarray:
        """Uniform for each sample, and related within a unit."""
        shared, own = generator.normal(size=scenario.units)[unit], generator.normal(size=len(unit))
        return ndtr(np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own)

    target = (luck(float(scenario.one_class_each))[:, None] > mixes.cumsum(1)[group, :-1]).sum(1)
    samples = {"position": np.arange(len(unit)), "target": target, "group": group}
    samples |= {"unit": unit} if with_units else {}
    rows = samples["position"]
    if scenario.subset:
        drawn = stratified_subset(torch.tensor(target), torch.tensor(group), scenario.subset, generator.integers(2**31))
        rows, samples["weight"] = drawn[0].numpy(), np.zeros(len(unit))
        samples["weight"][rows] = drawn[1].numpy()

    def table(*hits: np.ndarray, **columns: np.ndarray) -> dict[str, np.ndarray]:
        preds = np.stack([np.where(own, target, (target + 1) % scenario.classes) for own in hits], 1).squeeze()
        return {name: own[rows] for name, own in {**samples, **columns, "preds": preds, "is_nan": preds < 0}.items()}

    right, lengths, movements = luck() < rates[target], 0.5 + luck(), 0.02 * luck()
    results = defaultdict(list)
    for hits, share in ((right, 1.0), (right & (luck() < _BASELINE), _BASELINE)):
        robust = np.stack([hits & (luck() < _SURVIVES)] * 2, 1)
        energies = np.stack([share * lengths * movements * (0.5 + luck()), lengths], 1)[:, :, None]
        results["classes"].append(table(hits))
        results["corruptions"].append(table(hits, hits & (luck() < _WITHSTANDS)))
        results["attacks"].append(table(hits, correct=hits, robust=robust, masked=np.zeros_like(hits)))
        results["drift"].append(table(hits, hits ^ (luck() < _FLIPS), isotropic=energies))
    clean = results["classes"]
    results |= {"groups": clean, "confusions": "Not simulated."}
    return replace(template, clean=clean, results={**template.results, **results})
