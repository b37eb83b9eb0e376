"""The flags that name a trained model and its data, for any command that takes both."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import nn

from lightning_robust._distributed import launched_tasks, world_size
from lightning_robust.cli._saved_models import SavedModel, open_model
from lightning_robust.config import Spec


def model_and_data(
    *,
    ckpt_path: str | None = None,
    model: nn.Module | str | None = None,
    model_options: dict[str, Any] | None = None,
    data: dict[str, Any],
    device: str = "auto",
    **others: Any,
) -> tuple[SavedModel, LightningDataModule, dict[str, Any]]:
    """The model on its device, the DataModule as it was in training, and the command's other options.

    Args:
        ckpt_path: A checkpoint of this library. With `model`, also a state dict or any Lightning checkpoint.
        model: A timm name or hf:<id>, with its published weights unless `ckpt_path` is given; or your network's class.
        model_options: Options of a timm network, such as input_size.
        data: The DataModule. By default the one that the checkpoint was trained on.
        device: Such as cpu or cuda:1. auto takes an accelerator if there is one.
    """
    place, others = placement(device, others)
    datamodule = Spec(data).build(LightningDataModule)
    saved = open_model(ckpt_path, model, datamodule, model_options, task=others.get("task"))
    if state := saved.data_state(datamodule):
        datamodule.load_state_dict(state)
    saved.module.to(place)
    return saved, datamodule, others


def placement(device: str, options: dict[str, Any]) -> tuple[torch.device, dict[str, Any]]:
    """Where a model is to be opened, and `options` with the `devices` that then take it over."""
    options = with_launched_tasks(options)
    if options.get("devices", 1) == 1 and options.get("num_nodes", 1) == 1:
        return named_device(device), {name: value for name, value in options.items() if name != "devices"}
    if ":" in device:
        raise ValueError(f"--device {device} is one device. Name only its kind, or pass --devices 1.")
    return torch.device("cpu"), {**options, "accelerator": device}


def with_launched_tasks(options: dict[str, Any]) -> dict[str, Any]:
    """The tasks of torchrun or srun all run this command, so they share its work. Those of a program may not."""
    return {"devices": "auto", **options} if launched_tasks().size > 1 and world_size() == 1 else options


def named_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use the device {name!r}: {error}. Leave out --device, or name another.") from error
