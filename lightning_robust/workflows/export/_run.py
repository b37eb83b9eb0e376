"""`export`: weights, a way to rebuild the network, ONNX, and what is needed to feed them."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn

from lightning_robust import __version__
from lightning_robust._files import file_digest, locked_folder, require_ours, write_json
from lightning_robust._lightning import attached_trainer
from lightning_robust._passes import forked_rng
from lightning_robust.methods import DPO, RobustModule
from lightning_robust.methods._discovery import declared_facts
from lightning_robust.models._adapters import merge_adapters
from lightning_robust.models._text import find_tokenizer
from lightning_robust.tasks import CausalLM, Multiclass, Preference, Task
from lightning_robust.tasks._names import as_task
from lightning_robust.workflows._subject import Subject, restore_encoders
from lightning_robust.workflows.export._examples import Examples, make_examples
from lightning_robust.workflows.export._graphs import (
    TOLERANCE,
    PlainCall,
    largest_error,
    require_onnx,
    save_onnx,
    save_program,
)
from lightning_robust.workflows.export._inputs import describe_inputs, save_tokenizer
from lightning_robust.workflows.export._script import NoScriptError, build_from, network_script

# Version 2 names the task, and may list several input tensors.
FORMAT_VERSION = 2
_FILES = ("weights.pt", "network.py", "model.pt2", "model.onnx", "model.onnx.data", "tokenizer.json")
_CLASSES = "Logits, one per class in the order of class_names. A single logit is that of the second class."
_OUTPUTS = {
    "multiclass": _CLASSES,
    "binary": _CLASSES,
    "multilabel": "Logits, one per label in the order of class_names. A label is present where its logit is above 0.",
    "regression": "The predicted values, in the order of class_names.",
    "segmentation": "Logits (batch, classes, height, width), with the classes in the order of class_names.",
    "causal_lm": "Logits (batch, length, vocabulary) of the token that follows each position.",
    "preference": "One reward per answer. Of two answers to a prompt, that with the higher reward is preferred.",
}


def export(
    model: nn.Module,
    output_dir: str | Path = "runs/export",
    *,
    datamodule: LightningDataModule | None = None,
    input_shape: Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    onnx: bool = True,
    task: str | Task | None = None,
    example: Tensor | Mapping[str, Tensor] | None = None,
) -> dict[str, Path]:
    """Save a model for use without this library, and return the files by name.

    ``weights.pt`` is a plain state dict, ``network.py`` rebuilds the network, ``model.onnx`` takes any batch size,
    and ``model.json`` has the class names and the preparation of inputs. A network of your own classes gets a
    `torch.export` program, ``model.pt2``, in place of the script. Each is checked against `model` before anything
    in `output_dir` is replaced. The export is in float32 and for the CPU; `model` is left as it was.
    Adapters are merged into the weights, and a text model by name also gets its ``tokenizer.json``.

    Args:
        model: One of this library's modules, or any nn.Module that maps inputs to logits.
        output_dir: Where the files go.
        datamodule: What the model was trained on, to describe its inputs. By default that of its Trainer.
        input_shape: The shape of one sample. Only needed where neither the model nor the data has it.
        class_names: Likewise.
        onnx: Also write ONNX, which needs the ``onnx`` extra.
        task: What a plain nn.Module predicts, if not one class per sample. A method knows its own.
        example: A batch of inputs, for a network of your own that takes integers or a mapping. It is not stored.
    """
    if onnx:
        require_onnx()
    subject = Subject(model)
    datamodule = datamodule or getattr(attached_trainer(model), "datamodule", None)
    restore_encoders([subject], datamodule)
    facts = {**declared_facts(datamodule, private=True), **subject.facts}
    shape = facts.get("input_shape") if input_shape is None else input_shape
    # What DPO leaves is a language model.
    task = CausalLM() if isinstance(model, DPO) else subject.task if task is None else as_task(task)
    with (
        locked_folder(output_dir, "model.json") as folder,
        tempfile.TemporaryDirectory(".draft", ".", folder) as name,
        forked_rng(torch.device("cpu")),
        torch.no_grad(),
    ):
        earlier = _earlier_files(folder)
        draft, module = Path(name), subject.detached_copy()
        examples = make_examples(module, task, example, shape)
        expected = _logits(PlainCall(module, examples, task), examples, task)
        merge_adapters(module)
        names = _class_names(class_names or facts.get("class_names"), expected[0], task)
        network = module.model if isinstance(module, RobustModule) else module
        network = getattr(network, "_orig_mod", network)
        torch.save(dict(network.state_dict()), draft / "weights.pt")
        errors = _write_script(network, draft, examples, expected)
        graph = module if errors and module is network else PlainCall(module, examples, task)
        if not errors:
            errors["model.pt2"] = largest_error(save_program(graph, examples, draft / "model.pt2"), examples, expected)
        if onnx:
            run = save_onnx(graph, examples, draft / "model.onnx", {"class_names": json.dumps(names)})
            errors["model.onnx"] = largest_error(run, examples, expected)
        if (tokenizer := find_tokenizer(module)) is not None:
            steps = save_tokenizer(tokenizer, draft / "tokenizer.json", pairs=isinstance(task, Preference))
        else:
            steps = describe_inputs(datamodule, examples.traced[0].shape[1:])
        for file, error in errors.items():
            if error > TOLERANCE:
                raise ValueError(
                    f"{file} would differ from the model by {error:.2g} of its largest logit, so nothing was "
                    "exported. Look for randomness in eval mode, or for code that depends on the batch."
                )
        files = [file for file in _FILES if (draft / file).exists()]
        description = {
            "format_version": FORMAT_VERSION,
            "version": __version__,
            "name": subject.title,
            "files": files,
            "sha256": {file: file_digest(draft / file) for file in files},
            "task": task.name or type(task).__name__,
            "class_names": names,
            "input": examples.describe() | steps,
            "output": _OUTPUTS.get(task.name or "", "What the network returns."),
            "privacy": subject.privacy() if subject.is_private else None,
            "largest_relative_error": errors,
        }
        write_json(draft / "model.json", description)
        _publish(draft, folder, [*files, "model.json"], earlier)
    return {file: folder / file for file in [*files, "model.json"]}


def _logits(module: nn.Module, examples: Examples, task: Task) -> list[Tensor]:
    try:
        outputs = [module(*map(torch.clone, inputs)) for inputs in examples.checked]
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"The model fails on inputs like {examples.describe()}: {error}. Check `input_shape`, or pass a batch of "
            "inputs as `example`."
        ) from error
    for logits in outputs:
        is_finite = isinstance(logits, Tensor) and bool(logits.isfinite().all())
        if not is_finite or (isinstance(task, Multiclass) and logits.ndim != 2):
            raise ValueError(
                "To be exported, the model must return a tensor of finite logits, (batch, classes). If it predicts "
                "something else, pass `task=`."
            )
    return outputs


def _class_names(names: Sequence[Any] | None, outputs: Tensor, task: Task) -> list[str] | None:
    if task.name in (None, "causal_lm", "preference"):
        return None if names is None else [str(name) for name in names]
    count = max(2 if task.name in ("multiclass", "binary") else 1, outputs.shape[1] if outputs.ndim > 1 else 1)
    if names is not None and len(names) != count:
        raise ValueError(f"There are {len(names)} class names for {count} classes. Give one name per class.")
    return [str(name) for name in names or range(count)]


def _write_script(network: nn.Module, draft: Path, examples: Examples, expected: Sequence[Tensor]) -> dict[str, float]:
    """Writes nothing unless the script and the weights together give the module's own logits."""
    try:
        script = network_script(network)
        rebuilt = build_from(script).eval()
        rebuilt.load_state_dict(torch.load(draft / "weights.pt", weights_only=True))
    except (NoScriptError, RuntimeError):
        return {}
    if (error := largest_error(rebuilt, examples, expected)) > TOLERANCE:
        return {}
    (draft / "network.py").write_text(script, encoding="utf-8")
    return {"network.py": error}


def _earlier_files(folder: Path) -> list[str]:
    """What an earlier export left in `folder`. Its description lists that, so the folder holds nothing hidden."""
    require_ours(
        described := folder / "model.json", rb'{\s*"format_version": \d+,\s*"version".*"files"', writer="an export"
    )
    earlier = json.loads(described.read_bytes() or "{}") if described.exists() else {}
    for file in _FILES:
        # Version 0.1 listed its files without digests.
        is_listed = "sha256" not in earlier and file in earlier.get("files", ())
        require_ours(
            folder / file, b"" if is_listed else None, digest=earlier.get("sha256", {}).get(file), writer="an export"
        )
    return [file for file in _FILES if (folder / file).exists()]


def _publish(draft: Path, folder: Path, files: Sequence[str], earlier: Sequence[str]) -> None:
    for file in files:
        (draft / file).replace(folder / file)
    for stale in set(earlier) - set(files):
        (folder / stale).unlink()
