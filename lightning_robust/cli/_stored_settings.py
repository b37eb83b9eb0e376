"""A checkpoint remembers its method and its data, so that `--ckpt_path` is all that `test` needs."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback

from lightning_robust.checkpoint import DATA_SETTINGS_KEY, read_checkpoint, read_record
from lightning_robust.workflows._trial import LENGTH_OPTIONS

OTHER_WEIGHTS = "For weights saved elsewhere, name their network with --model."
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


def stored_settings(options: Sequence[str], *, resumes: bool = False) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The settings of the checkpoint that `options` name, as defaults for the parser, and its record."""
    given = _given_sections(options)
    path = given.get("ckpt_path")
    if not path or path in ("null", *_RESOLVED_BY_LIGHTNING):
        return {}, None
    checkpoint = read_checkpoint(str(path))
    record = read_record(checkpoint)
    arguments = {key: value for key, value in checkpoint.get("hyper_parameters", {}).items() if key[0] != "_"}
    defaults = {"model": {"class_path": record["class_path"], "init_args": arguments}}
    # Another DataModule must not inherit the stored one's source.
    if DATA_SETTINGS_KEY in checkpoint and not _names_a_class(given.get("data")):
        defaults["data"] = checkpoint[DATA_SETTINGS_KEY]
    trainer = checkpoint.get(_TRAINER_SETTINGS_KEY, {})
    if resumes:
        defaults |= {f"trainer.{name}": trainer[name] for name in _TRAINING_OPTIONS if trainer.get(name) is not None}
    return defaults, {**record, "arguments": arguments, "trainer": trainer}


def stored_data(options: Sequence[str]) -> dict[str, Any]:
    """The checkpoint's DataModule alone, as a default for the parser."""
    try:
        defaults, _ = stored_settings(options)
    except ValueError as error:
        # Plain weights store no settings, and come with a --model, which may be in a config file.
        if any(option.startswith(("--model", "--config", "-c")) for option in options):
            return {}
        raise ValueError(f"{error} {OTHER_WEIGHTS}") from error
    return {"data": defaults["data"]} if "data" in defaults else {}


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
