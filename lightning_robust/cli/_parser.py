"""The argument parser that all subcommands use."""

import locale
from numbers import Number
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace
from jsonargparse.typing import Path_fr, register_type
from lightning.pytorch.cli import LightningArgumentParser

from lightning_robust.config._parse_errors import plain_cause
from lightning_robust.config._repeated_keys import warn_of_repeated_keys

# torchvision types some arguments, such as a rotation's degrees, as Number, which a saved config would garble.
register_type(Number, serializer=float, deserializer=float, fail_already_registered=False)


class Parser(LightningArgumentParser):
    """Raises on a bad option, so that the cause is not buried under a page of usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        raise ValueError(f"{plain_cause(message)}\nAdd --help to list the options.") from ex

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        """Configs stack, so an error in one must say which."""
        try:
            if (text := _misread_by_locale(Path(path))) is None:
                config = super().parse_path(path, *args, **kwargs)
            else:
                with Path_fr(path).relative_path_context():
                    config = self.parse_string(text, Path(path).name, *args, **kwargs)
        except UnicodeDecodeError:
            raise ValueError(f"The config {path} is not UTF-8 text. Save it as UTF-8.") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"In {path}: {plain_cause(str(error))}") from error
        if Path(path).is_file():
            warn_of_repeated_keys(path)
        return config

    def dump(self, *args: Any, **kwargs: Any) -> str:
        """Configs are saved in the locale's encoding, so letters that it lacks become YAML's escapes."""
        text = super().dump(*args, **kwargs)
        try:
            text.encode(locale.getpreferredencoding())
        except UnicodeEncodeError:
            return yaml.safe_dump(yaml.safe_load(text), sort_keys=False)
        return text

    def settings(self, config: Namespace, key: str, *, skip_default: bool = False) -> Any:
        """The section `key` as plain values."""
        text = self.dump(config, skip_unset=False, skip_default=skip_default, skip_validation=True, format="yaml")
        return yaml.safe_load(text).get(key)


def _misread_by_locale(path: Path) -> str | None:
    """The text of a UTF-8 file that jsonargparse, which reads in the locale's encoding, would garble."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    try:
        text = content.decode("utf-8")
    except UnicodeDecodeError:
        return None
    return None if text == content.decode(locale.getpreferredencoding(), "replace") else text
