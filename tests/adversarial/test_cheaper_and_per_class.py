"""N-FGSM and training budgets per class, on linear networks whose best attack is known."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

import lightning_robust
from lightning_robust import AdversarialTraining
from lightning_robust.attacks import NFGSM, PGD
from lightning_robust.callbacks import AttackEvaluation
from tests.adversarial.support import distances, linear_problem, truly_robust
from tests.support import blobs, flat_weights, loader, network, quiet_trainer, run_on_ranks

METHODS = ["AdversarialTraining", "MCAT", "TRADES", "MART", "RoBal", "REAT", "TAET", "SelfDistillation"]


def test_nfgsm_is_uniform_noise_plus_one_unprojected_step():
    layer, inputs, target = linear_problem(size=512, features=32)
    uphill = (layer.weight[1 - target] - layer.weight[target]).sign()
    noise = (NFGSM(0.05)(layer, inputs, target) - inputs) / 0.05 - uphill
    assert noise.abs().max() <= 2 + 1e-4
    assert (noise.histc(4, -2, 2) / noise.numel()).tolist() == pytest.approx([0.25] * 4, abs=0.02)
    assert (noise * uphill).mean().abs() < 0.05
    assert NFGSM(0.4)(layer, inputs, target).aminmax() == (0, 1)


def test_nfgsm_never_measures_robustness():
    layer, inputs, target = linear_problem()
    attack = NFGSM(0.02)
    for measure in (
        lambda: attack.evaluate(layer, inputs, target),
        lambda: attack.worst_case(layer, inputs, lambda logits: logits[:, 0]),
        lambda: AttackEvaluation(attack),
    ):
        with pytest.raises(TypeError, match="for training"):
            measure()
    module = AdversarialTraining(layer, attack=attack, class_budgets=[0.1, 0.1])
    (scores,) = quiet_trainer().test(module, DataLoader(TensorDataset(inputs, target), 48), verbose=False)
    assert scores["test/robust_accuracy"] == pytest.approx(truly_robust(layer, inputs, target, 0.02).float().mean())


@pytest.mark.filterwarnings("ignore:Training may end")
@pytest.mark.parametrize("name", METHODS)
def test_every_method_trains_with_nfgsm_at_each_class_budget(name):
    module = getattr(lightning_robust, name)(network(), attack=NFGSM(0.02), class_budgets=[0.0, 0.5, 1.5])
    quiet_trainer().fit(module, loader())
    batch = module.unpack_batch(blobs().tensors)
    moved = distances(module.adversarial_examples(batch), batch.inputs, "linf")
    assert [moved[batch.target == label].max() for label in range(3)] == pytest.approx([0.04, 0.05, 0.07], rel=0.03)


def test_the_noise_of_nfgsm_does_not_give_away_a_class_by_its_budget():
    layer, inputs, target = linear_problem(size=512, features=32)
    multiples = torch.tensor([0.25, 1.5])
    module = AdversarialTraining(layer, attack=NFGSM(0.05), class_budgets=multiples)
    step = multiples[target, None] * (layer.weight[1 - target] - layer.weight[target]).sign()
    noise = (module.adversarial_examples(module.unpack_batch((inputs, target))) - inputs) / 0.05 - step
    for label in range(2):
        assert noise[target == label].std().item() == pytest.approx(2 / 3**0.5, rel=0.03)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_class_is_attacked_as_by_an_attack_of_its_own_budget(norm):
    layer, inputs, target = linear_problem()
    module = AdversarialTraining(layer, attack=PGD(0.1, steps=2, norm=norm), class_budgets=torch.tensor([0.5, 2.0]))
    found = module.adversarial_examples(module.unpack_batch((inputs, target)))
    for label, eps in enumerate([0.05, 0.2]):
        expected = PGD(eps, steps=2, norm=norm)(layer, inputs, target)
        torch.testing.assert_close(found[target == label], expected[target == label])


def _adaptive_budgets(devices=1):
    layer, inputs, target = linear_problem()
    still = partial(torch.optim.SGD, lr=0.0)
    module = AdversarialTraining(layer, attack=PGD(0.04, steps=4), class_budgets="adaptive", optimizer=still)
    trainer = quiet_trainer(max_epochs=3, devices=devices, strategy="ddp" if devices > 1 else "auto")
    trainer.fit(module, DataLoader(TensorDataset(inputs, target), 8))
    return module.training_budgets.tolist()


@pytest.mark.parametrize("ranks", [1, 2])
def test_adaptive_budgets_follow_each_class_robust_accuracy(ranks):
    layer, inputs, target = linear_problem()
    expected = [0.04, 0.04]
    for _ in range(2):
        held = [truly_robust(layer, inputs, target, eps)[target == label] for label, eps in enumerate(expected)]
        expected = [0.04 * (0.5 + withstood.float().mean().item()) for withstood in held]
    assert len({0.04, *expected}) == 3
    for budgets in [_adaptive_budgets()] if ranks == 1 else run_on_ranks(_adaptive_budgets, ranks):
        assert budgets == pytest.approx(expected)


def test_adaptive_budgets_resume_and_load():
    def fit(**options):
        module = AdversarialTraining(network(), attack=NFGSM(0.1), class_budgets="adaptive", learning_rate=0.02)
        saver = ModelCheckpoint("resumed" if options else ".", "{epoch}", save_top_k=-1)
        quiet_trainer(max_epochs=4, enable_checkpointing=True, callbacks=[saver]).fit(module, loader(), **options)
        return module

    whole, resumed = fit(), fit(ckpt_path="epoch=1.ckpt")
    assert torch.equal(flat_weights(whole), flat_weights(resumed))
    loaded = AdversarialTraining.load_from_checkpoint("epoch=3.ckpt", model=network())
    assert torch.equal(loaded.training_budgets, whole.training_budgets) and isinstance(loaded.attack, NFGSM)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_budgets": [1, 1]}, "3 classes"),
        ({"class_budgets": [1, -1, 1]}, "class_budgets"),
        ({"class_budgets": "cfa"}, "adaptive"),
        ({"class_budgets": "adaptive", "task": "regression"}, "one class per sample"),
    ],
)
def test_wrong_budgets_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        quiet_trainer().fit(AdversarialTraining(network(), **options), loader())
