"""`audit`, `repair` and `compare` on two ranks give what one process gives."""

import json
import os
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from lightning_robust import ERM, SAM, GroupDRO, audit, compare, repair
from lightning_robust._distributed import launched_tasks
from lightning_robust.cli import main
from lightning_robust.data import LongTailedDataModule
from lightning_robust.workflows import _launch
from tests.repair.support import biased, loaders, quick_repair
from tests.support import flat_weights, loader, quiet_trainer, run_on_ranks
from tests.tasks.problems import problem

pytestmark = pytest.mark.slow

CLEAN = {"checks": ["classes", "groups"], "verbose": False}


class Counting(nn.Sequential):
    """Near chance, so that a sample that is lost, doubled or given another random start changes a figure."""

    def __init__(self, seed=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            super().__init__(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3))
        self.samples = 0

    def forward(self, inputs):
        self.samples += len(inputs)
        if (inputs == 0.5).flatten(1).all(1).any():
            raise KeyError("a grey image")
        return super().forward(inputs)


def images(size=149, batch_size=7, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    inputs, rows = torch.rand(size, 1, 8, 8, generator=generator), torch.arange(size)
    return DataLoader(TensorDataset(inputs, rows % 3, rows % 5 // 3), batch_size, **options)


def without_dark_corners(samples):
    return default_collate([sample for sample in samples if sample[0][0, 0, 0] > 0.03])


class Blobs(LightningDataModule):
    train_dataloader = staticmethod(partial(loader, 48, shuffle=True))
    val_dataloader = staticmethod(partial(loader, 24, seed=1))
    test_dataloader = staticmethod(partial(loader, 24, seed=2))


def figures(report):
    """As text, in which NaN equals NaN."""
    return json.dumps({key: value for key, value in report.figures.items() if key != "created"})


def audits(**options):
    everything = {"quick": True, "corruptions": ["gaussian_noise"], "attack_budgets": "4/255", "verbose": False}
    regression, text = problem("regression"), problem("causal_lm")
    cases = {
        "whole": (Counting(), images(), {**everything, "slices": True, "baseline": Counting(1), "examples": 2}),
        "subset": (Counting(), images(), {**everything, "max_samples": 33}),
        "one batch": (Counting(), images(5), everything),
        "stream": (Counting(), list(images(40)), {**everything, "max_samples": 33}),
        "dropped rows": (Counting(), images(collate_fn=without_dark_corners), CLEAN),
        "regression": (regression.network, regression.loader(), {**everything, "task": "regression"}),
        "text": (text.network, text.loader(), {"task": "causal_lm", "verbose": False}),
    }
    return {name: figures(audit(model, data, name, **own, **options)) for name, (model, data, own) in cases.items()}


def comparison(folder="compared", **options):
    methods = {
        "plain": {"class_path": "ERM", "candidates": [{"learning_rate": rate} for rate in (1e-5, 1e-2, 1e-2)]},
        "groups": partial(GroupDRO),
        "broken": partial(SAM, rho=-1),
    }
    result = compare(
        methods,
        Blobs,
        trainer={"max_epochs": 1, "accelerator": "cpu"},
        seeds=2,
        output_dir=folder,
        progress=False,
        **options,
    )
    runs = [{**run, "scores": {**run["scores"], "seconds": 0}} for run in result.runs]
    return json.dumps([runs, result.failures, result.tuning])


def message(function, *args, **options):
    with pytest.raises((KeyError, OSError, TypeError, ValueError)) as caught:
        function(*args, **options)
    return f"{caught.typename}: {caught.value}"


def as_tasks():
    rank, environment, writes = launched_tasks().rank, dict(os.environ), []
    sys.addaudithook(lambda event, args: event == "os.rename" and writes.append(Path(args[1]).name))
    found = {"audits": audits(accelerator="cpu", devices="auto"), "wrote": "audit.json" in writes}
    audit(model := Counting(), images(), accelerator="cpu", devices=2, **CLEAN)
    found["samples"] = model.samples

    spoilt = images()
    spoilt.dataset.tensors[0][8] = 0.5
    Path("taken").mkdir(exist_ok=True)
    Path("taken/audit.csv").write_text("mine")
    failing = partial(message, audit, accelerator="cpu", devices=2, **CLEAN)
    found["errors"] = [
        failing(Counting(), spoilt),
        failing(Counting(), images(), class_names=["a", "b", "c"], output_dir="taken"),
        failing(Counting(), "text" if rank else images()),
        failing(Counting(rank), images()),
        failing(Counting(), images(), seed=rank),
        failing(Counting(), DataLoader(Subset(images().dataset, range(rank, 148, 2)), 7)),
        failing(Counting(), list(images(seed=rank))),
        failing(Counting(), images(), accelerator="cpu", devices=3),
    ]
    writes.clear()
    found["comparison"] = comparison(devices="auto")
    found["fits"] = writes.count("fit.json")
    assert not dist.is_initialized() and dict(os.environ) == environment
    status = main(
        [
            "audit",
            "--ckpt_path=model.ckpt",
            f"--data={__name__}.Blobs",
            "--checks=[classes]",
            "--device=cpu",
            "--output_dir=cli",
        ]
    )
    return found | {"command": (status, "audit.json" in writes)}


def test_the_tasks_of_a_job_share_the_work_and_its_failures():
    (trainer := quiet_trainer()).fit(ERM(), Blobs())
    trainer.save_checkpoint("model.ckpt")
    first, second = run_on_ranks(as_tasks)
    assert first["audits"] == second["audits"] == audits()
    assert first["comparison"] == second["comparison"] == comparison("alone")
    assert first["fits"] + second["fits"] == 5
    assert (first["wrote"], second["wrote"]) == (True, False)
    assert (first["command"], second["command"]) == ((0, True), (0, False))
    audit(model := Counting(), images(), **CLEAN)
    # Batches of 7 in turn, and the last one has 2.
    assert (model.samples - first["samples"], model.samples - second["samples"]) == (72, 77)
    assert first["errors"] == second["errors"]
    causes = ["KeyError: 'a grey image'", "FileExistsError", "Cannot audit on a str", "different weights"]
    causes += ["different options", "different data", "different data", "has 2 processes"]
    assert [cause for cause, error in zip(causes, first["errors"], strict=True) if cause not in error] == []


class Noisy:
    """A fix that would differ from rank to rank."""

    fits_on = "train"

    def apply(self, model, batches):
        nn.init.constant_(model[1].bias[:1], 0.1 + launched_tasks().rank)
        return model


def repairs(**options):
    pictures = {split: images(seed=seed) for seed, split in enumerate(("train", "val", "test"))}
    tuned = {"fixes": ["balanced_head", "fine_tune"], "fine_tune_steps": 2, "max_samples": 30, "constraints": []}
    tuned |= {"objective": "corrupted_accuracy", "corruptions": ["gaussian_noise", "contrast"]}
    results = [
        quick_repair(biased(), loaders(), output_dir="head", fixes=["balanced_head", Noisy()], **options),
        repair(Counting(), pictures, "tuned", attack_budget="1/255", verbose=False, **tuned, **options),
    ]
    assert not [path for own in results for path in own.page.parent.glob(".repair-work*")]
    return [
        (figures(own), figures(own.before), figures(own.after), flat_weights(own.model).tolist()) for own in results
    ]


def test_a_repair_on_two_ranks_is_that_on_one():
    first, second = run_on_ranks(partial(repairs, accelerator="cpu", devices=2))
    assert first == second == repairs()
    head, tuned = (json.loads(own[0]) for own in first)
    assert head["verdict"] == "repaired" and "fine_tune" in {trial["fix"] for trial in tuned["trials"]}


class InStep(Counting):
    """Like a sharded network, it needs the other ranks in every forward pass."""

    def forward(self, inputs):
        dist.barrier()
        return super().forward(inputs)


def in_a_program_of_their_own():
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), Counting()
    found = {"each": audit(InStep(), images(20), checks=["classes", "drift"], verbose=False).summary["accuracy"]}
    if rank == 0:
        found["alone"] = figures(audit(model, images(), **CLEAN)), comparison("alone")
    wrapped = DistributedDataParallel(model)
    model[1].running_mean += rank
    found["shared"] = (
        figures(audit(wrapped, images(), accelerator="cpu", devices="auto", **CLEAN)),
        comparison(devices=2),
    )
    assert model[1].running_mean.tolist() == [rank] * 4
    _launch._ARRIVAL = timedelta(seconds=0.2)
    if rank == 0:
        assert "did not all arrive" in message(audit, model, images(), accelerator="cpu", devices=2, **CLEAN)
    dist.barrier()
    return found


def test_a_program_with_its_own_ranks_may_audit_on_one_on_each_or_together():
    first, second = run_on_ranks(in_a_program_of_their_own)
    assert first["each"] == second["each"]
    assert first["alone"] == first["shared"] == second["shared"]


def under_srun():
    rank = os.environ["RANK"]
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK"):
        del os.environ[name]
    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="1", SLURM_NNODES="2", SLURM_LOCALID="0")
    assert launched_tasks().size == 1, "a batch script is no task"
    os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="2", SLURM_PROCID=rank, SLURM_NODEID=rank)
    report = audit(model := Counting(), images(), accelerator="cpu", devices=1, num_nodes=2, **CLEAN)
    samples = model.samples
    model.register_forward_hook(lambda *_: sys.exit() if rank == "1" else None)
    with suppress(SystemExit):
        assert "has stopped" in message(audit, model, images(), accelerator="cpu", devices="auto", **CLEAN)
    return figures(report), samples


def test_two_nodes_under_srun_and_a_task_that_exits():
    (first, one), (second, other) = run_on_ranks(under_srun)
    assert first == second == figures(audit(model := Counting(), images(), **CLEAN))
    assert max(one, other) < model.samples


class Plain(LightningModule):
    """Its split and its epochs are known only to its Trainer."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 10)

    def forward(self, inputs):
        return self.head(inputs.flatten(1))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])


def test_new_processes_give_the_same_report_and_leave_this_one_as_it_was(loopback):
    class Local(nn.Linear):
        pass

    quiet_trainer(max_steps=2).fit(model := Plain(), data := LongTailedDataModule())
    model.trainer.unpicklable = lambda: None
    environment, options = dict(os.environ), {"quick": True, "corruptions": [], "attack_budgets": [], "verbose": False}
    report = audit(model, data, accelerator="cpu", devices=2, **options)
    assert dict(os.environ) == environment and not dist.is_initialized()
    assert not any(weight.is_shared() for weight in model.parameters())
    assert report.page.exists() and figures(report) == figures(audit(model, data, **options))
    assert "cannot be pickled" in message(audit, Local(2, 2), images(), accelerator="cpu", devices=2)
    assert "torchrun or srun" in message(audit, model, data, accelerator="cpu", devices=1, num_nodes=2)


def test_a_notebook_forks_its_ranks(loopback, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert comparison(devices=2) == comparison("alone")
    own = problem("regression")
    run = partial(audit, own.network, own.loader(), task="regression", quick=True, corruptions=[], attack_budgets=[])
    assert str(run(accelerator="cpu", devices=2)) == str(run())
    run = partial(quick_repair, biased(), loaders(), fixes="equalising_offsets")
    assert torch.equal(flat_weights(run(accelerator="cpu", devices=2).model), flat_weights(run().model))
    assert "Cannot audit on a str" in message(audit, Counting(), "text", accelerator="cpu", devices=2)
