"""Checkpoint files."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import lightning
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_robust._files import replacing
from lightning_robust._lightning import checkpoint_loader
from lightning_robust.checkpoint._record import DATA_SETTINGS_KEY, read_record


def read_checkpoint(path: str | Path | IO, map_location: Any = "cpu", *, weights_only: bool = True) -> dict[str, Any]:
    """Open a checkpoint from a path or URL that Lightning accepts."""
    load = checkpoint_loader()
    try:
        checkpoint = load(path, map_location=map_location, weights_only=weights_only)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no checkpoint at {path}. Check the path.") from None
    except (pickle.UnpicklingError, EOFError, RuntimeError, OSError, IndexError, KeyError) as error:
        raise ValueError(
            f"Cannot open {path} as a checkpoint: it is incomplete, of another kind, or holds Python objects "
            "that are unsafe to load. Use a .ckpt file written by a lightning_robust module."
        ) from error
    read_record(checkpoint)
    return checkpoint


def write_checkpoint(
    module: LightningModule, path: str | Path, *, data_settings: Mapping[str, Any] | None = None
) -> None:
    """Save a built method as ``Trainer.save_checkpoint(weights_only=True)`` would, with no Trainer.

    `data_settings` is the DataModule in LightningCLI's form, which spares the command line its ``--data``.
    """
    checkpoint = {
        "epoch": 0,
        "global_step": 0,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": module.state_dict(),
        module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams),
        **({} if data_settings is None else {DATA_SETTINGS_KEY: dict(data_settings)}),
    }
    module.on_save_checkpoint(checkpoint)
    AtomicCheckpointIO().save_checkpoint(checkpoint, path)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning drafts in the system's temporary folder; from another disk, a failed copy ruins the old file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        try:
            with replacing(Path(path).expanduser()) as draft, draft.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(
                f"Could not write the checkpoint {path} ({cause}). Free some space or choose another folder; "
                "earlier checkpoints are untouched."
            ) from error
        return None
