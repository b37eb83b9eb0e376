"""What a repair does differently for each task that it serves."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from lightning_robust.tasks import Multilabel, Regression, Task
from lightning_robust.workflows.audit import AuditReport
from lightning_robust.workflows.audit._scorecards import built_in_scorecard
from lightning_robust.workflows.audit._task import is_one_class
from lightning_robust.workflows.audit._thresholds import Threshold
from lightning_robust.workflows.repair import _multilabel, _regression
from lightning_robust.workflows.repair._candidates import Candidate
from lightning_robust.workflows.repair._head_fixes import HEAD_FIXES, Problem, equalising_offsets
from lightning_robust.workflows.repair._scoring import Scorer


@dataclass(frozen=True)
class Strategy:
    """A task's figures and fixes.

    Attributes:
        fixes: Those that start from the original head, the smallest change first.
        offsets: The fix that moves the bias of another candidate.
        default_constraint: From the objective and the audit of the validation data.
        choose_objective: From that audit. None where `diagnose` chooses, with slices, corruptions and attacks.
    """

    scorer: type[Scorer]
    fixes: tuple[Callable[[Problem], Iterator[Candidate]], ...]
    offsets: Callable[[Problem, Candidate], Iterator[Candidate]]
    default_constraint: Callable[[str | None, AuditReport], Threshold]
    choose_objective: Callable[[AuditReport], str | None] | None = None

    @property
    def fix_names(self) -> list[str]:
        return [fix.__name__ for fix in (*self.fixes, self.offsets)]


_ONE_CLASS = Strategy(
    Scorer,
    tuple(HEAD_FIXES.values()),
    equalising_offsets,
    lambda *_: Threshold("balanced_accuracy", ("difference",), ">=", -0.02),
)
_OTHERS: Mapping[type[Task], Strategy] = {
    Multilabel: Strategy(
        _multilabel.MultilabelScorer,
        (_multilabel.balanced_head, _multilabel.held_out_head),
        _multilabel.label_thresholds,
        _multilabel.default_constraint,
        _multilabel.choose_objective,
    ),
    Regression: Strategy(
        _regression.RegressionScorer,
        (_regression.balanced_head, _regression.worst_case_head, _regression.held_out_head),
        _regression.equalising_offsets,
        _regression.default_constraint,
        _regression.choose_objective,
    ),
}


def strategy_for(task: Task) -> Strategy:
    if is_one_class(task):
        return _ONE_CLASS
    for kind, strategy in _OTHERS.items():
        # A subclass with scores of its own would be repaired for figures that it does not have.
        if isinstance(task, kind) and built_in_scorecard(task) is not None:
            return strategy
    raise ValueError(
        f"`repair` serves the tasks multiclass, binary, multilabel and regression, and this one is "
        f"{type(task).__name__}. Run `audit`, which finds its weaknesses and suggests what to train."
    )
