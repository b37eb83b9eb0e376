"""One step of each method against its formula, written out with probabilities and loops."""

import copy
import math
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F
from torch.optim import SGD
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import MART, MCAT, REAT, TAET, TRADES, AdversarialTraining, RoBal, SelfDistillation
from lightning_robust.attacks import FGSM, PGD, AutoAttack
from lightning_robust.batch import Batch
from lightning_robust.callbacks import AttackEvaluation
from lightning_robust.losses import BalancedSoftmaxLoss, FocalLoss
from lightning_robust.penalties import ConfusionSpectralPenalty
from lightning_robust.schedules import CosineDecay
from tests.support import blobs, flat_weights, loader, network, quiet_trainer

INPUTS, TARGET, _ = blobs(12).tensors
COUNTS = TARGET.bincount().float()
PRIOR = COUNTS / COUNTS.sum()
FAMILY = [AdversarialTraining, MCAT, TRADES, MART, RoBal, REAT, TAET, SelfDistillation]


def one_step(kind, **options):
    """The module after one step of SGD at rate 1, its network before, and the examples it trained on."""
    module, seen = kind(network(), attack=PGD(0.1, steps=3), optimizer=partial(SGD, lr=1.0), **options), {}
    find = module.adversarial_examples

    def recording(batch):
        seen.update(model=copy.deepcopy(module.model), adversarial=find(batch))
        return seen["adversarial"]

    module.adversarial_examples = recording
    quiet_trainer().fit(module, loader(12, 12))
    return module, seen["model"], seen["adversarial"]


def assert_descended(module, before, loss, *, at=None):
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list((at or before).parameters()))])
    assert_close(flat_weights(module.model), flat_weights(before) - gradient)


def kl(p, q):
    return (p * (p / q).log()).sum(-1)


def pgd_at_loss(model, adversarial):
    return F.cross_entropy(model(adversarial), TARGET)


def trades_loss(model, adversarial):
    return (
        F.cross_entropy(model(INPUTS), TARGET) + 6 * kl(model(INPUTS).softmax(1), model(adversarial).softmax(1)).mean()
    )


def mart_loss(model, adversarial):
    rows = zip(model(INPUTS).softmax(1), model(adversarial).softmax(1), TARGET, strict=True)
    return sum(
        -q[y].log() - (1 - max(q[k] for k in range(3) if k != y)).log() + 5 * (1 - p[y]) * kl(p, q) for p, q, y in rows
    ) / len(TARGET)


def with_prior(formula):
    return lambda model, adversarial: formula(lambda inputs: model(inputs) + COUNTS.log(), adversarial)


def robal_loss(model, adversarial):
    def cosines(inputs):
        weight = model[-1].weight
        return F.normalize(model[:-1](inputs)) @ (weight / (weight.norm(dim=1, keepdim=True) + 1 / 32)).T

    margins = 0.1 + 0.03 * (COUNTS / COUNTS.min()).log()
    logits = 10 * (cosines(adversarial) - margins[TARGET, None] * F.one_hot(TARGET)) + 1.5 * PRIOR.log()
    return F.cross_entropy(logits, TARGET) + 6 * kl(cosines(INPUTS).softmax(1), cosines(adversarial).softmax(1)).mean()


def reat_loss(model, adversarial):
    spread = model[:-1](adversarial).softmax(1)
    pairs = [
        (1 if y == 2 else -1) * (PRIOR[2] ** -0.5 + PRIOR[y] ** -0.5) * kl(anchor.detach(), other) / len(other)
        for anchor in spread[TARGET == 2]
        for other, y in zip(spread, TARGET, strict=True)
    ]
    return F.cross_entropy(model(adversarial) + COUNTS.log(), TARGET) + sum(pairs) / len(pairs)


def taet_loss(model, adversarial):
    losses = torch.stack([F.cross_entropy(model(adversarial)[k == TARGET], TARGET[k == TARGET]) for k in range(3)])
    return 0.1 * (losses.mean() + losses.var(correction=0) + (losses / losses.sum()).square().sum())


@pytest.mark.parametrize("weight_perturbation", [0.0, 0.05])
@pytest.mark.parametrize(
    ("kind", "options", "formula"),
    [
        (AdversarialTraining, {}, pgd_at_loss),
        (TRADES, {}, trades_loss),
        (MART, {}, mart_loss),
        (TRADES, {"criterion": BalancedSoftmaxLoss(COUNTS.long())}, with_prior(trades_loss)),
        (MART, {"criterion": BalancedSoftmaxLoss(COUNTS.long())}, with_prior(mart_loss)),
        (RoBal, {"prediction_prior_scale": 0.7}, robal_loss),
        (REAT, {}, reat_loss),
        (TAET, {"clean_fraction": 0.0}, taet_loss),
    ],
)
def test_a_step_descends_the_formula(kind, options, formula, weight_perturbation):
    module, before, adversarial = one_step(kind, weight_perturbation=weight_perturbation, **options)
    moved = copy.deepcopy(before)
    formula(moved, adversarial).backward()
    for weight in (moved[1].weight, moved[-1].weight):
        weight.data += weight_perturbation * weight.data.norm() * weight.grad / weight.grad.norm()
    assert (adversarial - INPUTS).abs().max() == pytest.approx(0.1)
    assert_descended(module, before, formula(moved, adversarial), at=moved)


@pytest.mark.parametrize("kind", FAMILY)
@pytest.mark.filterwarnings("ignore:.*warm-up")
def test_awp_a_criterion_and_a_penalty_combine_with_each_method(kind):
    def train(**options):
        torch.manual_seed(0)
        module = kind(network(batch_norm=True), attack=FGSM(0.05), optimizer=partial(SGD, lr=0.1), **options)
        quiet_trainer(precision="bf16-mixed").fit(module, loader(48, 12))
        assert module.model[2].num_batches_tracked == 4
        return flat_weights(module.model)

    options, last = {}, train()
    for added in (
        {"weight_perturbation": 0.1},
        {"criterion": FocalLoss()},
        {"penalties": [ConfusionSpectralPenalty()]},
    ):
        options.update(added)
        weights = train(**copy.deepcopy(options))
        assert weights.isfinite().all() and not torch.equal(weights, last)
        last = weights


@pytest.mark.parametrize("kind", FAMILY)
@pytest.mark.filterwarnings("ignore:.*warm-up")
def test_soft_labels_that_are_one_hot_train_like_hard_ones(kind):
    weights = []
    for target in (TARGET, F.one_hot(TARGET).float()):
        torch.manual_seed(0)
        module = kind(network(), attack=FGSM(0.05, norm="l2"), optimizer=partial(SGD, lr=0.1))
        quiet_trainer(max_epochs=3).fit(module, DataLoader(TensorDataset(INPUTS, target), 12))
        weights.append(flat_weights(module.model))
    assert_close(*weights)


def test_adversarial_training_is_more_robust_than_clean_training():
    # One pixel gives the label away but lies within the budget; the others are noisy but far apart.
    target = torch.arange(256) % 2
    inputs = torch.cat([0.09 * target[:, None], 0.7 * target[:, None] + 0.4 * torch.randn(256, 1)], 1)
    data, robust = DataLoader(TensorDataset(inputs, target), 256), []
    for eps in (0.0, 0.1):
        module = AdversarialTraining("linear", attack=FGSM(eps, bounds=None), learning_rate=0.5)
        trainer = quiet_trainer(max_epochs=60, callbacks=[AttackEvaluation(PGD(0.1, bounds=None))])
        trainer.fit(module, data)
        robust.append(trainer.test(module, data, verbose=False)[0]["test/robust_accuracy"])
    assert robust[1] > 0.65 > 0.4 > robust[0]


def test_evaluates_with_pgd_20_at_its_own_budget():
    (callback,) = TRADES(attack=FGSM(0.5, norm="l2", bounds=None, loss="margin")).evaluation_callbacks()
    assert vars(callback.attack) == vars(PGD(0.5, steps=20, norm="l2", bounds=None))
    with pytest.raises(TypeError, match="AttackEvaluation"):
        AdversarialTraining(attack=AutoAttack())


def test_further_dataloaders_are_scored_but_not_attacked():
    shifted = DataLoader(TensorDataset(INPUTS + 1, TARGET), 12)
    logged = quiet_trainer().test(MCAT(network()), {"clean": loader(12), "shifted": shifted}, verbose=False)[0]
    assert {"test/robust_accuracy", "test/shifted_accuracy"} <= set(logged)
    assert "test/shifted_robust_accuracy" not in logged


def test_bad_data_is_refused_by_name():
    for inputs, target, message in [(INPUTS * 3, TARGET, "bounds"), (INPUTS, TARGET + 1, "label 3")]:
        with pytest.raises(ValueError, match=message):
            quiet_trainer().fit(AdversarialTraining(network()), DataLoader(TensorDataset(inputs, target), 12))
    for kind in (RoBal, REAT, SelfDistillation):
        with pytest.raises(ValueError, match="no training samples of class '2'"):
            quiet_trainer().fit(kind(network()), DataLoader(TensorDataset(INPUTS, TARGET % 2), 12))


def test_trades_attacks_the_divergence_without_labels():
    module = TRADES(network(), attack=PGD(0.1))
    adversarial = module.adversarial_examples(Batch(INPUTS, TARGET))
    assert torch.equal(adversarial, module.adversarial_examples(Batch(INPUTS, 0 * TARGET)))
    noisy = INPUTS + 0.1 * torch.randn_like(INPUTS).sign()
    found, chance = (kl(module(INPUTS).softmax(1), module(x).softmax(1)).mean() for x in (adversarial, noisy))
    assert found > 3 * chance


def test_robal_predicts_with_the_prior_taken_out():
    module, _, _ = one_step(RoBal, prediction_prior_scale=0.7)
    weight = module.model[-1].weight
    cosines = F.normalize(module.model[:-1](INPUTS)) @ weight.T / (weight.norm(dim=1) + 1 / 32)
    assert_close(module.model(INPUTS), 10 * cosines - 0.7 * PRIOR.log())


def test_reat_weighs_the_attack_by_last_epochs_predictions():
    module = REAT(network(batch_norm=True), attack=FGSM(0.1, norm="l2"), attack_with_batch_statistics=True)
    quiet_trainer(max_epochs=2).fit(module, loader(12, 6))
    assert module.predicted_counts.sum(1).tolist() == [12, 12]
    module.predicted_counts[0] = predicted = torch.tensor([9, 2, 1])
    overlap, live = 1 - 1 / COUNTS, INPUTS.clone().requires_grad_()
    weights = (1 - overlap) / (1 - overlap**predicted)
    F.cross_entropy(copy.deepcopy(module.model)(live), TARGET, weight=weights).backward()
    expected = (INPUTS + 0.1 * F.normalize(live.grad.flatten(1)).view_as(INPUTS)).clamp(0, 1)
    assert_close(module.adversarial_examples(Batch(INPUTS, TARGET)), expected)


def test_taet_attacks_only_after_the_clean_stage():
    module, attacked_at = TAET(network(), attack=FGSM()), []
    module.adversarial_examples = lambda batch: attacked_at.append(module.global_step) or batch.inputs
    quiet_trainer(max_epochs=5).fit(module, loader(12, 6))
    assert attacked_at == [4, 5, 6, 7, 8, 9]


def test_self_distillation_teaches_a_fresh_student_from_a_balanced_teacher():
    module = SelfDistillation(network(), attack=FGSM(0.05), teacher_fraction=0.5, optimizer=partial(SGD, lr=1.0))
    steps, find = [], module.adversarial_examples

    def recording(batch):
        steps.append((copy.deepcopy(module.model), batch, find(batch)))
        return steps[-1][2]

    module.adversarial_examples = recording
    quiet_trainer(max_epochs=2).fit(module, loader(600, 600))
    (start, drawn, teacher_inputs), (student, batch, student_inputs) = steps
    assert drawn.target.bincount().tolist() == pytest.approx([200] * 3, abs=40)
    assert_close(flat_weights(student), flat_weights(start), rtol=0, atol=0)
    F.cross_entropy(start(teacher_inputs), drawn.target).backward()
    SGD(start.parameters(), lr=1.0).step()
    assert_close(flat_weights(module.teacher), flat_weights(start))
    logits = student(student_inputs)
    distillation = kl(start(batch.inputs).softmax(1).detach(), logits.softmax(1)).mean()
    assert_descended(module, student, F.cross_entropy(logits + COUNTS.log(), batch.target) + 5 * distillation)


def test_self_distillation_runs_its_schedule_in_each_stage_also_after_a_resume():
    def rates(ckpt_path=None, *callbacks):
        seen = []

        class Watch(Callback):
            def on_before_optimizer_step(self, trainer, module, optimizer):
                seen.append(optimizer.param_groups[0]["lr"])

        module = SelfDistillation(network(), attack=FGSM(), teacher_fraction=0.4, scheduler=CosineDecay)
        trainer = quiet_trainer(max_epochs=5, callbacks=[Watch(), *callbacks], enable_checkpointing=bool(callbacks))
        trainer.fit(module, loader(12, 6), ckpt_path=ckpt_path)
        return seen

    expected = [5e-4 * (1 + math.cos(math.pi * step / steps)) for steps in (4, 6) for step in range(steps)]
    assert rates(None, ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)) == pytest.approx(expected)
    for epoch in range(3):
        assert rates(f"saved/epoch={epoch}.ckpt") == pytest.approx(expected[2 * epoch + 2 :])
