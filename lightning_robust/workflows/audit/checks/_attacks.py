"""Accuracy under attack, against the attack's budget."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from lightning_robust._checks import one_of, whole_number
from lightning_robust.attacks import PGD
from lightning_robust.evaluation import AttackProbe
from lightning_robust.evaluation._comparisons import Comparison
from lightning_robust.evaluation._proportions import overall
from lightning_robust.evaluation._scores import (
    Scores,
    Table,
    as_figure,
    balanced_figure,
    mean_figure,
    paired,
)
from lightning_robust.workflows.audit._settings import Settings
from lightning_robust.workflows.audit._wording import budget_text
from lightning_robust.workflows.audit.checks._base import (
    ALPHA_SHARE,
    LEAST_GAP,
    Check,
    Finding,
    Headline,
    Skip,
    absent,
    gap_text,
)
from lightning_robust.workflows.audit.checks._classes import end_figures

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Evaluator, Measurement

_LOSS_NAMES = {"cross_entropy": "cross-entropy", "margin": "the margin"}


def attack_bounds(evaluator: "Evaluator") -> tuple[float, float] | None:
    """The range that attacked inputs keep to. Skips the check if they cannot be attacked."""
    settings, are_pixels = evaluator.settings, evaluator.inputs.are_pixels
    if reason := evaluator.inputs.why_not_continuous if settings.budgets else "No attack budgets were asked for.":
        raise Skip(reason)
    if not are_pixels and not settings.has_own_budgets:
        raise Skip("The default budgets are for images in [0, 1]. Give `attack_budgets` in the units of these inputs.")
    return (0.0, 1.0) if are_pixels else None


class Attacks(Check):
    """ℓ∞ PGD at each of the audit's budgets. What a smaller budget has fooled, a larger one can.

    Args:
        losses: What PGD ascends, each in turn. Cross-entropy pulls towards all rival classes at once, and so misses
            samples that the nearest one alone would win. `AttackEvaluation` uses it alone.
        steps: Of each attack. By default 20, or 10 in a quick audit.
    """

    name = "attacks"
    headlines: ClassVar = {
        "robust_accuracy": Headline("Under attack"),
        "balanced_robust_accuracy": Headline("Balanced, under attack"),
        "tail_robust_accuracy": Headline("Rare classes under attack"),
    }
    template = '{% include "sections/attacks.html" %}'

    def __init__(
        self,
        *,
        losses: Sequence[Literal["cross_entropy", "margin"]] = ("cross_entropy", "margin"),
        steps: int | None = None,
    ) -> None:
        self.losses: list[Any] = [losses] if isinstance(losses, str) else list(losses)
        for loss in self.losses or [""]:
            one_of("losses", loss, _LOSS_NAMES)
        self.steps = None if steps is None else whole_number("steps", steps)

    def describe(self, settings: Settings) -> dict[str, Any]:
        losses = " and as many on ".join(_LOSS_NAMES[loss] for loss in self.losses)
        return {"attack": f"ℓ∞ PGD, {self.steps or settings.attack_steps} steps on {losses}"}

    def measure(self, evaluator: "Evaluator") -> list[Table]:
        settings, limits = evaluator.settings, attack_bounds(evaluator)
        steps = self.steps or settings.attack_steps
        attacks = [PGD(eps, steps=steps, bounds=limits, loss=loss) for eps in settings.budgets for loss in self.losses]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The network's input gradient")
            return evaluator.run(
                "Attacks", AttackProbe(attacks, settings.seed, clamps=limits is not None), settings.attack_limit
            )

    def section(self, measurement: "Measurement", results: list[Table]) -> dict[str, Any]:
        population, target = measurement.population, results[0]["target"]
        rows: list[dict[str, Any]] = [
            {
                "budget": budget,
                "all": mean_figure(views),
                "balanced": balanced_figure(views, target, len(population.class_names)),
                **end_figures(views, target, population),
            }
            for budget, views in self._by_budget(measurement, results).items()
        ]
        return {
            "robust_accuracy": rows[-1]["all"],
            "balanced_robust_accuracy": rows[-1]["balanced"],
            "tail_robust_accuracy": rows[-1].get("tail", as_figure()),
            "masked": {who: int(own["masked"].sum()) for who, own in zip(("model", "baseline"), results, strict=False)},
            "note": population.why_no_ends,
            "rows": rows,
        }

    def findings(self, measurement: "Measurement", results: list[Table]) -> Iterator[Finding]:
        return islice(self._weaknesses(measurement, results[0]), 1)

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        inputs = measurement.inputs
        if left_out := len(np.setdiff1d(measurement.clean[0]["target"], results[0]["target"])):
            yield f"The attack had no room for {left_out:,} classes, which its figures leave out. Raise `max_samples`."
        if not inputs.are_pixels and len(inputs.shape) == 3:
            yield (
                f"These images run from {inputs.low:.3g} to {inputs.high:.3g}, and attack budgets are in those units: "
                "the figures cannot be compared with those for pixels in [0, 1]. Give `mean` and `std` for that."
            )

    def unmeasured(self, measurement: "Measurement", results: list[Table]) -> dict[str, str | None]:
        names, ends, target = measurement.population.class_names, measurement.population.ends, results[0]["target"]
        return {
            "balanced_robust_accuracy": absent("classes", names, target),
            "tail_robust_accuracy": None if ends is None else absent("classes", names, target, ends[1]),
        }

    def _by_budget(self, measurement: "Measurement", tables: list[Table]) -> dict[float, list[Scores]]:
        def surviving(attacks: int) -> list[Scores]:
            return paired(tables, lambda table: table["robust"][:, attacks - 1] if attacks else table["correct"])

        budgets = enumerate((0.0, *measurement.settings.budgets))
        return {budget: surviving(index * len(self.losses)) for index, budget in budgets}

    def _weaknesses(self, measurement: "Measurement", table: Table) -> Iterator[Finding]:
        by_budget = {budget: own for budget, (own,) in self._by_budget(measurement, [table]).items()}
        clean, ends, level = by_budget.pop(0.0), measurement.population.ends, ALPHA_SHARE / 2 / len(by_budget)
        # Among the samples that were right to begin with, so that a weak class is not reported again here.
        correct, masked = table["correct"], int(table["masked"].sum())
        for budget, scores in reversed(by_budget.items()) if ends is not None else ():
            head, tail = (correct & end[table["target"]] for end in ends or ())
            if (found := Comparison(scores, tail, head)).gap >= LEAST_GAP and found.lags(level):
                evidence = {"Tail answers that survive": found.part, "Head answers that survive": found.rest}
                title = f"An attack of {budget_text(budget)} hurts the rarest classes most"
                detail = f"Of the answers that were right, the share that survives is {gap_text(evidence)} lower there."
                yield Finding("tail_attack", self.name, title, detail, evidence, {"budget": budget_text(budget)})
        for budget, scores in by_budget.items():
            if overall(scores[correct].pooled(), level).high < 0.5:
                evidence = {"Under attack": overall(scores.pooled()), "Without": overall(clean.pooled())}
                title = f"An attack of {budget_text(budget)} overturns most right answers"
                detail = "This matters where somebody can choose the inputs. Defending usually costs clean accuracy."
                if masked > correct.sum() / 2:
                    title = f"The model’s gradients cannot show that it withstands an attack of {budget_text(budget)}"
                if masked:
                    detail += f" {masked:,} samples count as fooled because they gave no usable gradient."
                kind = "attack" if ends is None else "tail_attack"
                yield Finding(kind, self.name, title, detail, evidence, {"budget": budget_text(budget)})
