"""The command line under signals, in other encodings, on URLs, and with odd or damaged files."""

import csv
import io
import locale
import os
import signal
import sys
import warnings
from pathlib import Path

import fsspec
import pytest
import yaml
from lightning.pytorch import Callback
from matplotlib.figure import Figure
from PIL import Image

from lightning_robust import RobustModule
from lightning_robust._files import show
from lightning_robust.cli import main
from lightning_robust.workflows import _plot_text
from lightning_robust.workflows._plot_text import drawable
from tests.cli.test_trainer_commands import DATA, QUIET, fit

WITHOUT_LOGGER = [*QUIET[:2], "--trainer.logger=false", "--trainer.max_steps=1"]


class Signal(Callback):
    def __init__(self, number: int, when: str = "train"):
        self.number, self.when = number, when

    def on_train_batch_end(self, *_, **__):
        if self.when == "train":
            signal.raise_signal(self.number)

    def on_test_batch_start(self, *_, **__):
        if self.when == "batch":
            signal.raise_signal(self.number)

    on_validation_batch_start = on_predict_batch_start = on_test_batch_start

    def on_test_end(self, *_):
        signal.raise_signal(self.number)


@pytest.mark.parametrize(
    ("command", "number", "when"),
    [
        (["fit", "--model=ERM", *QUIET], signal.SIGTERM, "train"),
        (["fit", "--model=ERM", *QUIET], signal.SIGINT, "train"),
        (["validate", "--model=ERM", *QUIET], signal.SIGTERM, "batch"),
        (["compare", "--methods=[ERM]"], signal.SIGTERM, "train"),
        (["compare", "--methods=[ERM]"], signal.SIGTERM, "test"),
    ],
)
def test_a_signal_gives_the_status_that_a_shell_expects(command, number, when):
    callback = f"[{{class_path: {__name__}.Signal, init_args: {{number: {int(number)}, when: {when}}}}}]"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main([*command, *DATA, "--trainer.max_epochs=1", f"--trainer.callbacks={callback}"]) == 128 + number
    finally:
        signal.signal(signal.SIGINT, before)
    assert not list(Path().rglob("results.json"))


class AnotherFit(Callback):
    def on_train_start(self, *_):
        assert main(["fit", "--model=SAM", *DATA, *WITHOUT_LOGGER]) == 0


def test_simultaneous_fits_without_a_logger_have_a_folder_each():
    with pytest.warns(UserWarning, match="Another run"):
        assert main(["fit", "--model=ERM", *DATA, *WITHOUT_LOGGER, f"--trainer.callbacks={__name__}.AnotherFit"]) == 0
    for folder, method in ((Path(), "ERM"), (Path("version_0"), "SAM")):
        (saved,) = folder.glob("checkpoints/*")
        assert type(RobustModule.load_from_checkpoint(saved)).__name__ == method
        assert method in (folder / "config.yaml").read_text()
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("write", [lambda: main(["--help"]), lambda: show("the ε of")])
def test_output_in_a_windows_code_page(write, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    write()
    assert rb"the \u03b5 of" in stream.buffer.getvalue()


def pictures(root):
    for name in ("cat", "dog"):
        Path(root, name).mkdir(parents=True)
        for shade in range(10):
            Image.new("L", (8, 8), shade + 100 * (name == "cat")).save(Path(root, name, f"{shade}.png"))
    return ["--model=ERM", "--data=SourceDataModule", "--data.source=ImageFolder", f"--data.source.root={root}"]


@pytest.mark.slow
def test_a_folder_name_outside_the_locale_is_saved_and_read_back(monkeypatch):
    root = "照片"
    monkeypatch.setattr(locale, "getpreferredencoding", lambda *_: "cp1252")
    path = fit(*pictures(root))
    saved = Path("lightning_logs/version_0/config.yaml").read_bytes().decode("ascii")
    assert yaml.safe_load(saved)["data"]["init_args"]["source"]["init_args"]["root"] == root
    assert main(["predict", "--ckpt_path", path]) == 0


def test_a_path_that_is_not_utf8_is_named(capsys):
    assert main(["fit", *pictures(os.fsdecode(b"caf\xe9"))]) == 2
    assert r"caf\udce9 is not UTF-8" in capsys.readouterr().err


@pytest.mark.slow
def test_predict_can_skip_and_list_damaged_files(capsys):
    path = fit(*pictures("photos"))
    Path("photos/cat/3.png").write_bytes(b"half a download")
    command = ["predict", "--ckpt_path", path, "--data.predict_path=photos/cat"]
    assert main(command) == 2 and "skip_damaged" in capsys.readouterr().err
    assert main([*command, "--data.skip_damaged=true"]) == 0
    assert capsys.readouterr().err.count("3.png") == 1
    with Path("predictions.csv").open() as file:
        assert [Path(row["sample"]).stem for row in csv.DictReader(file)] == list("012456789")


@pytest.mark.slow
def test_a_run_on_a_url_makes_no_local_folder(tmp_path):
    root, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    options = [f"--trainer.logger.save_dir={root}", f"--trainer.default_root_dir={root}"]
    corrupted = ["--data=CorruptedDataModule", "--data.corruptions=[fog]", "--data.severities=[1]"]
    assert main(["fit", "--model=ERM", *corrupted, *QUIET, *options, "--trainer.max_steps=1"]) == 0
    (path,) = (f"memory://{name}" for name in memory.glob(f"{root}/**/*.ckpt"))
    assert main(["test", "--ckpt_path", path, *QUIET, *options]) == 0
    assert main(["predict", "--ckpt_path", path, f"--output={root}/table.csv"]) == 0
    assert {"config.yaml", "test_corruptions.csv", "table.csv"} <= {Path(name).name for name in memory.find(root)}
    assert main(["export", "--ckpt_path", path, "--onnx=false", f"--output_dir={root}"]) == 2
    assert not list(Path().iterdir())
    assert main(["export", "--ckpt_path", path, "--onnx=false"]) == 0


def test_names_are_drawn_without_a_missing_letter(monkeypatch):
    labels, font = drawable("基线 é", "$x^$\n", "\U00013000\U0001e900", "long" * 99)
    figure = Figure(layout="constrained")
    figure.subplots().set_yticks(range(4), labels, **font)
    with warnings.catch_warnings(action="error"):
        figure.savefig("names.png")
    assert labels[0].endswith(" é") and labels[1] == r"$x^$\n"
    monkeypatch.setattr(_plot_text, "_family_with", lambda _: None)
    assert drawable("基线")[0] == [r"\u57fa\u7ebf"]
