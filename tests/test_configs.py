"""Every shipped config runs through the real command, with the digits and a small network standing in."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import LightningDataModule, LightningModule

from lightning_robust.cli import main
from lightning_robust.config._specs import build
from tests.support import ROOT

CONFIGS = {str(path.relative_to(ROOT / "configs")): path for path in sorted((ROOT / "configs").rglob("*.yaml"))}
SHORT = {"max_epochs": 1, "max_steps": -1, "limit_train_batches": 2, "limit_test_batches": 1, "limit_val_batches": 1}
ON_CPU = {"accelerator": "cpu", "devices": 1, "strategy": "auto", "precision": "32-true", "sync_batchnorm": False}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
STAND_INS = {
    "source": "Digits",
    "test_source": "Digits",
    "shifted_source": "Digits",
    "imbalance_ratio": 5,
    "batch_size": 32,
    "eval_batch_size": 32,
    "num_workers": 0,
    "max_samples": 32,
    "rank": 4,
    "severities": [1],
    "corruptions": ["gaussian_noise"],
}
TIED_TO_THE_ORIGINAL = {
    "pretrained",
    "model_options",
    "num_classes",
    "class_order",
    "test_names",
    "released",
    "eval_transform",
    "augmentation",
    "persistent_workers",
}


def on_digits(value):
    if isinstance(value, list):
        return [on_digits(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("class_path") == "AutoAttack":
        return value | {"init_args": value.get("init_args", {}) | {"steps": 2, "queries": 2}}
    result = {}
    for key, item in value.items():
        if key in STAND_INS:
            result[key] = STAND_INS[key]
        elif key == "model" and isinstance(item, str) and item.islower() and not item.endswith(".yaml"):
            result[key] = "cnn"
        elif key == "group_severities":
            result[key] = dict(zip(["light strokes", "heavy strokes"], item.values(), strict=False))
        elif key == "class_counts":
            result[key] = (item * 10)[:10]
        elif key == "candidates":
            result[key] = on_digits(item[-1:])
        elif key not in TIED_TO_THE_ORIGINAL:
            result[key] = on_digits(item)
    return result


def run(command, config):
    Path("config_under_test.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    assert main([command, "-c", "config_under_test.yaml"]) == 0


@pytest.mark.parametrize("name", CONFIGS)
def test_config_runs(name, tmp_path):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    config = yaml.safe_load(CONFIGS[name].read_text())
    # The settings as shipped must be valid too; building reads no files.
    for key, base in (("model", LightningModule), ("data", LightningDataModule)):
        if "class_path" in config.get(key, ()):
            build(config[key], base)
    small = on_digits(config)
    small["trainer"] = small.get("trainer", {}) | SHORT | ON_CPU | QUIET
    if "methods" in config:
        run("compare", small | {"seeds": 1, "tuning_seeds": 1, "output_dir": "out"})
        assert len(json.loads(Path("out/results.json").read_text())["runs"]) == len(config["methods"])
    elif "mean_runs" in config:
        run("search", small | {"mean_runs": 1.01, "output_dir": "out"})
        assert Path("out/best.ckpt").exists()
    elif name.startswith("studies/shift_"):
        run("controls", small | {"seeds": 1, "output_dir": "out"})
        assert len(json.loads(Path("out/controls.json").read_text())["predictions"]) == 5
    else:
        run("fit", {"model": {"class_path": "ERM"}, "data": {"class_path": "ShiftedDataModule"}} | small)
        (checkpoint,) = Path().rglob("*.ckpt")
        assert torch.load(checkpoint, weights_only=True)["global_step"] >= 1


def test_a_search_is_repeated_with_and_without_the_floor(capsys):
    config = on_digits(yaml.safe_load(CONFIGS["studies/privacy_search.yaml"].read_text()))
    Path("search.yaml").write_text(yaml.safe_dump(config | {"trainer": {"max_steps": 2}, "mean_runs": 1.01}))
    runpy.run_path(str(ROOT / "studies/repeat_search.py"))["main"](Path("search.yaml"), 2)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0] for row in rows] == ["| 0", "| 0.1"]
    assert all(float(row[-1].strip("| ")) > 1 for row in rows)
