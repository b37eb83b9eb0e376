"""What it costs to record a split, and to restore it after the rows were shuffled."""

import json
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.harness import Figure, call_seconds
from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import Source, SourceData, Split

SAMPLES, FEATURES = 1_000_000, 20


class _Rows(Source):
    def __init__(self, samples: Split, *, is_benchmark: bool = False) -> None:
        self.samples, self.is_benchmark = samples, is_benchmark

    def load(self) -> SourceData:
        return SourceData(train=self.samples, class_names=["no", "yes"])


def run(device: torch.device) -> Iterator[Figure]:
    samples = Split(torch.randn(SAMPLES, FEATURES), torch.randint(2, (SAMPLES,)))
    shuffled = samples.select(torch.randperm(SAMPLES))

    def set_up(source: Source, split: Any = None) -> SourceDataModule:
        data = SourceDataModule(source)
        data.keep_split(split, training=False)
        with warnings.catch_warnings(action="ignore"):
            data.setup()
        return data

    record = set_up(_Rows(samples)).record_split(private=False)
    calls = {
        "draw": lambda: set_up(_Rows(samples, is_benchmark=True)),
        "record": lambda: set_up(_Rows(samples)).record_split(private=False),
        "restore": lambda: set_up(_Rows(shuffled), record),
    }
    seconds = call_seconds(calls, torch.device("cpu"), rounds=2)
    for name in ("record", "restore"):
        yield Figure(f"A split of a million rows: time to {name} over time to draw", seconds[name] / seconds["draw"])
    yield Figure("A split of a million rows: size in a checkpoint", len(json.dumps(record)) / SAMPLES, "bytes/sample")
