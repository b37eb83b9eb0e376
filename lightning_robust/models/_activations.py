"""Reading and changing what a named layer returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_robust._passes import uncompiled
from lightning_robust.models._head import find_layer
from lightning_robust.models._recomputation import outside_checkpoints


def first_tensor(output: Any) -> Tensor:
    """`output`, or the first entry of the tuple or dict that recurrent layers and Hugging Face models return."""
    if isinstance(output, Mapping | tuple | list) and output:
        return first_tensor(next(iter(output.values() if isinstance(output, Mapping) else output)))
    if not isinstance(output, Tensor):
        raise TypeError(f"Expected a tensor of features, but got a {type(output).__name__}. Name another layer.")
    return output


@contextmanager
def recording_outputs(model: nn.Module, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Collect the last output of each named layer inside the block, in the order in which they finished."""
    outputs: dict[str, Tensor] = {}

    def record(name: str, _: nn.Module, args: Any, output: Any) -> None:
        outputs.pop(name, None)
        # A later in-place activation would change the original.
        outputs[name] = first_tensor(output).clone()

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(find_layer(model, name).register_forward_hook(partial(record, name)))
        with uncompiled() if names else nullcontext():
            yield outputs
    if silent := [name for name in names if name not in outputs]:
        raise ValueError(f"The layer {silent[0]!r} was never called in the forward pass. Name one that is.")


@contextmanager
def changing_output(model: nn.Module, name: str, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside the block, the named layer returns `change` of its output, or of the first entry of its tuple."""

    def replace(_: nn.Module, args: Any, output: Any) -> Any:
        if type(output) is tuple:
            return change(output[0]), *output[1:]
        if not isinstance(output, Tensor):
            raise TypeError(f"The layer {name!r} returns a {type(output).__name__}. Name one that returns a tensor.")
        return change(output)

    layer = find_layer(model, name)
    with layer.register_forward_hook(replace, prepend=True), outside_checkpoints([layer], repr(name)), uncompiled():
        yield
