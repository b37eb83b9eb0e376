import csv
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

from lightning_robust import ERM, SAM, RobustModule
from lightning_robust.cli import main
from lightning_robust.cli._main import OTHER_COMMANDS
from lightning_robust.data import LongTailedDataModule
from tests.support import ROOT, flat_weights, quiet_trainer

QUIET = [
    "--trainer.enable_progress_bar=false",
    "--trainer.enable_model_summary=false",
    "--trainer.logger=CSVLogger",
    "--trainer.logger.save_dir=.",
]
DATA = ["--data", "LongTailedDataModule"]


def newest_checkpoint():
    return str(max(Path().rglob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns))


def fit(*options, epochs=1):
    assert main(["fit", *QUIET, f"--trainer.max_epochs={epochs}", *options]) == 0
    return newest_checkpoint()


def logged(version):
    with Path(f"lightning_logs/version_{version}/metrics.csv").open() as file:
        return {key: float(value) for row in csv.DictReader(file) for key, value in row.items() if value}


@pytest.mark.parametrize("epochs", [1, 3])
def test_the_epochs_after_the_last_validation_are_saved(epochs):
    path = fit("--model=ERM", *DATA, "--trainer.check_val_every_n_epoch=2", epochs=epochs)
    assert torch.load(path, weights_only=True)["epoch"] == epochs - 1


def test_fit_then_test_and_predict_with_only_the_checkpoint():
    path = fit("--model=CAR", "--model.weight=2", "--model.optimizer.lr=0.01", *DATA, epochs=4)
    assert main(["test", *QUIET, "--ckpt_path", path]) == 0
    assert main(["predict", "--ckpt_path", path, "--output=out/table.csv"]) == 0
    with Path("out/table.csv").open() as file:
        rows = list(csv.DictReader(file))
    data = LongTailedDataModule()
    data.setup("test")
    hits = [row["prediction"] == str(label) for row, label in zip(rows, data.test_set.targets.tolist(), strict=True)]
    assert sum(hits) / len(hits) == pytest.approx(logged(1)["test/accuracy"]) and sum(hits) > len(hits) / 2
    assert [row["sample"] for row in rows] == data.test_set.sample_names()
    assert sum(float(rows[0][f"probability_{digit}"]) for digit in range(10)) == pytest.approx(1, abs=1e-4)
    loaded = RobustModule.load_from_checkpoint(path)
    assert loaded.hparams.weight == 2
    assert loaded.configure_optimizers().defaults["lr"] == 0.01


def test_a_new_process_opens_the_checkpoint():
    path = fit("--model=SAM", *DATA)
    command = [sys.executable, "-m", "lightning_robust", "validate", "--ckpt_path", path, *QUIET]
    subprocess.run(command, check=True, capture_output=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert logged(1)["val/loss"] == pytest.approx(logged(0)["val/loss"])


def test_resuming_from_the_command_line_is_exact():
    options = ["--model=SAM", "--model.criterion=BalancedSoftmaxLoss", "--model.optimizer=Adam", *DATA]
    whole = RobustModule.load_from_checkpoint(fit(*options, epochs=2))
    resumed = RobustModule.load_from_checkpoint(fit("--ckpt_path", fit(*options), epochs=2))
    assert torch.equal(flat_weights(resumed), flat_weights(whole))


def test_flags_win_over_the_checkpoint_and_keep_an_objects_other_fields():
    path = fit("--model=AdversarialTraining", "--model.attack.eps=8/255", "--model.attack.steps=2", *DATA)
    assert main(["test", *QUIET, "--ckpt_path", path, "--model.attack.eps=1.0"]) == 0
    assert logged(0)["val/robust_accuracy"] > 0 == logged(1)["test/robust_accuracy"]
    attack = RobustModule.load_from_checkpoint(path).attack
    assert (attack.eps, attack.steps) == (8 / 255, 2)


def test_configs_stack():
    Path("a.yaml").write_text("model: {class_path: SAM, init_args: {rho: 0.3, model: linear}}")
    Path("b.yaml").write_text("model: {init_args: {rho: 0.1}}\ndata: LongTailedDataModule")
    fit("-c", "a.yaml", "-c", "b.yaml")
    saved = yaml.safe_load(Path("lightning_logs/version_0/config.yaml").read_text())["model"]["init_args"]
    assert (saved["rho"], saved["model"]) == (0.1, "linear")


def test_checkpoints_from_python_work_or_name_the_missing_object(capsys):
    modules = {
        "named": SAM("mlp", optimizer=partial(torch.optim.SGD, lr=0.1)),
        "lambda": ERM("mlp", optimizer=lambda weights: torch.optim.SGD(weights, 0.1)),
        "object": ERM(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))),
    }
    for name, module in modules.items():
        trainer = quiet_trainer()
        trainer.fit(module, LongTailedDataModule())
        trainer.save_checkpoint(f"{name}.ckpt")
    assert [main(["test", *QUIET, *DATA, f"--ckpt_path={name}.ckpt"]) for name in modules] == [0, 0, 2]
    assert "`model` (Sequential)" in capsys.readouterr().err
    assert main(["fit", *QUIET, *DATA, "--ckpt_path=lambda.ckpt"]) == 2
    assert "`optimizer` (function)" in capsys.readouterr().err
    assert main(["test", *QUIET, *DATA, "--ckpt_path=named.ckpt", "--model=ERM"]) == 2
    assert "written by SAM" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "--model=SAM", "--model.rho=-1", *DATA], "`rho` is -1"),
        (["fit", "--model=Sam", *DATA], "Did you mean SAM"),
        (["fit", "--model=ERM", "--model.criterion=torch.nn.CrossEntropyLoss", *DATA], "reduction='none'"),
        (["fit", "--model=ERM", "--model.num_classes=3", *DATA], "3 classes"),
        (["fit", "--model=ERM", "--model.optimizer=SGD", "--model.learning_rate=1e20", *DATA], "non-finite"),
        (["fit", "--model=ERM", *DATA, "--data.source=ImageFolder", "--data.source.root=absent"], "absent"),
        (["fit", "--model=DPSGD", *DATA], "target_epsilon"),
        (["fit", "--config=absent.yaml"], "absent.yaml"),
        (["test", "--ckpt_path=absent.ckpt"], "no checkpoint at absent.ckpt"),
        (["predict", "--model=ERM", *DATA], "--ckpt_path"),
        (["train"], "unknown command"),
    ],
)
def test_bad_input_gets_a_short_message(arguments, message, capsys):
    assert main([*arguments, *QUIET]) == 2
    report = capsys.readouterr().err.rpartition("error: ")[2]
    assert message in report
    assert "Traceback" not in report and len(report.splitlines()) <= 3


def test_a_second_run_in_one_folder_keeps_the_first_config():
    for rho in (0.1, 0.2):
        assert (
            main(["fit", "--model=SAM", f"--model.rho={rho}", *DATA, "--trainer.logger=false", "--trainer.max_steps=1"])
            == 0
        )
    assert "rho: 0.1" in Path("config.yaml").read_text()
    assert "rho: 0.2" in Path("config-2.yaml").read_text()


@pytest.mark.parametrize("command", ["fit", "validate", "test", "predict", *OTHER_COMMANDS])
def test_help(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    assert stopped.value.code == 0
    shown = capsys.readouterr().out
    assert f"lightning-robust {command}" in shown.replace(" [options]", "")
    assert len(shown.splitlines()) < 150


@pytest.mark.parametrize(
    ("options", "kind", "decay"),
    [([], "AdamW", 0.01), (["--model.optimizer=SGD"], "SGD", 0), (["--model.optimizer=torch.optim.Adam"], "Adam", 0)],
)
def test_an_optimizer_keeps_its_own_defaults(options, kind, decay):
    path = fit("--model=ERM", *options, "--model.optimizer.lr=0.02", *DATA)
    optimizer = RobustModule.load_from_checkpoint(path).configure_optimizers()
    assert (type(optimizer).__name__, optimizer.defaults["lr"], optimizer.defaults["weight_decay"]) == (
        kind,
        0.02,
        decay,
    )


def test_a_saved_config_does_not_undo_the_checkpoint():
    path = fit("--model=ERM", *DATA, epochs=2)
    assert main(["validate", "--ckpt_path", path, "-c", "lightning_logs/version_0/config.yaml"]) == 0
    assert logged(1)["val/loss"] == pytest.approx(logged(0)["val/loss"])


def test_a_resumed_run_keeps_its_length_clipping_accumulation_and_callbacks():
    saver = "{class_path: ModelCheckpoint, init_args: {save_last: true, save_top_k: -1}}"
    options = ["--trainer.gradient_clip_val=0.01", "--trainer.accumulate_grad_batches=2"]
    fit("--model=ERM", "--model.scheduler=CosineDecay", *DATA, *options, f"--trainer.callbacks=[{saver}]", epochs=2)
    halfway = str(next(Path().rglob("epoch=0*.ckpt")))
    assert main(["fit", *QUIET, "--ckpt_path", halfway]) == 0
    whole, resumed = (ERM.load_from_checkpoint(f"lightning_logs/version_{n}/checkpoints/last.ckpt") for n in (0, 1))
    assert torch.equal(flat_weights(resumed), flat_weights(whole))
    with pytest.warns(UserWarning, match="new learning rate has no effect"):
        assert main(["fit", *QUIET, "--ckpt_path", halfway, "--model.learning_rate=0.5"]) == 0


def test_last_resumes_from_a_fixed_folder_and_never_stands_for_new_weights(capsys):
    run = ["--model=ERM", *DATA, "--ckpt_path=last"]
    saver = "--trainer.callbacks=[{class_path: ModelCheckpoint, init_args: {save_last: true, dirpath: kept}}]"
    assert [main([command, *QUIET, *run]) for command in ("fit", "validate", "test", "predict")] == [2] * 4
    assert capsys.readouterr().err.count("found no checkpoint") == 4
    fit(*run, saver)
    fit(*run, saver, epochs=2)
    assert torch.load("kept/last.ckpt")["epoch"] == 1
    assert main(["predict", *run, saver]) == 0


def test_predictions_replace_neither_the_checkpoint_nor_the_samples(capsys):
    path = fit("--model=ERM", *DATA)
    assert main(["predict", "--ckpt_path", path, "--output", path]) == 2
    assert main(["predict", "--ckpt_path", path, "--data.predict_path=new.csv", "--output=./new.csv"]) == 2
    assert capsys.readouterr().err.count("must not replace") == 2
    assert torch.load(path)["global_step"] > 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "expected YAML options"),
        (b"model:\n\tclass_path: ERM", "at line 2"),
        (b"model:\n  class_path:\n", "`class_path` is empty"),
        ("model: ERM".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_broken_config_is_named(content, message, capsys):
    Path("second.yaml").write_bytes(content)
    assert main(["fit", *DATA, "-c", "second.yaml"]) == 2
    report = capsys.readouterr().err
    assert "second.yaml" in report and message in report


def test_a_checkpoint_of_a_pretrained_network_needs_no_download(downloads):
    network = ["--model.model=test_resnet", "--model.pretrained=true", "--model.model_options={input_size: 16}"]
    path = fit("--model=ERM", *network, *DATA, "--trainer.limit_train_batches=1", "--trainer.limit_val_batches=1")
    fit("--ckpt_path", path, epochs=2)
    assert main(["test", *QUIET, "--ckpt_path", path, "--trainer.limit_test_batches=1"]) == 0
    assert downloads == ["test_resnet"]


def test_stored_settings_keep_any_file_name():
    Path("📊 é.csv").write_text("a,y\n" + "".join(f"{row},{row // 20}\n" for row in range(40)))
    table = ["--data=SourceDataModule", "--data.source=Table", "--data.source.path=📊 é.csv", "--data.source.target=y"]
    assert main(["predict", "--ckpt_path", fit("--model=ERM", *table)]) == 0
    assert "📊 é.csv:" in Path("predictions.csv").read_text(encoding="utf-8")


def test_a_section_given_twice_in_a_config_is_named():
    Path("twice.yaml").write_text("trainer: {max_epochs: 3}\ntrainer: {max_steps: 1}")
    with pytest.warns(UserWarning, match="'trainer' in line 1 and again in line 2"), pytest.raises(SystemExit):
        main(["fit", "--model=ERM", *DATA, "-c", "twice.yaml", "--print_config"])
