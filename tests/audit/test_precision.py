"""Which passes of an audit run in mixed precision."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import audit
from tests.repair.support import biased, loaders, quick_repair, worst_cell


class Watched(nn.Module):
    """Notes the type and the layout of its feature maps."""

    def __init__(self, flatten=torch.Tensor.reshape):
        super().__init__()
        self.conv, self.head, self.flatten, self.seen = nn.Conv2d(3, 4, 3), nn.Linear(144, 3), flatten, set()

    def forward(self, inputs):
        maps = self.conv(inputs)
        logits = self.head(self.flatten(maps, len(maps), -1))
        if len(inputs) == 12:  # Not the trial that counts the outputs.
            self.seen.add((maps.dtype, maps.is_contiguous(), logits.dtype))
        return logits


def images(target=None):
    return DataLoader(TensorDataset(torch.rand(24, 3, 8, 8), torch.arange(24) % 3 if target is None else target), 12)


def test_clean_and_corrupted_passes_use_it_and_attacks_and_drift_do_not():
    model, data, options = Watched(), images(), {"quick": True, "corruptions": ["contrast"], "verbose": False}
    report = audit(model, data, checks=["classes", "corruptions"], precision="bf16-mixed", **options)
    assert model.seen == {(torch.bfloat16, False, torch.float32)}
    assert json.loads(report.page.with_suffix(".json").read_text())["settings"]["precision"] == "bf16-mixed"
    assert "bf16-mixed" in report.page.read_text()
    mixed, full = (
        audit(model, data, checks=["attacks", "drift"], precision=precision, **options).figures
        for precision in ("bf16-mixed", "32-true")
    )
    # Attacks use the faster layout, and drift the usual one.
    assert model.seen - {(torch.bfloat16, False, torch.float32)} == {
        (torch.float32, is_usual, torch.float32) for is_usual in (True, False)
    }
    assert json.dumps([mixed["attacks"], mixed["summary"]["tdi"]]) == json.dumps(
        [full["attacks"], full["summary"]["tdi"]]
    )
    assert full["settings"]["precision"] == "32-true" and not torch.is_autocast_enabled("cpu")


def test_large_values_stay_exact_and_a_network_may_refuse_the_layout():
    model = Watched(torch.Tensor.view)
    nn.init.constant_(model.head.bias, 300_500.0)
    data = images(torch.full((24, 3), 300_500.0))
    report = audit(model, data, task="regression", corruptions=[], attack_budgets=[], precision="bf16-mixed")
    assert (torch.bfloat16, True, torch.float32) in model.seen
    # The nearest bfloat16 is 556 away.
    assert report.summary["mae"]["value"] < 1


def test_the_layout_changes_no_attack():
    reshaping, viewing, data = Watched(), Watched(torch.Tensor.view), images()
    viewing.load_state_dict(reshaping.state_dict())
    found = [audit(own, data, checks="attacks", quick=True).figures["attacks"] for own in (reshaping, viewing)]
    assert json.dumps(found[0]) == json.dumps(found[1])
    assert viewing.seen == {(torch.float32, True, torch.float32)} != reshaping.seen


def test_a_repair_reads_its_features_in_it_and_holds_in_float32():
    model, data, seen = biased(), loaders(), []
    model[0].register_forward_hook(lambda _, __, output: seen.append(output.dtype) if len(output) > 8 else None)
    result = quick_repair(model, data, precision="bf16-mixed")
    assert set(seen) == {torch.bfloat16} and result.verdict == "repaired"
    found = result.after.summary["worst_group_class_accuracy"]["value"]
    assert found == pytest.approx(worst_cell(result.model, data["test"]), abs=0.011)
    assert "precision: bf16-mixed" in result.page.with_suffix(".yaml").read_text()


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="bf16-mixed"):
        audit(Watched(), images(), precision="bf16-true")
