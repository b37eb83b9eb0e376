"""A module that meets other data, or its data in another form, than it was trained on."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_robust import ERM
from lightning_robust.data import DemographicDataModule, LongTailedDataModule, SourceDataModule
from lightning_robust.data.sources import Table
from lightning_robust.losses import BalancedSoftmaxLoss
from tests.support import blobs, loader, quiet_trainer


def table(name, *, offset=0):
    rows = (f"{row + offset},{'ab'[row % 2]},{'yes' if row >= 20 else 'no'}\n" for row in range(40))
    Path(name).write_text("amount,kind,outcome\n" + "".join(rows))
    return Table(name, target="outcome", group="kind")


@pytest.mark.parametrize("route", ["in memory", "load_from_checkpoint", "ckpt_path", "weights only"])
def test_a_tables_encoders_stay_with_the_module(route):
    module, trainer, data = ERM("linear"), quiet_trainer(), DemographicDataModule(table("train.csv"))
    trainer.fit(module, data)
    trainer.save_checkpoint("a.ckpt", weights_only=route == "weights only")
    expected = module(data.source.load_unlabelled(Path("train.csv")).batch(torch.arange(40))[0]).softmax(1)
    path = "a.ckpt" if route in ("ckpt_path", "weights only") else None
    if route != "in memory":
        module = ERM("linear") if path else ERM.load_from_checkpoint("a.ckpt")
    other = SourceDataModule(table("later.csv", offset=1000), predict_path="train.csv")
    torch.testing.assert_close(quiet_trainer().predict(module, other, ckpt_path=path)[0], expected)
    other = LongTailedDataModule(table("later.csv", offset=1000), imbalance_ratio=2)
    quiet_trainer().test(module, other, ckpt_path=path, verbose=False)
    assert other.source.state_dict() == data.source.state_dict()
    assert other.test_set[0][0].max() > 50


def test_a_second_fit_counts_its_own_data_and_a_restored_module_warns():
    module, trainer = ERM("linear", criterion=BalancedSoftmaxLoss()), quiet_trainer(max_steps=1)
    quiet_trainer(max_steps=1).fit(module, LongTailedDataModule(imbalance_ratio=2))
    trainer.fit(module, second := LongTailedDataModule(imbalance_ratio=20))
    assert module.criterion.class_counts.tolist() == module.facts.class_counts.tolist() == second.class_counts.tolist()
    trainer.save_checkpoint("a.ckpt")
    with pytest.warns(UserWarning, match="other `class_counts` than the checkpoint"):
        quiet_trainer(max_steps=1).fit(ERM.load_from_checkpoint("a.ckpt"), LongTailedDataModule(imbalance_ratio=2))


def test_counts_are_those_of_the_labels_served():
    class TwoAgainstTheRest(Dataset):
        inputs, targets, _ = blobs(12).tensors

        def __len__(self):
            return 12

        def __getitem__(self, row):
            return self.inputs[row], int(self.targets[row] == 2)

    module = ERM("mlp", criterion=BalancedSoftmaxLoss())
    quiet_trainer().fit(module, DataLoader(TwoAgainstTheRest(), 4))
    assert module.facts.class_counts.tolist() == [10, 2]


@pytest.mark.parametrize("stage", ["fit", "validate", "predict"])
def test_a_network_that_returns_more_than_logits_is_named(stage):
    class WithFeatures(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.flatten(1)), inputs

    module = ERM(WithFeatures(16, 3), criterion=BalancedSoftmaxLoss())
    with pytest.raises(ValueError, match="returned a tuple"):
        getattr(quiet_trainer(), stage)(module, loader())


def test_a_group_without_test_samples_is_named():
    table("train.csv")
    Path("test.csv").write_text("amount,kind,outcome\n1,a,no\n30,a,yes\n")
    source, second = (Table(name, target="outcome", group="kind") for name in ("train.csv", "test.csv"))
    with pytest.warns(UserWarning, match=r"\['b'\] have no test samples"):
        DemographicDataModule(source, test_source=second).setup()
