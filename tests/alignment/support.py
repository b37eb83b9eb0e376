"""Pairs of answers in the tiny tokenizer's words, and scores that are taken one token at a time."""

import json
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from tests.hugging_face import tiny

PROMPTS = ["the film ", "a plot was ", "the very plot ", "film was ", "a film ", "the plot was a "]
ANSWERS = [("good", "bad"), ("very good", "bad film"), ("good plot", "a very bad plot")]
ROWS = [(prompt, *ANSWERS[row % 3]) for row, prompt in enumerate(PROMPTS)]
REWRITTEN = [(*row, f"the {row[1]}", f"{row[2]} was a film") for row in ROWS]


def loader(rows=ROWS, batch_size=3, **options):
    def collate(chosen):
        return [rows[row] for row in chosen], torch.zeros(len(chosen), dtype=torch.long), torch.tensor(chosen) % 2

    return DataLoader(range(len(rows)), batch_size, collate_fn=collate, **options)


def write(name, rows):
    keys = "prompt", "chosen", "rejected", "chosen_rewrite", "rejected_rewrite"
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(dict(zip(keys, row, strict=False))) + "\n" for row in rows))
    return name


def ids(text):
    return [tiny.WORDS.index(word) for word in text.split()]


def log_likelihood(language_model, prompt, answer):
    """Of the answer and the end token, with one pass for each."""
    tokens, total = ids(prompt), 0.0
    for token in ids(f"{answer} [SEP]"):
        total = total + language_model(torch.tensor([tokens])).logits[0, -1].log_softmax(0)[token]
        tokens.append(token)
    return total


def rewards(policy, reference, rows, beta):
    ratios = [
        log_likelihood(policy, row[0], answer) - log_likelihood(reference, row[0], answer).detach()
        for row in rows
        for answer in row[1:3]
    ]
    return beta * torch.stack(ratios).view(-1, 2)


def published(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name.removeprefix("hf:")).eval()
