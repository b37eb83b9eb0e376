"""A private LoRA step on padded text against a plain one and against Opacus. Needs the `hf` extra."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir
from functools import partial
from importlib.util import find_spec

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks._private_steps import OpacusStep, sgd
from benchmarks.harness import Figure, step_seconds
from lightning_robust import DPSGD, ERM
from lightning_robust.models import LoRA

BATCH, WIDTH = 64, 48
# The shortest text, and the lead over Opacus to keep. A private step drops most padding and the others do not. Without
# much padding, Opacus' step on adapters costs about a plain one, which leaves no lead to be had.
CASES = {"8 to 48 tokens": (8, 1.5), "40 to 48 tokens": (40, None)}
OPACUS_MODES = ("hooks", "ghost", "expanded weights")


class _Encoder(nn.Module):
    """MiniLM-L6's layers with random weights, and rank-8 adapters on every linear one."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536, "vocab_size": 1000}
        self.bert = LoRA(rank=8).apply(BertForSequenceClassification(BertConfig(num_labels=77, **sizes)))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).logits


def run(device: torch.device) -> Iterator[Figure]:
    if find_spec("transformers") is None or find_spec("peft") is None:
        return
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        figures = [figure for case in CASES for figure in _against_others(case, device)]
    yield from figures


def _against_others(case: str, device: torch.device) -> Iterator[Figure]:
    shortest, lead = CASES[case]
    data = _one_batch(shortest)

    def time(modes: Sequence[str], **length: int) -> dict[str, float]:
        return step_seconds({mode: partial(_make, mode) for mode in modes}, data, device, **length)

    trial = time(OPACUS_MODES, steps=1, rounds=1)
    best = min(trial, key=trial.__getitem__)
    seconds, name = time(("plain", "private", best), steps=3, rounds=2), f"MiniLM with LoRA, {case}"
    yield Figure(f"DPSGD step ÷ ERM step, {name}", seconds["private"] / seconds["plain"], at_most=1.3)
    yield Figure(f"Opacus ({best}) step ÷ DPSGD step, {name}", seconds[best] / seconds["private"], at_least=lead)


def _one_batch(shortest: int) -> DataLoader:
    # Evenly spread on a log scale, since short texts are the common ones.
    lengths = (shortest * (WIDTH / shortest) ** torch.linspace(0, 1, BATCH)).round()
    masks = (torch.arange(WIDTH) < lengths[:, None]).long()
    texts = [{"input_ids": torch.randint(1, 1000, (WIDTH,)) * mask, "attention_mask": mask} for mask in masks]
    return DataLoader(list(zip(texts, torch.randint(77, (BATCH,)), strict=True)), BATCH)


def _make(mode: str) -> LightningModule:
    if mode == "plain":
        return ERM(_Encoder(), optimizer=sgd)
    if mode == "private":
        return DPSGD(_Encoder(), noise_multiplier=10.0, optimizer=sgd)
    return OpacusStep(_Encoder(), mode)
