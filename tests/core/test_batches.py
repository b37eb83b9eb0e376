"""A batch's parts are taken for what they are."""

import math

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import CAR, ERM, GroupDRO
from tests.contract.cases import METHODS
from tests.support import blobs, network, quiet_trainer

INPUTS, LABELS, _ = blobs(12).tensors
ONE_HOT = F.one_hot(LABELS).float()


def with_target(*rest):
    return DataLoader(TensorDataset(INPUTS, *rest), 6)


@pytest.mark.parametrize("stage", ["fit", "test"])
@pytest.mark.parametrize(
    ("target", "kind"),
    [(ONE_HOT + ONE_HOT.roll(1, 1), "multi-label"), (0 * ONE_HOT, "multi-label"), (3 * ONE_HOT - 2 / 3, "real-valued")],
)
def test_other_targets_are_never_taken_for_classes(stage, target, kind):
    with pytest.raises(ValueError, match=rf"{kind}.*task="):
        getattr(quiet_trainer(), stage)(ERM(network()), with_target(target))


def test_mixed_labels_are_scored_as_their_likeliest_class():
    mixed, model = 0.7 * ONE_HOT + 0.3 * ONE_HOT.roll(1, 1), network()
    (scores,) = quiet_trainer().test(ERM(model), with_target(mixed), verbose=False)
    assert scores["test/loss"] == pytest.approx(F.cross_entropy(model(INPUTS), mixed).item())
    assert scores["test/accuracy"] == pytest.approx((model(INPUTS).argmax(1) == LABELS).float().mean().item())


@pytest.mark.filterwarnings("ignore:The third element")
def test_a_sample_index_is_no_group_unless_groups_are_declared():
    data, module = with_target(LABELS, 100 + 3 * torch.arange(12)), CAR(network())
    quiet_trainer().fit(module, data)
    assert "num_groups" not in module.facts.known()
    with pytest.warns(UserWarning, match="sample index"):
        assert math.isnan(quiet_trainer().test(module, data, verbose=False)[0]["test/worst_group_accuracy"])
    with pytest.raises(ValueError, match="has no groups"):
        quiet_trainer().fit(GroupDRO(network()), data)

    class Declared(LightningDataModule):
        num_groups = 12
        train_dataloader = test_dataloader = staticmethod(lambda: with_target(LABELS, torch.arange(12)))

    quiet_trainer().fit(module := GroupDRO(network()), Declared())
    assert quiet_trainer().test(module, Declared(), verbose=False)[0]["test/worst_group_accuracy"] == 0


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 4), nn.Linear(4, 2)

    def forward(self, inputs):
        return self.head((self.embed(inputs["input_ids"]) * inputs["attention_mask"][..., None]).mean(1))


TAKE_DICTS = {"CAR", "CORAL", "ERM", "FairReg", "FairSAM", "GML", "GroupDRO", "GroupSAM", "IRMv1", "LDAM", "LOS", "SAM"}


@pytest.mark.parametrize("name", METHODS)
def test_dict_inputs_train_or_are_refused_with_a_call_for_a_tensor(name):
    rows = [({"input_ids": torch.arange(5) + i, "attention_mask": torch.ones(5)}, i % 2, i // 2 % 2) for i in range(12)]
    module, data = METHODS[name](Text(), **({"noise_multiplier": 1.0} if name == "DPSGD" else {})), DataLoader(rows, 12)
    if name in {*TAKE_DICTS, "DPSGD", "Reweighing"}:
        before = module.model.embed.weight.clone()
        quiet_trainer(max_epochs=2).fit(module, data, data)
        assert not torch.equal(module.model.embed.weight, before)
    else:
        with pytest.raises((TypeError, ValueError), match=r"[Tt]ensor"):
            quiet_trainer(max_epochs=2).fit(module, data, data)
