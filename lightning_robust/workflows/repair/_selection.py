"""Everything that a repair does before it looks at the test data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from rich.progress import Progress
from torch import nn

from lightning_robust.attacks import PGD
from lightning_robust.batch import Batch
from lightning_robust.protocols import is_private
from lightning_robust.tasks import Multilabel
from lightning_robust.workflows.audit import Evaluator, judge
from lightning_robust.workflows.audit._thresholds import Threshold
from lightning_robust.workflows.repair._candidates import Candidate
from lightning_robust.workflows.repair._diagnosis import CHECK_OF, CLEAN_CHECKS, Diagnosis, diagnose
from lightning_robust.workflows.repair._fine_tune import FineTuning
from lightning_robust.workflows.repair._head_fixes import NO_CHANGE, Problem
from lightning_robust.workflows.repair._last_layer import LastLayer
from lightning_robust.workflows.repair._own_fixes import Fix, apply_fix
from lightning_robust.workflows.repair._reading import Reader, require_same_order
from lightning_robust.workflows.repair._samples import FOLDS, Samples, assign_folds
from lightning_robust.workflows.repair._scoring import FIGURES
from lightning_robust.workflows.repair._search import Network, Search, suitable_fixes
from lightning_robust.workflows.repair._splits import Splits
from lightning_robust.workflows.repair._strategy import Strategy

FINE_TUNE = "fine_tune"
_FEW_SAMPLES = 30
_TRAINING_ATTACK_STEPS = 5
_KIND_OF = {"class": "class", "group": "group", "cell": "intersection", "slice": "slice"}


@dataclass(kw_only=True)
class Selection:
    """Diagnoses `model` on validation data, and tries fixes there. The arguments are those of `repair`.

    Attributes:
        constraints: None stands for the task's default.
        fixes: Names and objects. ``auto`` stands for the head fixes that suit the objective.
        asked: The conditions that the user gave settings for.
        folder: For features and checkpoints that a resumed run can use.
        notes: What could not be done, and why.
    """

    model: nn.Module
    splits: Splits
    strategy: Strategy
    objective: str
    constraints: Sequence[Threshold] | None
    fixes: Sequence[str | Fix]
    asked: Sequence[str]
    head: str | None
    steps: int | None
    folder: Path
    bars: Progress
    notes: list[str] = field(default_factory=list)

    @cached_property
    def validation(self) -> Evaluator:
        return self.splits.evaluator(self.model, "val")

    @cached_property
    def layer(self) -> LastLayer:
        return self._last_layer(self.model)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        val, layer = self._clean_validation, self.layer
        logits = layer.original(val.features)
        are_logits = layer.subject.has_one_output or isinstance(layer.subject.task, Multilabel)
        if are_logits and ((logits >= 0) & (logits <= 1)).all():
            # It looks like a probability, which the audit's own pass refuses.
            self.validation.measure([])
        outputs = Batch(logits, val.target, self.validation.data.labels[1])
        if (choose := self.strategy.choose_objective) is not None:
            report = judge(self.validation.measure(CLEAN_CHECKS, outputs=[outputs]))
            return Diagnosis(choose(report) if self.objective == "auto" else self.objective, report)
        can_train = FINE_TUNE in self.fixes and self._may_read_training
        also = self._constrained_conditions
        return diagnose(self.validation, outputs, self.objective, asked=self.asked, also=also, can_train=can_train)

    @cached_property
    def gates(self) -> Sequence[Threshold]:
        """The constraints that apply."""
        if self.constraints is not None:
            return self.constraints
        if self._condition == "attacked" and ("attacked" in self.asked or self.objective != "auto"):
            # Withstanding an attack always costs clean accuracy, and the user has asked for it.
            return []
        return [self.strategy.default_constraint(self.diagnosis.objective, self.diagnosis.report)]

    def best(self) -> "Selection":
        """This selection, or that for a rival objective if it gains as much."""
        if self.search is None or self.diagnosis.rival is None:
            return self
        rival = replace(self, objective=self.diagnosis.rival, notes=[])
        return rival if rival.search is not None and rival.search.gain() >= self.search.gain() else self

    @cached_property
    def search(self) -> Search | None:
        """Every attempt, or None if there is nothing to fix."""
        objective = self.diagnosis.objective
        for condition in self.asked:
            if not self.diagnosis.has_measured(condition):
                section = CHECK_OF[condition]
                reason = self.diagnosis.report.figures[section]["skipped"]
                raise ValueError(f"The {section} that were asked for cannot be measured on this data. {reason}")
        self._note_limits(objective)
        if objective is None:
            return None
        self._require_measurable(objective)
        original = self._network(self.layer, "original")
        search = Search(original, objective, self.gates, self.strategy, self.bars)
        search.add_head_fixes(original, self._head_fixes(original.problem))
        if FINE_TUNE in self.fixes and self._may_read_training:
            self._fine_tune(search)
        for index, fix in enumerate(own for own in self.fixes if not isinstance(own, str)):
            self._try_own(search, fix, f"own-{index}")
        if unchecked := sorted({own.metric for own in self.gates if own not in search.constraints} - {"epsilon"}):
            self.notes.append(f"{', '.join(unchecked)} played no part in the choice, and is checked on test data.")
        return search

    @property
    def _constrained_conditions(self) -> set[str]:
        scored = self.strategy.scorer.objectives
        return {FIGURES[own.metric].condition for own in self.constraints or () if own.metric in scored}

    @property
    def _may_read_training(self) -> bool:
        return self.splits.has_train and not is_private(self.model)

    @cached_property
    def _training(self) -> Evaluator:
        return self.splits.evaluator(self.model, "train")

    @cached_property
    def _clean_validation(self) -> Samples:
        return self._reader(self.validation, self.layer, "original-val").clean()

    @cached_property
    def _training_samples(self) -> Samples:
        reader = self._reader(self._training, self.layer, "original-train")
        samples = reader.clean()
        if self.diagnosis.slices:
            samples = reader.with_slices(samples, self.diagnosis.slices)
        return reader.with_corrupted(samples) if self._condition == "corrupted" else samples

    @cached_property
    def _sliced_validation(self) -> Samples:
        reader, samples = self._reader(self.validation, self.layer, "original-val"), self._clean_validation
        return reader.with_slices(samples, self.diagnosis.slices) if self.diagnosis.slices else samples

    @cached_property
    def _folds(self) -> torch.Tensor:
        val = self._sliced_validation
        return assign_folds(val.cells, val.units, FOLDS, self.validation.settings.seed)

    @cached_property
    def _can_cross_fit(self) -> bool:
        """Whether every class is in at least three folds, so that a fit without any two of them still sees it."""
        val = self._clean_validation
        if not val.has_classes:
            return len(self._folds.unique()) >= 3
        occupied = torch.zeros(val.num_classes, FOLDS).index_put_((val.target, self._folds), torch.ones(()))
        return bool(occupied.sum(1).min() >= 3)

    @property
    def _condition(self) -> str:
        return FIGURES[self.diagnosis.objective or "accuracy"].condition

    def _attack(self, steps: int) -> PGD:
        bounds = (0.0, 1.0) if self.validation.inputs.are_pixels else None
        return PGD(self.validation.settings.budgets[-1], steps=steps, bounds=bounds)

    def _last_layer(self, model: nn.Module) -> LastLayer:
        with self.validation.leaving_no_trace():
            inputs = next(self.validation.data.batches())[0].select(slice(8)).inputs
        return LastLayer(self.validation.subjects[0].like(model), inputs, self.head)

    def _reader(self, evaluator: Evaluator, layer: LastLayer, name: str) -> Reader:
        return Reader(evaluator, layer, self.folder / name, self.bars)

    def _network(self, layer: LastLayer, name: str, made_by: Candidate | None = None) -> Network:
        """A network's validation features under every condition that is judged."""
        reader, val = self._reader(self.validation, layer, f"{name}-val"), self._sliced_validation
        if made_by is not None:
            # Slices stay where the original's features put them.
            again = reader.clean()
            require_same_order(again.target, val.target)
            val = val.with_features(again.features)
        for condition in sorted({self._condition, *self._constrained_conditions} - {"clean"}):
            if self.diagnosis.has_measured(condition):
                is_attack, steps = condition == "attacked", self.validation.settings.attack_steps
                val = reader.with_attacked(val, self._attack(steps)) if is_attack else reader.with_corrupted(val)
        figure, counts = FIGURES[self.diagnosis.objective or "accuracy"], self.validation.population.class_counts
        reads_training = made_by is None and self._may_read_training and self._refits_on_training
        train = self._training_samples if reads_training else None
        if made_by is not None or is_private(self.model) or not val.has_classes:
            counts = None
        elif counts is None and train is not None:
            counts = train.target.bincount(minlength=train.num_classes)  # type: ignore[assignment]
        counted = None if counts is None else torch.as_tensor(counts)
        problem = Problem(
            layer.original, val, train, self._folds, figure.strata, counted, self.validation.settings.seed
        )
        return Network(layer, problem, made_by or Candidate.fixed(NO_CHANGE, {}, layer.original))

    @property
    def _refits_on_training(self) -> bool:
        without_training = {self.strategy.offsets.__name__, "error_weighted_head", FINE_TUNE}
        named = {fix for fix in self.fixes if isinstance(fix, str)}
        return self._condition != "attacked" and bool(named - without_training)

    def _head_fixes(self, problem: Problem) -> list[str]:
        assert self.diagnosis.objective is not None
        has_groups = bool(self.validation.population.group_names)
        possible, suited = suitable_fixes(self.diagnosis.objective, problem, has_groups, self._can_cross_fit)
        possible = [fix for fix in possible if fix in self.strategy.fix_names]
        named = [fix for fix in self.fixes if isinstance(fix, str) and fix not in ("auto", FINE_TUNE)]
        if problem.val.features is self._clean_validation.features and (lost := set(named) - set(possible)):
            self.notes.append(f"{', '.join(sorted(lost))} could not be tried with this data and objective.")
        return [fix for fix in possible if fix in named or ("auto" in self.fixes and fix in suited)]

    def _fine_tune(self, search: Search) -> None:
        figure = FIGURES[search.objective]
        kinds = self.diagnosis.kinds | {_KIND_OF.get(figure.strata, "") if figure.condition == "clean" else ""}
        kinds |= {"degradation"} if figure.condition == "corrupted" else set()
        is_attacked = figure.condition == "attacked" or bool(kinds & {"attack", "tail_attack"})
        attack = self._attack(_TRAINING_ATTACK_STEPS) if is_attacked else None
        recipe = FineTuning(self._training, self._training_samples, kinds, attack, self.steps)
        for rate in recipe.learning_rates:
            layer = self._last_layer(recipe.run(rate, self.folder, self.bars))
            settings = {"methods": recipe.methods, "learning_rate": rate, "steps": recipe.steps}
            made_by = Candidate.fixed(FINE_TUNE, settings, layer.original, "train")
            network = self._network(layer, f"{FINE_TUNE}-{rate}", made_by)
            search.add(network, made_by)
            search.add_head_fixes(network, self._head_fixes(network.problem))

    def _try_own(self, search: Search, fix: Fix, stem: str) -> None:
        name = type(fix).__name__
        if not (self._may_read_training if fix.fits_on == "train" else self._can_cross_fit):
            needs = "training data that may be read" if fix.fits_on == "train" else "more validation data"
            self.notes.append(f"{name} was not tried, since it needs {needs}.")
            return

        def fitted(evaluator: Evaluator, positions: torch.Tensor | None = None) -> Network:
            layer = self._last_layer(apply_fix(fix, evaluator, positions))
            # What it has learnt need not be in its weights, so no earlier fit's features can be trusted.
            evaluator.ranks.on_each_node(lambda: list(map(Path.unlink, self.folder.glob(f"{stem}-*"))))
            return self._network(layer, stem, Candidate.fixed(name, {}, layer.original, fix.fits_on))

        outcome = None
        if fix.fits_on == "val":
            for fold in self._folds.unique().tolist():
                network = fitted(self.validation, (self._folds != fold).nonzero()[:, 0])
                val, head = network.problem.val, network.layer.original
                own = search.scorer.outcome(val, lambda features, _, head=head: head(features))  # type: ignore[misc]
                outcome = own if outcome is None else own.where(self._folds == fold, outcome)
        network = fitted(self.validation if fix.fits_on == "val" else self._training)
        search.add(network, network.made_by, outcome)

    def _require_measurable(self, objective: str) -> None:
        if self.diagnosis.report.summary[objective]["count"] == 0:
            section = CHECK_OF.get(self._condition, "groups")
            reason = self.diagnosis.report.figures[section].get("skipped", "It needs at least two groups.")
            raise ValueError(f"`objective` is {objective}, which cannot be measured on this data. {reason}")

    def _note_limits(self, objective: str | None) -> None:
        notes, val = self.notes, self._sliced_validation
        sizes = val.cells.unique(return_counts=True)[1]
        if not self._can_cross_fit:
            who, each = ("Some class has", "class") if val.has_classes else ("There are", "group")
            notes.append(
                f"{who} too few validation samples to fit on and still be judged by, so nothing was fitted on "
                f"validation data. Hold out more: at least five of every {each}, and better fifty."
            )
        elif sizes.min() < _FEW_SAMPLES:
            smallest = "class or pair of group and class" if val.has_classes else "group"
            notes.append(
                f"The smallest {smallest} has {int(sizes.min())} validation samples, so small "
                "weaknesses can be missed and close candidates cannot be told apart. More validation data would help."
            )
        if FINE_TUNE not in self.fixes and self.diagnosis.kinds & {"attack", "tail_attack"}:
            notes.append("No change of the last layer withstands an attack. That takes effort='fine_tune'.")
        if objective is None:
            if self.objective == "auto":
                notes.append("No fix was tried. To try them anyway, name the figure to improve as `objective`.")
            inputs = self.validation.inputs
            if len(inputs.shape) == 3 and inputs.is_float and not inputs.are_pixels:
                notes.append(f"No corruption was tried. {inputs.why_not_images}")
            return
        if is_private(self.model):
            notes.append("The model is private, so its training data was not read, and it was not fine-tuned.")
        elif not self.splits.has_train:
            notes.append("There is no training data, so only fixes that need none were tried.")
        if not self.layer.is_found:
            source = "one nn.Linear layer" if self.head is None else f"an nn.Linear layer called {self.head!r}"
            notes.append(
                f"The outputs do not come straight from {source}, so the head fixes could only remap them, in a layer "
                "on top. If there is such a layer, name it with `head=`."
            )
