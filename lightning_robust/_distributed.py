"""Collectives that do nothing on a single process. Every rank must call them in the same order."""

import os
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


class Tasks(NamedTuple):
    """The processes that a launcher has started."""

    rank: int = 0
    size: int = 1
    per_node: int = 1


def launched_tasks() -> Tasks:
    """Those of torchrun or srun, which need not have met yet. A batch script that does not call srun is one task."""
    given = os.environ
    if "TORCHELASTIC_RUN_ID" in given and "WORLD_SIZE" in given:
        return Tasks(int(given["RANK"]), int(given["WORLD_SIZE"]), int(given["LOCAL_WORLD_SIZE"]))
    if "SLURM_STEP_NUM_TASKS" in given and given.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        size = int(given["SLURM_STEP_NUM_TASKS"])
        return Tasks(int(given["SLURM_PROCID"]), size, max(1, size // int(given.get("SLURM_STEP_NUM_NODES", 1))))
    return Tasks()


def is_one_of_several_ranks() -> bool:
    return world_size() > 1 or launched_tasks().size > 1


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The detached sum of `tensor` over all ranks."""
    if world_size() == 1:
        return tensor.detach()
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total


def gather_objects(value: T) -> list[T]:
    """Every rank's picklable `value`, in rank order."""
    values = [value] * world_size()
    if len(values) > 1:
        with torch.inference_mode(False):
            dist.all_gather_object(values, value)
    return values


@torch.no_grad()
def broadcast_from_first_rank(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` with rank 0's, in one message per dtype."""
    if world_size() == 1:
        return
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        by_dtype.setdefault(tensor.dtype, []).append(tensor)
    for alike in by_dtype.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        dist.broadcast(flat, src=0)
        for tensor, values in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(values.view(tensor.shape))
