"""Launchers, crashes and Lightning's stock tools."""

import csv
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from lightning_robust import RobustModule
from tests.contract.cases import METHODS, build
from tests.support import ROOT, flat_weights, free_port, loader, network, quiet_trainer, run_on_ranks

MAIN = ["ERM", "FairSAM", "CAR", "MCAT", "DPSGD", "PMH"]
every_method, main_methods = pytest.mark.parametrize("name", METHODS), pytest.mark.parametrize("name", MAIN)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals and resource limits")


@every_method
def test_spawned_ranks_hand_the_trained_module_back(name):
    # The launcher of ddp_spawn, with a start method that pickles the same way but imports only once.
    multiprocessing.set_forkserver_preload(["torch._dynamo", "lightning_robust.methods", "tests.support"])
    module = build(name, "mlp", learning_rate=0.01)
    strategy = DDPStrategy(start_method="forkserver")
    trainer = quiet_trainer(strategy=strategy, devices=2, max_epochs=4, enable_checkpointing=True)
    trainer.fit(module, loader(48, 8))
    saved = RobustModule.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_close(module.state_dict(), saved.state_dict(), rtol=0, atol=0, equal_nan=True)
    assert getattr(module, "epsilon", None) == getattr(saved, "epsilon", None)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_the_command_launches_its_own_ranks(strategy):
    options = f"--trainer.strategy={strategy} --trainer.devices=2 --trainer.accelerator=cpu --trainer.max_epochs=1"
    command = f"-m lightning_robust fit --model=CAR --model.optimizer.lr=0.01 --data=LongTailedDataModule {options}"
    done = subprocess.run(
        [sys.executable, *command.split()], env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (path,) = Path().rglob("*.ckpt")
    assert RobustModule.load_from_checkpoint(path).facts.num_classes == 10


def test_every_method_on_two_nodes_under_torchrun():
    launch = (
        f"-m torch.distributed.run --nnodes=2 --nproc-per-node=1 --master-addr=127.0.0.1 --master-port={free_port()}"
    )
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    nodes = [
        subprocess.Popen(
            [sys.executable, *launch.split(), f"--node-rank={node}", "-m", "tests.contract.two_nodes"], env=environment
        )
        for node in range(2)
    ]
    try:
        assert [node.wait(500) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    first, second = (torch.load(f"node{node}.pt") for node in range(2))
    assert set(first) == set(METHODS)
    assert_close(first, second, rtol=0, atol=0, equal_nan=True)


class Crash(Callback):
    """In the middle of the second epoch, kills the last rank or leaves it no room to write."""

    def __init__(self, how):
        self.how = how

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 9 and trainer.global_rank == trainer.world_size - 1:
            if self.how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


def fit_with_saves(name, ranks, crash=None):
    saving = ModelCheckpoint("saved", filename="only", every_n_train_steps=2, enable_version_counter=False)
    options = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    callbacks = [saving, *([Crash(crash)] if crash else [])]
    trainer = quiet_trainer(max_epochs=3, callbacks=callbacks, enable_checkpointing=True, **options)
    module = build(name, "mlp")
    trainer.fit(module, loader(96, 16 // ranks), ckpt_path=None if crash else "saved/only.ckpt")
    return trainer.global_step, getattr(module, "epsilon", None)


@main_methods
@pytest.mark.parametrize(("ranks", "crash"), [(1, "kill"), (2, "kill"), (1, "full disk")])
def test_the_last_checkpoint_survives_a_crash_and_resumes(name, ranks, crash):
    with pytest.raises(AssertionError, match="Free some space" if crash == "full disk" else "died|Connection"):
        run_on_ranks(fit_with_saves, name, ranks, crash, ranks=ranks)
    assert [path.name for path in Path("saved").iterdir()] == ["only.ckpt"]
    assert torch.load("saved/only.ckpt", weights_only=True)["global_step"] == 8
    spent = getattr(RobustModule.load_from_checkpoint("saved/only.ckpt"), "epsilon", None)
    steps, epsilon = run_on_ranks(fit_with_saves, name, ranks, ranks=ranks)[0]
    assert steps == 18
    if name == "DPSGD":
        whole = build(name, "mlp")
        quiet_trainer(max_epochs=3).fit(whole, loader())
        assert 0 < spent < epsilon
        assert epsilon >= whole.epsilon - 1e-9


@main_methods
def test_early_stopping_best_checkpoint_and_loggers(name):
    best = ModelCheckpoint("saved", monitor="val/worst_class_accuracy", mode="max")
    callbacks = [EarlyStopping("val/loss", min_delta=100, patience=2), best, LearningRateMonitor()]
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    trainer = quiet_trainer(max_epochs=9, callbacks=callbacks, logger=loggers, enable_checkpointing=True)
    trainer.fit(build(name, "mlp"), loader(), loader(24))
    assert trainer.current_epoch == 3
    with Path(loggers[0].log_dir, "metrics.csv").open() as file:
        scores = [float(row[best.monitor]) for row in csv.DictReader(file) if row[best.monitor]]
    assert [event.value for event in EventAccumulator(loggers[1].log_dir).Reload().Scalars(best.monitor)] == scores
    (rescored,) = trainer.validate(dataloaders=loader(24), ckpt_path="best", verbose=False)
    assert rescored[best.monitor] == max(scores)


@main_methods
@pytest.mark.parametrize(
    "averaging", [partial(EMAWeightAveraging, decay=0.5), partial(StochasticWeightAveraging, 0.01, swa_epoch_start=2)]
)
def test_weight_averaging(name, averaging):
    def own_state(module):
        return {key: value for key, value in module.state_dict().items() if not key.startswith("model.")}

    class Latest(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.weights, self.state = flat_weights(module.model), deepcopy(own_state(module))

    module = build(name, "mlp", learning_rate=0.01)
    trainer = quiet_trainer(max_epochs=5, callbacks=[averaging(), latest := Latest()])
    trainer.fit(module, loader())
    assert not torch.equal(flat_weights(module.model), latest.weights)
    assert_close(own_state(module), latest.state, rtol=0, atol=0, equal_nan=True)
    assert trainer.test(module, loader(seed=1), verbose=False)[0]["test/accuracy"] > 0.8


@pytest.mark.parametrize("name", [name for name in MAIN if name != "DPSGD"])
def test_learning_rate_finder(name):
    module, trainer = build(name, "mlp"), quiet_trainer(max_epochs=4)
    found = Tuner(trainer).lr_find(module, loader(), min_lr=1e-5, max_lr=0.1, num_training=20)
    assert found.results["lr"] == sorted(set(found.results["lr"]))
    trainer.fit(module, loader())
    assert trainer.optimizers[0].param_groups[0]["lr"] == module.learning_rate == found.suggestion()
    assert trainer.global_step == 24


@pytest.mark.parametrize("name", [name for name in MAIN if name != "DPSGD"])
def test_a_compiled_network_trains_like_the_plain_one(name):
    torch.compiler.reset()
    plain, compiled = network(batch_norm=True), network(batch_norm=True)
    for model in (plain, torch.compile(compiled, backend="aot_eager")):
        torch.manual_seed(0)
        quiet_trainer(max_epochs=3).fit(build(name, model, optimizer=partial(torch.optim.SGD, lr=0.1)), loader(32))
    assert_close(compiled.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
