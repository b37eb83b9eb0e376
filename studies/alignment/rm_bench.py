"""RM-Bench's answers in three styles, and how far rewards and states follow the style."""

from pathlib import Path
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from lightning_robust.data.sources import Preferences
from lightning_robust.metrics.functional import style_tdi

STYLES = 3
HEADER = "| | hard | same style | easy | all | Style TDI | chosen |\n" + "| --- " * 7 + "|"
QUIET: dict[str, Any] = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


def read_texts(folder: Path) -> Any:
    """Rows of prompt, chosen and rejected answer. A prompt's styles follow each other, the plainest first."""
    split = Preferences(folder, where="difficulty == same_style").load().train
    return split.batch(torch.arange(len(split)))[0]


def accuracies(rewards: Tensor, tie: float = 0.0) -> Tensor:
    """Each prompt's percentage of hard, same-style, easy and all pairs that are right, ``(prompts, 4)``.

    Args:
        rewards: ``(prompts, styles, 2)``, the chosen answer first.
        tie: What a tie is worth.
    """
    chosen, rejected = rewards.unbind(2)
    wins = 100 * torch.heaviside(chosen[:, :, None] - rejected[:, None], torch.tensor(tie))
    every = torch.ones(STYLES, STYLES, dtype=torch.bool)
    kinds = every.triu(1), torch.eye(STYLES, dtype=torch.bool), every.tril(-1), every
    return torch.stack([wins[:, kind].mean(1) for kind in kinds], 1)


def tdi(states: Tensor) -> Tensor:
    """Style TDI of the states ``(prompts, styles, 2, D)``."""
    content = torch.arange(2 * len(states)).view(-1, 1, 2).expand(-1, STYLES, -1)
    return style_tdi(states.flatten(0, 2), content.flatten())


def half_interval(values: Tensor) -> Tensor:
    """Half of the 95% t interval of the mean over the first axis."""
    return values.std(0) * stats.t.ppf(0.975, len(values) - 1) / len(values) ** 0.5


def table_row(name: str, scores: Tensor, tdis: Tensor, chosen: str, sampling: Tensor | float = 0.0) -> str:
    """Several runs' mean `accuracies` and TDI. `sampling` is half of a further, independent interval."""
    halves = (half_interval(scores) ** 2 + sampling**2).sqrt()
    cells = [f"{mean:.1f} ± {half:.1f}" for mean, half in zip(scores.mean(0), halves, strict=True)]
    return f"| {name} | {' | '.join(cells)} | {tdis.mean():.3f} ± {half_interval(tdis):.3f} | {chosen} |"
