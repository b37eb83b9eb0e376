"""What the commands that run a comparison print at the end."""

import sys
from pathlib import Path

from rich.console import Console

from lightning_robust._files import printable
from lightning_robust.reports import Comparison
from lightning_robust.workflows.compare._tables import terminal_table


def print_outcome(comparison: Comparison, output_dir: Path, *, summary: str | None = None) -> int:
    """Print the table, `summary` and the failed runs, and return the exit status."""
    if comparison.runs:
        Console().print(terminal_table(comparison))
        if summary is not None:
            print(summary)
        print(f"Tables and plots are in {printable(str(output_dir))}")
    for failure in comparison.failures:
        print(printable("error: {method}, seed {seed}: {error}".format(**failure)), file=sys.stderr)
    return 1 if comparison.failures else 0
