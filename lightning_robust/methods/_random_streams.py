"""Random state as a function of (run, epoch, batch, rank), because Lightning does not restore it on resume."""

import hashlib
import random
from collections.abc import Callable

import numpy as np
import torch

from lightning_robust._passes import seed_generators


def seed_epoch(run_seed: int, epoch: int, rank: int) -> None:
    """torch gets the same seed on all ranks, because a wrapped sampler must draw one order for all of them."""
    torch.default_generator.manual_seed(_mix(run_seed, epoch))
    random.seed(_mix(run_seed, epoch, rank))
    np.random.seed(_mix(run_seed, epoch, rank) % 2**32)


def seed_batch(run_seed: int, epoch: int, batch: int, rank: int, device: torch.device) -> None:
    seed_generators(_mix(run_seed, epoch, batch, rank), device)


def random_rewinder(device: torch.device) -> Callable[[], None]:
    """A function that puts torch, NumPy and `random` back to where they are now."""
    backend = None if device.type == "cpu" else torch.get_device_module(device)
    cpu_state, device_state = torch.get_rng_state(), backend and backend.get_rng_state(device)
    numpy_state, python_state = np.random.get_state(), random.getstate()

    def rewind() -> None:
        torch.set_rng_state(cpu_state)
        if backend is not None:
            backend.set_rng_state(device_state, device)
        np.random.set_state(numpy_state)
        random.setstate(python_state)

    return rewind


def _mix(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")
