"""Data on which a plain count gives the wrong answer."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Grayscale, ToTensor

from lightning_robust import DPSGD, ERM
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import AttackEvaluation, CorruptionEvaluation, LongTailEvaluation, ParityEvaluation
from lightning_robust.data.sources import Split
from lightning_robust.evaluation import LoaderView
from tests.audit.models import CLEAN_ONLY, Blobs, RowReader, Told, run, told_loader
from tests.support import blobs, loader, quiet_trainer


def from_recalls(cells):
    """A loader with these (group, class, count, recall)."""
    rows = [(y if i < count * recall else 1 - y, y, g) for g, y, count, recall in cells for i in range(count)]
    return told_loader(*torch.tensor(rows).T, batch_size=1000)


def test_groups_are_compared_within_class():
    data = from_recalls([(0, 0, 1000, 0.97), (0, 1, 1000, 0.6), (1, 0, 1800, 0.95), (1, 1, 200, 0.35)])
    report = run(Told(2), data, group_names=["Alder", "Birch"], checks="groups")
    assert {own["title"] for own in report.findings} == {
        "Class “1” is 25 points worse in group “Birch”",
        "Group “Birch” is 7 points behind the rest",
    }
    (note,) = report.figures["notes"]
    assert (
        note.startswith("Group “Alder”") and "mix of classes explains: class for class it is 6.7 points ahead" in note
    )
    worst = report.summary["worst_group_class_accuracy"]
    assert (worst["value"], worst["count"]) == (0.35, 200)


def test_a_class_mix_alone_is_no_group_finding():
    data = from_recalls([(0, 0, 200, 0.95), (0, 1, 1800, 0.6), (1, 0, 1800, 0.95), (1, 1, 200, 0.6)])
    assert not run(Told(2), data, checks="groups").findings


def test_a_subset_keeps_a_rare_group_and_the_overall_figure():
    target, groups = torch.arange(5000) % 2, (torch.arange(5000) >= 4992).long()
    data = told_loader(target ^ groups, target, groups, batch_size=500)
    report = run(Told(2), data, max_samples=100, thresholds="worst_group_accuracy >= 0.5", checks=["classes", "groups"])
    assert not report.passed and report.summary["worst_group_accuracy"]["value"] == 0
    assert (report.summary["accuracy"]["value"], report.summary["accuracy"]["count"]) == pytest.approx((0.9984, 100))


def test_the_audit_and_the_callback_attack_the_same_subset():
    model, checks = RowReader([0.0, 1.2, 0.0]), "attacks"
    callback = AttackEvaluation(PGD(0.2, steps=20), max_samples=30, class_counts=[9, 5, 1])
    (logged,) = quiet_trainer(callbacks=[callback]).test(ERM(model), loader(), verbose=False)
    summary = run(model, loader(), checks=checks, attack_budgets=0.2, max_samples=30, class_counts=[9, 5, 1]).summary
    names = ["robust_accuracy", "balanced_robust_accuracy", "tail_robust_accuracy"]
    assert [summary[name]["value"] for name in names] == pytest.approx([logged[f"test/{name}"] for name in names])
    assert 0 < logged["test/robust_accuracy"] < 1


@pytest.mark.parametrize(
    ("metric", "options", "objection"),
    [
        ("accuracy", {}, None),
        ("balanced_accuracy", {}, "1 of 3 classes"),
        ("worst_class_accuracy", {}, "(“2”)"),
        ("worst_group_accuracy", {}, None),
        ("worst_group_accuracy", {"group_names": ["a", "b", "rare"]}, "“rare”"),
        ("worst_group_class_accuracy", {"model": Told(2)}, "“1” in “1”"),
        ("balanced_robust_accuracy", {"attack_budgets": 0.1}, "1 of 3 classes"),
        ("balanced_accuracy", {"model": Told(2), "max_samples": 1}, "1 of 2 classes"),
    ],
)
def test_a_threshold_fails_on_what_it_covers_and_did_not_measure(metric, options, objection):
    data = told_loader([0, 1, 0], [0, 1, 0], [0, 0, 1])
    report = run(**{"model": Told(3), "data": data, "thresholds": f"{metric} >= 0", **options})
    assert report.passed is (objection is None) and (objection or "passed") in str(report).splitlines()[-2]


def test_nan_outputs_fail_the_thresholds_that_rest_on_them():
    class Fragile(RowReader):
        def forward(self, images):
            return super().forward(images).masked_fill(images.flatten(1).std(1, keepdim=True) < 0.1, torch.nan)

    gates = ["accuracy >= 0.9", "degradation_disparity <= 0.1"]
    report = run(Fragile(), loader(), corruptions="contrast", severity=5, attack_budgets=[], thresholds=gates)
    assert [own["passed"] for own in report.figures["thresholds"]] == [True, False]
    broken, gates = RowReader([torch.nan] * 3), ["flip_rate <= 0.1", "accuracy.difference >= 0"]
    assert not run(broken, loader(), thresholds=gates[0], **CLEAN_ONLY).passed
    assert not run(RowReader(), loader(), baseline=broken, thresholds=gates[1], **CLEAN_ONLY).passed


def test_the_terminal_names_every_skipped_section():
    printed = str(run(Told(2), told_loader([0, 0], [0, 1])))
    assert all(f"Skipped {name}: " in printed for name in ("groups", "corruptions", "attacks", "privacy"))


def repeated(units):
    images, target, groups = (column.repeat_interleave(8, 0) for column in blobs(60).tensors)
    return DataLoader(Subset(Split(images, target, groups, torch.arange(480) // 8 if units else None), range(400)), 200)


def test_units_reach_the_audit_through_a_subset():
    model = RowReader([0.0, 1.5, 0.0])
    once = run(model, DataLoader(Subset(blobs(60), range(50)), 50), checks="classes").summary["accuracy"]
    report = run(model, repeated(units=True), checks="classes")
    assert report.summary["accuracy"] == pytest.approx({**once, "count": 400}) and "50 units" in str(report)
    assert LoaderView(repeated(units=True)).names[7] == "7"


def test_units_widen_the_callbacks_interval():
    widths = []
    for units in (False, True):
        callback = CorruptionEvaluation("contrast", 5, resamples=200)
        quiet_trainer(callbacks=[callback]).test(ERM(RowReader([0.0, 0.5, 0.0])), repeated(units), verbose=False)
        widths.append(callback.reports["test"].interval[1] - callback.reports["test"].disparity)
    assert widths[1] / widths[0] == pytest.approx(8**0.5, rel=0.25)


def test_the_worst_tenth_is_the_callbacks():
    target, generator = torch.arange(600) % 25, torch.Generator().manual_seed(0)
    data = told_loader(torch.where(torch.rand(600, generator=generator) < 0.6, target, 0), target)
    (logged,) = quiet_trainer(callbacks=[LongTailEvaluation([9] * 25)]).test(ERM(Told(25)), data, verbose=False)
    found = run(Told(25), data, checks="classes").summary["worst_tenth_accuracy"]["value"]
    assert found == pytest.approx(logged["test/worst_tenth_accuracy"])


def test_a_loader_that_normalises_is_audited_on_its_pixels():
    class Normalising(nn.Module):
        def forward(self, pixels):
            return (pixels - mean[:, None, None]) / std[:, None, None]

    mean, std = torch.tensor([0.2, 0.5, 0.4]), torch.tensor([0.25, 0.5, 0.125])
    pixels, network = torch.rand(60, 3, 4, 4), nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
    target, few = network(Normalising()(pixels)).argmax(1), {"corruptions": "fog", "attack_budgets": "2/255"}
    expected = run(nn.Sequential(Normalising(), network), [(pixels, target)], **few).summary
    data = [(Normalising()(pixels), target)]
    found = run(network, data, mean=mean, std=std.tolist(), **few).summary
    assert 0 < found["robust_accuracy"]["value"] < 1 and 0 < found["corrupted_accuracy"]["value"] < 1
    for name, figure in expected.items():
        assert found[name] == pytest.approx(figure, rel=1e-3, nan_ok=True)
    for wrong, words in [
        ({"mean": 0.5}, "both"),
        ({"mean": [0, 0], "std": 1}, "per channel"),
        ({"mean": 0, "std": 1}, "not pixels"),
    ]:
        with pytest.raises(ValueError, match=words):
            run(network, data, **wrong)


@pytest.mark.parametrize("target", [torch.tensor([[1.0, 1.0, 0.0]] * 4), torch.linspace(-2, 2, 12).view(4, 3)])
def test_other_targets_are_not_scored_as_classes(target):
    with pytest.raises(ValueError, match="task"):
        run(nn.Identity(), [(target, target)])


@pytest.mark.parametrize("max_samples", [None, 20])
def test_a_sample_index_is_no_group(max_samples):
    data = DataLoader(TensorDataset(*blobs(60).tensors[:2], torch.arange(60)), 30)
    with pytest.warns(UserWarning, match="sample index"):
        report = run(RowReader(), data, max_samples=max_samples, corruptions="fog", attack_budgets=[])
    assert "skipped" in report.figures["groups"] and not report.figures["corruptions"]["mean"]["groups"]
    assert "taken for an index" in str(report)
    with pytest.warns(UserWarning, match="sample index"):
        (logged,) = quiet_trainer(callbacks=[ParityEvaluation()]).test(ERM(RowReader()), data, verbose=False)
    assert logged["test/accuracy_parity"] != logged["test/accuracy_parity"]


def test_a_file_that_no_audit_wrote_is_kept():
    run(RowReader(), loader(), checks="classes")
    Path("report/audit.csv").write_text("mine")
    with pytest.raises(FileExistsError, match=r"audit\.csv"):
        run(RowReader(), loader(), checks="classes")
    assert Path("report/audit.csv").read_text() == "mine"
    with pytest.raises(ValueError, match="URL"):
        run(RowReader(), loader(), output_dir="memory://audit")


def test_samples_that_the_model_was_trained_on_are_pointed_out():
    module = ERM(RowReader())
    quiet_trainer(max_steps=1).fit(module, loader())
    assert "trained or validated on 96 of these 96" in run(module, loader(), checks="classes").figures["notes"][0]
    assert not run(module, loader(seed=1), checks="classes").figures["notes"]


def test_an_image_folder_names_the_classes_and_must_agree_with_the_model():
    for name in ("cat", "dog", "eel"):
        Path("images", name).mkdir(parents=True)
        Image.new("L", (4, 4)).save(f"images/{name}/0.png")
    data = DataLoader(Subset(ImageFolder("images", Compose([Grayscale(), ToTensor()])), [0, 1, 2]), 3)
    rows = run(RowReader(), data, checks="classes").figures["classes"]["rows"]
    assert [row["name"] for row in rows] == ["cat", "dog", "eel"]
    module, trained_on = ERM(RowReader()), Blobs()
    trained_on.class_names = ["dog", "cat", "eel"]
    quiet_trainer(max_steps=1).fit(module, trained_on)
    with pytest.raises(ValueError, match="'dog' to the model and 'cat'"):
        run(module, data)


@pytest.mark.parametrize("max_samples", [None, 30])
def test_a_collate_function_may_leave_out_samples(max_samples):
    rows = [None if index % 17 == 16 else (torch.zeros(1), index % 3 // 2) for index in range(60)]
    data = DataLoader(rows, 8, collate_fn=lambda batch: default_collate([row for row in batch if row]))
    report, kept = run(Told(2), data, max_samples=max_samples), [row[1] for row in rows if row]
    figure = report.summary["accuracy"]
    assert (figure["value"], figure["count"]) == pytest.approx((kept.count(0) / 57, max_samples or 57))
    assert report.figures["data"]["available"] == 57 and "drops or adds rows" in str(report)


def test_images_of_different_sizes_are_audited_one_at_a_time():
    class Images(list):
        targets = (0, 1) * 5

    data = DataLoader(Images((torch.rand(2, 4 + index, 4), index % 2) for index in range(10)), 1)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert run(model, data, max_samples=4, checks="classes").summary["accuracy"]["count"] == 4


def test_a_wrapper_around_a_private_model_reads_no_counts_and_claims_no_epsilon():
    private = DPSGD(RowReader([0.0, 0.0, -9.0]), noise_multiplier=1.0)
    report = run(nn.Sequential(private), Blobs(), checks="classes", thresholds="epsilon <= 9")
    assert {row["training_count"] for row in report.figures["classes"]["rows"]} == {None} and not report.passed


def test_names_that_are_not_utf_8_are_spelled_out(capsys):
    odd = b"caf\xe9".decode(errors="surrogateescape")
    data = told_loader([1] * 80, [0, 1] * 40, [0] * 80)
    report = run(Told(2), data, class_names=[odd, "b"], group_names=[odd], name=odd, verbose=True)
    assert "Class “caf\\xe9”" in capsys.readouterr().out and "caf\\xe9" in report.page.read_text(encoding="utf-8")
    assert json.loads(Path("report/audit.json").read_bytes())["groups"]["rows"][0]["name"] == "caf\\xe9"


def test_units_may_be_a_list_of_names():
    data = blobs(30)
    data.units = [f"person {row // 3}" for row in range(30)]
    assert LoaderView(DataLoader(data, 8)).units.tolist() == [row // 3 for row in range(30)]


@pytest.mark.parametrize(("third", "passes"), [(torch.arange(96) % 3, False), (torch.arange(96), True)])
def test_a_gate_misses_the_highest_group_of_a_plain_training_loader(third, passes):
    trainer = quiet_trainer()
    trainer.fit(ERM("linear"), DataLoader(list(zip(*blobs().tensors[:2], third, strict=True)), 16))
    trainer.save_checkpoint("a.ckpt")
    model = ERM.load_from_checkpoint("a.ckpt")
    report = run(model, loader(seed=1), thresholds=["worst_group_accuracy >= 0"], **CLEAN_ONLY)
    assert report.passed == passes
