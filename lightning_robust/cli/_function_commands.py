"""Subcommands whose flags are the parameters of one function."""

import inspect
from collections.abc import Collection, Sequence
from importlib import import_module

from jsonargparse import set_parsing_settings
from lightning.pytorch import LightningDataModule

from lightning_robust.cli._help import ShortHelp
from lightning_robust.cli._parser import Parser
from lightning_robust.cli._stored_settings import stored_data, with_checkpoint_last
from lightning_robust.config._specs import import_named_classes


def run(command: str, arguments: Sequence[str]) -> int:
    """Call the function `command` of ``cli/_<command>.py`` with the options that are not null.

    A required `data`, and `model` if the file has a ``MODEL_CLASS``, arrive as settings to build from; an
    optional `model` has only those that differ from the defaults. With a `ckpt_path`, `data` is by default the
    checkpoint's. The file's ``from_arguments`` may add options.
    """
    import_named_classes()
    # A method inside a plain dict, as in `compare`, is a description from which each run builds its own.
    set_parsing_settings(instantiate_subclass_spec_in_any=False)
    module = import_module(f"lightning_robust.cli._{command}")
    function = getattr(module, command)
    flags = inspect.signature(function).parameters
    purpose = (function.__doc__ or "").split("\n\n")[0]
    parser = Parser(prog=f"lightning-robust {command}", description=purpose, formatter_class=ShortHelp)
    parser.add_argument("-c", "--config", action="config", help="A YAML file of options. Later ones win.")
    described = {"model": module.MODEL_CLASS} if hasattr(module, "MODEL_CLASS") else {}
    if "data" in flags and flags["data"].default is inspect.Parameter.empty:
        described["data"] = LightningDataModule
    optional = [name for name in described if name in flags and flags[name].default is None]
    for name, base in described.items():
        parser.add_subclass_arguments(base, name, required=name not in optional, fail_untyped=False)
    parser.add_function_arguments(function, skip=set(described), fail_untyped=False, as_group=False)
    arguments = _with_switches_on(arguments, [f"--{name}" for name, flag in flags.items() if flag.default is False])
    typed = arguments
    if "ckpt_path" in flags:
        parser.set_defaults(stored_data(arguments))
        arguments = with_checkpoint_last(arguments)
    config = parser.parse_args(arguments)
    settings = {name: parser.settings(config, name, skip_default=name in optional) for name in described}
    values = vars(parser.instantiate(config)) | settings
    values |= module.from_arguments(typed) if hasattr(module, "from_arguments") else {}
    return function(**{name: value for name, value in values.items() if value is not None and name != "config"}) or 0


def _with_switches_on(arguments: Sequence[str], switches: Collection[str]) -> list[str]:
    """Let a flag such as ``--quick`` stand alone."""
    pairs = zip(arguments, [*arguments[1:], "-"], strict=False)
    return [f"{one}=true" if one in switches and after[:1] == "-" else one for one, after in pairs]
