"""Private biases and LoRA in MiniLM's last block: ``python -m studies.privacy.banking77_adapters FOLDER``.

The head follows the recipe of `studies.privacy.banking77`. The adapters' constants came from trials on
validation texts, which ε does not cover.
"""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from lightning_robust import DPSGD, privacy
from lightning_robust.callbacks import LongTailEvaluation
from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import Table
from lightning_robust.models import BiasOnly, LoRA
from lightning_robust.reports import compare
from studies.precision import fastest
from studies.privacy.banking77 import BOUND, ENCODER, EPOCHS, RECORDS_PER_RATE, SAMPLE_RATE, NamedHead

LENGTH = 48
#: Each adapter, its gain (see `private_adapter`), and its share of the head's rate.
ADAPTERS: dict[str, tuple[Any, float, float]] = {
    "biases": (BiasOnly, 20.0, 0.003),
    "LoRA": (partial(LoRA, rank=4, targets=["query", "value"]), 8.0, 0.02),
}


class LastBlock(nn.Module):
    """A copy of an encoder's last block, then the mean over the tokens and a `NamedHead`."""

    def __init__(self, encoder: Any, names: dict[str, Tensor]) -> None:
        super().__init__()
        self.block, self.gain = copy.deepcopy(encoder.encoder.layer[-1]), 1.0
        with torch.no_grad():
            self.named = NamedHead(self.features(**names))

    def features(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        weights = attention_mask[..., None].float()
        outputs = self.block(states.float(), -1e4 * (1 - weights.mT[:, None]))
        return (outputs * weights).sum(1) / weights.sum(1).clamp(min=1)

    def forward(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        return self.gain * self.named(self.features(states, attention_mask))


@torch.no_grad()
def early_states(encoder: Any, tokenizer: Any, texts: list[str]) -> dict[str, Tensor]:
    """What enters the last block, padded to `LENGTH`."""
    order, states = torch.tensor([len(text) for text in texts]).argsort(), []
    encode = partial(tokenizer, truncation=True, max_length=LENGTH, return_tensors="pt")
    for rows in order.split(64):
        own = encoder(**encode([texts[row] for row in rows], padding=True), output_hidden_states=True).hidden_states[-2]
        states.append(F.pad(own, (0, 0, 0, LENGTH - own.shape[1])).half())
    mask = encode(texts, padding="max_length")["attention_mask"]
    return {"states": torch.cat(states)[order.argsort()], "attention_mask": mask}


def private_adapter(network: LastBlock, kind: str, epsilon: float, records: int) -> DPSGD:
    adapter, gain, share = ADAPTERS[kind]
    network = copy.deepcopy(network).train()
    network.block.requires_grad_(False)
    adapter().apply(network, head="named.head")
    rate, head = epsilon * records / RECORDS_PER_RATE, network.named.head.weight
    # The head and the adapter are clipped together. Smaller weights behind a gain give the head more of the bound.
    network.gain, head.data = gain, head.data / gain

    def optimizer(weights: Any) -> torch.optim.Optimizer:
        adapted = {"params": [weight for weight in weights if weight is not head], "lr": share * rate}
        return torch.optim.SGD([{"params": [head]}, adapted], lr=rate / gain, momentum=0.9)

    options: dict[str, Any] = {"target_epsilon": epsilon, "target_delta": 1e-5, "sample_rate": SAMPLE_RATE}
    return DPSGD(network, clipping=privacy.ConstantClipping(gain * BOUND), optimizer=optimizer, **options)


class States(LightningDataModule):
    def __init__(self, train: Any, val: Any, test: Any) -> None:
        super().__init__()
        self.train, self.val, self.test = train, val, test

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, 512)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, 256)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, 256)


def prepare(folder: Path) -> tuple[LastBlock, States]:
    name = ENCODER.removeprefix("hf:")
    # On a CPU, fused attention is slow to differentiate for short texts.
    options = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "attn_implementation": "eager"}
    encoder = AutoModel.from_pretrained(name, **options).eval()
    read = partial(early_states, encoder, AutoTokenizer.from_pretrained(name))
    texts = SourceDataModule(Table(folder / "train.csv", test_path=folder / "test.csv", text="text", target="category"))
    texts.setup()
    splits = []
    for split in (texts.train_set, texts.val_set, texts.test_set):
        own, labels = zip(*(split[row][:2] for row in range(len(split))), strict=True)
        columns = read(list(own))
        splits.append([({key: columns[key][row] for key in columns}, label) for row, label in enumerate(labels)])
    return LastBlock(encoder, read([name.replace("_", " ") for name in texts.class_names])), States(*splits)


def main(
    folder: Path, output_dir: Path = Path("runs/privacy/banking77_adapters"), stage: str = "test", seeds: int = 3
) -> None:
    """Print the table.

    Args:
        folder: Holds ``train.csv`` and ``test.csv``.
        output_dir: Where the runs go.
        stage: Score on the ``test`` or the ``val`` set.
        seeds: How many runs of each method.
    """
    network, data = prepare(folder)
    methods = {
        f"ε = {epsilon:g}, {kind}": partial(private_adapter, network, kind, epsilon, len(data.train))
        for epsilon in (3.0, 1.0)
        for kind in ADAPTERS
    }
    evaluation = LongTailEvaluation(class_counts=[1] * network.named.head.out_features)
    trainer = {"max_epochs": EPOCHS, "limit_val_batches": 0, "plugins": fastest(), "callbacks": [evaluation]}
    metrics = ["balanced_accuracy", "worst_tenth_accuracy", "epsilon"]
    compare(methods, data, trainer=trainer, seeds=seeds, stage=stage, metrics=metrics, output_dir=output_dir)


if __name__ == "__main__":
    auto_cli(main)
