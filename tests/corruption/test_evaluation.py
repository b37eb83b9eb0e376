"""CorruptionEvaluation and CorruptedDataModule, generated and released."""

import copy
import csv
import json
import logging
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from lightning_robust import ERM, FairSAM
from lightning_robust.callbacks import CorruptionEvaluation
from lightning_robust.corruptions import corrupt
from lightning_robust.data import CorruptedDataModule, DemographicDataModule
from lightning_robust.facts import DataFacts
from lightning_robust.metrics.functional import corrupted_degradation_disparity, degradation_by_group
from tests.support import blobs, loader, network, quiet_trainer, run_on_ranks

NAMES, SEVERITIES = ["gaussian_noise", "fog"], [2, 5]
INPUTS, TARGET, GROUPS = blobs(45, seed=1).tensors


class Plain(LightningModule):
    """Nearly right on clean images, and with no step that looks at them."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, images):
        return self.scale * images[:, 0, :3, 0] + torch.tensor([0, 0, 0.6])

    def test_step(self, batch, batch_idx):
        pass


class Own(LightningDataModule):
    group_names = ("=young", "old")

    def __init__(self, batch_size=16):
        super().__init__()
        self.batch_size, self.calls, self.state = batch_size, [], {"learned": 0}

    def prepare_data(self):
        self.calls.append("prepare_data")

    def setup(self, stage):
        self.calls.append(stage)

    def teardown(self, stage):
        self.calls.append("teardown")

    def train_dataloader(self):
        return loader(31, shuffle=True, drop_last=True)

    def test_dataloader(self):
        return loader(45, self.batch_size, seed=1)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.calls.append(self.trainer.state.fn.value + " batch")
        return batch

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def wrapped(inner=None, **options):
    severities = None if "group_severities" in options else SEVERITIES
    return CorruptedDataModule(inner or Own(), NAMES, severities, preset="imagenet", resamples=50, **options)


def score(data, module=None, **options):
    return quiet_trainer(**options).test(module or Plain(), data, verbose=False)[0]


def logits_under(name, severity):
    return Plain()(corrupt(INPUTS, name, severity, preset="imagenet", seed=0)).detach()


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "auroc"])
@pytest.mark.parametrize("batch_size", [7, 45])
def test_a_plain_module_gets_the_figures_of_a_loop(metric, batch_size):
    data = wrapped(Own(batch_size), metric=metric, baseline_errors={"gaussian_noise": 0.5, "fog": 0.25})
    all_logits = [logits_under(name, severity) for name in NAMES for severity in SEVERITIES]
    hits = torch.stack([logits.argmax(1) == TARGET for logits in all_logits]).float()
    disparities = torch.stack(
        [corrupted_degradation_disparity(Plain()(INPUTS), own, TARGET, GROUPS, 2, metric=metric) for own in all_logits]
    )
    assert disparities.mean() > 0.01
    expected = {
        "test/corrupted_accuracy": hits.mean(),
        "test/worst_group_corrupted_accuracy": min(hits[:, group == GROUPS].mean() for group in range(2)),
        "test/degradation_disparity": disparities.mean(),
        "test/mean_corruption_error": ((1 - hits[:2].mean()) / 0.5 + (1 - hits[2:].mean()) / 0.25) / 2,
    }
    assert score(data) == pytest.approx({key: value.item() for key, value in expected.items()}, abs=1e-6)
    report = data.evaluation.reports["test"]
    assert_close(report.disparities.flatten(), disparities)
    assert (report.intervals[..., 0] <= report.disparities).all() and report.disparity < report.interval[1]


def test_the_table_is_written_with_names_as_text():
    score(wrapped(), logger=CSVLogger("logs"))
    folder = Path("logs/lightning_logs/version_0")
    rows = list(csv.DictReader((folder / "test_corruptions.csv").read_text().splitlines()))
    assert [(row["corruption"], row["severity"], row["group"]) for row in rows] == [
        (name, str(severity), group) for name in NAMES for severity in SEVERITIES for group in ("'=young", "old")
    ]
    expected = degradation_by_group(Plain()(INPUTS), logits_under("fog", 5), TARGET, GROUPS, 2)
    assert float(rows[-1]["drop"]) == pytest.approx(expected.drops[1].item())
    assert int(rows[-1]["size"]) == GROUPS.sum()
    stored = json.loads((folder / "test_corruptions.json").read_text())
    assert (stored["format_version"], stored["origin"]) == (1, "generated (imagenet)")


def test_named_evaluations_score_one_model_in_several_ways():
    unequal = {"group_severities": [5, 1]}
    callbacks = [
        CorruptionEvaluation(NAMES, SEVERITIES, preset="imagenet"),
        CorruptionEvaluation(NAMES, preset="imagenet", name="unequal", **unequal),
    ]
    renamed = {key.replace("/", "/unequal_"): value for key, value in score(wrapped(**unequal)).items()}
    assert score(Own(), callbacks=callbacks, logger=CSVLogger("logs")) == score(wrapped()) | renamed
    tables = {path.name for path in Path("logs").rglob("*.json")}
    assert tables == {"test_corruptions.json", "test_unequal_corruptions.json"}


def test_evaluations_need_distinct_and_plain_names():
    with pytest.raises(ValueError, match="Give one a `name`"):
        score(Own(), callbacks=[CorruptionEvaluation("fog"), CorruptionEvaluation("snow")])
    with pytest.raises(ValueError, match="goes into file names"):
        CorruptionEvaluation(name="snow/fog")


def test_training_reference_counts_every_training_sample():
    data = wrapped(reference="train")
    score(data)
    inputs, target, groups = blobs(31).tensors
    expected = degradation_by_group(
        Plain()(inputs), logits_under("fog", 5), TARGET, GROUPS, 2, clean_target=target, clean_groups=groups
    )
    report = data.evaluation.reports["test"]
    assert_close((report.clean_sizes, report.drops[1, 1]), (groups.bincount(), expected.drops))


class SplitsAnew(Own):
    def setup(self, stage):
        super().setup(stage)
        if stage == "fit":
            self.train_set = blobs(31)

    def train_dataloader(self):
        return DataLoader(self.train_set, 16)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_training_reference_is_set_up_once(is_wrapped):
    inner = SplitsAnew()
    data = wrapped(inner, reference="train") if is_wrapped else inner
    evaluation = data.evaluation if is_wrapped else CorruptionEvaluation("fog", 1, reference="train")
    for _ in range(2):
        score(data, callbacks=[] if is_wrapped else [evaluation])
    assert evaluation.reports["test"].clean_sizes.sum() == 31 and inner.calls.count("fit") == 1


def test_the_summary_names_the_group_that_suffers_first(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.lightning_robust"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "lightning.pytorch.lightning_robust"):
        score(data := wrapped(group_severities=[0, 5]), logger=CSVLogger("logs"))
    report = data.evaluation.reports["test"]
    first, second, last = str(report).splitlines()[2:]
    assert first.split()[-2:] == [f"{report.drops[..., 1].mean():+.3f}", "old"] and second.endswith("+0.000  =young")
    assert f"{report.interval[1]:.3f}" in last and str(report) in caplog.text and "test_corruptions.csv" in caplog.text


def test_normalised_images_are_refused_before_training_when_only_the_test_is_scored():
    data = DataLoader(TensorDataset(INPUTS - 1, TARGET), 45)
    trainer = quiet_trainer(callbacks=[CorruptionEvaluation(during_fit=False)], num_sanity_val_steps=1)
    with pytest.raises(ValueError, match="normalised"):
        trainer.fit(ERM(network()), data, data)
    assert trainer.global_step == 0


def test_identifiers_in_place_of_groups_are_refused():
    with pytest.raises(ValueError, match="group 1000000000000"):
        score(
            DataLoader(TensorDataset(INPUTS, TARGET, GROUPS * 10**12), 45), callbacks=[CorruptionEvaluation("fog", 1)]
        )


def test_training_reference_is_free_of_augmentation():
    data = CorruptedDataModule(corruptions="fog", severities=1, reference="train", resamples=0)
    module = ERM(learning_rate=0.01)
    quiet_trainer(limit_val_batches=0).fit(module, data)
    score(data, module)
    inputs, target, groups = data.train_set.batch(torch.arange(len(data.train_set)))
    hits = (module(inputs).argmax(1) == target).float()
    assert_close(data.evaluation.reports["test"].clean, torch.stack([hits[groups == own].mean() for own in (0, 1)]))


def report_on_two_ranks():
    data = wrapped(Own(4), reference="train")
    return score(data, strategy="ddp", devices=2), vars(data.evaluation.reports["test"])


def test_two_ranks_give_the_report_of_one():
    data = wrapped(reference="train")
    expected, whole = score(data), vars(data.evaluation.reports["test"])
    for figures, report in run_on_ranks(report_on_two_ranks):
        assert figures == pytest.approx(expected)
        for name in ("sizes", "clean_sizes", "clean", "corrupted", "intervals"):
            assert_close(report[name], whole[name])


@pytest.mark.parametrize("severities", [{"old": 5, "=young": 0}, [0, 5]])
def test_a_severity_per_group(severities):
    data = wrapped(group_severities=severities)
    score(data)
    report = data.evaluation.reports["test"]
    assert report.severities.tolist() == [[0, 5]] and not report.drops[..., 0].any()
    images = torch.cat([batch[0] for batch in data.corrupted_dataloader("fog")])
    foggy = corrupt(INPUTS, "fog", 5, preset="imagenet", seed=0)
    assert_close(images, torch.where(GROUPS.view(-1, 1, 1, 1) == 1, foggy, INPUTS))


def test_a_list_of_severities_goes_by_order_when_the_names_are_numbers():
    inner = Own()
    inner.group_names = ("1", "0")
    for severities, expected in (([0, 5], [0, 5]), ({"0": 0, "1": 5}, [5, 0])):
        score(data := wrapped(inner, group_severities=severities))
        assert data.evaluation.reports["test"].severities.tolist() == [expected]


@pytest.mark.parametrize("make_module", [Plain, lambda: ERM(network())])
def test_a_reused_trainer_does_not_corrupt_the_dataloaders_it_is_given(make_module):
    data, module, trainer = wrapped(), make_module(), quiet_trainer()
    trainer.test(module, data, verbose=False)
    report = data.evaluation.reports["test"]
    data.datamodule.on_after_batch_transfer = lambda batch, _: batch
    (figures,) = trainer.test(module, data.corrupted_dataloader("fog", 5), verbose=False)
    assert "test/corrupted_accuracy" not in figures and data.evaluation.reports["test"] is report
    assert "test/corrupted_accuracy" in trainer.test(module, data, verbose=False)[0]


class Remembering(Own):
    def __init__(self, rows: int = 3, columns: int = 4):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.filterwarnings("ignore:LightningCLI's args", "ignore:No seed found")
def test_the_inner_datamodule_keeps_its_hyperparameters_under_the_cli():
    inner = {"class_path": f"{__name__}.Remembering", "init_args": {"rows": 7}}
    data = {"class_path": "lightning_robust.data.CorruptedDataModule", "init_args": {"datamodule": inner}}
    options = {"subclass_mode_data": True, "seed_everything_default": False, "run": False}
    cli = LightningCLI(Plain, LightningDataModule, args={"data": data, "trainer": {"logger": False}}, **options)
    for hparams in (cli.datamodule.datamodule.hparams, cli.datamodule.hparams_initial):
        assert {key: value for key, value in hparams.items() if key[0] != "_"} == {"rows": 7, "columns": 4}


def test_setting_an_attribute_of_the_inner_datamodule_reaches_it():
    data = CorruptedDataModule()
    data.setup()
    data.eval_batch_size = 5
    assert data.test_dataloader().batch_size == 5


def test_corrupted_dataloader_keeps_dicts_and_is_the_same_with_workers():
    samples = [{"image": image, "label": label, "note": "kept"} for image, label in zip(INPUTS, TARGET, strict=True)]
    inner = LightningDataModule.from_datasets(test_dataset=Subset(samples, range(45)), batch_size=4, num_workers=2)
    batches = list(wrapped(inner).corrupted_dataloader("gaussian_noise", 2))
    assert batches[0]["note"] == ["kept"] * 4
    expected = corrupt(INPUTS, "gaussian_noise", 2, preset="imagenet", seed=0)
    assert_close(torch.cat([batch["image"] for batch in batches]), expected)


def test_defaults_train_on_the_digits_without_changing_the_training():
    weights = []
    for data in (DemographicDataModule(), CorruptedDataModule()):
        torch.manual_seed(0)
        module, trainer = FairSAM(), quiet_trainer(max_epochs=2, limit_train_batches=3, num_sanity_val_steps=1)
        trainer.fit(module, data)
        weights.append(module.state_dict())
    assert_close(*weights, rtol=0, atol=0)
    assert trainer.callback_metrics["val/degradation_disparity"].isfinite()
    assert data.evaluation.reports["val"].group_names == ("light strokes", "heavy strokes")
    assert all(getattr(data, name, None) is getattr(data.datamodule, name, None) for name in DataFacts.NAMES)


def test_hooks_and_callbacks_reach_the_inner_datamodule_and_leave_with_it():
    class Extra(Callback):
        def on_test_end(self, trainer, module):
            inner.calls.append("extra")

    inner, trainer = Own(), quiet_trainer()
    inner.evaluation_callbacks = lambda: [Extra()]
    data = wrapped(inner)
    data.batch_size = 45
    trainer.test(Plain(), data, verbose=False)
    assert inner.calls == ["prepare_data", "test", "test batch", "extra", "teardown"]
    assert trainer.test(Plain(), Own(), verbose=False) == [{}]


@pytest.mark.parametrize("trained_with_wrapper", [False, True])
def test_state_passes_between_the_wrapper_and_the_inner_datamodule(trained_with_wrapper):
    first, second = Own(), Own()
    first.state = {"learned": 7}
    trainer = quiet_trainer()
    trainer.fit(ERM("linear"), wrapped(first) if trained_with_wrapper else first)
    trainer.save_checkpoint("a.ckpt")
    quiet_trainer().test(ERM("linear"), second if trained_with_wrapper else wrapped(second), "a.ckpt", verbose=False)
    assert second.state == {"learned": 7}


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("trained_with_wrapper", [False, True])
def test_the_wrapper_restores_its_datamodule_for_any_module(trained_with_wrapper, weights_only):
    first, second, trainer = Own(), Own(), quiet_trainer()
    first.state = {"learned": 7}
    trainer.test(Plain(), wrapped(first) if trained_with_wrapper else first, verbose=False)
    trainer.save_checkpoint("a.ckpt", weights_only=weights_only)
    quiet_trainer().test(Plain(), data := wrapped(second), "a.ckpt", verbose=False)
    assert second.state == {"learned": 7} and data.__class__ is CorruptedDataModule


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))])
def test_a_copy_is_a_wrapper_of_its_own_datamodule(clone):
    data = wrapped()
    twin = clone(data)
    assert type(twin) is CorruptedDataModule and score(twin)["test/corrupted_accuracy"] > 0
    assert twin.calls and not data.calls


def test_the_callback_alone_without_groups_and_outside_fit():
    evaluation = CorruptionEvaluation("all", 1, during_fit=False)
    trainer, data = quiet_trainer(callbacks=[evaluation]), DataLoader(TensorDataset(INPUTS, TARGET), 45)
    trainer.fit(module := ERM(network()), data, data)
    assert not evaluation.reports
    (figures,) = trainer.validate(module, data, verbose=False)
    assert np.isnan([figures["val/degradation_disparity"], figures["val/worst_group_corrupted_accuracy"]]).all()
    assert evaluation.reports["val"].corrupted.shape == (19, 1, 1)


def test_an_empty_group_and_a_second_evaluation_are_named():
    inner = Own()
    inner.group_names = ["young", "old", "ancient"]
    with pytest.warns(UserWarning, match="without samples: ancient"):
        assert score(wrapped(inner))["test/degradation_disparity"] > 0
    with pytest.warns(UserWarning, match="Keep one"):
        score(wrapped(), callbacks=[CorruptionEvaluation("fog", 1)])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: CorruptedDataModule(corruptions=["rain"]), "gaussian_noise.*saturate"),
        (lambda: CorruptedDataModule(corruptions=[]), "empty"),
        (lambda: CorruptedDataModule(severities=[6]), "from 1 to 5"),
        (lambda: CorruptedDataModule(severities=1, group_severities=[1, 2]), "Leave one out"),
        (lambda: CorruptedDataModule(loader()), "LightningDataModule"),
        (lambda: wrapped(baseline_errors={"fog": 0.5}), "lacks gaussian_noise"),
        (lambda: wrapped().corrupted_dataloader("fog"), r"one of \(2, 5\)"),
        (lambda: score(wrapped(group_severities={"old": 1})), "groups are.*young"),
        (lambda: score(wrapped(), type("Blind", (Plain,), {"forward": LightningModule.forward})()), "no `forward`"),
        (
            lambda: score(wrapped(LightningDataModule.from_datasets(None, None, TensorDataset(INPUTS - 1, TARGET)))),
            "normalised",
        ),
        (lambda: score(loader(), callbacks=[CorruptionEvaluation(reference="train")]), "needs the training set"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()


def pixels_of_class(labels):
    """Images that `Plain` takes for `labels`, channels last."""
    return (255 * np.eye(4, dtype=np.uint8)[np.asarray(labels)])[:, :, None, None].repeat(4, 2).repeat(3, 3)


def labels_at(severity):
    """Severity s turns the first s of six images into another class."""
    return [(label + (index < severity)) % 3 for index, label in enumerate([0, 0, 1, 1, 2, 2])]


def released(root, samples):
    samples = Subset(samples, range(len(samples))) if isinstance(samples, list) else samples
    inner = LightningDataModule.from_datasets(test_dataset=samples, batch_size=4)
    return CorruptedDataModule(inner, "fog", [1, 3], released=root)


def clean_samples(order=range(6)):
    return [(to_tensor(pixels_of_class(labels_at(0))[row]), labels_at(0)[row]) for row in order]


@pytest.fixture
def arrays():
    Path("c").mkdir()
    np.save("c/fog.npy", np.concatenate([pixels_of_class(labels_at(severity)) for severity in range(1, 6)]))
    np.save("c/labels.npy", np.array(labels_at(0) * 5, np.uint8))


def test_released_arrays_are_read_by_severity_and_labelled_apart(arrays):
    data = released("c", clean_samples())
    figures = score(data)
    assert figures["test/released_corrupted_accuracy"] == pytest.approx(4 / 6)
    assert "test/corrupted_accuracy" not in figures and data.evaluation.reports["test"].origin == "released"
    assert torch.cat(
        [Plain()(images).argmax(1) for images, _ in data.corrupted_dataloader("fog", 3)]
    ).tolist() == labels_at(3)


def test_released_files_that_do_not_fit_are_refused(arrays):
    with pytest.raises(ValueError, match="Call `setup`"):
        next(iter(released("c", clean_samples()).corrupted_dataloader("fog", 1)))
    small = [(image[:1], label) for image, label in clean_samples()]
    for samples, message in (
        (clean_samples(range(5)), "5 test"),
        (clean_samples()[::-1], "labels"),
        (small, "resized"),
    ):
        with pytest.raises(ValueError, match=message):
            score(released("c", samples))
    Path("c/fog.npy").write_text("<!DOCTYPE html>")
    with pytest.raises(ValueError, match=r"fog\.npy is an HTML page"):
        score(released("c", clean_samples()))
    Path("c/fog.npy").unlink()
    for root in ("c", "missing"):
        with pytest.raises(FileNotFoundError, match="must hold"):
            score(released(root, clean_samples()))


@pytest.mark.parametrize("by_name", [False, True])
def test_released_folders_pair_with_the_clean_images(by_name):
    for folder, severity in (("clean", 0), ("c/fog/1", 1), ("c/fog/3", 3)):
        for index, pixels in enumerate(pixels_of_class(labels_at(severity))):
            path = Path(folder, f"n0{index // 2}", f"val_{index}.JPEG")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path, quality=95)
    samples = ImageFolder("clean", to_tensor) if by_name else clean_samples()
    if by_name:
        samples.samples.reverse()
    data = released("c", samples)
    score(data)
    assert data.evaluation.reports["test"].accuracy.tolist() == [pytest.approx([5 / 6, 3 / 6])]
    if by_name:
        score(part := released("c", Subset(samples, [5, 0, 1])))
        assert part.evaluation.reports["test"].accuracy.tolist() == [pytest.approx([2 / 3, 2 / 3])]
    shuffled = released("c", samples)
    shuffled.test_dataloader = lambda: DataLoader(samples, 1, sampler=[0, 2, 4, 1, 3, 5])
    with pytest.raises(ValueError, match="without shuffling"):
        score(shuffled)
    Path("c/fog/3/n01/val_2.JPEG").unlink()
    with pytest.raises(FileNotFoundError, match=r"val_2\.JPEG"):
        score(data)
