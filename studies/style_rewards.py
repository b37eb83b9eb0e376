"""Reward models on frozen MiniLM states of RM-Bench: ``python studies/style_rewards.py FOLDER``.

Every training pair sets the Markdown chosen answer against the concise rejected one, so style predicts the label.
The prompts fall into five folds. Each is tested once; the next one chooses the settings, and the other three train.
"""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli
from lightning.pytorch import Trainer
from scipy import stats
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_robust import ERM, PMH, RobustModule, metrics, nuisance
from lightning_robust.data.sources import Preferences
from lightning_robust.models import build_model
from lightning_robust.penalties import StylePenalty
from lightning_robust.schedules import CosineDecay

ENCODER, MAX_LENGTH, STYLES, FOLDS = "hf:sentence-transformers/all-MiniLM-L6-v2", 256, 3, 5


@torch.no_grad()
def read_states(folder: Path) -> Tensor:
    """``(prompts, styles, 2, D)``, the chosen answer first."""
    split = Preferences(folder, where="difficulty == same_style").load().train
    rows = split.batch(torch.arange(len(split)))[0]
    network = build_model(ENCODER, (), 1, task="preference", pretrained=True, max_length=MAX_LENGTH).eval()
    order = torch.tensor([len("".join(row)) for row in rows]).argsort()
    found = [StylePenalty().states(network, [rows[row] for row in own]) for own in order.split(4)]
    return torch.cat(found)[order.argsort()].unflatten(0, (-1, STYLES))


def plain(network: nn.Module, decay: float, **options: Any) -> RobustModule:
    return ERM(network, **options | {"optimizer": partial(options["optimizer"], weight_decay=decay)})


def covariance(network: nn.Module, weight: float, control: Any = None, **options: Any) -> RobustModule:
    estimator = nuisance.StyleEstimator(rank=128)
    matching: dict[str, Any] = {"cap": None, "warmup": 0, "ramp": 0, "probes": 2, "broadcast": "independent"}
    return PMH(network, covariance=estimator, weight=weight, control=control, **matching, **options)


def rewritten(network: nn.Module, weight: float, keep: Any, control: Any = None, **options: Any) -> RobustModule:
    return ERM(network, penalties=[StylePenalty(weight, keep=keep, cap=None, control=control)], **options)


@dataclass
class Arm:
    make: Callable[..., RobustModule]
    #: The values of its one setting: the weight decay, or the penalty's weight.
    candidates: tuple[float, ...]
    has_hidden_layer: bool = False
    trains_on_rewrites: bool = False


DECAYS, WEIGHTS = (0.0, 0.1, 1.0), (0.7, 7.0, 70.0)
ARMS = {
    "plain": Arm(plain, DECAYS),
    "rewrites as training pairs": Arm(plain, DECAYS, trains_on_rewrites=True),
    "matched Σ": Arm(covariance, WEIGHTS),
    "wrong Σ": Arm(partial(covariance, control="wrong"), WEIGHTS),
    "content Σ": Arm(partial(covariance, control="content"), WEIGHTS),
    "margin penalty": Arm(partial(rewritten, keep="margin"), WEIGHTS),
    "hidden layer, plain": Arm(plain, DECAYS, has_hidden_layer=True),
    "hidden layer, states penalty": Arm(partial(rewritten, keep="states"), WEIGHTS, has_hidden_layer=True),
}


def train(arm: Arm, setting: float, states: Tensor, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    width = states.shape[-1]
    layers = [nn.Linear(width, 64), nn.Tanh(), nn.Linear(64, 1)] if arm.has_hidden_layer else [nn.Linear(width, 1)]
    pairs = torch.stack([states[:, -1, 0], states[:, 0, 1]], 1)
    rewrites = torch.stack([states[:, 0, 0], states[:, -1, 1]], 1)
    if arm.trains_on_rewrites:
        pairs, rewrites = torch.cat([pairs, rewrites]), torch.cat([rewrites, pairs])
    samples: Any = [({"inputs": own, "rewritten_inputs": other}, 0) for own, other in zip(pairs, rewrites, strict=True)]
    optimizer = partial(torch.optim.AdamW, lr=0.01 if arm.has_hidden_layer else 0.1, weight_decay=0.0)
    module = arm.make(nn.Sequential(*layers), setting, task="preference", optimizer=optimizer, scheduler=CosineDecay)
    quiet: dict[str, Any] = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    Trainer(accelerator="cpu", max_steps=100, **quiet).fit(module, DataLoader(samples, 64, shuffle=True))
    return module.model


@torch.no_grad()
def score(network: nn.Module, states: Tensor) -> Tensor:
    """Accuracy in percent on hard, same-style, easy and all pairs, then Style TDI."""
    chosen, rejected = network(states)[..., 0].unbind(2)
    wins = 100 * (chosen[:, :, None] > rejected[:, None]).float().mean(0)
    hard = torch.ones_like(wins, dtype=torch.bool).triu(1)
    features = StylePenalty().states(network, states.flatten(0, 1))
    content = torch.arange(2 * len(states)).view(-1, 1, 2).expand(-1, STYLES, -1)
    tdi = metrics.functional.style_tdi(features.flatten(0, 1), content.flatten())
    return torch.stack([wins[hard].mean(), wins.diag().mean(), wins[hard.T].mean(), wins.mean(), tdi])


def run_fold(arm: Arm, states: Tensor, fold: int) -> tuple[Tensor, float]:
    folds = torch.randperm(len(states), generator=torch.Generator().manual_seed(0)) % FOLDS
    is_test, is_val = folds == fold, folds == (fold + 1) % FOLDS
    networks = {setting: train(arm, setting, states[~is_test & ~is_val], fold) for setting in arm.candidates}
    best = max(networks, key=lambda setting: float(score(networks[setting], states[is_val])[3]))
    return score(networks[best], states[is_test]), best


def report(states: Tensor) -> None:
    """Means over the folds, with half of a 95% interval. The folds share training data, so it is approximate."""
    print("| | hard | same style | easy | all | Style TDI | chosen |", "| --- " * 7 + "|", sep="\n")
    for name, arm in ARMS.items():
        scores, settings = zip(*(run_fold(arm, states, fold) for fold in range(FOLDS)), strict=True)
        deviations, means = torch.std_mean(torch.stack(scores), 0)
        halves = deviations * stats.t.ppf(0.975, FOLDS - 1) / FOLDS**0.5
        cells = [f"{mean:.1f} ± {half:.1f}" for mean, half in zip(means[:4], halves, strict=False)]
        cells += [f"{means[4]:.3f} ± {halves[4]:.3f}", ", ".join(f"{setting:g}" for setting in settings)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(folder: Path) -> None:
    """Print the table.

    Args:
        folder: Holds RM-Bench's JSON files.
    """
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("once", nuisance.EigengapWarning)
    report(read_states(folder))


if __name__ == "__main__":
    auto_cli(main)
