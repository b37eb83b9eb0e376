"""YAML keeps only the last of two equal keys, so a pasted second section would undo the first in silence."""

import warnings
from pathlib import Path

import yaml


def warn_of_repeated_keys(path: str | Path) -> None:
    """Name each key that a valid YAML file gives twice in one section."""
    # A config that Lightning saved on Windows is in the locale's encoding.
    text = Path(path).read_text(encoding="utf-8", errors="backslashreplace")
    pending, visited = [yaml.compose(text, yaml.SafeLoader)], set()
    while pending:
        if (node := pending.pop()) in visited:  # An alias leads to a node again.
            continue
        visited.add(node)
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                name, line = str(key.value), key.start_mark.line + 1
                if name in lines and name != "<<":
                    warnings.warn(
                        f"{path} has {name!r} in line {lines[name]} and again in line {line}, and only the last "
                        "counts. Merge the two, or remove one.",
                        stacklevel=2,
                    )
                lines[name] = line
                pending.append(value)
