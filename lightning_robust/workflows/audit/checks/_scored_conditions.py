"""A task's first figure under each corruption and each attack."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lightning_robust.attacks import PGD
from lightning_robust.batch import Batch
from lightning_robust.evaluation import CleanProbe, CorruptionProbe, Predictor, Probe, WorstCaseProbe
from lightning_robust.evaluation._jackknife import Blocks, Replicates
from lightning_robust.evaluation._scores import Table
from lightning_robust.tasks import CausalLM, Preference
from lightning_robust.tasks._base import Columns
from lightning_robust.workflows.audit._scorecards import Measure, Scorecard, score_samples
from lightning_robust.workflows.audit._settings import Settings
from lightning_robust.workflows.audit._wording import budget_text, corruption_text
from lightning_robust.workflows.audit.checks._attacks import attack_bounds
from lightning_robust.workflows.audit.checks._base import ALPHA_SHARE, Finding, Headline, Skip, nan_outputs
from lightning_robust.workflows.audit.checks._corruptions import Corruptions, corruption_suite
from lightning_robust.workflows.audit.checks._scored import Gap, Scored, widest_gap

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Evaluator, Measurement

_BLIND = "The network's input gradient"
_ABOUT_SAMPLES = ("position", "group", "weight", "unit")


class _Conditions(Scored):
    """Its tables hold the clean scores and then those under each condition, along their second axis."""

    prefix: ClassVar[str]
    condition: ClassVar[str]

    def __init__(self, card: Scorecard) -> None:
        super().__init__(card)
        self.lead, self.key = card.overall[0], f"{self.prefix}_{card.overall[0].key}"
        self.headlines = {self.key: Headline(f"Under {self.condition}", self.lead.is_fraction)}  # type: ignore[misc]

    def tables(self, content: dict[str, Any]) -> list[tuple[str, list[dict[str, Any]], Sequence[Measure]]]:
        return [(self.condition.capitalize(), content["rows"], [self.lead])]

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        if nans := nan_outputs(results[0]):
            yield f"Under {self.condition} the model’s {nans}."

    def _by_condition(self, table: Table) -> Replicates:
        blocks, parts = Blocks(table), []
        for index in range(table["is_nan"].shape[1]):
            own = {name: values if name in _ABOUT_SAMPLES else values[:, index] for name, values in table.items()}
            parts.append(self.lead.compute(own, blocks))
        joined = (np.concatenate([getattr(part, name) for part in parts], -1) for name in ("values", "units", "count"))
        return Replicates(*joined, parts[0].scale)  # type: ignore[call-arg, arg-type]

    def _worst(self, table: Table, times: float) -> Gap | None:
        figures = self._by_condition(table)
        clean = figures[np.zeros(len(figures.value) - 1, dtype=int)]
        return widest_gap(self.lead, figures[1:], clean, ALPHA_SHARE, times) if self.lead.better else None


class ScoredCorruptions(_Conditions):
    name, prefix, condition = "corruptions", "corrupted", "corruption"

    def describe(self, settings: Settings) -> dict[str, Any]:
        return Corruptions().describe(settings)

    def measure(self, evaluator: "Evaluator") -> list[Table]:
        if isinstance(evaluator.task, CausalLM | Preference):
            raise Skip("Under this task the inputs are also the answers, which a corruption would change.")
        probe = CorruptionProbe(corruption_suite(evaluator), score_samples)
        return evaluator.run("Corruptions", probe, evaluator.settings.corruption_limit)

    def section(self, measurement: "Measurement", results: list[Table]) -> dict[str, Any]:
        models = [self._by_condition(table) for table in results]
        means = [Replicates(own.values[:, 1:].mean(1), own.units[1:].min(), own.count[0], own.scale) for own in models]
        rows = zip(("none", *measurement.settings.corruptions), self.lead.figures(models), strict=True)
        return {
            self.key: self.lead.figures(means)[0],
            "rows": [{"name": name, self.lead.key: figure} for name, figure in rows],
        }

    def findings(self, measurement: "Measurement", results: list[Table]) -> Iterator[Finding]:
        if gap := self._worst(results[0], 2):
            name = measurement.settings.corruptions[gap.place]
            title = f"{self.lead.title} is {gap.text} under {corruption_text(name).lower()}"
            detail = f"{gap.clear} of the {gap.among} corruptions tried clearly do harm."
            evidence = {"Corrupted": gap.own, "Clean": gap.other}
            yield Finding("degradation", self.name, title, detail, evidence, gap.values(1 / 2, corruption=name))


class ScoredAttacks(_Conditions):
    name, prefix, condition = "attacks", "robust", "attack"

    def describe(self, settings: Settings) -> dict[str, Any]:
        return {"attack": f"ℓ∞ PGD, {settings.attack_steps} steps on the task’s own objective"}

    def measure(self, evaluator: "Evaluator") -> list[Table]:
        settings, limits = evaluator.settings, attack_bounds(evaluator)
        attacks = [PGD(eps, steps=settings.attack_steps, bounds=limits) for eps in settings.budgets]
        probes = [WorstCaseProbe(attack, settings.seed, limits is not None, score_samples) for attack in attacks]
        return evaluator.run("Attacks", _InTurn([CleanProbe(score_samples), *probes]), settings.attack_limit)

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        yield from super().notes(measurement, results)
        if reason := self.unmeasured(measurement, results)[self.key]:
            yield f"The figures under attack may be far too good: {reason}."

    def unmeasured(self, measurement: "Measurement", results: list[Table]) -> dict[str, str | None]:
        is_blind = any(table["is_blind"].any() for table in results)
        return {self.key: "the attack found no usable gradient on some samples" if is_blind else None}

    def section(self, measurement: "Measurement", results: list[Table]) -> dict[str, Any]:
        figures = self.lead.figures([self._by_condition(table) for table in results])
        rows = zip((0.0, *measurement.settings.budgets), figures, strict=True)
        return {self.key: figures[-1], "rows": [{"budget": budget, self.lead.key: figure} for budget, figure in rows]}

    def findings(self, measurement: "Measurement", results: list[Table]) -> Iterator[Finding]:
        if gap := self._worst(results[0], 5):
            budget = budget_text(measurement.settings.budgets[gap.place])
            title = f"{self.lead.title} is {gap.text} under an attack of {budget}"
            detail = "This matters where somebody can choose the inputs. Defending usually costs on clean data."
            evidence = {"Under attack": gap.own, "Without": gap.other}
            yield Finding("attack", self.name, title, detail, evidence, gap.values(1 / 4, budget=budget))


@dataclass
class _InTurn(Probe):
    """Each probe's columns along a second axis, and ``is_blind`` for a batch whose gradients guided no attack."""

    probes: Sequence[Probe]

    def measure(self, predictor: Predictor, batch: Batch, positions: Tensor) -> Columns:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", _BLIND)
            parts = [probe.measure(predictor, batch, positions) for probe in self.probes]
        columns = {name: torch.stack([part[name] for part in parts], 1) for name in parts[0]}
        is_blind = any(str(own.message).startswith(_BLIND) for own in caught)
        return {**columns, "is_blind": torch.full_like(columns["is_nan"], is_blind)}
