"""``lightning-robust repair``, and the other commands on what it saves."""

import csv
import json
from pathlib import Path

import pytest

from lightning_robust import RobustModule
from lightning_robust.cli import main
from tests.repair.support import shortcut
from tests.support import flat_weights

pytestmark = pytest.mark.slow
REPAIRED = "--ckpt_path=runs/repair/repaired.ckpt"


def train(method="ERM"):
    inputs, target, _ = shortcut(6000, 0).tensors
    kept = [
        (float(row[0]), int(label))
        for i, (row, label) in enumerate(zip(inputs, target, strict=True))
        if not label or i % 6 == 0
    ]
    Path("rows.csv").write_text(
        "amount,outcome\n" + "".join(f"{0.5 * x + i % 7 / 4:.4f},{'yn'[y]}\n" for i, (x, y) in enumerate(kept))
    )
    data = ["--data=SourceDataModule", "--data.source=Table", "--data.source.path=rows.csv", "--data.val_fraction=0.2"]
    model = [f"--model={method}", "--model.model=linear", "--model.learning_rate=0.05", "--trainer.max_epochs=3"]
    assert main(["fit", *model, *data, "--data.source.target=outcome", "--seed_everything=0"]) == 0
    return f"--ckpt_path={next(Path().rglob('epoch*.ckpt'))}"


@pytest.mark.parametrize("method", ["ERM", "LDAM"])
def test_every_command_takes_the_repaired_checkpoint(method):
    original = train(method)
    assert main(["repair", original, "--objective=worst_class_accuracy"]) == 0
    summary = {row["name"]: row["value"] for row in json.loads(Path("runs/repair/repair.json").read_text())["summary"]}
    assert main(["audit", REPAIRED, "--checks=classes"]) == 0
    audited = json.loads(Path("runs/audit/audit.json").read_text())["summary"]
    assert audited["worst_class_accuracy"]["value"] == summary["worst_class_accuracy"]
    assert main(["test", REPAIRED]) == main(["export", REPAIRED, "--output_dir=exported"]) == 0
    assert main(["predict", REPAIRED, "--output=out.csv"]) == 0
    labels = Path("rows.csv").read_text().splitlines()
    rows = list(csv.reader(Path("out.csv").read_text().splitlines()))[1:]
    hits = [labels[int(name.rpartition(":")[2]) - 1][-1] == label for name, label, *_ in rows]
    assert sum(hits) / len(hits) == pytest.approx(summary["accuracy"])


def test_the_config_reproduces_it_and_statuses_tell_verdicts_apart():
    original = train()
    assert main(["repair", original]) == 0
    assert main(["repair", "--config=runs/repair/repair.yaml", "--output_dir=again"]) == 0
    first, second = (RobustModule.load_from_checkpoint(f"{name}/repaired.ckpt") for name in ("runs/repair", "again"))
    assert flat_weights(first).equal(flat_weights(second))
    assert main(["repair", original, "--output_dir=other", "--constraints=epsilon <= 1"]) == 1
    assert main(["repair", REPAIRED, "--output_dir=other"]) == 3


def test_a_later_audit_says_that_the_validation_data_was_fitted_on():
    assert main(["repair", train(), "--fixes=equalising_offsets"]) == 0
    assert main(["audit", REPAIRED, "--split=val", "--checks=classes"]) == 0
    assert any("repair" in note for note in json.loads(Path("runs/audit/audit.json").read_text())["notes"])


def test_the_checkpoint_being_repaired_is_not_replaced():
    assert main(["repair", train()]) == 0
    stored = Path("runs/repair/repaired.ckpt").read_bytes()
    assert main(["repair", REPAIRED]) == 2
    assert Path("runs/repair/repaired.ckpt").read_bytes() == stored
