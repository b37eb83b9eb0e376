"""The same model on every rank's device."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_robust.workflows._ranks import Ranks


@contextmanager
def placed(model: Any, ranks: Ranks) -> Iterator[Any]:
    """Inside, `model` is on this rank's device with rank zero's buffers. Afterwards it is as it was."""
    if ranks.device is None or not isinstance(model, nn.Module):
        yield model
        return
    # Its forward pass would wait for the other ranks, which have other numbers of batches.
    model = model.module if isinstance(model, DistributedDataParallel) else model
    tensors = list(chain(model.parameters(), model.buffers()))
    if len({own.device for own in tensors}) > 1 or any(hasattr(own, "device_mesh") for own in tensors):
        raise ValueError("The model is spread over several devices already. Leave out `devices` and `accelerator`.")
    ranks.require_same("weights", lambda: digest(list(model.parameters())))
    with ExitStack() as stack:
        if tensors and tensors[0].device != ranks.device:
            stack.callback(_move, model, tensors[0].device)
            _move(model, ranks.device)
        if ranks.size > 1:
            # After training under DDP, each rank's BatchNorm statistics differ by its last batch.
            own = _values(model.buffers())
            stack.callback(lambda: _overwrite(model.buffers(), own))
            _overwrite(model.buffers(), ranks.on_first(lambda: own))
        yield model


def copy_from_first_rank(model: nn.Module, ranks: Ranks) -> None:
    """Give `model` the weights and buffers that it has on rank zero."""
    if ranks.size > 1:
        tensors = [*model.parameters(), *model.buffers()]
        _overwrite(tensors, ranks.on_first(lambda: _values(tensors)))


def digest(values: Any) -> str:
    """Of the tensors and texts in a collection."""
    hashed = hashlib.sha256()

    def add(part: Any) -> None:
        is_text = isinstance(part, str)
        hashed.update(
            repr(part).encode() if is_text else part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        )

    apply_to_collection(values, (Tensor, str), add)
    return hashed.hexdigest()


def _move(model: nn.Module, device: torch.device) -> None:
    with torch.inference_mode(False):
        model.to(device)


def _values(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


@torch.inference_mode()  # Some may have been made in it.
def _overwrite(tensors: Iterable[Tensor], values: list[Tensor]) -> None:
    for tensor, own in zip(tensors, values, strict=True):
        if not torch.equal(tensor.cpu(), own):
            tensor.copy_(own)
