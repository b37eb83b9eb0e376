"""Running a network for an attack without leaving a trace on it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._passes import evaluation_mode, forked_rng

Network = Callable[[Tensor], Tensor]


def ordinary(tensor: Tensor) -> Tensor:
    """`tensor` cut from its graph, in a form that autograd may save. Call this outside inference mode."""
    return tensor.detach().clone() if tensor.is_inference() else tensor.detach()


@contextmanager
def isolated(model: Network, device: torch.device, *, full_precision: bool) -> Iterator[None]:
    """Inside, `model` is in eval mode and differentiable in its inputs alone, and random draws are undone."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(forked_rng(device))
        if full_precision:
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if isinstance(model, nn.Module):
            stack.enter_context(evaluation_mode(model))
            stack.enter_context(_constant_tensors(model, full_precision))
            # cuDNN refuses the backward pass of a recurrent layer in eval mode.
            if any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
        yield


@contextmanager
def _constant_tensors(model: nn.Module, full_precision: bool) -> Iterator[None]:
    # `functional_call` would do this for one call, at a cost that small networks would feel in every step.
    originals: list[tuple[Any, str, Tensor]] = []
    try:
        for module in model.modules():
            stores: tuple[Any, ...] = (module._parameters, module._buffers, vars(module))
            for store in stores:
                for name, tensor in [item for item in store.items() if isinstance(item[1], Tensor)]:
                    widen = full_precision and tensor.is_floating_point() and tensor.element_size() < 4
                    if not nn.parameter.is_lazy(tensor) and (widen or tensor.requires_grad or tensor.is_inference()):
                        originals.append((store, name, tensor))
                        store[name] = ordinary(tensor).float() if widen else ordinary(tensor)
        yield
    finally:
        for store, name, tensor in originals:
            store[name] = tensor
