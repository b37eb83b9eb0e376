"""What a reader meets first: one sentence, the findings by harm, and the next step."""

import html
import re
import shlex
from pathlib import Path

import pytest
import torch
import yaml

from lightning_robust.cli._next_step import repair_command
from tests.audit.models import RowReader, Told, run, told_loader
from tests.support import loader


def audit_of_cells(accuracies):
    """`accuracies[group][label]`, with 200 samples in each cell."""
    index = torch.arange(200 * torch.tensor(accuracies).numel())
    classes = len(accuracies[0])
    groups, target = index // 200 // classes, index // 200 % classes
    is_right = index % 200 < 200 * torch.tensor(accuracies, dtype=torch.float64)[groups, target]
    data = told_loader(torch.where(is_right, target, (target + 1) % classes), target, groups)
    return run(Told(classes), data, class_names=["dark", "blond", "grey"][:classes], group_names=["female", "male"])


def test_the_worst_cell_leads_when_it_is_the_worst_thing():
    report = audit_of_cells([[1.0, 0.75], [1.0, 0.25]])
    sentence = "The model is right 75.0% of the time, but only 25.0% of the time for class “blond” in group “male”."
    assert [finding["kind"] for finding in report.findings] == ["intersection", "class", "group"]
    assert str(report).splitlines()[0] == sentence and f"<h1>{sentence}</h1>" in report.page.read_text()
    assert "Next step: repair(model, data)" in str(report)


def test_a_class_leads_when_it_is_worse_than_the_cell():
    report = audit_of_cells([[1.0, 1.0, 0.25], [1.0, 0.75, 0.25]])
    assert [finding["kind"] for finding in report.findings] == ["class", "group", "intersection"]
    assert str(report).splitlines()[0].endswith("only 25.0% of the time for class “grey”.")


def test_without_findings_there_is_nothing_to_run():
    report = audit_of_cells([[0.75, 0.75], [0.75, 0.75]])
    assert str(report).startswith("The model is right 75.0% of the time, and no weakness")
    assert "repair" not in str(report) and "repair" not in report.page.read_text()


@pytest.mark.slow
def test_mistakes_on_clean_data_come_first_and_no_acronym_comes_unexplained():
    report = run(RowReader([0.0, 0.0, -9.0]), loader(), quick=True, attack_budgets=[0.5])
    assert [finding["kind"] for finding in report.findings] == ["class", "attack"]
    page = html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", report.page.read_text(), flags=re.DOTALL))
    for text in (page, str(report)):
        for acronym in set(re.findall(r"Δp|\b\w*[A-Z]{3,}\b", text)) - {"JPEG"}:
            before = text[: text.index(acronym)]
            assert before.rfind("(") > before.rfind(")"), acronym


def test_the_command_keeps_what_names_the_model_and_the_data():
    Path("data.yaml").write_text("data: {class_path: Mine}")
    Path("all.yaml").write_text(
        yaml.safe_dump({"ckpt_path": "a b.ckpt", "quick": True, "data": {"class_path": "Mine"}})
    )
    typed = "--model=resnet18 -c data.yaml --thresholds 'accuracy > 0' --baseline_ckpt_path old.ckpt --config all.yaml"
    assert shlex.split(repair_command(shlex.split(typed))) == [
        *("lightning-robust", "repair", "--model", "resnet18", "--config", "data.yaml"),
        *("--ckpt_path", "a b.ckpt", "--data", '{"class_path": "Mine"}'),
    ]
