"""The ``repair`` command for the model and the data that another command was given."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

_SHARED = (
    "ckpt_path",
    "model",
    "model_options",
    "data",
    "device",
    "devices",
    "num_nodes",
    "precision",
    "task",
    "mean",
    "std",
)


def repair_command(arguments: Sequence[str]) -> str:
    """Of `arguments`, which have been parsed already, keep those that name the model and the data.

    >>> repair_command(["--ckpt_path", "my run.ckpt", "--quick=true", "--data.batch_size=8", "--seed", "1"])
    "lightning-robust repair --ckpt_path 'my run.ckpt' --data.batch_size 8"
    """
    return shlex.join(["lightning-robust", "repair", *_shared(arguments)])


def _shared(arguments: Sequence[str]) -> Iterator[str]:
    for argument, after in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, is_joined, value = argument.partition("=")
        value = value if is_joined else after
        if flag in ("-c", "--config"):
            yield from _from_config(value)
        elif flag.startswith("--") and flag[2:].split(".")[0].rstrip("+") in _SHARED:
            yield from [f"{flag}={value}"] if value.startswith("-") else [flag, value]


def _from_config(path: str) -> Iterator[str]:
    """The file itself if `repair` can read it; else its shared options as flags."""
    is_file = Path(path).suffix and Path(path).is_file()
    options = yaml.safe_load(Path(path).read_bytes() if is_file else path)
    if not isinstance(options, dict) or set(options) <= set(_SHARED):
        yield from ("--config", path)
        return
    for name in _SHARED:
        if (value := options.get(name)) is not None:
            yield from (f"--{name}", value if isinstance(value, str) else json.dumps(value, default=str))
