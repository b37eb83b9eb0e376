"""Programs and files that worked with an earlier version keep working."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from lightning_robust import RobustModule
from lightning_robust.cli import main
from lightning_robust.nuisance import CovarianceFile
from lightning_robust.reports import Comparison
from tests.compatibility.record import CHECKPOINTS, COMMAND, FILES, NAMES, commands, logged_keys, public_names
from tests.contract.cases import METHODS
from tests.support import ROOT, blobs, loader, quiet_trainer


def accepts_the_same_calls(old, new):
    """New parameters must be optional, and positional ones keep their places. A required one may gain a default."""
    new = [name if (name := parameter.partition("=")[0]) in old else parameter for parameter in new]
    positional = old[: old.index("*")] if "*" in old else old
    added_are_optional = all("=" in parameter for parameter in set(new) - set(old) - {"*"})
    return new[: len(positional)] == positional and set(old) - {"*"} <= set(new) and added_are_optional


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("a b=1 * c d=2", True),
        ("a=None b=1 * c=0 d=2", True),
        ("a b=1 e=3 * c d=2 f=4", True),
        ("a b * c d=2", False),
        ("a b=0 * c d=2", False),
        ("a b=1 * c d", False),
        ("a b=1 * c d=2 e", False),
        ("a b=1 * d=2", False),
        ("b=1 a=None * c d=2", False),
        ("z=None b=1 * c d=2", False),
        ("* a=None b=1 c d=2", False),
    ],
)
def test_the_signature_check_tells_breaks_from_extensions(new, is_kept):
    assert accepts_the_same_calls(["a", "b=1", "*", "c", "d=2"], new.split()) is is_kept


def test_public_names_and_signatures_are_kept():
    recorded = {name: entry for name, entry in json.loads(NAMES.read_text()).items() if not name.startswith(COMMAND)}
    current = public_names()
    assert sorted(set(recorded) - set(current)) == [], "these public names are gone"
    changed = [name for name, old in recorded.items() if old and not accepts_the_same_calls(old, current[name] or [])]
    assert changed == []


def test_new_public_names_are_recorded():
    new = set(public_names()) - set(json.loads(NAMES.read_text()))
    assert sorted(new) == [], "run python -m tests.compatibility.record, or make these private"


def test_every_recorded_flag_is_accepted():
    recorded, current = json.loads(NAMES.read_text()), commands()
    for command in (name for name in recorded if name.startswith(COMMAND)):
        assert {flag.partition("=")[0] for flag in recorded[command]} <= set(current[command]), command


@pytest.mark.parametrize("name", METHODS)
def test_a_stored_checkpoint_loads_and_resumes(name):
    path, expected = CHECKPOINTS / f"{name}.ckpt", json.loads((CHECKPOINTS / f"{name}.json").read_text())
    module = RobustModule.load_from_checkpoint(path)
    assert type(module) is METHODS[name]
    assert_close(module.eval()(blobs(3).tensors[0]), torch.tensor(expected["logits"]))
    assert getattr(module, "epsilon", 0) == pytest.approx(expected["epsilon"], rel=0.01)
    trainer = quiet_trainer(max_epochs=4)
    trainer.fit(module.train(), loader(32), ckpt_path=path)
    assert trainer.global_step == 8
    assert set(expected["keys"]) <= set(logged_keys(module, trainer))


def test_a_stored_covariance_and_comparison_open():
    factor = CovarianceFile(FILES / "covariance.npz").factor
    assert_close(factor @ factor.T, torch.tensor([[9.0, 12.0], [12.0, 16.0]]))
    stored, comparison = json.loads((FILES / "results.json").read_text()), Comparison.load(FILES / "results.json")
    assert comparison.estimate("CAR", "accuracy").mean == pytest.approx(stored["summary"]["CAR"]["accuracy"]["mean"])


def test_a_stored_command_line_checkpoint_predicts_new_rows():
    Path("new.csv").write_text("kind,amount\nb,35\na,0\n")
    assert (
        main(["predict", f"--ckpt_path={FILES / 'table.ckpt'}", "--data.predict_path=new.csv", "--output=out.csv"]) == 0
    )
    assert [row.split(",")[1] for row in Path("out.csv").read_text().splitlines()] == ["prediction", "yes", "no"]


def test_importing_changes_no_setting_and_pieces_need_no_lightning():
    script = """
import logging, os, sys, warnings, torch, torchmetrics, torchvision
def settings():
    return (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype(),
            torch.get_float32_matmul_precision(), dict(os.environ), list(warnings.filters), logging.root.level)
from lightning_robust import attacks, corruptions, losses, metrics, models, nuisance, penalties, privacy, sharpness
assert "lightning.pytorch" not in sys.modules
import lightning.pytorch, lightning.pytorch.cli
before = settings()
for name in [name for name in sys.modules if name.startswith("lightning_robust")]:
    del sys.modules[name]
from lightning_robust import attacks, callbacks, cli, corruptions, data, methods, nuisance, privacy, reports
assert settings() == before
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
