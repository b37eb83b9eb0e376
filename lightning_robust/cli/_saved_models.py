"""From a checkpoint, a network's name or a class to a model, for ``audit`` and ``export``."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn

from lightning_robust._lightning import checkpoint_loader
from lightning_robust.checkpoint import RECORD_KEY, read_checkpoint
from lightning_robust.checkpoint._state import renamed_for, uncompiled_name
from lightning_robust.cli._stored_settings import OTHER_WEIGHTS
from lightning_robust.methods import ERM, RobustModule
from lightning_robust.models import TimmClassifier
from lightning_robust.models._hugging_face import HuggingFaceNetwork, is_hugging_face
from lightning_robust.protocols import WrapsData
from lightning_robust.tasks import Task
from lightning_robust.tasks._names import check_suits


@dataclass(frozen=True)
class SavedModel:
    """`checkpoint` is empty unless Lightning wrote the file."""

    module: nn.Module
    name: str | None = None
    checkpoint: Mapping[str, Any] = field(default_factory=dict)

    @property
    def epochs(self) -> int | None:
        progress = self.checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_progress", {})
        return progress.get("total", {}).get("started") or None

    def data_state(self, data: LightningDataModule) -> Any:
        """What a DataModule of this class had fitted when the model was trained, such as a table's encoders."""
        inner = data.wrapped_datamodule() if isinstance(data, WrapsData) else data
        return self.checkpoint.get(type(inner).__qualname__, self.checkpoint.get(type(data).__qualname__))


def open_model(
    path: str | None,
    model: str | nn.Module | None,
    data: LightningDataModule | None,
    options: Mapping[str, Any] | None = None,
    *,
    task: str | Task | None = None,
) -> SavedModel:
    """This library's checkpoint; or the network `model`, with the weights at `path` or its published ones."""
    if model is None:
        if path is None:
            raise ValueError("There is no model. Pass --ckpt_path, or a timm name as --model.")
        try:
            checkpoint = read_checkpoint(path)
        except ValueError as error:
            raise ValueError(f"{error} {OTHER_WEIGHTS}") from error
        return SavedModel(RobustModule.load_from_checkpoint(path), checkpoint=checkpoint)
    stored = {} if path is None else _read_weights(path)
    if RECORD_KEY in stored:
        given: dict[str, Any] = {"model": model} if isinstance(model, nn.Module) else {}
        return SavedModel(RobustModule.load_from_checkpoint(str(path), **given), checkpoint=stored)
    module = (
        _named_network(model, data, options, task, has_weights=path is not None) if isinstance(model, str) else model
    )
    if path is not None:
        _load_weights(module.model if isinstance(module, ERM) else module, stored.get("state_dict", stored), path)
    return SavedModel(module, model if isinstance(model, str) else None, stored if "state_dict" in stored else {})


def _named_network(
    name: str,
    data: LightningDataModule | None,
    options: Mapping[str, Any] | None,
    task: str | Task | None,
    *,
    has_weights: bool,
) -> ERM:
    import timm

    from lightning_robust.models._builtin import BUILT_IN

    if name.endswith((".ckpt", ".pt", ".pth", ".safetensors")):
        raise ValueError(
            f"{name} was given as the name of a network. Pass a file as --ckpt_path in place of --model, or as "
            "--baseline_ckpt_path in place of --baseline."
        )
    if is_hugging_face(name):
        return _hugging_face_network(name, data, options, task, has_weights=has_weights)
    # Only the published weights are known to go with the published crop.
    defaults = {} if name in BUILT_IN else {"preprocessing": "resize" if has_weights else "published"}
    module = ERM(
        name,
        task=task or "multiclass",
        pretrained=not (has_weights and name in BUILT_IN),
        model_options={**defaults, **(options or {})},
    )
    facts = _sizes(name, data)
    if not has_weights:
        with torch.device("meta"):
            outline: Any = timm.create_model(name)
        published = outline.pretrained_cfg.get("num_classes")
        if published != facts["num_classes"]:
            raise ValueError(
                f"The published {name!r} has {published} classes and the data has {facts['num_classes']}, so its head "
                f"would be random. Fine-tune it first (fit --model ERM --model.model {name} --model.pretrained true), "
                "or give its weights with --ckpt_path."
            )
    return module.build(facts, download=not has_weights)


def _hugging_face_network(
    name: str,
    data: LightningDataModule | None,
    options: Mapping[str, Any] | None,
    task: str | Task | None,
    *,
    has_weights: bool,
) -> ERM:
    module = ERM(name, task=task or "multiclass", pretrained=True, model_options=dict(options or {}))
    facts = {} if module.task.name in ("causal_lm", "preference") else _sizes(name, data)
    check_suits(module.task, data)
    if module.build(facts, download=not has_weights).model.head is not None and not has_weights:
        raise ValueError(
            f"The published {name!r} has no head for this task and these classes, so its head would be random. "
            f"Fine-tune it first (fit --model ERM --model.model {name} --model.pretrained true)."
        )
    return module


def _sizes(name: str, data: LightningDataModule | None) -> dict[str, Any]:
    if data is None:
        raise ValueError(f"{name!r} is built to fit the data. Name a DataModule with --data.")
    data.prepare_data()
    data.setup("test")
    facts = {fact: getattr(data, fact, None) for fact in ("input_shape", "num_classes")}
    if None in facts.values():
        raise ValueError(
            f"To build {name!r}, {type(data).__name__} needs the attributes `input_shape` and `num_classes`."
        )
    return facts


def _read_weights(path: str) -> Mapping[str, Any]:
    try:
        stored = checkpoint_loader()(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError):
        raise FileNotFoundError(f"There are no weights at {path}. Check the path.") from None
    except (pickle.UnpicklingError, EOFError, RuntimeError, IndexError, KeyError) as error:
        raise ValueError(
            f"Cannot open {path}: it is incomplete, of another kind, or holds Python objects that are unsafe to load. "
            "Save `model.state_dict()` with torch.save."
        ) from error
    if not isinstance(stored, Mapping):
        raise ValueError(f"{path} holds a {type(stored).__name__}. Save `model.state_dict()` with torch.save.")
    return stored


def _load_weights(network: nn.Module, state: Mapping[str, Tensor], path: str) -> None:
    is_bare = not any(uncompiled_name(key).startswith("backbone.") for key in state)
    is_whole = isinstance(network, HuggingFaceNetwork) and network.head is None
    if is_bare and (is_whole or isinstance(network, TimmClassifier)):
        network = network.get_submodule("backbone")
    try:
        network.load_state_dict(renamed_for(network, state))
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise ValueError(
            f"The weights in {path} do not fit --model. Name the network they came from. {cause}"
        ) from error
