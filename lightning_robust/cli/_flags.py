"""A command's flags and their help, taken from the functions that it calls."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

Command = Callable[..., int | None]


def flags_of(function: Callable[..., Any], *, skip: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command that takes ``**options`` the parameters of `function` that it does not name itself."""

    def decorate(command: Any) -> Command:
        own = inspect.signature(command).parameters
        flags = [parameter for parameter in own.values() if parameter.kind is parameter.KEYWORD_ONLY]
        taken = inspect.signature(function, eval_str=True).parameters
        named = {name: parameter for name, parameter in taken.items() if parameter.kind is not parameter.VAR_KEYWORD}
        flags += [_as_flag(parameter) for name, parameter in named.items() if name not in {*own, *skip}]
        summary, _, own_help = (inspect.getdoc(command) or "").partition("\n\nArgs:")
        taken_help = (inspect.getdoc(function) or "").partition("\n\nArgs:")[2].split("\n\n")[0]
        command.__signature__ = inspect.Signature(flags)
        command.__doc__ = f"{summary}\n\nArgs:{taken_help}{own_help}"
        return command

    return decorate


def _as_flag(parameter: inspect.Parameter) -> inspect.Parameter:
    parameter = parameter.replace(kind=parameter.KEYWORD_ONLY)
    if parameter.name == "output_dir":
        return parameter.replace(annotation=Path, default=Path(parameter.default))
    # An empty list is `null` in a config, and the function is then left its own default.
    return parameter.replace(default=None) if parameter.default == () else parameter
