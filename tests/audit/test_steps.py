"""The audit's three steps apart, a check of one's own, and agreement with the callbacks."""

import math
from pathlib import Path

import pytest
from torch import nn

from lightning_robust import ERM, audit
from lightning_robust.attacks import PGD
from lightning_robust.batch import Batch
from lightning_robust.callbacks import AttackEvaluation, CorruptionEvaluation, DriftEvaluation
from lightning_robust.evaluation import Probe, mean_figure, paired
from lightning_robust.workflows.audit import Evaluator, judge, write
from lightning_robust.workflows.audit.checks import Attacks, Check, Corruptions, Drift, Finding, Headline
from tests.audit.models import Blobs, RowReader, run
from tests.support import blobs, loader, network, quiet_trainer

FEW = {"corruptions": ["gaussian_noise", "fog"], "attack_budgets": [0.1]}


def comparable(report):
    return repr({key: value for key, value in report.figures.items() if key != "created"})


@pytest.mark.parametrize(("frozen", "features"), [(False, "trained"), (True, "trained"), (True, "head_input")], ids=str)
def test_the_audit_and_the_callbacks_agree_given_the_same_settings(frozen, features):
    module = ERM(network(), learning_rate=0.03, freeze_backbone=frozen)
    quiet_trainer(max_steps=4).fit(module, loader())
    callbacks = [
        AttackEvaluation(PGD(0.1, steps=3), seed=2),
        CorruptionEvaluation(FEW["corruptions"], 5, seed=2, resamples=0),
        DriftEvaluation(features=features, seed=2),
    ]
    (logged,) = quiet_trainer(callbacks=callbacks).test(module, loader(90, 16, seed=1), verbose=False)
    checks = [
        "all",
        Attacks(losses=["cross_entropy"], steps=3),
        Drift(features=features),
        Corruptions(disparity="mean"),
    ]
    report = run(module, loader(90, 50, seed=1), checks=checks, severity=5, seed=2, **FEW)
    shared = {name: figure["value"] for name, figure in report.summary.items() if f"test/{name}" in logged}
    assert {"tdi", "robust_accuracy", "corrupted_accuracy", "degradation_disparity"} < set(shared) and 0 < shared[
        "robust_accuracy"
    ] < 1
    assert shared == pytest.approx({name: logged[f"test/{name}"] for name in shared}, rel=1e-4, nan_ok=True)
    assert ("frozen features" in str(report)) is (features == "head_input")


def test_each_model_of_a_pair_gets_the_report_that_it_would_get_alone():
    models = RowReader([0.0, 1.5, 0.0]), RowReader([0.0, 0.0, -9.0])
    pair = Evaluator(models[0], Blobs(), baseline=models[1], **FEW).measure()
    for index, model in enumerate(models):
        assert comparable(judge(pair.only(index))) == comparable(judge(Evaluator(model, Blobs(), **FEW).measure()))
    report = judge(pair.only(1))
    assert report.page is None and "Class “2”" in str(report) and not list(Path().iterdir())
    written = write(report, pair.only(1), "later")
    assert "Class “2”" in written.page.read_text() and type(written.remedy("class")).__name__ == "CAR"


def test_logits_that_are_already_there_cost_no_pass():
    model, (images, target, groups) = RowReader([0.0, 1.5, 0.0]), blobs(96).tensors
    evaluator, outputs = Evaluator(model, loader()), [Batch(model(images), target, groups)]
    expected = judge(Evaluator(model, loader()).measure(["classes", "groups"]))
    model.forward = None
    assert comparable(judge(evaluator.measure(["classes", "groups"], outputs=outputs))) == comparable(expected)
    with pytest.raises(ValueError, match=r"\(96, 3\)"):
        evaluator.measure("classes", outputs=[outputs[0].select(slice(9))])


class Mirroring(Probe):
    def measure(self, predictor, batch, positions):
        return {"same": predictor(batch.inputs).argmax(1) == predictor(batch.inputs.flip(2)).argmax(1)}


class Mirror(Check):
    name, headlines = "mirror", {"mirror_agreement": Headline("Same when mirrored")}

    def measure(self, evaluator):
        return evaluator.run("Mirror", Mirroring())

    def section(self, measurement, results):
        return {"mirror_agreement": mean_figure(paired(results, lambda table: table["same"]))}

    def findings(self, measurement, results):
        yield Finding("mirror", self.name, "Mirroring <matters>")


def test_a_check_of_ones_own_adds_a_section_and_changes_no_other():
    model, images = RowReader([0.0, 0.0, -9.0]), blobs(96).tensors[0]
    before = run(model, loader(), **FEW)
    report = run(model, loader(), checks=["all", Mirror()], thresholds="mirror_agreement >= 0.99", **FEW)
    expected = (model(images).argmax(1) == model(images.flip(2)).argmax(1)).double().mean().item()
    assert report.summary["mirror_agreement"]["value"] == pytest.approx(expected) and not report.passed
    assert [own for own in report.findings if own["kind"] != "mirror"] == before.findings
    assert "Mirroring &lt;matters&gt;" in (page := report.page.read_text()) and 'id="mirror"' in page
    assert "Same when mirrored" in str(report) and "mirror_agreement" in Path("report/audit.csv").read_text()


def test_checks_that_are_left_out_keep_their_keys_and_fail_their_thresholds():
    report = run(RowReader(), loader(), checks="groups", thresholds="accuracy >= 0")
    assert list(report.summary) == list(run(RowReader(), loader(), **FEW).summary)
    assert math.isnan(report.summary["accuracy"]["value"]) and not report.passed
    with pytest.raises(ValueError, match="confusions"):
        run(RowReader(), loader(), checks=["confusion"])


def test_data_hooks_see_what_they_would_in_a_test():
    class Watching(Blobs):
        def setup(self, stage):
            super().setup(stage)
            self.ranks = self.trainer.world_size

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            own = self.trainer
            self.seen = own.global_rank, own.state.fn, own.testing, own.training, own.datamodule is self, device
            self.module = own.lightning_module
            return batch

    module, audited, tested = ERM(nn.Sequential(RowReader())), Watching(), Watching()
    run(module, audited, checks="classes")
    quiet_trainer().test(module, tested, verbose=False)
    assert (audited.seen, audited.ranks, audited.module) == (tested.seen, 1, module) and audited.trainer is None


def test_the_mean_disparity_of_two_models_is_the_mean_of_the_rows():
    checks, models = Corruptions(disparity="mean"), [network(), network()]
    quiet_trainer(max_steps=4).fit(ERM(models[0], learning_rate=0.03), loader())
    report = run(models[0], loader(90, 50, seed=1), baseline=models[1], checks=checks, severity=5, **FEW)
    rows = [row["degradation_disparity"]["difference"] for row in report.figures["corruptions"]["rows"]]
    found = report.summary["degradation_disparity"]["difference"]
    value, low, high = (sum(row[end] for row in rows) / 2 for end in ("value", "low", "high"))
    assert found["value"] == pytest.approx(value) and found["low"] < low and found["high"] > high


def test_a_file_of_the_user_is_refused_before_a_long_pass():
    Path("mine").mkdir()
    Path("mine/audit.csv").write_text("a,b\n")
    model, seen = network(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    with pytest.raises(FileExistsError, match=r"audit\.csv"):
        audit(model, loader(3000), "mine")
    assert sum(seen) < 100
