"""The figures of docs/results.md on `repair`: its defaults on real cases, and beside what else one could do.

python studies/repair.py --root data
python studies/repair.py --root data --cases '[adult, dutch]'

A case that is finished in `output_dir` is not run again.
"""

import json
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import auto_cli
from repair_cases import CASES, SPLITS, Case, Lab
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import ERM, audit, repair
from lightning_robust.losses import BalancedSoftmaxLoss
from lightning_robust.metrics.functional import balanced_accuracy, worst_class_accuracy
from lightning_robust.models import find_head, forward_with_features
from lightning_robust.protocols import is_private
from lightning_robust.reports import RepairResult
from lightning_robust.schedules import CosineDecay

SINGLE_FIXES = (
    "prior_offsets",
    "equalising_offsets",
    "balanced_head",
    "worst_case_head",
    "car_head",
    "held_out_head",
    "error_weighted_head",
    "matched_head",
)


def main(
    root: Path = Path("data"), output_dir: Path = Path("runs/repair-study"), cases: list[str] | None = None
) -> None:
    """Run the cases, and print the tables.

    Args:
        root: The folder of the datasets.
        output_dir: Keeps the models, each repair's page, and the figures.
        cases: By default all of them.
    """
    lab, rows = Lab(root, output_dir), {}
    for name in cases or CASES:
        if not (path := output_dir / f"{name}.json").exists():
            path.write_text(json.dumps(run(name, lab), indent=1))
        rows[name] = json.loads(path.read_text())
    print("\n".join(tables(rows)))


def run(name: str, lab: Lab) -> dict[str, Any]:
    case, start = CASES[name](lab), time.process_time()
    result = repair(case.model, case.data, lab.folder / name, **case.options)
    row = {"network": case.network, "seconds": time.process_time() - start, "summary": result.after.summary}
    row |= {key: result.figures[key] for key in ("verdict", "objective", "fix")}
    if result.objective is not None and "effort" not in case.options:
        row["single_fixes"] = single_fixes(case, result, lab.folder / "single")
    if case.hidden is not None:
        report = audit(result.model, case.hidden, lab.folder / "hidden", baseline=case.model, checks="groups")
        row["hidden"] = report.summary["worst_group_class_accuracy"]
    if name in PEERS:
        row["peers"] = PEERS[name](case, lab)
    return row


def single_fixes(case: Case, result: RepairResult, folder: Path) -> dict[str, dict[str, float]]:
    """The test figures of each fix when it is the only one allowed. Validation still picks its settings."""
    model, data, found = case.model, case.data, {}
    if "fine-tuned" in case.network and not is_private(model):
        # The same problem without a pass through the backbone for every fix.
        model, data = find_head(model.model), {split: head_inputs(case, split) for split in SPLITS}
    for fix in SINGLE_FIXES:
        own = repair(model, data, folder, fixes=fix, objective=result.objective, verbose=False, **case.options)
        if len(own.trials) > 1:
            found[fix] = {name: own.after.summary[name]["value"] for name in (result.objective, "balanced_accuracy")}
    return found


@torch.no_grad()
def head_inputs(case: Case, split: str) -> DataLoader:
    samples, network = getattr(case.data, f"{split}_set"), case.model.model.eval()
    features = [forward_with_features(network, batch[0])[1] for batch in DataLoader(samples, 64)]
    return DataLoader(TensorDataset(torch.cat(features), samples.targets, samples.groups), 256)


@torch.no_grad()
def logits_of(model: torch.nn.Module, samples: Any) -> torch.Tensor:
    return torch.cat([model.eval()(batch[0]) for batch in DataLoader(samples, 1000)])


def threshold_optimizer(case: Case, lab: Lab) -> dict[str, dict[str, float]]:
    """Fairlearn's thresholds per group on the same model's scores, fitted on the validation data."""
    from fairlearn.postprocessing import ThresholdOptimizer
    from sklearn.linear_model import LogisticRegression

    val, test = case.data.val_set, case.data.test_set
    scores = [logits_of(case.model, samples).diff(dim=1).double().numpy() for samples in (val, test)]
    identity, found = LogisticRegression().fit(scores[0], val.targets), {}
    for constraint in ("equalized_odds", "true_positive_rate_parity"):
        peer = ThresholdOptimizer(
            estimator=identity, constraints=constraint, objective="balanced_accuracy_score", prefit=True
        ).fit(scores[0], val.targets.numpy(), sensitive_features=val.groups.numpy())
        # Its predictions are random, so average over draws.
        draws = [
            peer.predict(scores[1], sensitive_features=test.groups.numpy(), random_state=seed) for seed in range(20)
        ]
        hits, target, group = (
            (np.array(draws) == test.targets.numpy()).mean(0),
            test.targets.numpy(),
            test.groups.numpy(),
        )
        found[f"ThresholdOptimizer, {constraint}"] = {
            "worst_group_class_accuracy": min(
                hits[(target == k) & (group == g)].mean() for k, g in product((0, 1), repeat=2)
            ),
            "balanced_accuracy": float(np.mean([hits[target == k].mean() for k in (0, 1)])),
        }
    return found


def balanced_softmax(case: Case, lab: Lab) -> dict[str, dict[str, float]]:
    """The head trained again under Balanced Softmax, tuned on validation data for either figure."""
    scored = []
    for rate, scale in product((0.001, 0.003, 0.01), (1.0, 1.25, 1.5, 1.75)):
        criterion = BalancedSoftmaxLoss(prior_scale=scale)
        make = partial(ERM, "linear", criterion=criterion, learning_rate=rate, scheduler=CosineDecay)
        model = lab.fit(f"balanced-softmax-{rate}-{scale}", make, case.data, 15)
        scored.append((model, long_tail_figures(model, case.data.val_set)))
    return {
        f"Balanced Softmax, tuned for {name}": long_tail_figures(
            max(scored, key=lambda pair: pair[1][name])[0], case.data.test_set
        )
        for name in ("worst_tenth_accuracy", "balanced_accuracy")
    }


def long_tail_figures(model: torch.nn.Module, samples: Any) -> dict[str, float]:
    preds = logits_of(model, samples).argmax(1)
    return {
        "worst_tenth_accuracy": float(worst_class_accuracy(preds, samples.targets, 100, worst=10)),
        "balanced_accuracy": float(balanced_accuracy(preds, samples.targets, 100)),
    }


PEERS = {"adult": threshold_optimizer, "cifar100_lt": balanced_softmax}


def tables(rows: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield "| case | network | objective | before | after | gain (95% interval) | accuracy | balanced | fix | verdict |"
    yield "| --- " * 10 + "|"
    gains, regrets = [], []
    for name, row in rows.items():
        cells = [""] * 6
        if (objective := row["objective"]) is not None:
            figure, costs = (
                row["summary"][objective],
                (row["summary"][key] for key in ("accuracy", "balanced_accuracy")),
            )
            gains.append(figure["difference"]["value"])
            changes = [f"{100 * cost['difference']['value']:+.1f}" for cost in costs]
            cells = [objective, percent(figure["baseline"]["value"]), percent(figure["value"]), gain(figure), *changes]
        if single := row.get("single_fixes"):
            regrets.append(max(own[objective] for own in single.values()) - figure["value"])
        yield f"| {' | '.join([name, row['network'], *cells, (row['fix'] or {}).get('fix', ''), row['verdict']])} |"
    if gains:
        repaired = sum(row["verdict"] == "repaired" for row in rows.values())
        yield f"\nRepaired: {repaired} of {len(gains)} with a finding."
        yield f"Median gain: {percent(statistics.median(gains))}."
    if regrets:
        mean, most = percent(statistics.mean(regrets)), percent(max(regrets))
        yield f"The best single fix in hindsight leads by {mean} on average, and {most} at most."
    for name, row in rows.items():
        yield f"\n{name}: {row['seconds']:.0f} s of CPU time"
        if hidden := row.get("hidden"):
            yield f"  hidden: {percent(hidden['baseline']['value'])} to {percent(hidden['value'])}, {gain(hidden)}"
        for label, figures in {**row.get("single_fixes", {}), **row.get("peers", {})}.items():
            yield f"  {label}: {', '.join(f'{key} {percent(value)}' for key, value in figures.items())}"


def percent(value: float) -> str:
    return f"{100 * value:.1f}"


def gain(figure: dict[str, Any]) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * figure["difference"][end] for end in ("value", "low", "high")))


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
