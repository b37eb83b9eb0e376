"""Stores what version 0.1.0 (commit aa36c40) writes and answers, under ``release/``. It adds, and never replaces.

Run it against a checkout of that commit:

    PYTHONPATH=path/to/checkout python tests/compatibility/record_release.py
"""

import contextlib
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import yaml

import lightning_robust

# The library comes from the checkout on PYTHONPATH, and the tests from beside this file.
TESTS = Path(__file__).resolve().parents[1]
PACKAGE = importlib.util.spec_from_file_location("tests", TESTS / "__init__.py")
sys.modules.setdefault("tests", importlib.util.module_from_spec(PACKAGE))

from tests.compatibility import observations as seen  # noqa: E402
from tests.compatibility.observations import QUIET, RELEASE, described, run  # noqa: E402


@contextlib.contextmanager
def in_empty_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        torch.manual_seed(0)
        yield


def store_checkpoint(source, destination):
    # ModelCheckpoint's state is only the scratch folder's path.
    content = torch.load(source)
    torch.save(content | ({"callbacks": {}} if "callbacks" in content else {}), destination)


def record_fit(name, path):
    model, data, _ = seen.FITS[name]
    Path("fit.yaml").write_text(yaml.safe_dump({"model": model, "data": data}))
    with seen.stand_in_weights():
        run("fit", "-c", "fit.yaml", "--seed_everything=0", "--trainer.max_epochs=15", *QUIET)
    store_checkpoint(next(Path().rglob("epoch*.ckpt")), path)
    for statement in Path().rglob("privacy_statement.json"):
        shutil.copy(statement, RELEASE)


def record_audit(name, path):
    shutil.copy(RELEASE / f"{name}.ckpt", "model.ckpt")
    flags = [] if name.endswith("table") else ["--corruptions=[contrast]", "--severity=5", "--attack_budgets=[0.2]"]
    run("audit", "--ckpt_path=model.ckpt", "--device=cpu", "--output_dir=audit", *flags)
    shutil.copytree("audit", path, ignore=shutil.ignore_patterns("*.html", "*.csv"))


def record_export(name, path):
    run("export", f"--ckpt_path={RELEASE / name}.ckpt", "--output_dir=export", "--onnx=false")
    shutil.copytree("export", path, ignore=shutil.ignore_patterns("__pycache__"))


def record_search(_, path):
    model, data, _ = seen.FITS["private_table"]
    options = {
        "candidates": {"learning_rate": [0.02, 0.05]},
        "mean_runs": 2,
        "trainer": {"max_epochs": 3, "accelerator": "cpu"},
    }
    Path("search.yaml").write_text(yaml.safe_dump({"model": model, "data": data, **options}))
    run("search", "-c", "search.yaml", "--output_dir=search")
    shutil.copytree("search", path)
    shutil.copy("search.yaml", path)


def record_comparison(_, path):
    study = {
        "data": seen.TABLE_DATA,
        "trainer": {"max_epochs": 2, "accelerator": "cpu"},
        "shared": {"model": "linear", "learning_rate": 0.05},
        "methods": {
            "ERM": "ERM",
            "resampled": described("ERM") | {"data": {"sampling": "class_balanced"}},
            "CAR": described("CAR") | {"candidates": [{"weight": 0.5}, {"weight": 2}]},
        },
        "seeds": 2,
    }
    path.mkdir()
    (path / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    run("compare", "-c", path / "study.yaml", "--output_dir=command")
    seen.compare_from_python("python")
    for folder in ("command", "python"):
        shutil.copytree(folder, path / folder, ignore=shutil.ignore_patterns("*.png"))


FILES = [
    *((f"{name}.ckpt", record_fit, name) for name in seen.FITS),
    *((f"audit_{name}", record_audit, name) for name in ("demographic_table", "private_table", "numbered_folders")),
    *((f"export_{name}", record_export, name) for name in ("private_table", "numbered_folders")),
    ("search", record_search, None),
    ("compare", record_comparison, None),
]


def record_observations(kind, observe, names):
    path = RELEASE / f"{kind}.json"
    stored = seen.read_json(path) if path.exists() else {}
    for name in names:
        if name not in stored:
            with in_empty_folder():
                stored[name] = observe(name)
            path.write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    if Path(lightning_robust.__file__).resolve().parents[1] == TESTS.parent:
        sys.exit(f"This would record today's code as the release.\n\n{__doc__}")
    os.environ["LIGHTNING_ROBUST_TRACEBACK"] = "1"
    RELEASE.mkdir(exist_ok=True)
    for file, record, name in FILES:
        if not (RELEASE / file).exists():
            with in_empty_folder():
                seen.write_training_files()
                record(name, RELEASE / file)
    for kind, (observe, names) in seen.OBSERVATIONS.items():
        record_observations(kind, observe, names)
