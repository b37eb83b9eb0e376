"""No writer replaces a file of the user's, makes a folder out of a URL, or shares one with another run."""

import json
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_robust import ERM, PMH, compare
from lightning_robust._files import output_folder, require_ours, write_csv, write_json
from lightning_robust._lightning import claim_log_folder
from lightning_robust.cli._predictions import check_output
from lightning_robust.nuisance import LowRankCovariance, PairEstimator, eigengap
from lightning_robust.reports import controls, export, private_search
from tests.cli.test_compare import FAST, Blobs
from tests.matching.test_estimators import as_pairs
from tests.support import network

MINE = "method,seed,note\nmine,0,a week of work\n"


def study(output_dir="out"):
    return compare({"plain": ERM}, Blobs, trainer=FAST, seeds=1, output_dir=output_dir, progress=False)


def plant(path):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(MINE)
    return Path(path)


@pytest.mark.parametrize("name", ["results.json", "results.csv", "runs.csv", "results.md", "results.png"])
def test_compare_refuses_a_users_file_before_it_trains(name):
    path = plant(f"out/{name}")
    with pytest.raises(FileExistsError, match=name):
        study()
    assert list(Path("out").iterdir()) == [path] and path.read_text() == MINE


@pytest.mark.slow
def test_compare_replaces_its_own_files_until_somebody_edits_one():
    study()
    study()
    Path("out/.results.json.sha256").unlink()
    study()
    with Path("out/results.md").open("a") as file:
        file.write("My notes")
    with pytest.raises(FileExistsError, match=r"results\.md has been changed"):
        study()
    assert Path("out/results.md").read_text().endswith("My notes")


def test_two_runs_never_share_a_folder():
    with output_folder("out", {"results.json": None}), pytest.raises(FileExistsError, match="Another run"):
        study()
    with output_folder("out", {"results.json": None}):
        pass
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_is_written_through_fsspec_or_refused(kind, tmp_path):
    with pytest.raises(ValueError, match="URL memory://bucket/out"):
        study(kind("memory://bucket/out"))
    url = f"memory://{tmp_path.name}/table.csv"
    write_csv(kind(url), ["a"], [[1]])
    with fsspec.open(url) as file:
        assert file.read().split() == [b"a", b"1"]
    with pytest.raises(FileExistsError):
        require_ours(kind(url), b"b")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["cov.npz", "gap.png", "gap.svg", "gap.pdf", "gap.jpg"])
def test_a_covariance_and_its_plot_replace_only_their_like(name):
    clean = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
    gap = eigengap(PairEstimator(rank=2).estimate(as_pairs(clean)))
    write = LowRankCovariance(torch.ones(2, 1)).save if name == "cov.npz" else gap.plot
    write(name)
    write(name)
    with pytest.raises(FileExistsError):
        write(plant(name))
    assert Path(name).read_text() == MINE


def test_a_device_or_a_folder_is_never_replaced():
    os.mkfifo("pipe")
    for path in ("pipe", "."):
        with pytest.raises(FileExistsError):
            require_ours(path, b"")


def test_names_that_are_long_or_not_utf8_are_written():
    name = os.fsdecode(b"caf\xe9")
    write_json(path := Path("x" * 250 + ".json"), [name])
    assert json.loads(path.read_bytes()) == [name]


@pytest.mark.parametrize("name", ["controls.json", "controls.md", "spectrum.png", "results.md"])
def test_controls_refuses_a_users_file(name):
    path = plant(f"out/{name}")
    with pytest.raises(FileExistsError, match=name):
        controls(partial(PMH, covariance=PairEstimator()), Blobs, output_dir="out")
    assert path.read_text() == MINE


@pytest.mark.parametrize("name", ["search.json", "best.ckpt", "privacy_statement.json"])
def test_a_search_refuses_a_users_file_before_it_spends_anything(name):
    path = plant(f"out/{name}")
    with pytest.raises(FileExistsError, match=name):
        private_search(pytest.fail, Blobs, [{}], output_dir="out")
    assert path.read_text() == MINE


def test_an_export_keeps_a_script_that_was_edited():
    for _ in range(2):
        script = export(network(), "out", input_shape=(16,), onnx=False)["network.py"]
    script.write_text(edited := script.read_text() + "# mine")
    with pytest.raises(FileExistsError, match="has been changed"):
        export(network(), "out", input_shape=(16,), onnx=False)
    assert script.read_text() == edited


@pytest.mark.parametrize(
    ("content", "is_ours"),
    [
        ("sample,prediction,probability_a,probability_b\r\n1,a,1,0\r\n", True),
        ('sample,prediction,"probability_a,""b""",probability_c\n', True),
        ("sample,prediction" + ",probability_a long name" * 1000 + "\r\n", True),
        ("sample,prediction,probability_a,checked by\r\n1,a,1,me\r\n", False),
        ("sample,prediction\n1,a\n", False),
        (MINE, False),
    ],
    ids=["plain", "quoted", "wide", "annotated", "similar", "other"],
)
def test_predictions_replace_only_predictions(content, is_ours):
    (path := Path("table.csv")).write_bytes(content.encode())
    with nullcontext() if is_ours else pytest.raises(FileExistsError):
        check_output(path, [])
    with pytest.raises(ValueError, match="must not replace"):
        check_output(path, [3, "./table.csv"])


def test_runs_that_start_together_log_to_different_folders():
    first, second = CSVLogger("."), CSVLogger(".")
    claim_log_folder(first)
    claim_log_folder(second)
    assert [Path(logger.log_dir).name for logger in (first, second)] == ["version_0", "version_1"]


def test_a_log_folder_taken_at_the_last_moment_is_passed_over(monkeypatch):
    Path("lightning_logs/version_0").mkdir(parents=True)
    monkeypatch.setattr(CSVLogger, "_get_next_version", lambda _: 0)
    claim_log_folder(logger := CSVLogger("."))
    assert Path(logger.log_dir).name == "version_1" and Path(logger.log_dir).is_dir()
