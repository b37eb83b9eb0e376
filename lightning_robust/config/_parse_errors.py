"""Cutting jsonargparse's report on every branch of a type down to the cause."""

import difflib
import re
from importlib import import_module

PACKAGES_WITH_CLASSES = (
    "methods",
    "data",
    "data.sources",
    "callbacks",
    "attacks",
    "losses",
    "penalties",
    "privacy",
    "nuisance",
    "schedules",
)
_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Expected a path but"
    r"|Problem with given class_path|Parser key \"[\w.]*\":$|$"
)
_REWORDED = {
    r"Unexpected config: ?": "expected YAML options, one `name: value` to a line. ",
    r"argument of type 'NoneType' is not iterable": "a `class_path` is empty. Name a class.",
    r'in "<(unicode|byte) string>", ': "at ",
}


def plain_cause(message: str) -> str:
    """`message` without the parser's bookkeeping, and with a hint for a mistyped class name."""
    for pattern, plain in _REWORDED.items():
        message = re.sub(pattern, plain, message)
    if not re.search(r"Parser key|Does not validate against", message):
        return message
    lines = (line.strip().removeprefix("- ") for line in message.splitlines())
    causes = list(dict.fromkeys(line for line in lines if not _NOISE.match(line)))
    if any("dot import path" not in cause for cause in causes):
        causes = [cause for cause in causes if "dot import path" not in cause]
    causes = [re.sub(r'^Parser key "[\w.]+": ', "", cause) for cause in causes]
    text = re.sub(r"Expected a dot import path string: (\w+)", _unknown_class, "\n".join(causes)) or message
    if "Expected a <class 'str'>" in text:
        text += "\nPut text in quotes if YAML would read it as something else, such as 2020, yes or no."
    keys = [key for key in re.findall(r'Parser key "([\w.]+)"', message) if key != "value"]
    return f"{'.'.join(dict.fromkeys(keys))}: {text}" if keys else text


def _unknown_class(match: re.Match[str]) -> str:
    packages = (import_module(f"lightning_robust.{package}") for package in PACKAGES_WITH_CLASSES)
    names = {name.lower(): name for package in packages for name in package.__all__ if name[0].isupper()}
    closest = [names[name] for name in difflib.get_close_matches(match[1].lower(), names) if names[name] != match[1]]
    hint = f"Did you mean {' or '.join(closest)}?" if closest else "Give your own class by its full import path."
    return f"No class that fits here is called {match[1]!r}. {hint}"
