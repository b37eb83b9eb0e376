"""Every task trains, and logs the figures that scikit-learn gives."""

import pytest
import torch

from lightning_robust import ERM
from tests.support import quiet_trainer
from tests.tasks.problems import NAMES, SIZE, problem


@pytest.mark.parametrize("name", NAMES)
def test_training_lowers_the_loss_and_the_figures_are_right(name):
    case = problem(name)
    before = case.figures(case.network)
    module, trainer = ERM(case.network, task=name, learning_rate=0.02), quiet_trainer(max_epochs=3)
    trainer.fit(module, case.loader(), case.loader())
    expected = case.figures(case.network)
    assert expected["loss"] < before["loss"]
    trainer.save_checkpoint("a.ckpt")

    loaded = ERM.load_from_checkpoint("a.ckpt", model=problem(name).network)
    (logged,) = quiet_trainer().test(loaded, case.loader(5), verbose=False)
    assert logged == pytest.approx({f"test/{key}": value for key, value in expected.items()}, rel=1e-4)
    assert sum(map(len, quiet_trainer().predict(loaded, case.loader()))) == SIZE


@pytest.mark.parametrize(("name", "shape"), [("binary", ()), ("multilabel", (3,)), ("regression", (3,))])
@pytest.mark.parametrize("network", ["linear", "cnn"])
def test_a_named_network_gets_the_right_number_of_outputs(name, shape, network):
    module, loader = ERM(network, task=name), problem(name).loader()
    quiet_trainer(max_steps=1).fit(module, loader)
    assert torch.cat(quiet_trainer().predict(module, loader)).shape == (SIZE, *shape)
