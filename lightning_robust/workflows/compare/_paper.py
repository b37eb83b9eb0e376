"""A comparison as a table for a paper, in Markdown and in LaTeX."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning_robust._files import printable, write_text
from lightning_robust.workflows.compare._comparison import Comparison, direction, has_direction, shown_metrics
from lightning_robust.workflows.compare._tables import failed_runs, format_estimate, heading, markdown_text

_SYMBOLS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩℓ∞≤≥"
_SYMBOL_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega ell infty leq geq"
)
_LATEX = str.maketrans(
    {
        **{letter: f"\\{letter}" for letter in "&%$#_{}"},
        **{letter: f"${letter}$" for letter in "<>|"},
        # After `\\`, either would be read as an option of the line break.
        **{letter: f"{{{letter}}}" for letter in "[*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "±": r"$\pm$",
        "†": r"\dag{}",
        "–": "--",
        # pdfLaTeX stops at any of these in text.
        **{letter: f"$\\{name}$" for letter, name in zip(_SYMBOLS, _SYMBOL_NAMES.split(), strict=True)},
        "−": "$-$",
    }
)


class _Cell(NamedTuple):
    text: str
    is_best: bool = False


def write_paper_tables(comparison: Comparison, folder: Path) -> None:
    rows, notes = _rows(comparison), " ".join(_notes(comparison))
    sides = ["l", *"r" * (len(rows[0]) - 2), "l" if comparison.tuning else "r"]
    write_text(folder / "table.md", _markdown(rows, sides, notes))
    write_text(folder / "table.tex", _latex(rows, sides, notes))


def _rows(comparison: Comparison) -> list[list[_Cell]]:
    methods = comparison.methods
    columns = {
        "method": [_Cell(method + " †" * bool(failed_runs(comparison, method))) for method in methods],
        "seeds": [_Cell(str(_seeds(comparison, method))) for method in methods],
        **{heading(metric): _scores(comparison, metric) for metric in shown_metrics(comparison)},
    }
    if comparison.tuning:
        columns["chosen settings"] = [_Cell(_chosen(comparison.tuning.get(method, []))) for method in methods]
    return [list(map(_Cell, columns)), *map(list, zip(*columns.values(), strict=True))]


def _seeds(comparison: Comparison, method: str) -> int:
    return sum(run["method"] == method for run in comparison.runs)


def _scores(comparison: Comparison, metric: str) -> list[_Cell]:
    """Means that print alike are bold alike. A mean over fewer seeds than its row has says so."""
    estimates = {method: comparison.estimate(method, metric) for method in comparison.methods}
    defined = [value for value in estimates.values() if value.seeds]
    best = max(defined, key=lambda value: direction(metric) * value.mean)
    is_ranked = len(defined) > 1 and has_direction(metric)
    cells = []
    for method, value in estimates.items():
        means = {format_estimate(one._replace(high=math.nan), metric) for one in (value, best)}
        fewer = f" (n = {value.seeds})" if 0 < value.seeds < _seeds(comparison, method) else ""
        cells.append(_Cell(format_estimate(value, metric) + fewer, len(means) == 1 and is_ranked))
    return cells


def _chosen(candidates: list[dict[str, Any]]) -> str:
    arguments = next((candidate["arguments"] for candidate in candidates if candidate["chosen"]), None)
    return "–" if arguments is None else ", ".join(_settings(arguments)) or "defaults"


def _settings(arguments: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in arguments.items():
        name = prefix if key in ("class_path", "init_args") else f"{prefix}.{key}".lstrip(".")
        if isinstance(value, Mapping):
            yield from _settings(value, name)
        else:
            yield f"{name} = {value if isinstance(value, str) else json.dumps(value)}"


def _notes(comparison: Comparison) -> Iterator[str]:
    split = {"test": "test", "val": "validation"}[comparison.stage]
    yield f"Mean ± 95% interval over seeds, on the {split} set. Bold marks the best mean, however small its lead."
    if comparison.tuning:
        yield "Settings were chosen on the validation set."
    if failed := {method: count for method in comparison.methods if (count := failed_runs(comparison, method))}:
        yield f"† Failed runs, which are left out: {'; '.join(f'{method}: {n}' for method, n in failed.items())}."


def _markdown(rows: list[list[_Cell]], sides: list[str], notes: str) -> str:
    texts = [
        [f"**{markdown_text(text)}**" if is_best else markdown_text(text) for text, is_best in row] for row in rows
    ]
    texts.insert(1, ["---" if side == "l" else "---:" for side in sides])
    return "".join(f"| {' | '.join(row)} |\n" for row in texts) + f"\n{markdown_text(notes)}\n"


def _latex(rows: list[list[_Cell]], sides: list[str], notes: str) -> str:
    def text(cell: _Cell) -> str:
        escaped = printable(cell.text).translate(_LATEX)
        return rf"\textbf{{{escaped}}}" if cell.is_best else escaped

    header, *body = (" & ".join(map(text, row)) + r" \\" for row in rows)
    lines = [
        r"% Written by lightning-robust compare. Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{text(_Cell(notes))}}}",
        rf"\begin{{tabular}}{{{''.join(sides)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
