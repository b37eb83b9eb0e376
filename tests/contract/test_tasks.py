"""What every method promises for every task that it serves, and how it refuses the others."""

from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam
from torch.testing import assert_close

from lightning_robust import RobustModule
from tests.contract.cases import METHODS, build, case
from tests.support import flat_weights, quiet_trainer, run_on_ranks
from tests.tasks.problems import CONTINUOUS, NAMES, problem

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained")
EVERY_TASK = ("ERM", "SAM", "FairSAM", "GroupDRO", "GroupSAM", "Reweighing", "PMH", "DPSGD")
# The preference problem is of tokens, which no attack can move.
PAIRS = [
    (name, task)
    for name, method in METHODS.items()
    for task in NAMES
    if method.serves(task) and (name != "AdversarialTraining" or task in CONTINUOUS)
]
ARGUMENTS = {"GroupDRO": {"by": "group"}, "PMH": {"covariance": None}}


def arguments_for(name, task):
    site = {"inject_at": "embedding"} if name == "PMH" and task not in CONTINUOUS else {}
    return ARGUMENTS.get(name, {}) | site


def make(name, task, **options):
    return build(name, problem(task).network, task=task, **arguments_for(name, task) | options)


def fit(module, task, **options):
    torch.manual_seed(0)
    trainer = quiet_trainer(**options)
    trainer.fit(module, problem(task).loader())
    return trainer


def test_the_general_methods_serve_every_task():
    promised = {(name, task) for name in EVERY_TASK for task in NAMES}
    assert promised | {("AdversarialTraining", task) for task in CONTINUOUS} <= set(PAIRS)


@pytest.mark.parametrize(("name", "task"), PAIRS)
def test_learns_reloads_and_logs_the_tasks_figures(name, task):
    data = problem(task)
    module = make(name, task, optimizer=partial(Adam, lr=0.02))
    fit(module, task, max_epochs=4).save_checkpoint("a.ckpt")
    expected = data.figures(module.model)
    assert expected["loss"] < data.figures(data.network)["loss"]

    loaded = RobustModule.load_from_checkpoint("a.ckpt", model=data.network)
    (logged,) = quiet_trainer().test(loaded, data.loader(12), verbose=False)
    assert {key: logged[f"test/{key}"] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("name", "task"), [pair for pair in PAIRS if case(pair[0]).zero_strength])
def test_equals_its_baseline_at_zero_strength_only(name, task):
    setup, options = case(name), {"optimizer": partial(SGD, lr=0.1)}
    baseline = setup.baseline(problem(task).network, task=task, **options, **setup.baseline_arguments())
    idle, active = make(name, task, **options, **setup.zero_strength()), make(name, task, **options)
    for module in (baseline, idle, active):
        fit(module, task, max_steps=3)
    assert_close(flat_weights(idle.model), flat_weights(baseline.model))
    assert not torch.allclose(flat_weights(active.model), flat_weights(baseline.model), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("name", "task"), PAIRS)
def test_takes_a_step_in_mixed_precision(name, task):
    module = make(name, task)
    fit(module, task, max_steps=1, precision="bf16-mixed")
    assert not torch.equal(flat_weights(module.model), flat_weights(problem(task).network))


@pytest.mark.parametrize("name", METHODS)
def test_refuses_other_tasks_at_set_up_and_names_who_serves_them(name):
    for task in NAMES:
        if (name, task) not in PAIRS and not METHODS[name].serves(task):
            with pytest.raises(ValueError, match=r"Use one of .*ERM.*SAM"):
                fit(METHODS[name](problem(task).network, task=task), task)


def train_on_each_rank(task):
    found = {}
    for name in (name for name, own in PAIRS if own == task):
        module = make(name, task)
        trainer = fit(module, task, max_steps=2, strategy="ddp", devices=2)
        # The odd number of samples makes the sampler repeat one.
        (logged,) = trainer.test(module, problem(task).loader(), verbose=False)
        found[name] = module.model.state_dict(), logged
    return found


@pytest.mark.slow
@pytest.mark.parametrize("task", NAMES)
def test_two_ranks_stay_equal_and_log_the_figures_of_one(task):
    first, second = run_on_ranks(train_on_each_rank, task)
    assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    for weights, logged in first.values():
        data = problem(task)
        data.network.load_state_dict(weights)
        expected = data.figures(data.network)
        assert {key: logged[f"test/{key}"] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("task", NAMES)
def test_an_overridden_unpack_batch_is_used_everywhere(task):
    def boxed(loader):
        collate, loader.collate_fn = loader.collate_fn, lambda samples: {"box": collate(samples)}
        return loader

    for name in (name for name, own in PAIRS if own == task):

        class Unboxing(METHODS[name]):
            def unpack_batch(self, batch):
                return super().unpack_batch(batch["box"])

        arguments = {**case(name).arguments(), **arguments_for(name, task)}
        module, trainer = Unboxing(problem(task).network, task=task, **arguments), quiet_trainer(max_epochs=1)
        trainer.fit(module, boxed(problem(task).loader(12)), boxed(problem(task).loader(23)))
        assert trainer.callback_metrics["val/loss"].item() == pytest.approx(
            problem(task).figures(module.model)["loss"], rel=1e-4
        )
        assert len(trainer.predict(module, boxed(problem(task).loader(23)))[0]) == 23
