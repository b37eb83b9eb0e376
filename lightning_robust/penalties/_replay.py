"""Running a network a second time as the very same function: with the first pass's dropout and batch statistics."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.nn.functional import all_reduce
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_robust._distributed import world_size
from lightning_robust._passes import forked_rng, frozen_statistics, uncompiled
from lightning_robust._precision import at_least_fp32
from lightning_robust.models._recomputation import outside_checkpoints


def uses_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)


class Replay:
    """Records one forward pass of `model`, so that later ones can repeat its random choices and statistics."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._norm_inputs: dict[nn.Module, list[Tensor]] = {}
        self._statistics: dict[tuple[nn.Module, int], tuple[Tensor, Tensor]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        accelerator = None if self._device.type == "cpu" else torch.get_device_module(self._device)
        self._random_state = torch.get_rng_state(), accelerator and accelerator.get_rng_state(self._device)
        # Compiled code would skip the hooks, and draws its dropout masks another way.
        with uncompiled(), ExitStack() as hooks:
            for layer in self._model.modules():
                if uses_batch_statistics(layer):
                    self._norm_inputs[layer] = []
                    hooks.enter_context(
                        layer.register_forward_pre_hook(lambda norm, args: self._norm_inputs[norm].append(args[0]))
                    )
            hooks.enter_context(outside_checkpoints(self._norm_inputs, "BatchNorm"))
            yield

    @contextmanager
    def replaying(self) -> Iterator[None]:
        with uncompiled(), ExitStack() as stack:
            stack.enter_context(forked_rng(self._device))
            stack.enter_context(frozen_statistics(self._model))
            on_cpu, on_accelerator = self._random_state
            torch.set_rng_state(on_cpu)
            if on_accelerator is not None:
                torch.get_device_module(self._device).set_rng_state(on_accelerator, self._device)
            for layer in self._norm_inputs:
                stack.enter_context(_with_statistics(layer, self._recorded_statistics))
            yield

    def _recorded_statistics(self, layer: Any, call: int) -> tuple[Tensor, Tensor]:
        if (layer, call) not in self._statistics:
            inputs = self._norm_inputs[layer][call]
            inputs = at_least_fp32(inputs)
            self._statistics[layer, call] = _BatchMoments.apply(inputs)
            if isinstance(layer, nn.SyncBatchNorm) and world_size() > 1:
                count = inputs.numel() // inputs.shape[1]
                self._statistics[layer, call] = _pooled(*self._statistics[layer, call], count, layer.process_group)
        return self._statistics[layer, call]


class _BatchMoments(torch.autograd.Function):
    """Each channel's mean and biased variance. Autograd's own backward would cross the batch several times."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
        axes = [0, *range(2, inputs.ndim)]
        mean = inputs.mean(axes, keepdim=True)
        ctx.save_for_backward(inputs, mean)
        return mean.flatten().clone(), (inputs - mean).square_().mean(axes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_mean: Tensor, by_variance: Tensor) -> Tensor:
        inputs, mean = ctx.saved_tensors
        count = inputs.numel() // inputs.shape[1]
        slope = 2 * by_variance.view_as(mean) / count
        return (inputs * slope).add_(by_mean.view_as(mean) / count - slope * mean)


def _pooled(mean: Tensor, variance: Tensor, count: int, group: Any) -> tuple[Tensor, Tensor]:
    """The moments of all ranks' batches together, as SyncBatchNorm uses them."""
    group = group or torch.distributed.group.WORLD
    share = count / all_reduce(mean.new_full((), count), group=group)
    overall = all_reduce(share * mean, group=group)
    return overall, all_reduce(share * (variance + (mean - overall).square()), group=group)


@contextmanager
def _with_statistics(layer: Any, statistics: Callable[[nn.Module, int], tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Make a BatchNorm layer, of any subclass, normalise by the given mean and variance.

    Running statistics pass no gradient, and the first pass's own do. So the layer runs in eval mode with neutral
    running statistics, and the real ones are folded into its weight and bias.
    """
    parameters, buffers, training = dict(layer._parameters), dict(layer._buffers), layer.training
    weight, bias, calls = layer.weight, layer.bias, 0

    def fold(*_: Any) -> None:
        nonlocal calls
        mean, variance = statistics(layer, calls)
        calls += 1
        scale = (variance + layer.eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        dtype = scale.dtype if weight is None else weight.dtype
        layer._parameters.update(weight=scale.to(dtype), bias=shift.to(dtype))
        neutral = torch.zeros_like(mean, dtype=dtype)
        layer._buffers.update(running_mean=neutral, running_var=neutral + (1 - layer.eps))

    layer.training = False
    try:
        with layer.register_forward_pre_hook(fold):
            yield
    finally:
        layer.training = training
        layer._parameters.update(parameters)
        layer._buffers.update(buffers)
