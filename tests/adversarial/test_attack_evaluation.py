import copy
import math

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import ERM, AdversarialTraining
from lightning_robust.attacks import FGSM, PGD, AutoAttack
from lightning_robust.callbacks import AttackEvaluation
from tests.adversarial.support import linear_problem, truly_robust
from tests.support import loader, network, quiet_trainer, run_on_ranks


class Plain(LightningModule):
    """Somebody else's module."""

    def __init__(self, model):
        super().__init__()
        self.net = model

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def scores(module, callbacks, data, **options):
    return quiet_trainer(callbacks=callbacks, **options).test(module, data, verbose=False)[0]


@pytest.mark.parametrize("kind", [Plain, lambda model: ERM(model, learning_rate=0.03)])
def test_fit_validate_and_test_agree(kind):
    module = kind(network(batch_norm=True, dropout=0.2))
    trainer = quiet_trainer(callbacks=[AttackEvaluation(PGD(0.25, steps=2))], max_epochs=2, num_sanity_val_steps=1)
    trainer.fit(module, loader(), loader(seed=1))
    during_fit = trainer.callback_metrics["val/robust_accuracy"].item()
    assert 0.1 < during_fit < 0.9
    assert trainer.validate(module, loader(seed=1), verbose=False)[0]["val/robust_accuracy"] == during_fit
    assert trainer.test(module, loader(batch_size=7, seed=1), verbose=False)[0]["test/robust_accuracy"] == during_fit


def test_leaves_training_as_it_would_be():
    states = []
    for callbacks in ([], [AttackEvaluation(PGD(steps=2))]):
        torch.manual_seed(0)
        module = Plain(network(batch_norm=True, dropout=0.2))
        quiet_trainer(callbacks=callbacks, max_epochs=2).fit(module, loader(32, shuffle=True), loader(16))
        states.append(module.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_logs_the_exact_figures_under_any_precision(precision):
    layer, inputs, target = linear_problem(3, size=90)
    layer, inputs = layer.bfloat16().float(), inputs.bfloat16().float()
    robust = truly_robust(layer, inputs, target, 0.03).float()
    per_class = [robust[target == k].mean().item() for k in range(3)]
    callback = AttackEvaluation(AutoAttack(0.03, steps=5, queries=2), class_counts=[50, 5, 20])
    data = DataLoader(TensorDataset(inputs, target), 45)
    assert scores(Plain(copy.deepcopy(layer)), [callback], data, precision=precision) == pytest.approx(
        {
            "test/robust_accuracy": robust.mean().item(),
            "test/balanced_robust_accuracy": sum(per_class) / 3,
            "test/tail_robust_accuracy": per_class[1],
        }
    )
    assert "fab-t-5" in callback.attacks_used


def test_the_tail_comes_from_training_counts_or_is_undefined():
    class Data(LightningDataModule):
        class_counts = (9, 1, 9)

        def test_dataloader(self):
            return loader(12)

    callback = AttackEvaluation(FGSM(0))
    assert math.isnan(scores(Plain(network()), [callback], loader(12))["test/tail_robust_accuracy"])
    assert not math.isnan(scores(Plain(network()), [callback], Data())["test/tail_robust_accuracy"])
    module = ERM(network())
    quiet_trainer(callbacks=[callback]).fit(module, loader(12))
    assert not math.isnan(scores(module, [callback], loader(12))["test/tail_robust_accuracy"])


class RecordingFGSM(FGSM):
    def evaluate(self, model, inputs, target, *, seed=0):
        self.batches.append(target)
        return super().evaluate(model, inputs, target, seed=seed)


def attack_a_subset(max_samples, batch_size, **options):
    layer, inputs, target = linear_problem(size=61)
    order = target.argsort()
    attack = RecordingFGSM(0.05)
    attack.batches = []
    data = DataLoader(TensorDataset(inputs[order], target[order]), batch_size)
    return scores(Plain(layer), [AttackEvaluation(attack, max_samples=max_samples)], data, **options), attack.batches


def test_a_subset_spans_sorted_data_and_is_attacked_in_full_batches():
    figures, batches = attack_a_subset(12, 8)
    assert len(batches) == 2 and len(torch.cat(batches)) == 12 and torch.cat(batches).unique().tolist() == [0, 1]
    assert attack_a_subset(12, 61)[0]["test/robust_accuracy"] == figures["test/robust_accuracy"]
    assert len(torch.cat(attack_a_subset(1000, 8)[1])) == 61


def test_a_subset_keeps_the_rare_classes_and_weights_them_as_the_data_does():
    # Only the common class is right, and every right answer is robust.
    target = torch.cat([torch.zeros(970), torch.arange(30) // 3 + 1]).long()
    data = DataLoader(TensorDataset(torch.eye(11)[torch.zeros_like(target)] * 5, target), 100)
    attack, counts = FGSM(0.01, bounds=None), [1000] + [3] * 10
    logged = scores(Plain(torch.nn.Identity()), [AttackEvaluation(attack, max_samples=40, class_counts=counts)], data)
    assert list(logged.values()) == pytest.approx([0.97, 1 / 11, 0])
    with pytest.warns(UserWarning, match="leave out 6 classes"):
        scores(Plain(torch.nn.Identity()), [AttackEvaluation(attack, max_samples=5)], data)


def subsets_on_ranks():
    return [attack_a_subset(size, 8, strategy="ddp", devices=2)[0]["test/robust_accuracy"] for size in (None, 12, 1)]


def test_two_ranks_give_the_figure_of_one():
    expected = [attack_a_subset(size, 8)[0]["test/robust_accuracy"] for size in (None, 12, 1)]
    assert run_on_ranks(subsets_on_ranks) == [expected, expected]


def test_names_and_stages_keep_several_attacks_apart():
    callbacks = [AttackEvaluation(FGSM()), AttackEvaluation(PGD(steps=1), name="pgd", stages=["test"])]
    trainer, module = quiet_trainer(callbacks=callbacks), Plain(network())
    assert "val/pgd_robust_accuracy" not in trainer.validate(module, loader(8), verbose=False)[0]
    logged = trainer.test(module, {"clean": loader(8), "shifted": loader(8)}, verbose=False)[0]
    assert {"test/robust_accuracy", "test/pgd_robust_accuracy", "test/shifted_robust_accuracy"} <= set(logged)
    with pytest.raises(ValueError, match="Give one a `name`"):
        scores(module, [AttackEvaluation(), AttackEvaluation()], loader(8))


@pytest.mark.parametrize("options", [{"attack": "pgd"}, {"max_samples": 0}, {"stages": ["train"]}], ids=str)
def test_bad_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        AttackEvaluation(**options)


def test_without_an_attack_it_takes_the_methods_own_budget():
    layer, inputs, target = linear_problem()
    data, module = DataLoader(TensorDataset(inputs, target), 16), AdversarialTraining(layer, attack=PGD(0.1))
    exact, at_the_default = (truly_robust(layer, inputs, target, eps).float().mean().item() for eps in (0.1, 8 / 255))
    assert exact < at_the_default
    assert scores(module, [AttackEvaluation()], data)["test/robust_accuracy"] == pytest.approx(exact)
