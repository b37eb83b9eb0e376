import json
import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
TUTORIALS = ["compare_your_loss", "private_text_model", "repair_your_classifier", "sam_in_your_project"]


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.notebook
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_draws_a_plot(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, kernel_name="python3", resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    if path.stem == "repair_your_classifier":
        assert any(output.get("text", "").startswith("REPAIRED") for output in outputs)


def test_tutorials_are_stored_executed_and_no_output_shows_a_warning_or_a_path():
    for path in NOTEBOOKS:
        cells = code_cells(nbformat.read(path, as_version=4))
        if path.stem in TUTORIALS:
            assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), path.name
        for output in (output for cell in cells for output in cell.outputs):
            assert output.output_type != "error" and output.get("name") != "stderr", path.name
            output.get("data", {}).pop("image/png", None)
            assert not re.search(r"(?<![\w<])/(tmp|home|work|root|Users)/|site-packages", json.dumps(output)), path.name


def test_a_tutorial_marks_the_one_cell_to_swap():
    for name in TUTORIALS:
        cells = code_cells(nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4))
        assert sum(cell.source.startswith("# Swap this cell") for cell in cells) == 1, name
