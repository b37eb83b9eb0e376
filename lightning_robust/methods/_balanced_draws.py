"""A second stream of training samples, in which every class is equally likely."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.utils.data import WeightedRandomSampler

from lightning_robust._labels import hard_labels
from lightning_robust._lightning import loader_source, through_transfer_hooks
from lightning_robust._passes import forked_rng
from lightning_robust.batch import Batch
from lightning_robust.evaluation import LoaderView
from lightning_robust.methods._discovery import Discovery
from lightning_robust.methods._side_data import has_transfer_hooks
from lightning_robust.tasks import Multiclass


class BalancedDraws:
    """Reads the training dataset as its own dataloader does, with its augmentation, but class-balanced.

    Drawing from the batch instead would not do: with many classes, most batches hold none of the rare ones.
    """

    def __init__(self, module: LightningModule, unpack: Callable[[Any], Batch]) -> None:
        self._module, self._unpack = module, unpack
        with forked_rng(torch.device("cpu")):
            self._view = LoaderView(loader := loader_source(module.trainer, "fit").dataloader())
            self._view.samples("A class-balanced draw")
            target, _ = Discovery(lambda: loader, unpack, task=Multiclass(), private=False).read_labels(
                with_groups=False
            )
        labels = hard_labels(target)
        self._chances = 1 / labels.bincount()[labels].double()
        self._batches: Iterator[Any] | None = None

    def draw(self, size: int) -> Batch:
        """The next `size` samples, on any device. After a `restart`, torch's random state seeds the stream."""
        if self._batches is None:
            self._batches = self._stream(size, torch.Generator().manual_seed(int(torch.randint(2**62, ()))))
        batch = next(self._batches)
        drawn = self._unpack(through_transfer_hooks(self._module, batch) if has_transfer_hooks(self._module) else batch)
        if len(drawn.target) == size:
            return drawn
        return drawn.select(torch.arange(size) % len(drawn.target))

    def restart(self) -> None:
        """End the stream and its workers."""
        self._batches = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the module must not drag the data along; its own `fit` sets up new draws.
        return {"_batches": None}

    def _stream(self, size: int, generator: torch.Generator) -> Iterator[Any]:
        draws = size * (len(self._chances) // size + 1)
        sampler = WeightedRandomSampler(self._chances, draws, generator=generator)  # type: ignore[arg-type]
        loader = self._view.dataloader(size, sampler=sampler, generator=generator)
        while True:
            yield from loader
