"""Features on disk, so that they need not fit in memory and an interrupted run does not compute them again."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_robust.workflows._ranks import Ranks

#: A split's features are read into memory up to this size, and mapped from disk beyond it.
MEMORY_BYTES = 2**30
_KEY_BYTES = 32


def stored_features(
    path: Path, batches: Iterable[tuple[Any, int]], compute: Callable[[Any], Tensor], weights: Iterable[Tensor] = ()
) -> Tensor:
    """The rows that `compute` gives for each batch of inputs, which comes with its size.

    An earlier run's rows are reused for as long as the inputs and the `weights` are the same bytes. The first batch is
    always computed, and its result is part of every key, so rows from other code or other preprocessing are not.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    rows, width, chain = 0, 0, hashlib.sha256()
    for weight in weights:
        if weight.layout == torch.strided and not (weight.is_quantized or weight.is_meta):
            chain.update(_bytes(weight))
    with path.open("a+b") as values, path.with_suffix(".keys").open("a+b") as keys:
        keys.seek(0)
        known, whole = keys.read(), path.stat().st_size
        for index, (inputs, size) in enumerate(batches):
            apply_to_collection(inputs, Tensor | str, lambda part: chain.update(_bytes(part)))  # type: ignore[arg-type]
            features = None if index else compute(inputs)
            if features is not None:
                width = features.shape[1]
                chain.update(_bytes(features))
            start, rows = 4 * width * rows, rows + size
            if known[index * _KEY_BYTES :][:_KEY_BYTES] == chain.digest() and 4 * width * rows <= whole:
                continue
            known = b""
            keys.truncate(index * _KEY_BYTES)
            values.truncate(start)
            values.write(_bytes(compute(inputs) if features is None else features))
            values.flush()
            keys.write(chain.digest())
            keys.flush()
    return _load(path, rows, width)


def shared_features(path: Path, batches: Iterable[tuple[Tensor, int]], ranks: Ranks) -> Tensor:
    """The features that every rank receives in `batches`, in one file for each machine."""
    if ranks.local_rank == 0:
        features = stored_features(path, batches, lambda values: values)
    else:
        deque(batches, maxlen=0)
    rows, width = ranks.on_first(lambda: tuple(features.shape))
    features = _load(path, rows, width) if ranks.local_rank else features
    # The file may be replaced as soon as all have it.
    ranks.gather(lambda: None)
    return features


def _load(path: Path, rows: int, width: int) -> Tensor:
    if 4 * width * rows > MEMORY_BYTES:
        return torch.from_numpy(np.memmap(path, np.float32, "c", shape=(rows, width)))
    return torch.from_numpy(np.fromfile(path, np.float32, rows * width).reshape(rows, width))


def _bytes(part: Tensor | str) -> Any:
    if isinstance(part, str):
        return repr(part).encode()
    return part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
