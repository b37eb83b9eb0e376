"""From `accelerator`, `devices` and `num_nodes` to ranks that run a workflow, through Lightning Fabric."""

import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy
from lightning.pytorch import Trainer

from lightning_robust._checks import whole_number
from lightning_robust._distributed import launched_tasks, world_size
from lightning_robust._lightning import attached_trainer
from lightning_robust.workflows._ranks import Ranks, portable
from lightning_robust.workflows._subject import HISTORIES, History, Subject
from lightning_robust.workflows._trial import quiet

T = TypeVar("T")
Devices = int | str | list[int] | None

_ARRIVAL = timedelta(minutes=10)
_NODE_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")


def launch(
    work: Callable[[Ranks], T], accelerator: str, devices: Devices, num_nodes: int, *, models: Sequence[Any] = ()
) -> T:
    """Call `work` on every rank: in the processes of the job that this one belongs to, or else in new ones.

    Without `devices` this process works alone, even in a job, whose other ranks may never make this call.
    `models` are those that `work` holds.
    """
    whole_number("num_nodes", num_nodes)
    if devices is None and num_nodes == 1 and accelerator == "auto":
        return work(Ranks())
    if devices is None:
        devices = 1 if num_nodes == 1 else "auto"
    devices = int(str(devices)) if str(devices).isdecimal() else devices
    count = len(devices) if isinstance(devices, list) else devices if isinstance(devices, int) and devices > 0 else None
    if count == 1 and num_nodes == 1:
        device = _fabric(accelerator, devices).device
        return work(Ranks(device=_current(device.type) if devices == 1 and device.type == "cuda" else device))
    tasks = world_size() if world_size() > 1 else launched_tasks().size
    if tasks > 1 and count is not None and count * num_nodes != tasks:
        raise ValueError(
            f"This job has {tasks} processes, but `devices` and `num_nodes` ask for {count * num_nodes}. Pass "
            "devices='auto' to share the work among them all, or devices=1 for each to work alone."
        )
    first = _fabric(accelerator, 1).device
    # Apple's accelerator is one device, so several can only mean the processor's cores.
    kind = "cpu" if first.type == "mps" and accelerator == "auto" and (count or tasks) > 1 else first.type
    if world_size() > 1:
        ranks = Ranks(dist.get_rank(), tasks, int(os.environ.get("LOCAL_RANK", dist.get_rank())), _current(kind))
        return _meet(work, ranks, dist.group.WORLD.get_group_store)  # type: ignore[union-attr]
    if tasks > 1:
        per_node = launched_tasks().per_node
        with quiet():
            fabric = Fabric(
                accelerator=kind, strategy="ddp", devices=devices if count else per_node, num_nodes=tasks // per_node
            )
        return _meet(work, Ranks(fabric.global_rank, tasks, fabric.local_rank, fabric.device), _job_store(fabric))
    if kind == "mps" and num_nodes == 1 and count is None:
        return work(Ranks(device=first))
    return _spawn(work, kind, devices, num_nodes, models)


class _Independent(DDPStrategy):
    """Starts processes and gives each a device, but no default process group, which any Trainer in them would use."""

    def setup_environment(self) -> None:
        pass


def _fabric(accelerator: str, devices: Any, **options: Any) -> Any:
    with quiet():
        return Fabric(accelerator=accelerator, devices=devices, plugins=[LightningEnvironment()], **options)


def _current(kind: str) -> torch.device:
    """The device that a program's own launch has given this process."""
    return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)


def _job_store(fabric: Any) -> Callable[[], Any]:
    cluster = fabric.strategy.cluster_environment
    host = f"[{cluster.main_address}]" if ":" in cluster.main_address else cluster.main_address
    return functools.partial(_store_at, f"tcp://{host}:{cluster.main_port}", fabric.global_rank, fabric.world_size)


@functools.cache  # Rank zero serves it. Were it closed, a quicker rank's next call could still reach the old one.
def _store_at(address: str, rank: int, size: int) -> Any:
    return next(dist.rendezvous(address, rank, size, timeout=_ARRIVAL))[0]


def _meet(work: Callable[[Ranks], T], ranks: Ranks, open_store: Callable[[], Any]) -> T:
    try:
        # torchrun's store outlives a call, and a restart of the workers.
        store = dist.PrefixStore(f"lightning_robust/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", open_store())
        store = dist.PrefixStore(str(store.add(f"calls-{ranks.rank}", 1)), store)
        store.set(f"arrived-{ranks.rank}", "")
        store.wait([f"arrived-{rank}" for rank in range(ranks.size)], _ARRIVAL)
    except RuntimeError as error:
        raise ConnectionError(
            f"The {ranks.size} processes of this job did not all arrive to share the work. Make the same call on "
            "each, or pass `devices=1` for this one to work alone."
        ) from error
    is_cuda = ranks.device is not None and ranks.device.type == "cuda"
    with ranks.connected(store), torch.cuda.device(ranks.device if is_cuda else -1):
        return work(ranks)


def _spawn(work: Callable[[Ranks], T], kind: str, devices: Any, num_nodes: int, models: Sequence[Any]) -> T:
    if num_nodes > 1 and not all(name in os.environ for name in _NODE_VARIABLES):
        raise ValueError(
            f"`num_nodes` is {num_nodes}, but nothing says where the other machines are. Start the program with "
            f"torchrun or srun, or set {', '.join(_NODE_VARIABLES)} on each."
        )
    # As in Lightning: a new process could not import what a notebook has defined.
    forks = hasattr(sys, "ps1") or bool(sys.flags.interactive)
    # Fabric leaves its port in the environment.
    with patch.dict(os.environ), tempfile.TemporaryDirectory() as name:
        fabric = _fabric(
            kind, devices, num_nodes=num_nodes, strategy=_Independent(start_method="fork" if forks else "spawn")
        )
        if fabric.world_size > 1:
            # In files, because the launcher would put all tensors in shared memory, and hangs on a large result.
            if not forks:
                _save_work(work, models, Path(name, "work"))
            fabric.launch(_run_spawned, Path(name), work if forks else None)
            error, result = torch.load(Path(name, "outcome"), "cpu", weights_only=False)
            if error is not None:
                raise error
            return result
    return work(Ranks(device=fabric.device))


def _run_spawned(fabric: Any, folder: Path, inherited: Callable[[Ranks], Any] | None) -> None:
    if inherited is not None:
        # OpenMP's threads do not survive a fork, and waiting for them would hang.
        torch.set_num_threads(1)
    strategy = fabric.strategy
    strategy.cluster_environment.set_global_rank(fabric.node_rank * strategy.num_processes + fabric.local_rank)
    ranks = Ranks(fabric.global_rank, fabric.world_size, fabric.local_rank, fabric.device)
    is_local = strategy.num_nodes == 1
    open_store = functools.partial(dist.FileStore, str(folder / "store"), -1) if is_local else _job_store(fabric)
    try:
        outcome = None, _meet(inherited or functools.partial(_load_work, folder / "work"), ranks, open_store)
    except Exception as error:
        outcome = portable(error, ranks.rank), None  # type: ignore[assignment]
    if ranks.local_rank == 0:
        _save(outcome, folder / "outcome")


class _Pickler(pickle.Pickler):
    """Leaves Trainers behind, since they hold much that cannot be pickled."""

    def reducer_override(self, value: Any) -> Any:
        return (_nothing, ()) if isinstance(value, Trainer) else NotImplemented


def _nothing() -> None:
    return None


def _save(value: Any, path: Path) -> None:
    torch.save(value, path, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler), pickle_protocol=5)


def _save_work(work: Callable[[Ranks], Any], models: Sequence[Any], path: Path) -> None:
    subjects = [Subject(model) for model in models if attached_trainer(model) is not None]
    histories = {own.module: History(own.epochs, own.records) for own in subjects}
    try:
        _save((work, histories), path)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"With several devices the arguments go to new processes, and one cannot be pickled: {error}. Define it "
            "at the top of a module, use `functools.partial` for a lambda, or start the program with torchrun."
        ) from error


def _load_work(path: Path, ranks: Ranks) -> Any:
    # Mapped, so that the ranks hold one copy of its tensors between them.
    work, histories = torch.load(path, "cpu", weights_only=False, mmap=True)
    HISTORIES.update(histories)
    return work(ranks)
