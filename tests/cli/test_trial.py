import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from lightning_robust import ERM, SAM
from lightning_robust.workflows import _trial
from lightning_robust.workflows._trial import Trial
from tests.support import flat_weights, loader, network

LOADERS = {"train": loader(48, shuffle=True), "val": loader(24, seed=1), "test": loader(24, seed=2)}
EPOCHS = {"max_epochs": 4}


class Epochs(Callback):
    """Lists the epochs that start, and calls `action` with the Trainer as the third one does."""

    def __init__(self, action=None):
        self.seen, self.action = [], action

    def on_train_epoch_start(self, trainer, _):
        self.seen.append(trainer.current_epoch)
        if self.action and trainer.current_epoch == 2:
            self.action(trainer)


def trial(folder, *callbacks):
    return Trial(lambda: SAM(network()), LOADERS, EPOCHS, folder=folder and Path(folder), callbacks=callbacks)


def crash(trainer):
    raise RuntimeError("a bug")


def interrupt(trainer):
    raise SystemExit(3)


def test_a_finished_trial_gives_its_module_back_without_training():
    state = torch.get_rng_state()
    first, again = trial("a").fit(), trial("a", epochs := Epochs()).fit()
    assert flat_weights(again).equal(flat_weights(first)) and epochs.seen == []
    assert torch.get_rng_state().equal(state)


def test_a_ready_made_module_is_trained_in_place_and_no_folder_keeps_nothing():
    module = ERM(network())
    before = flat_weights(module).clone()
    run = Trial(module, LOADERS, EPOCHS)
    assert run.fit() is module and not flat_weights(module).equal(before)
    inputs, target = LOADERS["val"].dataset.tensors[:2]
    assert run.scores("val")["accuracy"] == pytest.approx(float((module(inputs).argmax(1) == target).float().mean()))
    assert not list(Path().iterdir())


def test_an_interrupted_fit_goes_on_from_its_last_epoch_to_the_same_weights(monkeypatch):
    monkeypatch.setattr(_trial, "_SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(RuntimeError, match="a bug"):
        trial("a", Epochs(crash)).fit()
    with pytest.raises(SystemExit):
        trial("a", after_error := Epochs(interrupt)).fit()
    assert after_error.seen == [0, 1, 2]
    resumed = trial("a", epochs := Epochs()).fit()
    assert epochs.seen == [2, 3]
    assert flat_weights(resumed).equal(flat_weights(trial(None).fit()))
    assert sorted(path.name for path in Path("a").glob("*.ckpt")) == ["final.ckpt"]


def test_sigterm_is_no_success():
    with pytest.raises(SystemExit) as stop:
        trial("a", Epochs(lambda _: signal.raise_signal(signal.SIGTERM))).fit()
    assert stop.value.code == 143 and not Path("a/fit.json").exists()


def test_the_checkpoint_of_a_slurm_requeue_is_never_scored(monkeypatch):
    expected = trial(None).scores("test")["loss"]
    slurm = {"NTASKS": "1", "JOB_NAME": "job", "JOB_ID": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    save = Epochs(lambda trainer: trainer.save_checkpoint("a/hpc_ckpt_1.ckpt"))
    assert trial("a", save).scores("test")["loss"] == expected
    # An earlier version scored such a checkpoint, and kept the result.
    Path("a/hpc_ckpt_1.ckpt").touch()
    Path("a/test.json").write_text('{"format_version": 1, "scores": {"loss": 9.0}}')
    assert trial("a").scores("test")["loss"] == expected
