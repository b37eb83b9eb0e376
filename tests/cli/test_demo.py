import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_robust.cli import _demo, main


def test_demo_repairs_then_scores_five_methods_beside_their_baselines(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "160")
    monkeypatch.setattr(_demo, "_PROBLEMS", [replace(problem, epochs=3) for problem in _demo._PROBLEMS])
    assert main(["demo", "--seeds=1", "--output_dir=kept"]) == 0
    printed = capsys.readouterr().out
    assert printed.splitlines()[1].startswith("REPAIRED") and Path("kept/repair/repaired.ckpt").exists()
    rows = iter(line for line in printed.rpartition("gain")[2].splitlines() if re.search(r"\d\.\d", line))
    for problem in _demo._PROBLEMS:
        summary = json.loads(Path("kept", problem.name.replace(" ", "_"), "results.json").read_text())["summary"]
        means = [
            [100 * summary[method][key]["mean"] for key in ("accuracy", problem.metric)] for method in problem.methods
        ]
        gains = [[], [means[1][1] - means[0][1]]]
        for method, scores, gain in zip(problem.methods, means, gains, strict=True):
            row = next(rows)
            assert method in row
            figures = [float(figure) for figure in re.findall(r"-?\d+\.\d", row.replace("−", "-"))]
            assert figures == pytest.approx(scores + gain, abs=0.051)
    names = " ".join(method for problem in _demo._PROBLEMS for method in problem.methods)
    assert all(name in names for name in ("FairSAM", "CAR", "MCAT", "bounded", "PMH"))
