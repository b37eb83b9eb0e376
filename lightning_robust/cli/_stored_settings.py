"""A checkpoint remembers its method and its data, so that `--ckpt_path` is all that `test` needs."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback

from lightning_robust.methods._checkpoint import DATA_SETTINGS_KEY, read_checkpoint, read_record

_RESOLVED_BY_LIGHTNING = ("best", "last", "hpc")


class StoreDataSettings(Callback):
    """Writes the DataModule's settings into each checkpoint."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = dict(settings)

    def on_save_checkpoint(self, _trainer: Any, _module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[DATA_SETTINGS_KEY] = self.settings


def with_stored_settings(options: Sequence[str]) -> tuple[list[str], dict[str, Any] | None]:
    """Put the checkpoint's settings before `options`, where the user's own win over them.

    Also returns the checkpoint's record, if there is a checkpoint.
    """
    given = _given_sections(options)
    path = given.get("ckpt_path")
    if not path or path in ("null", *_RESOLVED_BY_LIGHTNING):
        return list(options), None
    checkpoint = read_checkpoint(str(path))
    record = read_record(checkpoint)
    arguments = {key: value for key, value in checkpoint.get("hyper_parameters", {}).items() if key[0] != "_"}
    stored = [f"--model={json.dumps({'class_path': record['class_path'], 'init_args': arguments})}"]
    # Another DataModule must not inherit the stored one's source.
    if DATA_SETTINGS_KEY in checkpoint and not _names_a_class(given.get("data")):
        stored.append(f"--data={json.dumps(checkpoint[DATA_SETTINGS_KEY])}")
    return [*stored, *options], record


def _given_sections(options: Sequence[str]) -> dict[str, Any]:
    """`ckpt_path` and `data` from flags and config files. The real parser reports whatever is malformed."""
    scanner = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    scanner.add_argument("-c", "--config", action="append", default=[], nargs="?")
    scanner.add_argument("--ckpt_path", nargs="?")
    scanner.add_argument("--data", "--data.class_path", nargs="?")
    flags = vars(scanner.parse_known_args(options)[0])
    given: dict[str, Any] = {}
    for path in flags.pop("config"):
        try:
            content = yaml.safe_load(Path(path).read_bytes())
        except (OSError, TypeError, yaml.YAMLError):
            continue
        if isinstance(content, Mapping):
            given |= {key: content[key] for key in flags if content.get(key)}
    return given | {key: value for key, value in flags.items() if value}


def _names_a_class(section: Any) -> bool:
    return isinstance(section, str) or (isinstance(section, Mapping) and "class_path" in section)
