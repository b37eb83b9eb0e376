"""The command line, and the configs that an audit writes, run as a user would run them."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from torch import nn

from lightning_robust import DPSGD, ERM, RobustModule
from lightning_robust.cli import main
from lightning_robust.data import DemographicDataModule
from lightning_robust.data.sources import Table
from lightning_robust.models import build_model
from lightning_robust.reports import export
from lightning_robust.schedules import StepDecay
from lightning_robust.workflows._subject import Subject
from lightning_robust.workflows.audit import AuditReport
from lightning_robust.workflows.audit._configs import ConfigWriter
from lightning_robust.workflows.audit._remedies import REMEDIES
from lightning_robust.workflows.audit.checks import Finding
from tests.audit.models import CLEAN_ONLY, Blobs, RowReader, Told, run, told_loader
from tests.support import loader, quiet_trainer

SHORT = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=2", "--trainer.limit_val_batches=0"]
QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false", "--trainer.logger=false"]
CLEAN = ["--corruptions=[]", "--attack_budgets=[]"]


def fit(*options):
    assert main(["fit", *options, *SHORT, *QUIET]) == 0
    return str(max(Path().rglob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns))


def figures():
    return json.loads(Path("runs/audit/audit.json").read_text())


@pytest.mark.filterwarnings("ignore:.*eigengap", "ignore:Training may end")
@pytest.mark.parametrize("kind", REMEDIES)
def test_every_remedy_runs_as_it_is_on_the_audited_network(kind):
    options = {"model": "mlp", "model_options": {"hidden": [11]}, "learning_rate": 0.05}
    module = DPSGD(target_epsilon=3.0, **options) if kind == "private" else ERM(**options)
    data = DemographicDataModule(batch_size=512)
    quiet_trainer(max_steps=1, limit_val_batches=0).fit(module, data)
    finding = Finding(
        "class" if kind.startswith(("private", "class")) else kind,
        "",
        "A title",
        "",
        {},
        {"budget": "2/255", "corruption": "fog"},
    )
    values = {"severity": 3, "bounds": [0, 1], "class_remedy": kind, "mean": None, "std": None}
    written = ConfigWriter(Subject(module), data, 5, values).write(finding, Path())
    config = Path(written["config"])
    assert written["why"] == REMEDIES[kind].why
    report = AuditReport({"findings": [{"kind": kind, **written}]}, Path("audit.html"))
    assert report.remedy(kind, own := RowReader()).model is own
    arguments = ["--trainer.max_epochs=1", *QUIET] if kind == "private" else [*SHORT, *QUIET]
    assert main([*written["command"].split()[1:], *arguments]) == 0, config.read_text()
    trained = RobustModule.load_from_checkpoint(next(Path().rglob("*.ckpt")))
    assert type(trained).__name__ == REMEDIES[kind].method
    assert (trained.model.head.in_features, trained.learning_rate) == (11, 0.05)


@pytest.mark.parametrize(
    ("counts", "method", "prior_scale"),
    [([90] + [9] * 9, "CAR", 1.0), ([90] + [9] * 10, "ERM", 1.25), ([9] * 11, "CAR", 1.0)],
)
def test_a_long_tail_of_many_classes_gets_balanced_softmax_alone(counts, method, prior_scale):
    target = torch.arange(len(counts)).repeat(40)
    report = run(Told(len(counts)), told_loader(target.clamp(min=1), target), class_counts=counts, **CLEAN_ONLY)
    remedy = report.remedy("class", RowReader())
    assert (type(remedy).__name__, remedy.criterion.prior_scale) == (method, prior_scale)


@pytest.mark.parametrize(("own", "expected"), [(None, "CosineDecay"), (StepDecay, "StepDecay")])
def test_a_remedys_schedule_never_replaces_the_runs_own(own, expected):
    module = ERM(RowReader([0.0, 0.0, -9.0]), scheduler=own)
    (finding,) = run(module, Blobs(), class_counts=[9, 9, 9], **CLEAN_ONLY).findings
    arguments = yaml.safe_load(Path("report", finding["config"]).read_text())["model"]["init_args"]
    assert arguments["norm"] == "worst_class" and arguments["scheduler"]["class_path"].endswith(expected)


def test_a_config_names_the_users_own_network_and_datamodule():
    (finding,) = run(RowReader([0.0, 0.0, -9.0]), Blobs(60), epochs=7, **CLEAN_ONLY).findings
    config = yaml.safe_load(Path("report", finding["config"]).read_text())
    assert config["data"] == {"class_path": "tests.audit.models.Blobs", "init_args": {"size": 60}}
    assert config["trainer"] == {"max_epochs": 7} and finding["caveats"] == []
    assert type(RobustModule.load_from_checkpoint(fit(*finding["command"].split()[2:])).model) is RowReader


def test_what_a_config_cannot_name_is_passed_in_python(capsys):
    model = nn.Sequential(RowReader([0.0, 0.0, -9.0]))
    (finding,) = run(model, Blobs(), **CLEAN_ONLY).findings
    assert "built-in network" in finding["caveats"][0] and fit("--config=report/fix-class.yaml")
    report = run(model, loader(), epochs=1, **CLEAN_ONLY)
    (finding,) = report.findings
    assert main(["fit", "--config=report/fix-class.yaml"]) == 2 and "FILL_IN" in capsys.readouterr().err
    network = nn.Sequential(RowReader())
    eval(finding["command"], {"Trainer": quiet_trainer, "report": report, "network": network, "data": loader()})
    assert network[0].head.bias.any()
    assert type(report.remedy("class")).__name__ == finding["method"]
    with pytest.raises(ValueError, match=r"\['class'\]"):
        report.remedy("group")


def test_a_checkpoint_is_enough_and_thresholds_set_the_exit_status(capsys):
    path = fit("--model=ERM", "--data=LongTailedDataModule", "--data.imbalance_ratio=20")
    command = ["audit", "--ckpt_path", path, "--quick", "--max_samples=60", "--data.batch_size=30"]
    assert main([*command, "--thresholds", "accuracy >= 0"]) == 0
    assert figures()["next_step"] == f"lightning-robust repair --ckpt_path {path} --data.batch_size 30"
    Path("saved.yaml").write_text("ckpt_path: null")
    assert main([*command, *CLEAN, "--output_dir=other", "-c", "saved.yaml"]) == 0
    counts = [row["training_count"] for row in figures()["classes"]["rows"]]
    assert counts[0] // counts[-1] >= 20 and len(figures()["corruptions"]["rows"]) == 6
    gates = ["--thresholds", "accuracy.difference >= 0", "--thresholds+", "worst_group_accuracy ≥ 0.99"]
    assert main([*command, *CLEAN, "--baseline_ckpt_path", path, *gates]) == 1
    assert [gate["passed"] for gate in figures()["thresholds"]] == [True, False]
    assert "FAILED: worst_group_accuracy >= 0.99" in capsys.readouterr().out


def test_a_table_is_encoded_as_it_was_in_training():
    def write(shift):
        rows = {"x": torch.arange(200.0) + shift, "y": torch.arange(200) % 2, "site": ["a", "a", "b", "b"] * 50}
        pd.DataFrame(rows).to_csv("table.csv", index=False)

    write(0)
    source = {"class_path": "Table", "init_args": {"path": "table.csv", "target": "y", "group": "site"}}
    path = fit("--model=ERM", "--data=DemographicDataModule", f"--data.source={json.dumps(source)}")
    assert main(["audit", "--ckpt_path", path]) == 0
    before = figures()["summary"]["tdi"]["value"]
    # Encoders fitted afresh would hide this shift.
    write(10_000)
    assert main(["audit", "--ckpt_path", path]) == 0
    assert figures()["summary"]["tdi"]["value"] < before / 10
    module, data = RobustModule.load_from_checkpoint(path), DemographicDataModule(source=Table(**source["init_args"]))
    assert run(module, data).summary["tdi"]["value"] < before / 10
    other = ERM()
    quiet_trainer(max_steps=1).fit(other, DemographicDataModule(source=Table(**source["init_args"])))
    with pytest.raises(ValueError, match="encoded differently"):
        run(module, data, baseline=other)
    Path("table.csv").unlink()
    export(module, "plain", datamodule=DemographicDataModule(source=Table(**source["init_args"])), onnx=False)
    assert json.loads(Path("plain/model.json").read_text())["input"]["columns"][0]["mean"] < 200
    assert main(["export", "--ckpt_path", path, "--onnx=false"]) == 0
    assert json.loads(Path("runs/export/model.json").read_text())["input"]["columns"][0]["mean"] < 200


def test_weights_from_elsewhere(capsys):
    torch.save(RowReader([0.0, 0.0, -9.0]).state_dict(), "own.pt")
    own = ["audit", "--ckpt_path=own.pt", "--data=tests.audit.models.Blobs", *CLEAN]
    assert main(own) == 2 and "--model" in capsys.readouterr().err
    assert main([*own, "--model=tests.audit.models.RowReader"]) == 0
    assert figures()["summary"]["worst_class_accuracy"]["value"] == 0

    network = build_model("test_resnet", (1, 8, 8), 10, pretrained=True, download=False, input_size=16)
    network.get_classifier().bias.data[4] = 1e3
    torch.save(network.backbone.state_dict(), "timm.pt")
    timm = ["audit", "--model=test_resnet", "--model_options={input_size: 16}", "--data=LongTailedDataModule", *CLEAN]
    assert main([*timm, "--ckpt_path=timm.pt"]) == 0
    assert [row["accuracy"]["value"] for row in figures()["classes"]["rows"]] == [0] * 4 + [1] + [0] * 5
    assert main([*timm, "--ckpt_path=own.pt"]) == 2 and "do not fit" in capsys.readouterr().err
    assert main(timm) == 2 and "head would be random" in capsys.readouterr().err
