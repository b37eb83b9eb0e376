"""A module's arguments on their way into a checkpoint and out of it."""

from collections.abc import Collection, Mapping
from typing import Any

from lightning_robust.config._arguments import NotPlainError, describe, describe_attributes, revive
from lightning_robust.tasks import Task

TRAINING_ONLY_ARGUMENTS = ("criterion", "penalties", "optimizer", "scheduler")


def split_arguments(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The arguments that can be stored, as plain values, and the names of the others' types."""
    plain, objects = {}, {}
    for name, value in arguments.items():
        try:
            plain[name] = _describe_task(value) if isinstance(value, Task) else describe(value)
        except NotPlainError:
            objects[name] = type(value).__name__
    return plain, objects


def revive_arguments(
    plain: Mapping[str, Any], objects: Mapping[str, str], given: Collection[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The stored arguments that are not `given`, and the training-only objects that are still missing."""
    arguments, missing = {}, {name: kind for name, kind in objects.items() if name not in given}
    for name, value in plain.items():
        if not name.startswith("_") and name not in given:
            try:
                arguments[name] = revive(value)
            except NotPlainError as error:
                missing[name] = str(error)
    if needed := {name: kind for name, kind in missing.items() if name not in TRAINING_ONLY_ARGUMENTS}:
        raise ValueError(pass_again_message(needed))
    return arguments, missing


def pass_again_message(missing: Mapping[str, str]) -> str:
    objects = ", ".join(f"`{name}` ({kind})" for name, kind in missing.items())
    keywords = ", ".join(f"{name}=..." for name in missing)
    return (
        f"A checkpoint stores no Python objects, and this module was built with {objects}. "
        f"Pass it again: load_from_checkpoint(path, {keywords})."
    )


def _describe_task(task: Task) -> dict[str, Any]:
    described = describe_attributes(task)
    # An attribute may have an argument's name and another value, which would rebuild another task.
    if describe(vars(revive(described))) != describe(vars(task)):
        raise NotPlainError
    return described
