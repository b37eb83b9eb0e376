"""Small data, networks and trainers that tests share."""

import io
import multiprocessing.connection
import os
import socket
import sys
import traceback
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROOT = Path(__file__).parent.parent
CLASSES, GROUPS, SHAPE = 3, 2, (1, 4, 4)


def blobs(size=96, seed=0):
    """Separable 1×4×4 images in [0, 1] of three unequal classes and two groups."""
    generator = torch.Generator().manual_seed(seed)
    target = torch.tensor([0, 1, 2, 0, 1, 0]).repeat(size // 6 + 1)[:size]
    patterns = torch.eye(4)[:CLASSES].view(CLASSES, 1, 4, 1).expand(-1, *SHAPE)
    inputs = 0.1 + 0.6 * patterns[target] + 0.2 * torch.rand(size, *SHAPE, generator=generator)
    return TensorDataset(inputs, target, torch.randint(GROUPS, (size,), generator=generator))


def loader(size=96, batch_size=16, seed=0, **options):
    return DataLoader(blobs(size, seed), batch_size, **options)


def network(*, batch_norm=False, dropout=0.0, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        norm = nn.BatchNorm1d(12) if batch_norm else nn.Identity()
        return nn.Sequential(
            nn.Flatten(), nn.Linear(16, 12), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(12, CLASSES)
        )


def quiet_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    if "max_steps" not in options:
        defaults["max_epochs"] = 1
    return Trainer(**{**defaults, **options})


def flat_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_on_ranks(function, *args, ranks=2, timeout=240):
    """Call a module-level `function(*args)` in `ranks` processes, as torchrun would, and return their results.

    Inside, use `quiet_trainer(strategy="ddp", devices=ranks)`, or `torch.distributed.init_process_group("gloo")`.
    """
    # Forking saves the imports, but a process that has used CUDA cannot fork.
    can_fork = sys.platform == "linux" and not torch.cuda.is_available()
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    port = free_port()
    pipes = [context.Pipe(duplex=False) for _ in range(ranks)]
    processes = [
        context.Process(target=_run_rank, args=(function, args, rank, ranks, port, Path.cwd(), sender))
        for rank, (_, sender) in enumerate(pipes)
    ]
    results = {}
    try:
        for process, (_, sender) in zip(processes, pipes, strict=True):
            process.start()
            sender.close()
        waiting = {receiver: rank for rank, (receiver, _) in enumerate(pipes)}
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), timeout)
            assert ready, f"ranks {list(waiting.values())} hang"
            for receiver in ready:
                try:
                    failure, result = torch.load(io.BytesIO(receiver.recv_bytes()), weights_only=False)
                except EOFError:
                    failure = f"rank {waiting[receiver]} died"
                assert failure is None, failure
                results[waiting.pop(receiver)] = result
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(ranks)]


def _run_rank(function, args, rank, ranks, port, folder, sender):
    os.chdir(folder)
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1],
        TORCHELASTIC_RUN_ID="tests",
        GROUP_RANK="0",
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)),
    )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        outcome = None, function(*args)
    except BaseException:
        outcome = f"rank {rank}:\n{traceback.format_exc()}", None
    buffer = io.BytesIO()
    torch.save(outcome, buffer)
    sender.send_bytes(buffer.getvalue())
    # Stay until killed: rank 0 hosts the store that the others may still need.
    multiprocessing.parent_process().join()
