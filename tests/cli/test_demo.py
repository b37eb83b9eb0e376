import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_robust.cli import _demo, main
from lightning_robust.reports import Comparison


def test_demo_repairs_then_scores_five_methods_beside_their_baselines(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "160")
    monkeypatch.setattr(_demo, "_PROBLEMS", [replace(problem, epochs=3) for problem in _demo._PROBLEMS])
    assert main(["demo", "--seeds=1", "--output_dir=kept"]) == 0
    paragraphs = capsys.readouterr().out.split("\n\n")
    assert paragraphs[1].startswith("REPAIRED") and Path("kept/repair/repaired.ckpt").exists()
    for problem, paragraph in zip(_demo._PROBLEMS, paragraphs[-6:-1], strict=True):
        summary = json.loads(Path("kept", problem.name.replace(" ", "_"), "results.json").read_text())["summary"]
        baseline, method = problem.methods
        ours, theirs, *plain = (
            100 * summary[label][key]["mean"] for key in (problem.metric, "accuracy") for label in (method, baseline)
        )
        figures = [float(figure) for figure in re.findall(r"-?\d+\.\d", paragraph.replace("−", "-"))]
        assert f"{method} against {baseline}" in paragraph
        assert figures == pytest.approx([ours, theirs, ours - theirs, *plain], abs=0.051)
    names = " ".join(method for problem in _demo._PROBLEMS for method in problem.methods)
    assert all(name in names for name in ("FairSAM", "CAR", "MCAT", "bounded", "PMH"))


@pytest.mark.parametrize(
    ("scores", "line"),
    [
        # t(0.975, 2) × 1 / √3 = 2.5.
        ([0.52, 0.53, 0.54], "A gain: +3.0 points (95% interval +0.5 to +5.5)."),
        ([0.51, 0.52, 0.53], "No clear difference: +2.0 points (95% interval −0.5 to +4.5)."),
        ([0.46, 0.47, 0.48], "A loss: −3.0 points (95% interval −5.5 to −0.5)."),
        ([0.9], "One seed cannot tell a gain from luck: +40.0 points."),
        ([], "Failed: new, seed 3. Out of memory."),
    ],
)
def test_a_gain_is_claimed_only_where_the_interval_shows_one(scores, line):
    problem = _demo._PROBLEMS[0]
    runs = [
        {"method": method, "seed": seed, "scores": {problem.metric: score, "accuracy": score}}
        for method, values in {"old": [0.5] * 3, "new": scores}.items()
        for seed, score in enumerate(values)
    ]
    failures = [{"method": "new", "seed": 3, "error": "Out of memory."}]
    comparison = Comparison(methods=["old", "new"], baseline="old", stage="test", runs=runs, failures=failures)
    assert line in _demo._outcome(problem, comparison)
