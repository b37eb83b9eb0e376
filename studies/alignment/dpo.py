"""DPO on 240 pairs of RM-Bench, with and without style-PMH: ``python -m studies.alignment.dpo FOLDER``.

Every training pair sets the Markdown chosen answer against the concise rejected one, so style predicts the label.
"""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from lightning_robust import DPO
from lightning_robust.models import LoRA
from lightning_robust.penalties import StylePenalty
from lightning_robust.schedules import CosineDecay
from studies.alignment.language_model import BACKBONE, LENGTH, LastBlocks
from studies.alignment.rm_bench import HEADER, QUIET, STYLES, accuracies, half_interval, read_texts, table_row, tdi
from studies.precision import HAS_BF16, fastest

PAIRS, VALIDATION_PROMPTS, PROMPT_TOKENS, ANSWER_TOKENS, IGNORED = 240, 60, 35, 84, -100
RATES = [{"rate": 1e-3}, {"rate": 3e-3}]
STRENGTHS = [{"weight": 0.7, "cap": 0.3}, {"weight": 0.7, "cap": None}]


def tokenize(texts: list[Any]) -> tuple[Tensor, Tensor]:
    """The tokens that occur, and ``(prompts, styles, 2, 2, LENGTH)``: each answer's positions among them, and labels.

    Padding is 0. An answer that is cut still gets the closing token, so that its last state is read there. That token
    is then not scored, or a close in mid-sentence would give away the long answers.
    """
    tokenizer = AutoTokenizer.from_pretrained(BACKBONE)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    opening, closing = encode("<|im_start|>user\n"), encode("<|im_end|>\n<|im_start|>assistant\n")
    rows = torch.tensor([0, IGNORED]).view(2, 1).repeat(2 * len(texts), 1, LENGTH)
    for row, (prompt, answer) in zip(rows, ((own[0], answer) for own in texts for answer in own[1:]), strict=True):
        start = opening + encode(prompt)[:PROMPT_TOKENS] + closing
        whole = encode(answer)
        end = [*whole[: min(ANSWER_TOKENS, LENGTH - 1 - len(start))], tokenizer.eos_token_id]
        row[0, : len(start)], row[:, len(start) : len(start) + len(end)] = torch.tensor(start), torch.tensor(end)
        if len(end) <= len(whole):
            row[1, len(start) + len(end) - 1] = IGNORED
    vocabulary = rows[:, 0].unique()
    return vocabulary, torch.searchsorted(vocabulary, rows).where(rows != IGNORED, rows).unflatten(0, (-1, STYLES, 2))


def as_inputs(answers: Tensor, prefix: str = "") -> dict[str, Tensor]:
    tokens, labels = answers.unbind(-2)
    mask = tokens != 0
    length = int(mask.sum(-1).max())
    columns = {"input_ids": tokens, "labels": labels, "attention_mask": mask.long()}
    return {prefix + key: values[..., :length] for key, values in columns.items()}


def collate(samples: list[Tensor]) -> tuple[dict[str, Tensor], Tensor]:
    pairs, rewrites = torch.stack(samples).unbind(1)
    return as_inputs(pairs) | as_inputs(rewrites, "rewritten_"), torch.zeros(len(samples), dtype=torch.long)


def train(
    vocabulary: Tensor, answers: Tensor, seed: int, rate: float, mixes_styles: bool = False, **penalty: Any
) -> Any:
    torch.manual_seed(seed)
    pairs = torch.stack([answers[:, -1, 0], answers[:, 0, 1]], 1)
    rewrites = torch.stack([answers[:, 0, 0], answers[:, -1, 1]], 1)
    samples: Any = torch.stack([pairs, rewrites], 1)
    if mixes_styles:
        samples = torch.cat([samples, samples.flip(1)])
    penalties: Any = [StylePenalty(**penalty)] if penalty else []
    module = DPO(LastBlocks(vocabulary), adapter=LoRA(), penalties=penalties, learning_rate=rate, scheduler=CosineDecay)
    trainer = Trainer(accelerator="cpu", max_epochs=1, plugins=fastest(), limit_val_batches=0, **QUIET)
    trainer.fit(module, DataLoader(samples, 4, shuffle=True, collate_fn=collate))
    return module.model


@torch.no_grad()
@torch.autocast("cpu", enabled=HAS_BF16)
def read(network: LastBlocks, answers: Tensor) -> tuple[Tensor, Tensor]:
    """Each answer's log-likelihood ``(prompts, styles, 2)``, and its last state."""
    likelihoods, last = [], []
    for tokens, labels in (own.flatten(0, 1).unbind(1) for own in answers):
        states, is_scored = network.states(tokens), labels[:, 1:] != IGNORED
        logits = network.head(states[:, :-1][is_scored]).float()
        losses = F.cross_entropy(logits, labels[:, 1:][is_scored], reduction="none")
        likelihoods += [-own.sum() for own in losses.split(is_scored.sum(1).tolist())]
        last += list(states[torch.arange(len(tokens)), tokens.count_nonzero(1) - 1].float())
    return torch.stack(likelihoods).view(-1, STYLES, 2), torch.stack(last).unflatten(0, (-1, STYLES, 2))


class Study:
    """The prompts are divided once, into those that train, those that choose the settings, and the test."""

    def __init__(self, folder: Path, seeds: int) -> None:
        self.vocabulary, answers = tokenize(read_texts(folder))
        answers = answers[torch.randperm(len(answers), generator=torch.Generator().manual_seed(0))]
        self.train, val, test = answers.tensor_split([PAIRS, PAIRS + VALIDATION_PROMPTS])
        self.held_out, self.seeds = {"val": val, "test": test}, seeds
        self.reference = {name: read(LastBlocks(self.vocabulary), own) for name, own in self.held_out.items()}

    def score(self, network: LastBlocks, split: str) -> tuple[Tensor, Tensor]:
        likelihoods, states = read(network, self.held_out[split])
        # Two answers can be the same up to the cut.
        return accuracies(likelihoods - self.reference[split][0], tie=0.5), tdi(states)

    def run(self, name: str, candidates: list[Any], **fixed: Any) -> dict[str, Any]:
        """Print the row of the candidate whose first seed does best on validation pairs, and return its settings."""
        fit = partial(train, self.vocabulary, self.train, **fixed)
        networks, best = [fit(0, **own) for own in candidates], 0
        if len(networks) > 1:
            best = int(torch.stack([self.score(own, "val")[0][:, -1].mean() for own in networks]).argmax())
        runs = [self.score(networks[best], "test")]
        runs += [self.score(fit(seed, **candidates[best]), "test") for seed in range(1, self.seeds)]
        by_prompt, tdis = map(torch.stack, zip(*runs, strict=True))
        # All seeds meet the same prompts, whose draw is an uncertainty of its own.
        sampling = half_interval(by_prompt.mean(0))
        print(table_row(name, by_prompt.mean(1), tdis, str(candidates[best]), sampling), flush=True)
        return fixed | candidates[best]


def main(folder: Path, seeds: int = 3) -> None:
    """Print the table. The penalty takes the rate of plain DPO, and the control the penalty's settings.

    Args:
        folder: Holds RM-Bench's JSON files.
        seeds: How many runs of each method.
    """
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    study = Study(folder, seeds)
    print(f"Style TDI before training: {tdi(study.reference['test'][1]):.3f}\n\n{HEADER}", flush=True)
    plain = study.run("DPO", RATES)
    study.run("rewrites as training pairs", RATES, mixes_styles=True)
    matched = study.run("margin penalty", STRENGTHS, keep="margin", **plain)
    study.run("margin, content control", [matched], control="content")


if __name__ == "__main__":
    auto_cli(main)
