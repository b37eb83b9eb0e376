import json
from dataclasses import replace
from pathlib import Path

from lightning_robust.cli import _demo, main


def test_demo_scores_five_methods_beside_their_baselines(monkeypatch, capsys):
    monkeypatch.setattr(_demo, "_PROBLEMS", [replace(problem, epochs=3) for problem in _demo._PROBLEMS])
    assert main(["demo", "--seeds=1", "--output_dir=kept"]) == 0
    shown = capsys.readouterr().out
    for problem in _demo._PROBLEMS:
        summary = json.loads(Path("kept", problem.name.replace(" ", "_"), "results.json").read_text())["summary"]
        for method in problem.methods:
            assert f"{100 * summary[method][problem.metric]['mean']:.1f}" in shown
    assert all(name in shown for name in ("FairSAM", "CAR", "MCAT", "bounded", "PMH"))
