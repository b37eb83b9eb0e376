"""The library's own record inside a Lightning checkpoint, and rebuilding a module's arguments from it."""

import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

from lightning.fabric.utilities.cloud_io import _load

from lightning_robust.config._arguments import NotPlainError, revive

RECORD_KEY = "lightning_robust"
# The command line keeps the DataModule's settings here, in LightningCLI's form.
DATA_SETTINGS_KEY = "lightning_robust_data"
FORMAT_VERSION = 1
TRAINING_ONLY_ARGUMENTS = ("criterion", "penalties", "optimizer", "scheduler")


def read_checkpoint(path: str | Path | IO, map_location: Any = "cpu", *, weights_only: bool = True) -> dict[str, Any]:
    """Open a checkpoint from a path or URL that Lightning accepts."""
    try:
        checkpoint = _load(path, map_location=map_location, weights_only=weights_only)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no checkpoint at {path}. Check the path.") from None
    except (pickle.UnpicklingError, EOFError, RuntimeError, OSError, IndexError, KeyError) as error:
        raise ValueError(
            f"Cannot open {path} as a checkpoint: it is incomplete, of another kind, or holds Python objects "
            "that are unsafe to load. Use a .ckpt file written by a lightning_robust module."
        ) from error
    read_record(checkpoint)
    return checkpoint


def read_record(checkpoint: Any) -> dict[str, Any]:
    """The record, in the current format. Migrations from older formats belong here."""
    if not isinstance(checkpoint, Mapping) or RECORD_KEY not in checkpoint:
        raise ValueError(
            "This checkpoint was not written by a lightning_robust module. Load its weights into your own "
            "network and pass that network as `model`."
        )
    record = checkpoint[RECORD_KEY]
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has format {record['format_version']}, and this version of lightning_robust "
            f"reads up to {FORMAT_VERSION}. Upgrade lightning_robust."
        )
    return record


def stored_arguments(
    checkpoint: Mapping[str, Any], given: Mapping[str, Any], restored: Collection[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Arguments to rebuild the module with, and the training-only objects that are still missing.

    `restored` names arguments whose whole effect is in the state dict, so that nobody need pass them again.
    """
    missing = dict(read_record(checkpoint)["objects"])
    arguments = {}
    for name, value in checkpoint.get("hyper_parameters", {}).items():
        if not name.startswith("_") and name not in given and name not in restored:
            try:
                arguments[name] = revive(value)
            except NotPlainError as error:
                missing[name] = str(error)
    missing = {name: kind for name, kind in missing.items() if name not in given and name not in restored}
    if needed := {name: kind for name, kind in missing.items() if name not in TRAINING_ONLY_ARGUMENTS}:
        raise ValueError(pass_again_message(needed))
    return {**arguments, **given}, missing


def pass_again_message(missing: Mapping[str, str]) -> str:
    objects = ", ".join(f"`{name}` ({kind})" for name, kind in missing.items())
    keywords = ", ".join(f"{name}=..." for name in missing)
    return (
        f"A checkpoint stores no Python objects, and this module was built with {objects}. "
        f"Pass it again: load_from_checkpoint(path, {keywords})."
    )
