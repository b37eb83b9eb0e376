"""Private heads on frozen MiniLM for Banking77: ``python -m studies.privacy.banking77 FOLDER``.

The recipe reads nothing but the names of the classes, ε and the number of records, which it takes as public.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust import DPSGD, ERM, privacy
from lightning_robust.callbacks import LongTailEvaluation
from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import FrozenFeatures, Table
from lightning_robust.models import build_model, forward_with_features
from lightning_robust.reports import compare

ENCODER = "hf:sentence-transformers/all-MiniLM-L6-v2"
SAMPLE_RATE, EPOCHS, BOUND, RECORDS_PER_RATE, START_SCALE = 0.25, 15, 0.2, 1500, 10.0


class NamedHead(nn.Module):
    """A linear head on centred unit-length features, whose row for a class starts at the features of its name."""

    centre: Tensor

    def __init__(self, names: Tensor, *, reads_names: bool = True) -> None:
        super().__init__()
        names = F.normalize(names) * reads_names
        self.register_buffer("centre", names.mean(0))
        self.head = nn.Linear(names.shape[1], len(names), bias=False)
        self.head.weight.data = START_SCALE * F.normalize(names - self.centre)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(F.normalize(F.normalize(features) - self.centre))


def private_head(names: Tensor, epsilon: float, records: int, clipping: Any, speed: float = 1.0, **head: bool) -> DPSGD:
    optimizer = partial(torch.optim.SGD, lr=speed * epsilon * records / RECORDS_PER_RATE, momentum=0.9)
    options = {"target_epsilon": epsilon, "target_delta": 1e-5, "sample_rate": SAMPLE_RATE, "optimizer": optimizer}
    return DPSGD(NamedHead(names, **head), clipping=clipping(), **options)


def plain_head(names: Tensor, learning_rate: float = 0.1) -> ERM:
    return ERM(NamedHead(names), learning_rate=learning_rate)


def main(folder: Path, output_dir: Path = Path("runs/privacy/banking77"), stage: str = "test", seeds: int = 5) -> None:
    """Print the table.

    Args:
        folder: Holds ``train.csv`` and ``test.csv``.
        output_dir: Where the runs go.
        stage: Score on the ``test`` or the ``val`` set.
        seeds: How many runs of each method.
    """
    texts = Table(folder / "train.csv", test_path=folder / "test.csv", text="text", target="category")
    data = SourceDataModule(FrozenFeatures(texts, model=ENCODER, cache_dir="runs/features"), batch_size=512)
    data.setup()
    with torch.no_grad():
        encoder = build_model(ENCODER, (), 2, pretrained=True).eval()
        names = forward_with_features(encoder, [name.replace("_", " ") for name in data.class_names])[1]
    constant = partial(privacy.ConstantClipping, BOUND)
    variants: dict[str, dict[str, Any]] = {
        "head from zero": {"clipping": constant, "reads_names": False},
        "floor 0.1": {"clipping": privacy.BoundedAdaptiveClipping},
        "unbounded": {"clipping": partial(privacy.BoundedAdaptiveClipping, lower_bound=0.0)},
    }
    methods: dict[str, Any] = {}
    for epsilon in (1.0, 3.0):
        make = partial(private_head, names, epsilon, len(data.train_set))
        methods[f"ε = {epsilon:g}, recipe"] = partial(make, constant)
        for name, options in variants.items():
            speeds = [{"speed": speed} for speed in (0.5, 1.0, 2.0)]
            methods[f"ε = {epsilon:g}, {name}"] = {"model": partial(make, **options), "candidates": speeds}
    rates = [{"learning_rate": rate} for rate in (0.01, 0.03, 0.1)]
    methods["not private"] = {"model": partial(plain_head, names), "candidates": rates}
    # The true counts are private, and the worst tenth does not depend on them.
    evaluation = LongTailEvaluation(class_counts=[1] * len(names))
    trainer = {"max_epochs": EPOCHS, "limit_val_batches": 0, "callbacks": [evaluation]}
    metrics = ["balanced_accuracy", "worst_tenth_accuracy", "epsilon"]
    compare(methods, data, trainer=trainer, seeds=seeds, stage=stage, metrics=metrics, output_dir=output_dir)


if __name__ == "__main__":
    auto_cli(main)
