"""`export`: weights, a way to rebuild the network, ONNX, and what is needed to feed them."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn

from lightning_robust import __version__
from lightning_robust._checks import whole_number
from lightning_robust._files import file_digest, locked_folder, require_ours, write_json
from lightning_robust._lightning import attached_trainer
from lightning_robust._passes import forked_rng
from lightning_robust.methods import RobustModule
from lightning_robust.methods._discovery import declared_facts
from lightning_robust.workflows._subject import Subject, restore_encoders
from lightning_robust.workflows.export._graphs import TOLERANCE, largest_error, require_onnx, save_onnx, save_program
from lightning_robust.workflows.export._inputs import describe_inputs
from lightning_robust.workflows.export._script import NoScriptError, build_from, network_script

FORMAT_VERSION = 1
_FILES = ("weights.pt", "network.py", "model.pt2", "model.onnx", "model.onnx.data")
_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 3)


def export(
    model: nn.Module,
    output_dir: str | Path = "runs/export",
    *,
    datamodule: LightningDataModule | None = None,
    input_shape: Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    onnx: bool = True,
) -> dict[str, Path]:
    """Save a classifier for use without this library, and return the files by name.

    ``weights.pt`` is a plain state dict, ``network.py`` rebuilds the network, ``model.onnx`` takes any batch size,
    and ``model.json`` has the class names and the preparation of inputs. A network of your own classes gets a
    `torch.export` program, ``model.pt2``, in place of the script. Each is checked against `model` before anything
    in `output_dir` is replaced. The export is in float32 and for the CPU; `model` is left as it was.

    Args:
        model: One of this library's modules, or any nn.Module that maps floats to logits.
        output_dir: Where the files go.
        datamodule: What the model was trained on, to describe its inputs. By default that of its Trainer.
        input_shape: The shape of one sample. Only needed where neither the model nor the data has it.
        class_names: Likewise.
        onnx: Also write ONNX, which needs the ``onnx`` extra.
    """
    if onnx:
        require_onnx()
    subject = Subject(model)
    datamodule = datamodule or getattr(attached_trainer(model), "datamodule", None)
    restore_encoders([subject], datamodule)
    facts = {**declared_facts(datamodule, private=True), **subject.facts}
    if (shape := facts.get("input_shape") if input_shape is None else input_shape) is None:
        raise ValueError("The shape of a sample is not known. Pass `input_shape`, such as [3, 224, 224].")
    shape = [whole_number("input_shape", side) for side in shape]
    with (
        locked_folder(output_dir, "model.json") as folder,
        tempfile.TemporaryDirectory(".draft", ".", folder) as name,
        forked_rng(torch.device("cpu")),
        torch.no_grad(),
    ):
        earlier = _earlier_files(folder)
        draft, module = Path(name), subject.detached_copy()
        generator = torch.Generator().manual_seed(0)
        example, *batches = (
            torch.rand(size, *shape, generator=generator) for size in (_TRACED_BATCH, *_CHECKED_BATCHES)
        )
        expected = _logits(module, batches)
        names = _class_names(class_names or facts.get("class_names"), expected[0].shape[1])
        network = module.model if isinstance(module, RobustModule) else module
        network = getattr(network, "_orig_mod", network)
        torch.save(dict(network.state_dict()), draft / "weights.pt")
        errors = _write_script(network, draft, batches, expected)
        if not errors:
            errors["model.pt2"] = largest_error(save_program(module, example, draft / "model.pt2"), batches, expected)
        if onnx:
            run = save_onnx(module, example, draft / "model.onnx", {"class_names": json.dumps(names)})
            errors["model.onnx"] = largest_error(run, batches, expected)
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
            "class_names": names,
            "input": {"shape": shape, "dtype": "float32", **describe_inputs(datamodule, shape)},
            "output": "Logits, one per class in the order of class_names. A single logit is that of the second class.",
            "privacy": subject.privacy() if subject.is_private else None,
            "largest_relative_error": errors,
        }
        write_json(draft / "model.json", description)
        _publish(draft, folder, [*files, "model.json"], earlier)
    return {file: folder / file for file in [*files, "model.json"]}


def _logits(module: nn.Module, batches: Sequence[Tensor]) -> list[Tensor]:
    try:
        outputs = [module(inputs.clone()) for inputs in batches]
    except RuntimeError as error:
        shape = list(batches[0].shape[1:])
        raise ValueError(f"The model fails on float samples of shape {shape}: {error}. Check `input_shape`.") from error
    if not all(isinstance(logits, Tensor) and logits.ndim == 2 and logits.isfinite().all() for logits in outputs):
        raise ValueError("To be exported, the model must return a tensor of finite logits, (batch, classes).")
    return outputs


def _class_names(names: Sequence[Any] | None, logits: int) -> list[str]:
    count = max(2, logits)
    if names is not None and len(names) != count:
        raise ValueError(f"There are {len(names)} class names for {count} classes. Give one name per class.")
    return [str(name) for name in names or range(count)]


def _write_script(
    network: nn.Module, draft: Path, batches: Sequence[Tensor], expected: Sequence[Tensor]
) -> dict[str, float]:
    """Writes nothing unless the script and the weights together give the module's own logits."""
    try:
        script = network_script(network)
        rebuilt = build_from(script).eval()
        rebuilt.load_state_dict(torch.load(draft / "weights.pt", weights_only=True))
    except (NoScriptError, RuntimeError):
        return {}
    if (error := largest_error(rebuilt, batches, expected)) > TOLERANCE:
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
