"""Guards for extra passes through a network, which must leave no trace on its training."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils import checkpoint


@contextmanager
def frozen_statistics(model: nn.Module) -> Iterator[None]:
    """Normalisation layers compute as usual but do not update their running statistics."""
    layers = [(layer, layer.momentum) for layer in _tracking_layers(model)]
    for layer, _ in layers:
        # BatchNorm obeys the flag; InstanceNorm updates whenever it has buffers, and obeys the momentum.
        layer.track_running_stats, layer.momentum = False, 0.0
    try:
        with recomputing_through(lambda again: frozen_statistics(model)(again)()) if layers else nullcontext():
            yield
    finally:
        for layer, momentum in layers:
            layer.track_running_stats, layer.momentum = True, momentum


@contextmanager
def spare_statistics(model: nn.Module) -> Iterator[None]:
    """Normalisation layers update copies of their running statistics, which are then dropped."""
    kept = [(layer, *item) for layer in _tracking_layers(model) for item in layer.named_buffers(recurse=False)]
    for layer, name, buffer in kept:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in kept:
            setattr(layer, name, buffer)


def recomputing_through(run: Callable[[Callable[[], Any]], Any]) -> AbstractContextManager[Any]:
    """What activation checkpointing drops inside the block is later computed again by `run(function)`.

    The backward pass comes after a temporary state has ended, and `run` brings that state back.
    """
    # torch's own `context_fn` is open only to the network that calls `checkpoint`.
    make = checkpoint._CheckpointFrame

    def frame(recompute: Callable[..., None], *args: Any, **kwargs: Any) -> Any:
        return make(lambda *inputs: run(partial(recompute, *inputs)), *args, **kwargs)

    return patch.object(checkpoint, "_CheckpointFrame", frame)


def _tracking_layers(model: nn.Module) -> list[_BatchNorm | _InstanceNorm]:
    norms = (layer for layer in model.modules() if isinstance(layer, _BatchNorm | _InstanceNorm))
    return [layer for layer in norms if layer.training and layer.track_running_stats]


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, then give every submodule its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            # Through `train`, in which layers undo what they did on entering eval mode, such as merging an adapter.
            if module.training != training:
                module.train(training)
            module.training = training


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Whatever is drawn inside, on the CPU or on `device`, is drawn again afterwards."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed torch on the CPU and on `device` alone; `torch.manual_seed` is too slow for every step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        # `manual_seed` goes to the current device, which need not be this one. MPS has only one.
        with nullcontext() if device.type == "mps" else backend.device(device):
            backend.manual_seed(seed)


def uncompiled() -> AbstractContextManager[Any]:
    """Enter this with any temporary hook: a graph that torch.compile made earlier would silently skip it."""
    return torch.compiler.set_stance("force_eager")
