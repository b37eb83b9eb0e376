"""Interleaved timing and peak memory. Each benchmark module has ``run(device) -> Iterator[Figure]``."""

import logging
import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader


@dataclass(frozen=True)
class Figure:
    """One measurement and the limit it should keep."""

    name: str
    value: float
    unit: str = "×"
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_most is None or self.value <= self.at_most) and (
            self.at_least is None or self.value >= self.at_least
        )


def use_one_quiet_thread() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def clock(device: torch.device) -> float:
    """On the CPU, this process's own time, which other programs disturb less than the wall clock."""
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()


def call_seconds(calls: Mapping[str, Callable[[], Any]], device: torch.device, *, rounds: int = 5) -> dict[str, float]:
    """The median time of each call, taking turns, after one round of warm-up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = clock(device)
            call()
            times[name].append(clock(device) - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def step_seconds(
    modules: Mapping[str, Callable[[], LightningModule]],
    loader: DataLoader,
    device: torch.device,
    *,
    steps: int = 6,
    skip: int = 1,
    rounds: int = 3,
    cycle: int = 1,
) -> dict[str, float]:
    """The median time of a training step inside a real Trainer, taking turns, without the first `skip` steps.

    Where steps differ in a repeating pattern, `cycle` is its length: the median alone would miss the rare long step.
    """
    times: dict[str, list[float]] = {name: [] for name in modules}
    for _ in range(rounds):
        for name, make in modules.items():
            timer = _StepTimer(device)
            Trainer(
                accelerator=device.type,
                devices=1,
                max_steps=steps + skip,
                callbacks=[timer],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(make(), loader)
            times[name] += [statistics.mean(timer.seconds[at : at + cycle]) for at in range(skip, skip + steps, cycle)]
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def peak_megabytes(work: Callable[..., Any], device: torch.device, *args: Any) -> float:
    """How far the module-level `work(device, *args)` raises a fresh process's peak memory above its imports."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_peak, work, device, args).result()


def _measure_peak(work: Callable[..., Any], device: torch.device, args: tuple[Any, ...]) -> float:
    use_one_quiet_thread()
    before = _peak_resident_bytes()
    work(device, *args)
    return (torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _peak_resident_bytes() - before) / 1e6


def _peak_resident_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux `ru_maxrss` starts from the parent's peak.
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


class _StepTimer(Callback):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: list[float] = []

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.start = clock(self.device)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(clock(self.device) - self.start)
