"""The audit's intervals under other tasks, whose scores may be unbounded and skewed.

Each audit draws its units from one large population, whose figures by the task's own `summarise` are the truth.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.evaluation._subsets import stratified_subset
from lightning_robust.tasks._names import as_task
from lightning_robust.workflows.audit import Evaluator, judge
from lightning_robust.workflows.audit._scorecards import score_samples

_GROUPS, _POPULATION = 3, 200_000


@dataclass(frozen=True)
class Case:
    """No group is weaker than another, and no prediction is biased. A unit's `rows` share half their luck."""

    task: str
    units: int
    rows: int = 1
    #: For regression, the deviation of the logarithm of the errors' sizes.
    skew: float = 1.0
    subset: int | None = None


CASES = {
    "regression, 60 samples with log-normal errors": Case("regression", 60, skew=0.7),
    "regression, 500 samples with very skewed errors": Case("regression", 500),
    "regression, a weighted subset of 150 people's rows": Case("regression", 150, rows=8, subset=400),
    "perplexity, 200 texts of unequal length": Case("causal_lm", 200),
    "multilabel, 400 samples with a rare label": Case("multilabel", 400),
    "segmentation, 40 scenes of 3 images with a rare class": Case("segmentation", 40, rows=3),
    "preference, 150 pairs": Case("preference", 150),
}


def simulate_task(case: Case, runs: int) -> tuple[float, dict[str, float]]:
    """The share of audits with a false finding, and the coverage of every headline figure and its difference."""
    task, generator = as_task(case.task), np.random.default_rng(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        outputs, target = _population(case)
        group = torch.multinomial(torch.tensor([0.55, 0.3, 0.15]), _POPULATION // case.rows, True)
    group = group.repeat_interleave(case.rows)
    scores = [score_samples(task, own, target[: len(own)]) | {"group": group} for own in outputs]
    # The groups are alike, so the worst of them is as good as the whole.
    truths = [task.summarise(own | {"group": 0 * group}) for own in scores]
    inputs = torch.zeros(_GROUPS, 2, 1) if case.task == "preference" else outputs[0][:_GROUPS]
    data = [(inputs, target[:_GROUPS], torch.arange(_GROUPS))]
    template = Evaluator(nn.Identity(), data, task=task, baseline=nn.Identity()).measure(["classes", "groups"])
    alarms, covered = 0, defaultdict(list)
    for _ in range(runs):
        units = generator.choice(len(group) // case.rows, case.units, replace=False)
        rows, design = (units[:, None] * case.rows + np.arange(case.rows)).ravel(), {}
        if case.subset:
            drawn = stratified_subset(0 * group[rows], group[rows], case.subset, generator.integers(2**31))
            rows, design = rows[drawn[0].numpy()], {"weight": drawn[1].numpy()}
        design |= {"position": rows, "unit": rows // case.rows}
        clean = [{name: column.numpy()[rows] for name, column in own.items()} | design for own in scores]
        report = judge(replace(template, clean=clean, results=template.results | {"classes": clean, "groups": clean}))
        alarms += any(own["kind"] != "class" for own in report.findings)
        for metric in set(truths[0]) - {"loss"}:
            figure, (truth, other) = report.summary[metric], (float(own[metric]) for own in truths)
            change = figure["difference"]
            covered[metric].append(figure["low"] <= truth <= figure["high"])
            covered[f"{metric}.difference"].append(change["low"] <= truth - other <= change["high"])
    return alarms / runs, {metric: float(np.mean(hits)) for metric, hits in covered.items()}


def _population(case: Case) -> tuple[list[Tensor], Tensor]:
    """The outputs of a model and of a worse baseline, and the targets."""
    units = _POPULATION // case.rows
    size = units * case.rows

    def luck(*shape: int) -> Tensor:
        return (torch.randn(units, *shape).repeat_interleave(case.rows, 0) + torch.randn(size, *shape)) / 2**0.5

    if case.task == "regression":
        errors = (case.skew * luck()).exp() * luck().sign()
        return [errors[:, None], (1.1 * errors + 0.3 * luck())[:, None]], torch.zeros(size)
    if case.task == "causal_lm":
        lengths, hardness = 2 + luck(1).exp() * 3, (0.6 * luck(1, 1)).exp()
        target = torch.randint(4, (size, 16)).masked_fill(torch.arange(16) >= lengths, -100)
        logits = hardness * luck(16, 4)
        return [logits, 1.1 * logits + 0.3 * luck(16, 4)], target
    if case.task == "preference":
        target, signal = torch.zeros(size, dtype=torch.long), torch.tensor([1.0, -1.0])
    elif case.task == "multilabel":
        target = (torch.rand(size, 5) < torch.tensor([0.5, 0.3, 0.2, 0.1, 0.03])).float()
        signal = 3 * target - 1.8
    else:
        target = torch.bucketize(luck(1, 1) + 0.5 * luck(4, 4), torch.tensor([0.0, 1.8]))
        signal = 2 * (0.4 * luck(1, 1, 1)).exp() * nn.functional.one_hot(target, 3).movedim(-1, 1)
    shape = signal.shape[1:] or signal.shape
    logits = signal + luck(*shape)
    return [logits, logits + 0.6 * luck(*shape)], target
