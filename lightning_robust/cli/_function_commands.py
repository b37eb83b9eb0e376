"""Subcommands whose flags are the parameters of one function."""

from collections.abc import Sequence
from importlib import import_module

from jsonargparse import set_parsing_settings

from lightning_robust.cli._parser import Parser
from lightning_robust.config._specs import import_named_classes


def run(command: str, arguments: Sequence[str]) -> int:
    """Call the function `command` of ``cli/_<command>.py``."""
    import_named_classes()
    # A method inside a plain dict, as in `compare`, is a description from which each run builds its own.
    set_parsing_settings(instantiate_subclass_spec_in_any=False)
    module = import_module(f"lightning_robust.cli._{command}")
    function = getattr(module, command)
    parser = Parser(prog=f"lightning-robust {command}", description=(function.__doc__ or "").split("\n\n")[0])
    parser.add_argument("-c", "--config", action="config", help="A YAML file of options. Later ones win.")
    # A command that builds an object once per run lists it here, and gets its settings in place of an instance.
    described = getattr(module, "DESCRIBED", {})
    for name, base in described.items():
        parser.add_subclass_arguments(base, name, required=True, fail_untyped=False)
    parser.add_function_arguments(function, skip=set(described), fail_untyped=False, as_group=False)
    # A command may put stored settings before the user's flags.
    config = parser.parse_args(getattr(module, "with_defaults", list)(arguments))
    settings = {name: parser.settings(config, name) for name in described}
    values = parser.instantiate(config)
    return function(**{name: value for name, value in vars(values).items() if name != "config"} | settings) or 0
