"""The repaired model and the config that makes it again, as files."""

import contextlib
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from lightning_robust._files import replacing, write_text
from lightning_robust.checkpoint import write_checkpoint
from lightning_robust.config import Spec
from lightning_robust.config._arguments import NotPlainError, describe
from lightning_robust.methods import ERM, RobustModule
from lightning_robust.models._adjusted import AdjustedLogits
from lightning_robust.protocols import is_private, source_backed
from lightning_robust.workflows.audit._measure import Measurement
from lightning_robust.workflows.audit._task import task_name
from lightning_robust.workflows.repair._last_layer import copy_of

CHECKPOINT, WEIGHTS, CONFIG = "repaired.ckpt", "repaired.pt", "repair.yaml"


def save_model(model: nn.Module, measurement: Measurement, record: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """Write the checkpoint, and for a network of the user's own also its state dict. Returns their names.

    The `record` of the repair is for such a network. A method holds it already.
    """
    files = {"checkpoint": CHECKPOINT}
    module = model if isinstance(model, RobustModule) else _as_method(model, measurement)
    if module is not model:
        module.record.repairs = [dict(record)]
        files["weights"] = WEIGHTS
        with replacing(folder / WEIGHTS) as draft:
            torch.save(model.state_dict(), draft)
    write_checkpoint(module, folder / CHECKPOINT, data_settings=_described(measurement.datamodule))
    return files


def is_saved_in(folder: Path, model: nn.Module) -> bool:
    """Whether `model` is the one that an earlier repair left in `folder`."""
    path = folder / (CHECKPOINT if isinstance(model, RobustModule) else WEIGHTS)
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, pickle.UnpicklingError):
        return False
    stored, own = stored["state_dict"] if path.name == CHECKPOINT else stored, model.state_dict()
    weights = {name: values for name, values in stored.items() if isinstance(values, torch.Tensor)}
    return all(name in own and torch.equal(values, own[name].cpu()) for name, values in weights.items())


def save_config(origin: Mapping[str, Any], datamodule: Any, options: Mapping[str, Any], folder: Path) -> str:
    """`origin` holds the flags that name the original model, if it came from files."""
    data = _described(datamodule)
    missing = [*(["--ckpt_path of the original model"] * (not origin)), *(["--data"] * (data is None))]
    named = [fix for fix in options["fixes"] if isinstance(fix, str)]
    own = [type(fix).__name__ for fix in options["fixes"] if not isinstance(fix, str)]
    comment = f"# lightning-robust repair --config {CONFIG}\n"
    comment += f"# Python objects have no name here, so add {' and '.join(missing)}.\n" if missing else ""
    comment += f"# The run also tried {', '.join(own)}, which only Python can pass.\n" if own else ""
    config = {**origin, **({} if data is None else {"data": data}), **describe({**options, "fixes": named})}
    write_text(folder / CONFIG, comment + yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    return CONFIG


def _as_method(model: nn.Module, measurement: Measurement) -> RobustModule:
    """The network under ERM, whose checkpoint every command opens once it is given the network's class."""
    names = measurement.population.class_names
    task = "binary" if measurement.subjects[0].has_one_output else task_name(measurement.task) or measurement.task
    module = ERM(copy_of(model), task=task)
    module.build({"class_names": names, "input_shape": measurement.inputs.shape or None})
    module.record.adjusts_logits = model.adjustment.in_features if isinstance(model, AdjustedLogits) else 0
    if (data := source_backed(measurement.datamodule)) is not None:
        module.record.source_state = data.state_dict()
        module.record.split = data.record_split(private=is_private(model))
    return module


def _described(datamodule: Any) -> dict[str, Any] | None:
    with contextlib.suppress(NotPlainError):
        return Spec.of(datamodule).source
    return None
