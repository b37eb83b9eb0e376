"""The network as a graph with a dynamic batch, and the check that every exported form has to pass."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._labels import unwrap_logits
from lightning_robust.batch import call_network
from lightning_robust.tasks import Segmentation, Task
from lightning_robust.workflows.export._examples import Examples

# As a share of the largest logit. Runtimes sum in other orders, which deep networks amplify.
TOLERANCE = 1e-3


class PlainCall(nn.Module):
    """`network` with tensors in, in the order of the examples, and one tensor out."""

    def __init__(self, network: nn.Module, examples: Examples, task: Task) -> None:
        super().__init__()
        self.network, self.keywords, self.task, self.training = network, examples.keywords, task, False

    def forward(self, *tensors: Tensor) -> Any:
        inputs = dict(zip(self.keywords, tensors, strict=True)) if self.keywords else tensors[0]
        if isinstance(self.task, Segmentation):  # The task brings the outputs to the images' size.
            return self.task.outputs(self.network, inputs)
        return unwrap_logits(call_network(self.network, inputs))


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise ImportError(
            f"ONNX needs {', '.join(missing)}. Run `pip install 'lightning-robust[onnx]'`, or set `onnx` to false."
        )


def save_onnx(module: nn.Module, examples: Examples, path: Path, metadata: Mapping[str, str]) -> Callable[..., Tensor]:
    """Write the file, and return a function that runs it in ONNX Runtime."""
    import onnxruntime

    with _exporting("ONNX", "Turn `onnx` off to export the weights alone."):
        program = torch.onnx.export(
            module,
            examples.traced,
            input_names=examples.names,
            output_names=["logits"],
            dynamic_shapes=_dynamic_shapes(module, examples.axes),
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props.update(metadata)
        # The exporter notes each node's stack trace, with the paths of this machine.
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()
        program.save(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> Tensor:
        arrays = {name: values.numpy() for name, values in zip(examples.names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, arrays)[0])

    return run


def save_program(module: nn.Module, examples: Examples, path: Path) -> Callable[..., Tensor]:
    """Write the file with `torch.export`, and return what loading it gives."""
    with _exporting("torch.export", "Keep the network's own code, and save `state_dict()` with torch.save."):
        axes = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in examples.axes]
        program = torch.export.export(module, examples.traced, dynamic_shapes=_dynamic_shapes(module, axes))
        # The example may be a real sample, and the file would keep it.
        program.example_inputs = tuple(map(torch.zeros_like, examples.traced)), {}
        _blank_unused_state(program)
        torch.export.save(program, path)
        return torch.export.load(path).module()


def largest_error(exported: Callable[..., Tensor], examples: Examples, expected: Sequence[Tensor]) -> float:
    """How far the logits of `exported` are from those expected, as a share of the largest; infinite if unlike."""
    errors = []
    for inputs, wanted in zip(examples.checked, expected, strict=True):
        logits = exported(*map(torch.clone, inputs))
        if logits.shape != wanted.shape:
            return torch.inf
        errors.append(((logits - wanted).abs().max() / wanted.abs().max().clamp_min(1e-6)).nan_to_num(torch.inf))
    return float(max(errors))


def _dynamic_shapes(module: nn.Module, axes: Sequence[Any]) -> tuple[Any, ...]:
    return (tuple(axes),) if isinstance(module, PlainCall) else tuple(axes)


def _blank_unused_state(program: torch.export.ExportedProgram) -> None:
    """A program keeps all of a module's tensors, and those that only training uses may hold records' features."""
    used = {node.name for node in program.graph.nodes if node.users}
    for spec in program.graph_signature.input_specs:
        for store in (program.state_dict, program.constants):
            if spec.arg.name not in used and isinstance(value := store.get(spec.target or ""), Tensor):
                blank = torch.zeros_like(value)
                store[spec.target or ""] = nn.Parameter(blank, False) if isinstance(value, nn.Parameter) else blank


@contextmanager
def _exporting(form: str, remedy: str) -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except OSError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0][:300]
        raise ValueError(f"The network cannot be exported with {form}: {cause} {remedy}") from error
    finally:
        logger.setLevel(level)
