"""MkDocs hooks that generate a page for each public module, and one of the commands' flags."""

import contextlib
import inspect
import io
import json
import os
from importlib import import_module
from unittest import mock

from mkdocs.structure.files import File

import lightning_robust
from lightning_robust.cli._main import OTHER_COMMANDS, TRAINER_COMMANDS, main

_NESTED = ["data.sources", "metrics.functional", "evaluation.slices", "workflows.audit", "workflows.audit.checks"]
MODULES = {
    name: import_module(f"lightning_robust.{name}")
    for name in sorted([*lightning_robust._PACKAGES, "cli", "evaluation", *_NESTED])
}
EXPORTED = [getattr(module, name) for module in MODULES.values() for name in module.__all__]


def on_config(config):
    section = next(entry["Reference"] for entry in config.nav if "Reference" in entry)
    section[1:1] = ["reference/commands.md", {"Python": [{name: f"reference/{name}.md"} for name in MODULES]}]


def on_files(files, config):
    pages = {"commands": commands_page(), **{name: module_page(module) for name, module in MODULES.items()}}
    for name, text in pages.items():
        files.append(File.generated(config, f"reference/{name}.md", content=text))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "reference.md":
        return markdown
    rows = [f"| [`{name}`](reference/{name}.md) | {summary(module)} |" for name, module in MODULES.items()]
    commands = "| [Commands](reference/commands.md) | Every command's flags. |"
    return "\n".join([markdown, "| page | holds |", "| --- | --- |", commands, *rows])


def commands_page():
    parts = ["# Commands", "Each command's `--help`. [The guide](../cli.md) explains configs and dotted flags."]
    for command in TRAINER_COMMANDS | OTHER_COMMANDS:
        with (
            mock.patch.dict(os.environ, COLUMNS="100"),
            contextlib.redirect_stdout(io.StringIO()) as shown,
            contextlib.suppress(SystemExit),
        ):
            main([command, "--help"])
        if "usage:" not in shown.getvalue():
            raise RuntimeError(f"`{command} --help` failed.")
        text = shown.getvalue().replace(" \b", "").strip()
        parts.append(f"## {command}\n\n```text\n{text}\n```")
    return "\n\n".join(parts)


def module_page(module):
    parts = [f"# {module.__name__}", summary(module)]
    for name in module.__all__:
        value = getattr(module, name)
        members = own_members(value) if inspect.isclass(value) else []
        options = {"members": members or False, "inherited_members": members or False}
        parts.append(f"::: {module.__name__}.{name}\n    options: {json.dumps(options)}")
        if isinstance(value, tuple) and all(isinstance(item, str) for item in value):
            parts.append(", ".join(f"`{item}`" for item in value))
    return "\n\n".join(parts)


def summary(module):
    return " ".join(inspect.getdoc(module).split("\n\n")[0].split())


def own_members(cls):
    """Its methods and properties, with those of its private bases, but no override that has nothing to add."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lightning_robust")]
    elsewhere = [base for base in cls.__mro__[1:] if base not in ours or any(base is one for one in EXPORTED)]
    members = {}
    for base in (base for base in ours if not any(base in other.__mro__ for other in elsewhere)):
        for name, member in vars(base).items():
            if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                is_override = name not in ("forward", "update") and any(hasattr(other, name) for other in elsewhere)
                members.setdefault(name, not is_override or member.__doc__)
    return [name for name, is_shown in members.items() if is_shown]
