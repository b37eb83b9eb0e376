"""A checkpoint remembers its method and its data, so that `--ckpt_path` is all that `test` needs."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback

from lightning_robust.methods._checkpoint import DATA_SETTINGS_KEY, read_checkpoint, read_record
from lightning_robust.workflows._trial import LENGTH_OPTIONS

_TRAINER_SETTINGS_KEY = "lightning_robust_trainer"
_RESOLVED_BY_LIGHTNING = ("best", "last", "hpc")
# What shapes the training, as opposed to where it runs and logs.
_TRAINING_OPTIONS = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "precision",
    "limit_train_batches",
    "limit_val_batches",
    "check_val_every_n_epoch",
    "val_check_interval",
    "callbacks",
)


class StoreSettings(Callback):
    """Writes the settings of the DataModule and of the training into each checkpoint."""

    def __init__(self, data: Mapping[str, Any], trainer: Mapping[str, Any]) -> None:
        self.data = dict(data)
        self.trainer = {name: trainer.get(name) for name in (*LENGTH_OPTIONS, *_TRAINING_OPTIONS)}

    def on_save_checkpoint(self, _trainer: Any, _module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[DATA_SETTINGS_KEY], checkpoint[_TRAINER_SETTINGS_KEY] = self.data, self.trainer


def with_stored_settings(options: Sequence[str], *, resumes: bool = False) -> tuple[list[str], dict[str, Any] | None]:
    """Put the checkpoint's settings before `options`, where the user's own win over them.

    If there is a checkpoint, also returns its record, with the stored `arguments` and `trainer` options added.
    """
    given = _given_sections(options)
    path = given.get("ckpt_path")
    if not path or path in ("null", *_RESOLVED_BY_LIGHTNING):
        return list(options), None
    checkpoint = read_checkpoint(str(path))
    record = read_record(checkpoint)
    arguments = {key: value for key, value in checkpoint.get("hyper_parameters", {}).items() if key[0] != "_"}
    stored = [f"--model={_as_flag({'class_path': record['class_path'], 'init_args': arguments})}"]
    # Another DataModule must not inherit the stored one's source.
    if DATA_SETTINGS_KEY in checkpoint and not _names_a_class(given.get("data")):
        stored.append(f"--data={_as_flag(checkpoint[DATA_SETTINGS_KEY])}")
    trainer = checkpoint.get(_TRAINER_SETTINGS_KEY, {})
    if resumes and (kept := {name: trainer[name] for name in _TRAINING_OPTIONS if trainer.get(name) is not None}):
        stored.append(f"--trainer={_as_flag(kept)}")
    return [*stored, *options], {**record, "arguments": arguments, "trainer": trainer}


def with_checkpoint_last(options: Sequence[str]) -> list[str]:
    """Repeat the checkpoint's path at the end: a saved config holds ``ckpt_path: null``, which would undo it."""
    path = _given_sections(options).get("ckpt_path")
    return [*options, f"--ckpt_path={path}"] if path else list(options)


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


def _as_flag(settings: Mapping[str, Any]) -> str:
    # The parser reads this as YAML, which does not join JSON's escapes for emoji and rarer CJK characters.
    return json.dumps(settings, ensure_ascii=False)
