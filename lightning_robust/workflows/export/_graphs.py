"""The network as a graph with a dynamic batch, and the check that every exported form has to pass."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

# As a share of the largest logit. Runtimes sum in other orders, which deep networks amplify.
TOLERANCE = 1e-3


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise ImportError(
            f"ONNX needs {', '.join(missing)}. Run `pip install onnx onnxruntime onnxscript`, or turn `onnx` off."
        )


def save_onnx(
    module: nn.Module, example: Tensor, path: Path, metadata: Mapping[str, str]
) -> Callable[[Tensor], Tensor]:
    """Write the file, and return a function that runs it in ONNX Runtime."""
    import onnxruntime

    with _exporting("ONNX", "Turn `onnx` off to export the weights alone."):
        program = torch.onnx.export(
            module,
            (example,),
            input_names=["inputs"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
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
    return lambda inputs: torch.from_numpy(session.run(None, {"inputs": inputs.numpy()})[0])


def save_program(module: nn.Module, example: Tensor, path: Path) -> Callable[[Tensor], Tensor]:
    """Write the file with `torch.export`, and return what loading it gives."""
    with _exporting("torch.export", "Keep the network's own code, and save `state_dict()` with torch.save."):
        program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        # The example may be a real sample, and the file would keep it.
        program.example_inputs = (torch.zeros_like(example),), {}
        _blank_unused_state(program)
        torch.export.save(program, path)
        return torch.export.load(path).module()


def largest_error(exported: Callable[[Tensor], Tensor], batches: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """How far the logits of `exported` are from those expected, as a share of the largest; infinite if unlike."""
    errors = []
    for inputs, wanted in zip(batches, expected, strict=True):
        logits = exported(inputs.clone())
        if logits.shape != wanted.shape:
            return torch.inf
        errors.append(((logits - wanted).abs().max() / wanted.abs().max().clamp_min(1e-6)).nan_to_num(torch.inf))
    return float(max(errors))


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
