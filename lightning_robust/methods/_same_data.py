"""Whether the data at hand means to a module what its training data did."""

import warnings
from collections.abc import Mapping
from typing import Any

from lightning_robust.protocols import source_backed

#: The facts that describe one training set, and not the network.
TALLIES = ("class_counts", "group_class_counts", "num_groups", "group_names", "group_attributes")


def encodes_inputs(datamodule: Any) -> bool:
    """Whether this is one of the library's DataModules, whose state is what its source fitted."""
    return source_backed(datamodule) is not None


def check_same_data(trained: Mapping[str, Any], declared: Mapping[str, Any], stage: str) -> None:
    """Refuse other classes, and warn where counts from a checkpoint are about to be used on other data."""
    differing = [name for name in trained if name in declared and trained[name] != declared[name]]
    if stage != "predict" and "class_names" in differing:
        raise ValueError(
            f"The module was trained on the classes {trained['class_names'][:12]}, but this data has "
            f"{declared['class_names'][:12]}, so labels would not mean the same. Give the new data as `test_source` "
            "of the training DataModule, which matches classes by name, or start a new module."
        )
    if "input_shape" in differing:
        warnings.warn(
            f"The module was trained on samples of shape {tuple(trained['input_shape'])}, but this data has "
            f"{tuple(declared['input_shape'])}. Check that the DataModule has the right source and size.",
            stacklevel=1,
        )
    if stage == "fit" and (stale := [name for name in differing if name in TALLIES]):
        warnings.warn(
            f"This data has other `{stale[0]}` than the checkpoint, whose values are kept. To use this data's, "
            "pass the restored module's `.model` to a new module.",
            stacklevel=1,
        )
