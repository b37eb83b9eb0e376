"""``--help`` that fits a screen or two."""

import argparse
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from jsonargparse import DefaultHelpFormatter

_TRAINER = "trainer."


class ShortHelp(DefaultHelpFormatter):
    """Each flag with its purpose and default. Types, and every class that fits one, would take a thousand lines."""

    def add_usage(self, usage: Any, actions: Any, groups: Any, prefix: Any = None) -> None:
        super().add_usage(f"{self._prog.replace(' [options]', '')} [options]", [], [], prefix)

    def add_arguments(self, actions: Iterable[argparse.Action]) -> None:
        actions = list(actions)
        super().add_arguments([action for action in actions if not action.dest.startswith(_TRAINER)])
        own = [action.dest for action in actions if action.dest.startswith(_TRAINER) and action.dest.count(".") == 1]
        if names := ", ".join(dict.fromkeys(name.removeprefix(_TRAINER) for name in own)):
            self.add_text(f"--{_TRAINER}NAME sets an option of Lightning's Trainer: {names}.")

    def _get_help_string(self, action: argparse.Action) -> str:
        if action.dest.endswith(".help"):
            return "List the arguments of a class, and exit."
        if "--print_config" in action.option_strings:
            return "Print all settings as YAML, and exit."
        has_default = isinstance(action.default, int | float | str | PurePath) and action.default != argparse.SUPPRESS
        note = " (required)" if action.required else " (default: %(default)s)" if has_default else ""
        return (action.help or "") + note
