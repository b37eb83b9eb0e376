"""Scoring candidates on validation data, and choosing one. Nothing here can see the test data."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.progress import Progress
from torch import Tensor, nn

from lightning_robust.workflows.audit._thresholds import Threshold
from lightning_robust.workflows.repair._candidates import Candidate
from lightning_robust.workflows.repair._head_fixes import NO_CHANGE, Problem, partway
from lightning_robust.workflows.repair._last_layer import LastLayer
from lightning_robust.workflows.repair._scoring import FIGURES, Outcome
from lightning_robust.workflows.repair._strategy import Strategy

# A smaller change wins if it is within half a standard error of the best, and within this much.
_TIE = 0.005
_LEAST_GAIN = 0.005
# Slices are drawn around mistakes, so almost any other model does a little better on them.
_LEAST_SLICE_GAIN = 0.1
_INTERVAL = 1.96


@dataclass(frozen=True)
class Attempt:
    """A candidate on a network, and how it did on validation data.

    Attributes:
        merit: What it is ranked by, on each bootstrap draw.
        figures: The objective, and what it may have cost.
        broken: The constraints that it is not expected to meet.
    """

    fix: str
    settings: dict[str, Any]
    reads: frozenset[str]
    layer: LastLayer
    candidate: Candidate
    merit: Tensor
    figures: dict[str, float]
    broken: list[Threshold]

    def build(self) -> nn.Module:
        return self.layer.with_head(self.candidate.head())


@dataclass(frozen=True)
class Network:
    """A network whose head is to be searched, and the fix that made it, if it is not the original."""

    layer: LastLayer
    problem: Problem
    made_by: Candidate


class Search:
    """Collects attempts, the first of which is no change."""

    def __init__(
        self, original: Network, objective: str, constraints: Sequence[Threshold], strategy: Strategy, bars: Progress
    ) -> None:
        self.objective, self._strategy, self._bars = objective, strategy, bars
        self.scorer = strategy.scorer(original.problem.val, original.problem.seed)
        self.constraints = [own for own in constraints if self.scorer.can_score(own.metric)]
        self.attempts: list[Attempt] = []
        self._baseline = self._outcome(original, original.made_by)
        self.add(original, original.made_by)

    def add(self, network: Network, candidate: Candidate, outcome: Outcome | None = None) -> Attempt:
        """Score `candidate`, unless its `outcome` is known."""
        outcome, scorer, base = outcome or self._outcome(network, candidate), self.scorer, network.made_by
        shown = dict.fromkeys((self.objective, *scorer.costs, *(c.metric for c in self.constraints)))
        figures = {name: scorer.figure(name, outcome) for name in shown}
        is_on_top = base.fix != NO_CHANGE and not candidate.fix.startswith(base.fix)
        attempt = Attempt(
            f"{base.fix} + {candidate.fix}" if is_on_top else candidate.fix,
            {**base.settings, **candidate.settings},
            base.reads | candidate.reads,
            network.layer,
            candidate,
            scorer.merit(self.objective, outcome) / scorer.unit(self._baseline),
            {name: float(values[0]) for name, values in figures.items()},
            [own for own in self.constraints if not self._is_safe(own, figures[own.metric])],
        )
        self.attempts.append(attempt)
        return attempt

    def add_head_fixes(self, network: Network, names: Collection[str]) -> None:
        """Try the named fixes, then offsets on top of the best of them, then any half-way points that are needed."""
        problem, start, offsets = network.problem, len(self.attempts), self._strategy.offsets
        self._add_all(network, (own for fix in self._strategy.fixes if fix.__name__ in names for own in fix(problem)))
        if offsets.__name__ in names:
            refits = [own for own in self.attempts[start:] if own.candidate.fix != "prior_offsets"]
            kinds = [
                [own for own in refits if ("val" in own.candidate.reads) is held_out] for held_out in (False, True)
            ]
            bases = [network.made_by, *(_best(kind).candidate for kind in kinds if kind)]
            self._add_all(network, (own for base in bases for own in offsets(problem, base)))
        if (attempts := self.attempts[start:]) and network.made_by.fix == NO_CHANGE:
            # The fix that goes furthest need not be the one that gets part of the way at least cost.
            families = dict.fromkeys(own.fix for own in attempts)
            leaders = [_best([own for own in attempts if own.fix == fix]) for fix in families]
            leaders.sort(key=lambda own: -float(own.merit.mean()))
            if leaders[0].broken:
                self._add_all(network, (own for goal in leaders[:3] for own in partway(problem, goal.candidate)))

    def chosen(self) -> Attempt:
        """The smallest change that is about as good as the best, or none unless one is a standard error better."""
        unchanged, *others = self.attempts
        least = _LEAST_SLICE_GAIN if FIGURES[self.objective].strata == "slice" else _LEAST_GAIN
        allowed = [own for own in others if not own.broken and _leads(own, unchanged, 1.0, at_least=least)]
        sign, before = FIGURES[self.objective].sign, unchanged.figures[self.objective]
        allowed = [own for own in allowed if sign * (own.figures[self.objective] - before) > 0]
        if not allowed:
            return unchanged
        best = _best(allowed)
        return next(own for own in allowed if not _leads(best, own, 0.5, at_most=_TIE))

    def gain(self) -> float:
        """Of the chosen attempt over no change."""
        return float((self.chosen().merit - self.attempts[0].merit).mean())

    def _add_all(self, network: Network, candidates: Iterable[Candidate]) -> None:
        listed = list(candidates)
        bar = self._bars.add_task("Trying fixes", total=len(listed))
        for candidate in listed:
            self.add(network, candidate)
            self._bars.advance(bar)
        self._bars.remove_task(bar)

    def _outcome(self, network: Network, candidate: Candidate) -> Outcome:
        folds = network.problem.folds
        return self.scorer.outcome(
            network.problem.val, lambda features, rows: candidate.out_of_fold(features, folds[rows])
        )

    def _is_safe(self, constraint: Threshold, values: Tensor) -> bool:
        """Whether it holds with a standard error to spare, since the test data will differ by about that much."""
        if "difference" in constraint.parts:
            values = values - self.scorer.figure(constraint.metric, self._baseline)
        value, error = float(values[0]), float(values[1:].std())
        value += _INTERVAL * error * (("high" in constraint.parts) - ("low" in constraint.parts))
        return constraint.holds(value - error) and constraint.holds(value + error)


def suitable_fixes(
    objective: str, problem: Problem, has_groups: bool, can_cross_fit: bool
) -> tuple[list[str], set[str]]:
    """The head fixes that the data allows, and those that are worth trying for `objective`."""
    figure, on_train = FIGURES[objective], problem.train is not None
    if figure.condition == "attacked":
        # A head that is fitted against an attack on the old head would only look robust.
        return [], set()
    is_clean, has_cells = figure.condition == "clean", figure.strata != "all"
    allowed_and_suited = {
        "prior_offsets": (problem.class_counts is not None, is_clean),
        "balanced_head": (on_train, True),
        "worst_case_head": (on_train, has_cells),
        "car_head": (on_train, is_clean and has_cells),
        "held_out_head": (can_cross_fit, True),
        "error_weighted_head": (can_cross_fit, is_clean and not has_groups),
        "matched_head": (not is_clean and (on_train or can_cross_fit), True),
        "equalising_offsets": (can_cross_fit, is_clean),
        "label_thresholds": (can_cross_fit, True),
    }
    allowed = [name for name, (is_allowed, _) in allowed_and_suited.items() if is_allowed]
    return allowed, {name for name, (_, is_suited) in allowed_and_suited.items() if is_suited}


def _best(attempts: Sequence[Attempt]) -> Attempt:
    return max(attempts, key=lambda own: float(own.merit.mean()))


def _leads(first: Attempt, second: Attempt, errors: float, *, at_least: float = 0.0, at_most: float = 1.0) -> bool:
    lead = first.merit - second.merit
    return float(lead.mean()) > min(max(errors * float(lead.std()), at_least), at_most)
