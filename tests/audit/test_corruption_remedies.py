"""From a finding about corruption to a model trained against it, and back to the audit."""

from pathlib import Path

from torch import nn

from lightning_robust.workflows.audit.checks import Corruptions, Finding
from tests.audit.models import run
from tests.repair.test_repair import fragile_images
from tests.support import quiet_trainer

NOISE = {"checks": "corruptions", "corruptions": ["gaussian_noise", "brightness"], "severity": 5}


def test_the_remedy_trains_behind_a_normalising_loader_and_the_next_audit_names_the_gain():
    (model, data), options = fragile_images(0.5, 0.25), {**NOISE, "mean": 0.5, "std": 0.25}
    options["corruptions"] = ["gaussian_noise"]
    remedy = run(model, data["val"], **options).remedy("degradation", nn.Sequential(nn.Flatten(), nn.Linear(64, 2)))
    remedy.learning_rate = 0.05
    quiet_trainer(max_epochs=5).fit(remedy, data["train"])
    assert "clearly above the baseline’s, in points: Gaussian noise +" in str(
        run(remedy, data["test"], baseline=model, **options)
    )
    assert "clearly below the baseline’s, in points: Gaussian noise −" in str(
        run(model, data["test"], baseline=remedy, **options)
    )
    assert "Under these corruptions" not in str(run(model, data["test"], baseline=model, **options))


def test_a_finding_about_the_mean_over_corruptions_trains_on_all_of_them(monkeypatch):
    finding = Finding("unequal_degradation", "corruptions", "A title", "", {}, {"corruption": None, "groups": [0]})
    monkeypatch.setattr(Corruptions, "findings", lambda *_: [finding])
    monkeypatch.setattr("lightning_robust.workflows.audit._judge.harm", lambda _: 0)
    model, data = fragile_images()
    remedy = run(model, data["val"], **NOISE).remedy("unequal_degradation", model)
    assert remedy.transform.corruptions == ("gaussian_noise", "brightness")


def test_an_attacks_config_itself_says_that_it_needs_pixels():
    model, data = fragile_images(0.5, 0.25)
    run(model, data["val"], checks="attacks", mean=0.5, std=0.25)
    assert "# This config needs pixels" in Path("report/fix-attack.yaml").read_text()
