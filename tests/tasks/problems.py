"""A small problem for every task: its samples, a network, and its figures as scikit-learn works them out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, default_collate

SIZE, VOCABULARY = 23, 7
NAMES = ("binary", "multilabel", "regression", "segmentation", "causal_lm", "preference")
CONTINUOUS = NAMES[:4]


class Tokens(nn.Module):
    """Called as a Hugging Face network is. Gives logits per position or, if `pooled`, per text."""

    def __init__(self, outputs: int, *, pooled: bool) -> None:
        super().__init__()
        self.embedding, self.head, self.pooled = nn.Embedding(VOCABULARY, 4), nn.Linear(4, outputs), pooled

    def forward(self, input_ids, attention_mask):
        hidden = (self.embedding(input_ids) * attention_mask[..., None]).cumsum(1).tanh()
        return {"logits": self.head(hidden[:, -1] if self.pooled else hidden)}


def pad(samples):
    """Pads to the longest of the batch, so that batches are ragged."""
    longest = max(sample["input_ids"].shape[-1] for sample in samples)

    def padded(key, value):
        return nn.functional.pad(value, (0, longest - value.shape[-1]), value=-100 * (key == "labels"))

    return default_collate(
        [{key: padded(key, value) if value.ndim else value for key, value in sample.items()} for sample in samples]
    )


@dataclass
class Problem:
    name: str
    samples: list[Any]
    network: nn.Module

    def loader(self, batch_size=6):
        return DataLoader(self.samples, batch_size, collate_fn=None if self.name in CONTINUOUS else pad)

    @torch.no_grad()
    def figures(self, network):
        """From one sample at a time, so that no padding is involved."""
        if self.name in CONTINUOUS:
            inputs, target, groups = default_collate(self.samples)
            outputs, target = network(inputs).double().numpy(), target.numpy()
        else:
            groups = torch.stack([sample["group"] for sample in self.samples])
            outputs, target = np.empty((2, SIZE), dtype=object)
            for row, sample in enumerate(self.samples):
                tokens = torch.atleast_2d(sample["input_ids"])
                outputs[row] = network(tokens, torch.ones_like(tokens))["logits"].double()
                target[row] = sample.get("labels")
        score = globals()[f"_{self.name}"]
        whole, parts = score(outputs, target), [score(outputs[groups == g], target[groups == g]) for g in range(3)]
        key, worst = _WORST[self.name]
        whole[f"worst_group_{key}"] = worst(part[key] for part in parts)
        if self.name in ("binary", "multilabel"):
            whole["worst_group_class_accuracy"] = min(part["worst_class_accuracy"] for part in parts)
        if self.name == "multilabel":
            del whole["worst_class_accuracy"]
        return whole


def problem(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        groups = torch.arange(SIZE) % 3
        if name not in CONTINUOUS:
            samples = [_text(name, 3 + row % 4, group) for row, group in enumerate(groups)]
            return Problem(
                name, samples, Tokens(VOCABULARY, pooled=False) if name == "causal_lm" else Tokens(1, pooled=True)
            )
        inputs = torch.rand(SIZE, 3, 4, 6)
        signal = inputs[:, :, 0, 0]
        if name == "segmentation":
            target = inputs.argmax(1).masked_fill(torch.rand(SIZE, 4, 6) < 0.2, 255)
            target[1] = 255
            network = nn.Sequential(nn.Conv2d(3, 5, 1), nn.Tanh(), nn.Conv2d(5, 3, 1, bias=False))
        else:
            target = {"binary": (signal[:, 0] > 0.5).long(), "multilabel": (signal > 0.6).float()}.get(name, 3 * signal)
            network = nn.Sequential(
                nn.Flatten(), nn.Linear(72, 5), nn.Tanh(), nn.Linear(5, target[0].numel(), bias=False)
            )
        return Problem(name, list(zip(inputs, target, groups, strict=True)), network)


def _text(name, length, group):
    tokens = torch.randint(VOCABULARY, (length,) if name == "causal_lm" else (2, length))
    labels = tokens.masked_fill(torch.arange(length) < 2, -100)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels, "group": group}


def _sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def _recalls(target, preds):
    return metrics.recall_score(target, preds, average=None, labels=np.unique(target))


def _binary(logits, target):
    preds = (logits[:, 0] > 0).astype(int)
    return {
        "loss": metrics.log_loss(target, _sigmoid(logits[:, 0]), labels=[0, 1]),
        "accuracy": metrics.accuracy_score(target, preds),
        "balanced_accuracy": _recalls(target, preds).mean(),
        "worst_class_accuracy": _recalls(target, preds).min(),
    }


def _multilabel(logits, target):
    preds, present = (logits > 0).astype(int), target.any(0)
    return {
        "loss": metrics.log_loss(target.ravel(), _sigmoid(logits).ravel()),
        "accuracy": 1 - metrics.hamming_loss(target, preds),
        "macro_f1": metrics.f1_score(target, preds, average="macro", zero_division=np.nan),
        "mean_average_precision": metrics.average_precision_score(target[:, present], logits[:, present]),
        "worst_class_accuracy": min(_recalls(*pair).min() for pair in zip(target.T, preds.T, strict=True)),
    }


def _regression(values, target):
    squared = metrics.mean_squared_error(target, values)
    return {"loss": squared, "mae": metrics.mean_absolute_error(target, values), "rmse": squared**0.5}


def _segmentation(logits, masks):
    kept, probabilities = masks != 255, torch.tensor(logits).softmax(1).movedim(1, -1).numpy()
    losses = [
        metrics.log_loss(mask[rows], own[rows], labels=range(3))
        for mask, own, rows in zip(masks, probabilities, kept, strict=True)
        if rows.any()
    ]
    ious = metrics.jaccard_score(masks[kept], logits.argmax(1)[kept], average=None)
    return {"loss": np.mean(losses), "mean_iou": ious.mean(), "worst_class_iou": ious.min()}


def _causal_lm(logits, labels):
    surprises = [
        [-own[0, place - 1].log_softmax(0)[token].item() for place, token in enumerate(tokens) if token >= 0]
        for own, tokens in zip(logits, labels, strict=True)
    ]
    return {
        "loss": np.mean([np.mean(own) for own in surprises]),
        "perplexity": np.exp(np.concatenate(surprises).mean()),
    }


def _preference(rewards, _):
    margins = np.array([(own[0] - own[1]).item() for own in rewards])
    return {"loss": -np.log(_sigmoid(margins)).mean(), "accuracy": (margins > 0).mean()}


_WORST = {
    "binary": ("accuracy", min),
    "multilabel": ("accuracy", min),
    "regression": ("mae", max),
    "segmentation": ("mean_iou", min),
    "causal_lm": ("perplexity", max),
    "preference": ("accuracy", min),
}
