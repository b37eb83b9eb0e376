"""The library on the pretend accelerator, where any breach of a real device's rules raises."""

from collections import Counter

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import ERM, PMH, SAM, audit, callbacks, nuisance, repair
from lightning_robust._passes import seed_generators
from lightning_robust.attacks import FGSM, NFGSM, PGD
from lightning_robust.corruptions import CORRUPTIONS, corrupt
from lightning_robust.methods._random_streams import random_rewinder
from tests.contract.cases import METHODS, build
from tests.core.test_wrap import Mine
from tests.devices import pretend
from tests.devices.pretend import DEVICE, NAME, device_trainer, run_with_device
from tests.support import GROUPS, blobs, flat_weights, loader, network, quiet_trainer
from tests.tasks.problems import NAMES, problem

pytestmark = pytest.mark.slow

#: The most waits in a step that neither logs nor lies in the first epoch, which checks the targets. Others have none.
MOST_WAITS = {"CORAL": 1 + 2 * GROUPS, "MCAT": 8}


def break_each_rule():
    values = torch.ones(3, device=DEVICE)
    for breach in (
        values.double,
        values.numpy,
        lambda: values + torch.ones(3),
        lambda: torch.special.ndtri(values),
        lambda: values.normal_(generator=torch.Generator()),
        lambda: eval(compile("torch.ones(3).to(DEVICE, non_blocking=True)", f"{pretend._PACKAGE}/any.py", "eval")),
    ):
        with pytest.raises((TypeError, RuntimeError), match=r"MPS|numpy|same device|CPU generator|non-blocking"):
            breach()
    for read in (values.tolist, values.cpu, values.unique, values.sum().item, lambda: values[values > 0]):
        pretend.waits.clear()
        read()
        assert len(pretend.waits) == 1


def test_the_device_enforces_its_rules():
    run_with_device(break_each_rule)


class Waits(Callback):
    def __init__(self):
        self.most = []

    def on_train_batch_start(self, *_):
        pretend.waits.clear()

    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch > 0:
            self.most = max(self.most, list(pretend.waits), key=len)


def train(name, options=()):
    waits = Waits()
    module = SAM.wrap(Mine()) if name == "SAM.wrap" else build(name, network(dropout=0.1), **dict(options))
    trainer = device_trainer(max_epochs=4, callbacks=[waits], gradient_clip_val=None if name == "DPSGD" else 1.0)
    trainer.fit(module, loader(32), loader(16, seed=1))
    if name != "SAM.wrap":
        trainer.test(module, loader(16, seed=2), verbose=False)
        trainer.predict(module, loader(16))
    assert flat_weights(module).isfinite().all()
    return waits.most


@pytest.mark.parametrize("name", [*METHODS, "SAM.wrap"])
def test_every_method_runs_and_seldom_waits(name):
    waits = run_with_device(train, name)
    assert len(waits) <= MOST_WAITS.get(name, 0), Counter(waits)


def test_nfgsm_adaptive_budgets_and_a_cosine_head_never_wait():
    options = {"attack": NFGSM(0.05), "class_budgets": "adaptive", "cosine_head": True}
    assert run_with_device(train, "AdversarialTraining", options) == []


def fit_task(make_trainer, name):
    task, waits = problem(name), Waits()
    module, trainer = SAM(task.network, task=name), make_trainer(max_epochs=2, callbacks=[waits])
    trainer.fit(module, task.loader())
    return trainer.test(module, task.loader(), verbose=False), waits.most


@pytest.mark.parametrize("name", NAMES)
def test_every_task_gives_the_cpus_figures_without_waiting(name):
    figures, waits = run_with_device(fit_task, device_trainer, name)
    assert_close(figures, fit_task(quiet_trainer, name)[0], atol=1e-4, rtol=1e-4, equal_nan=True)
    assert waits == []


ESTIMATORS = {
    "AttackEstimator": lambda: nuisance.AttackEstimator(PGD(0.05, steps=2), rank=2),
    "CoordinateEstimator": lambda: nuisance.CoordinateEstimator([0, 5]),
}


def estimate(device, name):
    estimator = ESTIMATORS.get(name, getattr(nuisance, name))()
    torch.manual_seed(0)
    inputs, target, _ = (part.to(device) for part in blobs(48).tensors)
    changed = inputs * torch.rand(48, 1, 1, 1).to(device)
    data = [(inputs, changed if estimator.reads == "pairs" else target)]
    if name == "SequenceEstimator":
        data = [(inputs[:, 0], target)]
    if name == "StyleEstimator":
        data = [({"inputs": inputs.view(48, 2, -1), "rewritten_inputs": changed.view(48, 2, -1)}, target)]
    shifted = [(changed, target)] if estimator.reads == "domains" else None
    covariance = estimator.estimate(data, shifted, model=network().to(device))
    if name not in ("SequenceEstimator", "StyleEstimator") and device != "cpu":
        device_trainer().fit(PMH(network(), covariance=covariance), loader(16))
        covariance.cpu()
    return {key: value for key, value in covariance.state_dict().items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize(
    "name", [name for name in nuisance.__all__ if name.endswith("Estimator") and name != "Estimator"]
)
def test_every_estimator_runs(name):
    state = run_with_device(estimate, DEVICE, name)
    assert state
    assert all(value.isfinite().all() for value in state.values())


def images(seed=0):
    inputs, *labels = blobs(24, seed).tensors
    return DataLoader(TensorDataset(nn.functional.interpolate(inputs, 32).repeat(1, 3, 1, 1), *labels), 12)


def image_network():
    return nn.Sequential(nn.Conv2d(3, 1, 8, 8), *network())


CALLBACKS = {
    "AttackEvaluation": lambda: [callbacks.AttackEvaluation(PGD(0.05, steps=2))],
    "CorruptionEvaluation": lambda: [callbacks.CorruptionEvaluation(["gaussian_noise"], [3])],
}


def evaluate(make_trainer, name):
    torch.manual_seed(0)
    module = ERM(image_network())
    trainer = make_trainer(callbacks=CALLBACKS.get(name, lambda: [getattr(callbacks, name)()])())
    trainer.fit(module, images(), images(1))
    return trainer.test(module, images(2), verbose=False)


@pytest.mark.parametrize("name", [name for name in callbacks.__all__ if name.endswith("Evaluation")])
def test_every_callback_gives_the_cpus_figures(name):
    figures = run_with_device(evaluate, device_trainer, name)
    assert_close(figures, evaluate(quiet_trainer, name), atol=1e-3, rtol=1e-3, equal_nan=True)


def audit_and_repair(device):
    torch.manual_seed(0)
    model = image_network().to(device)
    report = audit(model, images(), quick=True, corruptions=["gaussian_noise"], examples=2, verbose=False)
    data = {"train": images(), "val": images(1), "test": images(2)}
    options = {"objective": "worst_class_accuracy", "corruptions": []}
    repaired = repair(model, data, verbose=False, **options)
    return [{key: row["value"] for key, row in each.summary.items()} for each in (report, repaired.after)]


def test_audit_and_repair_give_the_cpus_figures():
    assert_close(run_with_device(audit_and_repair, DEVICE), audit_and_repair("cpu"), atol=1e-3, rtol=0, equal_nan=True)


def audit_slices_and_other_tasks(device):
    torch.manual_seed(0)
    quick = {"quick": True, "corruptions": ["contrast"], "attack_budgets": "2/255", "verbose": False}
    model, data = network().to(device), loader(240, 60)
    reports = [audit(model, data, slices=True, **quick | {"corruptions": []})]
    reports.append(audit(model, data, slices=reports[0].figures["slices"]["rows"], checks="classes", verbose=False))
    for name in NAMES:
        own = problem(name)
        reports.append(audit(own.network.to(device), own.loader(), task=name, **quick))
        if name in ("binary", "multilabel", "regression"):
            splits = dict.fromkeys(("train", "val", "test"), own.loader())
            objective = {"binary": "accuracy", "multilabel": "macro_f1", "regression": "worst_group_mae"}[name]
            reports.append(repair(own.network, splits, task=name, objective=objective, verbose=False).after)
    return [{key: row["value"] for key, row in each.summary.items()} for each in reports]


def test_slices_and_other_tasks_give_the_cpus_figures():
    found = run_with_device(audit_slices_and_other_tasks, DEVICE)
    assert_close(found, audit_slices_and_other_tasks("cpu"), atol=1e-3, rtol=1e-3, equal_nan=True)


def disturb(device):
    torch.manual_seed(0)
    (inputs, target, _), model = (part[:2].to(device) for part in next(iter(images()))), image_network().to(device)
    attacks = {"linf": PGD(0.05, steps=2), "l2": PGD(0.5, steps=2, norm="l2"), "fgsm": FGSM(0.05)}
    results = {name: attack(model, inputs, target) for name, attack in attacks.items()}
    results |= {name: corrupt(inputs, name, 3, seed=0) for name in CORRUPTIONS}
    return {name: result.cpu() for name, result in results.items()}


def test_attacks_and_corruptions_give_the_cpus_images():
    assert_close(run_with_device(disturb, DEVICE), disturb("cpu"), atol=1e-3, rtol=0)


def seed_and_rewind_the_second_device():
    second, generators = torch.device(NAME, 1), torch.get_device_module(NAME).generators
    generators[0].manual_seed(1)
    seed_generators(7, second)
    seeds, rewind = [generator.initial_seed() for generator in generators], random_rewinder(second)
    first_draw = torch.rand(3, generator=generators[1])
    rewind()
    return seeds, torch.equal(first_draw, torch.rand(3, generator=generators[1]))


def test_the_modules_device_is_seeded_rather_than_the_current_one():
    assert run_with_device(seed_and_rewind_the_second_device) == ([1, 7], True)


class Recurrent(nn.GRU):
    def forward(self, inputs):
        outputs = super().forward(inputs[:, 0])[0][:, -1]
        if outputs.requires_grad:
            assert self.training or not torch.backends.cudnn.enabled, "cuDNN's backward refuses eval mode"
        return outputs


def test_an_attack_keeps_a_recurrent_network_off_cudnn():
    inputs, target, _ = blobs(6).tensors
    assert not torch.equal(PGD(0.05, steps=2)(Recurrent(4, 3, batch_first=True), inputs, target), inputs)
    assert torch.backends.cudnn.enabled
