"""Choosing the subcommand, and turning errors into messages."""

import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from lightning_robust import __version__
from lightning_robust._files import printable

TRAINER_COMMANDS = {
    "fit": "Train a method",
    "validate": "Score a checkpoint on the validation set",
    "test": "Score a checkpoint on the test set",
    "predict": "Write a table of predicted classes and probabilities",
}
OTHER_COMMANDS = {
    "demo": "Repair a model, and run the five methods beside their baselines, on the digits",
    "audit": "Find a classifier's weak classes, groups and conditions",
    "repair": "Fix the weakness, and prove the gain on test data",
    "compare": "Train methods over seeds, with intervals and paired differences",
    "controls": "Test whether matching the nuisance is why PMH helps",
    "search": "Tune private training, with the ε of the whole search",
    "export": "Save plain weights and ONNX",
}
_TRACEBACK_VARIABLE = "LIGHTNING_ROBUST_TRACEBACK"
_ERROR_STATUS = 2
# After Ctrl-C and SIGTERM.
_STOPPED_STATUSES = (130, 143)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, or with the process's arguments, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        # Redirected output on Windows has no Greek letters, and names can hold anything.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = arguments[0] if arguments else "--help"
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else _usage())
        return 0
    if command not in TRAINER_COMMANDS | OTHER_COMMANDS:
        print(f"{_usage()}\n\nerror: unknown command {command!r}", file=sys.stderr)
        return _ERROR_STATUS
    # Configs may name the user's own classes, as they can under `python -m`.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        if odd := [argument for argument in arguments if re.search("[\ud800-\udfff]", argument)]:
            raise ValueError(f"{odd[0]} is not UTF-8 text, so no config can hold it. Rename the file, or link to it.")
        with warnings.catch_warnings():
            _hide_advice()
            if command in TRAINER_COMMANDS:
                return import_module("lightning_robust.cli._trainer_commands").run(arguments)
            return import_module("lightning_robust.cli._function_commands").run(command, arguments[1:])
    except KeyboardInterrupt:
        return _STOPPED_STATUSES[0]
    except SystemExit as stop:
        if stop.code not in _STOPPED_STATUSES:
            raise
        print("Stopped by a signal before the work was done.", file=sys.stderr)
        return int(stop.code)
    except Exception as error:
        if os.environ.get(_TRACEBACK_VARIABLE):
            raise
        print(f"error: {_message(error)}", file=sys.stderr)
        return _ERROR_STATUS


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{purpose}" for name, purpose in (TRAINER_COMMANDS | OTHER_COMMANDS).items())
    return f"usage: lightning-robust COMMAND [--help] [options]\n\n{commands}"


def _hide_advice() -> None:
    """Lightning's warnings that a user of this command can do nothing useful about."""
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    for pattern in (
        "LightningCLI's args parameter",
        ".*does not have many workers",
        ".*LeafSpec",
        "Using ModelCheckpoint with manual optimization",
        "No seed found",
        "The dirpath has changed",
        "The number of training batches",
        r"Found \d+ module\(s\) in eval mode",
    ):
        warnings.filterwarnings("ignore", pattern)


def _message(error: Exception) -> str:
    from lightning_robust.config._parse_errors import plain_cause  # `--help` should not wait for torch.

    text = plain_cause(str(error).strip())
    if "Traceback (most recent call last)" in text:
        # A dataloader worker or a spawned rank puts its whole traceback into the message.
        text = re.split(r"^[\w.]+(?:Error|Exception): ", text, flags=re.MULTILINE)[-1]
    elif not isinstance(error, ValueError | TypeError | OSError | FloatingPointError | ImportError):
        text = f"{type(error).__name__}: {text}\nSet {_TRACEBACK_VARIABLE}=1 to see where it happened."
    return "\n".join(printable(line.expandtabs()) for line in text.splitlines())
