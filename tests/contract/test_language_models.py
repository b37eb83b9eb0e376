"""The promises of `test_contract.py`, for the methods that train language models alone."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import SGD, Adam
from torch.testing import assert_close

import lightning_robust
from lightning_robust import RobustModule
from lightning_robust.models import BiasOnly, LoRA
from tests.alignment.support import loader
from tests.contract.cases import EVERY_METHOD, METHODS
from tests.hugging_face.conftest import named  # noqa: F401
from tests.support import flat_weights, quiet_trainer, run_on_ranks
from tests.tasks.problems import NAMES, problem

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained")
TUNINGS = {
    "whole": dict,
    "lora": lambda: {"adapter": LoRA(rank=2, dropout=0.1), "checkpoint_weights": "trained"},
    "biases": lambda: {"adapter": BiasOnly(), "checkpoint_weights": "trained"},
}


@pytest.fixture(params=sorted(EVERY_METHOD.keys() - METHODS.keys()))
def method(request):
    return getattr(lightning_robust, request.param)


@pytest.fixture
def make(method, named):  # noqa: F811
    return partial(method, named("gpt"), pretrained=True, optimizer=partial(Adam, lr=0.02))


def fit(module, data=None, *, ckpt_path=None, **options):
    torch.manual_seed(0)
    trainer = quiet_trainer(**options)
    trainer.fit(module, data or loader(), ckpt_path=ckpt_path)
    return trainer


def scores(module):
    return quiet_trainer().test(module, loader(), verbose=False)[0]


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_learns_and_loads_safely_with_nothing_typed_again(make, tuning, precision):
    module = make(**TUNINGS[tuning]())
    fit(module, max_epochs=4, precision=precision).save_checkpoint("a.ckpt")
    assert scores(module)["test/accuracy"] == 1 and scores(module)["test/loss"] < 0.685
    torch.load("a.ckpt", weights_only=True)
    loaded = RobustModule.load_from_checkpoint("a.ckpt")
    assert type(loaded) is type(module) and scores(loaded) == scores(module)
    assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tuning", TUNINGS)
def test_resume_is_exact(make, tuning):
    whole, checkpoints = make(**TUNINGS[tuning]()), ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)
    fit(whole, loader(shuffle=True), max_epochs=3, callbacks=[checkpoints], enable_checkpointing=True)
    for resumed in (make(**TUNINGS[tuning]()), RobustModule.load_from_checkpoint("saved/epoch=1.ckpt")):
        torch.manual_seed(7)
        quiet_trainer(max_epochs=3).fit(resumed, loader(shuffle=True), ckpt_path="saved/epoch=0.ckpt")
        assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_accumulation_and_activation_checkpointing_change_nothing(make):
    plain = make(optimizer=partial(SGD, lr=0.5))
    lean = make(optimizer=partial(SGD, lr=0.5), model_options={"activation_checkpointing": True})
    fit(plain, loader(batch_size=6), max_epochs=2)
    fit(lean, max_epochs=2, accumulate_grad_batches=2)
    assert_close(flat_weights(lean), flat_weights(plain))


def test_refuses_other_tasks_at_set_up_and_names_who_serves_them(method):
    for task in (task for task in NAMES if not method.serves(task)):
        with pytest.raises(ValueError, match=r"Use one of .*ERM.*SAM"):
            fit(method(problem(task).network, task=task), problem(task).loader())


def train_on_each_rank(make):
    found = {}
    for tuning in ("whole", "lora"):
        module = make(**TUNINGS[tuning]())
        trainer = fit(module, max_epochs=2, strategy="ddp", devices=2)
        found[tuning] = module.state_dict(), trainer.test(module, loader(), verbose=False)
    return found


@pytest.mark.slow
def test_two_ranks_stay_equal_and_take_the_steps_of_one(make):
    make = partial(make, optimizer=partial(SGD, lr=0.5))
    first, second = run_on_ranks(train_on_each_rank, make)
    assert_close(first, second, rtol=0, atol=0)
    fit(alone := make(), loader(batch_size=6), max_epochs=2)
    assert_close(first["whole"][0], alone.state_dict())
    assert first["whole"][1][0] == pytest.approx(scores(alone), rel=1e-4)


@pytest.mark.parametrize("tuning", ["whole", "lora"])
def test_the_state_dict_alone_restores_a_module_that_was_never_set_up(make, tuning):
    # As when spawned ranks hand theirs back.
    trained, waiting = (make(adapter=LoRA() if tuning == "lora" else None) for _ in range(2))
    fit(trained)
    waiting.load_state_dict(trained.state_dict())
    assert scores(waiting) == scores(trained)
    assert_close(waiting.state_dict(), trained.state_dict(), rtol=0, atol=0)
