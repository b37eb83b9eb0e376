"""RM-Bench's answers in three styles, and how far rewards and states follow the style."""

from collections.abc import Sequence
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


def style_scores(rewards: Tensor, states: Tensor) -> Tensor:
    """Accuracy in percent on hard, same-style, easy and all pairs, then Style TDI.

    Args:
        rewards: ``(prompts, styles, 2)``, the chosen answer first.
        states: ``(prompts, styles, 2, D)``.
    """
    chosen, rejected = rewards.unbind(2)
    wins = 100 * (chosen[:, :, None] > rejected[:, None]).float().mean(0)
    hard = torch.ones_like(wins, dtype=torch.bool).triu(1)
    content = torch.arange(2 * len(states)).view(-1, 1, 2).expand(-1, STYLES, -1)
    tdi = style_tdi(states.flatten(0, 2), content.flatten())
    return torch.stack([wins[hard].mean(), wins.diag().mean(), wins[hard.T].mean(), wins.mean(), tdi])


def table_row(name: str, scores: Sequence[Tensor], chosen: str) -> str:
    """The means of several runs' `style_scores`, with half of a 95% interval."""
    deviations, means = torch.std_mean(torch.stack(list(scores)), 0)
    halves = deviations * stats.t.ppf(0.975, len(scores) - 1) / len(scores) ** 0.5
    cells = [f"{mean:.1f} ± {half:.1f}" for mean, half in zip(means[:4], halves, strict=False)]
    return f"| {name} | {' | '.join(cells)} | {means[4]:.3f} ± {halves[4]:.3f} | {chosen} |"
