"""Networks whose weights FSDP2 divides among the ranks. Every rank must make these calls in the same order."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._distributed import broadcast_from_first_rank, gather_objects, rank, sum_over_ranks, world_size

# torch's FSDP is imported where it is used: some builds of torch lack it.


def is_sharded(network: nn.Module) -> bool:
    return bool(_units(network))


def whole(value: Any) -> Any:
    """All of a tensor that may be sharded."""
    return value.detach().full_tensor() if hasattr(value, "full_tensor") else value


def sharded_like(values: Tensor, weight: Any) -> Tensor:
    """This rank's share of `values`, which all ranks hold, if `weight` is sharded."""
    if not hasattr(weight, "full_tensor"):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None)


def joined_over_ranks(values: Tensor) -> Tensor:
    """Every rank's ``(B,)`` values as one batch, whose gradient is right once the ranks' gradients are averaged."""
    sizes = gather_objects(len(values))
    margins = sum(sizes[: rank()]), sum(sizes[rank() + 1 :])
    own = nn.functional.pad(values, margins)
    joined = sum_over_ranks(own)
    return joined + world_size() * (own - own.detach()) if own.requires_grad else joined


def reshard(module: nn.Module) -> None:
    """Free whatever a forward pass has left gathered."""
    for unit in _units(module):
        unit.reshard()


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Inside, every rank holds the whole weights, to read only, so that each can make passes of its own."""
    units = _units(module)
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.set_reshard_after_backward(False, recurse=False)
        unit.unshard()
    yield
    for unit in units:
        unit.set_reshard_after_forward(unit.frees_after_forward, recurse=False)
        unit.set_reshard_after_backward(True, recurse=False)
        unit.reshard()


class Shards:
    """Shards `network` in place, starting from rank 0's weights, until `join` makes it an ordinary one again.

    Each of its repeated blocks is gathered only while it runs, and the rest from the forward pass to the backward one.

    Args:
        network: Its weights may be on the host. They reach the device one block at a time.
        mesh: The ranks.
        device: This rank's.
        read: Layers whose activations a loss may use without the output of the block around them. FSDP would not
            gather that block for the backward pass, so it stays with the rest.
    """

    def __init__(self, network: nn.Module, mesh: Any, device: torch.device, read: Collection[nn.Module] = ()) -> None:
        from torch.distributed.fsdp import fully_shard

        self._network = network
        self._weights = [(layer, *item) for layer in network.modules() for item in _own_weights(layer)]
        before = {layer: (type(layer), set(vars(layer))) for layer in network.modules()}
        uses = Counter(weight for _, weight in network.named_parameters(remove_duplicate=False))
        blocks = [block for block in _blocks(network) if _stands_alone(block, uses, read)]
        is_trained = any(weight.requires_grad for weight in uses)
        for unit in (*blocks, network):
            originals = [weight for weight in unit.parameters() if weight in uses]
            for weight in originals:
                weight.data, weight.grad = weight.data.to(device), None
                broadcast_from_first_rank([weight])
            frees = unit is not network or not is_trained
            fully_shard(unit, mesh=mesh, reshard_after_forward=frees)
            unit.frees_after_forward = frees  # type: ignore[assignment]
            for weight in originals:
                weight.data = weight.new_empty(0)
        broadcast_from_first_rank(network.buffers())
        self._changes = [(layer, kind, set(vars(layer)) - names) for layer, (kind, names) in before.items()]

    def join(self) -> None:
        """Put the whole weights, on the host, back into the parameters that the network came with."""
        # torch has no public way back from `fully_shard`.
        from torch.distributed._composable_state import _module_state_mapping

        reshard(self._network)
        for layer, name, original in self._weights:
            original.data = whole(getattr(layer, name)).cpu()
            vars(original).pop("_fsdp_orig_uid", None)
            setattr(layer, name, original)
        for layer, kind, added in self._changes:
            layer.__class__ = kind
            _module_state_mapping.pop(layer, None)
            for name in added:
                del vars(layer)[name]
            _remove_fsdp_hooks(layer)


def _units(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if hasattr(type(layer), "reshard")]


def _own_weights(layer: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return layer.named_parameters(recurse=False, remove_duplicate=False)


def _blocks(layer: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that a list repeats. Those further in may be experts, which not every rank runs."""
    kinds = Counter(map(type, layer.children()) if isinstance(layer, nn.ModuleList | nn.Sequential) else ())
    for child in layer.children():
        is_callable = type(child).forward is not nn.Module.forward
        if kinds[type(child)] > 1 and is_callable and list(child.children()):
            yield child
        else:
            yield from _blocks(child)


def _stands_alone(block: nn.Module, uses: Counter[nn.Parameter], read: Collection[nn.Module]) -> bool:
    own = Counter(weight for _, weight in block.named_parameters(remove_duplicate=False))
    is_read_inside = any(layer in read for layer in block.modules() if layer is not block)
    return bool(own) and not is_read_inside and all(uses[weight] == count for weight, count in own.items())


def _remove_fsdp_hooks(layer: nn.Module) -> None:
    stores = [store for name, store in vars(layer).items() if "_hooks" in name and isinstance(store, dict)]
    for key, hook in [item for store in stores for item in store.items()]:
        if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
            for store in stores:
                store.pop(key, None)
