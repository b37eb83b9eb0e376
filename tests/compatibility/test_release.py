"""Today's code against what version 0.1.0 wrote and answered. The files under ``release/`` are never made anew."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from torch.testing import assert_close

from lightning_robust import RobustModule, methods
from lightning_robust.cli import main
from lightning_robust.reports import AuditReport, Comparison
from tests.compatibility import observations as seen
from tests.compatibility.observations import ANY, QUIET, RELEASE, read_json, run

FIXES = sorted(RELEASE.glob("audit_*/fix-*.yaml"))


def differences(old, new, path=""):
    """Where `new` does not say what `old` said. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from differences(value, new[key], f"{path}/{key}") if key in new else [f"{path}/{key} is gone"]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, (value, other) in enumerate(zip(old, new, strict=True)):
            yield from differences(value, other, f"{path}/{place}")
    elif old != ANY and new != (pytest.approx(old, rel=1e-4, abs=2e-5, nan_ok=True) if isinstance(old, float) else old):
        yield f"{path} was {old!r:.200} and is {new!r:.200}"


def assert_kept(old, new):
    found = list(differences(old, new))
    assert not found, "\n".join(found[:20])


def test_a_difference_is_noticed_and_an_addition_is_not():
    old = {"rows": [{"value": 0.5}], "name": "a", "free": ANY}
    assert_kept(old, {"rows": [{"value": 0.5, "new": 1}], "name": "a", "free": 3, "new": 1})
    for change in (
        {"rows": [{"value": 0.501}]},
        {"rows": [{"value": None}]},
        {"rows": []},
        {"rows": [{}]},
        {"name": "b"},
    ):
        assert list(differences(old, old | change))
    assert list(differences(old, {"rows": old["rows"], "name": "a"})) == ["/free is gone"]


def assert_answers_as_released(kind, name):
    observe, _ = seen.OBSERVATIONS[kind]
    assert_kept(read_json(RELEASE / f"{kind}.json")[name], observe(name))


@pytest.mark.parametrize("name", seen.SPLITS)
def test_splits_hold_out_the_same_rows(name):
    assert_answers_as_released("splits", name)


@pytest.mark.parametrize("name", seen.FITS)
def test_stored_checkpoints_predict_and_score_the_same(name):
    assert_answers_as_released("checkpoints", name)


@pytest.mark.parametrize("name", seen.CALLBACKS)
def test_standalone_callbacks_log_the_same(name):
    assert_answers_as_released("callbacks", name)


@pytest.mark.parametrize("name", seen.AUDITS)
def test_audits_keep_their_keys_and_clean_figures(name):
    assert_answers_as_released("audits", name)


@pytest.mark.parametrize("name", seen.COMMANDS)
def test_commands_read_their_flags_the_same(name):
    assert_answers_as_released("commands", name)


@pytest.mark.parametrize("path", FIXES, ids=lambda path: f"{path.parent.name}/{path.stem}")
@pytest.mark.slow
def test_a_stored_fix_trains(path):
    seen.write_training_files()
    run("fit", "--config", path, "--trainer.max_epochs=1", *QUIET)
    module = RobustModule.load_from_checkpoint(next(Path().rglob("epoch*.ckpt")))
    assert type(module).__name__ == yaml.safe_load(path.read_text(encoding="utf-8"))["model"]["class_path"]
    assert all(weight.isfinite().all() for weight in module.parameters())


@pytest.mark.parametrize("folder", sorted(RELEASE.glob("audit_*")), ids=lambda folder: folder.name)
def test_a_stored_audit_is_a_report_with_remedies(folder):
    def with_nan(figure):
        return {key: float("nan") if value is None and "count" in figure else value for key, value in figure.items()}

    figures = json.loads((folder / "audit.json").read_text(encoding="utf-8"), object_hook=with_nan)
    report = AuditReport(figures, folder / "audit.html")
    assert report.passed and report.findings
    assert f"{report.summary['accuracy']['value']:.1%}" in str(report)
    for finding in report.findings:
        assert finding["title"] in str(report)
        assert type(report.remedy(finding["kind"])) is getattr(methods, finding["method"])


def test_an_audit_replaces_a_stored_one():
    seen.write_training_files()
    shutil.copytree(RELEASE / "audit_demographic_table", "audit")
    stored = read_json("audit/audit.json")
    run("audit", f"--ckpt_path={RELEASE / 'demographic_table.ckpt'}", "--device=cpu", "--output_dir=audit")
    figures = read_json("audit/audit.json")
    assert figures["created"] != stored["created"]
    assert_kept({key: stored[key] for key in ("model", "settings", "passed")}, figures)
    assert {finding["kind"] for finding in stored["findings"]} <= {finding["kind"] for finding in figures["findings"]}


@pytest.mark.parametrize("name", ["private_table", "numbered_folders"])
def test_an_export_replaces_a_stored_one_and_says_the_same(name):
    seen.write_training_files()
    shutil.copytree(RELEASE / f"export_{name}", "export")
    about, network = read_json("export/model.json"), runpy.run_path("export/network.py")["load"]()
    run("export", f"--ckpt_path={RELEASE / name}.ckpt", "--output_dir=export", "--onnx=false")
    assert_kept(without_wording(about), read_json("export/model.json"))
    inputs = torch.rand(5, *about["input"]["shape"])
    assert_close(runpy.run_path("export/network.py")["load"]()(inputs), network(inputs))
    assert_close(RobustModule.load_from_checkpoint(RELEASE / f"{name}.ckpt").eval()(inputs), network(inputs))


def without_wording(node):
    """Versions rise, sentences improve and files are added."""
    if not isinstance(node, dict):
        return node
    free = {"format_version", "version", "files", "not_covered", "unit"}
    free |= {"steps"} if isinstance(node.get("steps"), list) else set()
    return {key: ANY if key in free else without_wording(value) for key, value in node.items()}


@pytest.mark.parametrize(("folder", "checkpoint"), [(".", "private_table.ckpt"), ("search", "best.ckpt")])
def test_a_stored_checkpoint_makes_its_privacy_statement(folder, checkpoint):
    module = RobustModule.load_from_checkpoint(RELEASE / folder / checkpoint)
    assert_kept(without_wording(read_json(RELEASE / folder / "privacy_statement.json")), module.privacy_statement())


def test_a_stored_search_is_scored_and_not_spent_again(capsys):
    seen.write_training_files()
    shutil.copytree(RELEASE / "search", "search")
    stored = read_json("search/search.json")
    assert f"{stored['score']:.4f}"[:-1] in run("validate", "--ckpt_path=search/best.ckpt", *QUIET)
    assert main(["search", "-c", str(RELEASE / "search/search.yaml"), "--output_dir=search"]) == 2
    assert "search already" in capsys.readouterr().err
    assert read_json("search/search.json") == stored


@pytest.mark.slow
def test_the_same_search_costs_the_same():
    seen.write_training_files()
    run("search", "-c", RELEASE / "search/search.yaml", "--output_dir=search")
    drawn = dict.fromkeys(["score", "candidate", "format_version"], ANY)
    assert_kept(read_json(RELEASE / "search/search.json") | drawn, read_json("search/search.json"))


@pytest.mark.parametrize("scored", [True, False], ids=["finished", "trained only"])
@pytest.mark.parametrize("caller", ["command", "python"])
def test_a_stored_comparison_resumes_without_training(caller, scored, monkeypatch):
    seen.write_training_files()
    stored = RELEASE / "compare" / caller
    shutil.copytree(
        stored / "runs", "resumed/runs", ignore=None if scored else shutil.ignore_patterns("test.json", "val.json")
    )
    monkeypatch.setattr(Trainer, "fit", lambda *_, **__: pytest.fail("a stored run is trained again"))
    if caller == "command":
        run("compare", "-c", RELEASE / "compare/study.yaml", "--output_dir=resumed")
    else:
        seen.compare_from_python("resumed")
    assert_kept(without_wording(read_json(stored / "results.json")), read_json("resumed/results.json"))
    assert_kept(Comparison.load(stored / "results.json").to_dict(), Comparison.load("resumed/results.json").to_dict())
    for table in ("results.csv", "runs.csv"):
        assert set(seen.read_csv(stored / table)[0]) <= set(seen.read_csv(f"resumed/{table}")[0])
