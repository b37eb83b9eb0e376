"""Reward models on frozen MiniLM states of RM-Bench: ``python -m studies.alignment.rewards FOLDER``.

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
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_robust import ERM, PMH, RobustModule, nuisance
from lightning_robust.models import build_model
from lightning_robust.penalties import StylePenalty
from lightning_robust.schedules import CosineDecay
from studies.alignment.rm_bench import HEADER, QUIET, STYLES, accuracies, read_texts, table_row, tdi

ENCODER, MAX_LENGTH, FOLDS = "hf:sentence-transformers/all-MiniLM-L6-v2", 256, 5


@torch.no_grad()
def read_states(folder: Path) -> Tensor:
    """``(prompts, styles, 2, D)``, the chosen answer first."""
    rows = read_texts(folder)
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
    Trainer(accelerator="cpu", max_steps=100, **QUIET).fit(module, DataLoader(samples, 64, shuffle=True))
    return module.model


@torch.no_grad()
def score(network: nn.Module, states: Tensor) -> Tensor:
    """The mean `accuracies`, then Style TDI."""
    features = StylePenalty().states(network, states.flatten(0, 1)).unflatten(0, (-1, STYLES))
    return torch.cat([accuracies(network(states)[..., 0]).mean(0), tdi(features)[None]])


def run_fold(arm: Arm, states: Tensor, fold: int) -> tuple[Tensor, float]:
    folds = torch.randperm(len(states), generator=torch.Generator().manual_seed(0)) % FOLDS
    is_test, is_val = folds == fold, folds == (fold + 1) % FOLDS
    networks = {setting: train(arm, setting, states[~is_test & ~is_val], fold) for setting in arm.candidates}
    best = max(networks, key=lambda setting: float(score(networks[setting], states[is_val])[3]))
    return score(networks[best], states[is_test]), best


def report(states: Tensor) -> None:
    """The folds share training data, so the intervals are approximate."""
    print(HEADER)
    for name, arm in ARMS.items():
        scores, settings = zip(*(run_fold(arm, states, fold) for fold in range(FOLDS)), strict=True)
        folds, chosen = torch.stack(scores), ", ".join(f"{setting:g}" for setting in settings)
        print(table_row(name, folds[:, :4], folds[:, 4], chosen), flush=True)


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
