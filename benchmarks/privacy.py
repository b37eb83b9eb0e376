"""A private step against a plain one and against Opacus, in time and in memory."""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir
from functools import partial
from itertools import accumulate

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from benchmarks._private_steps import make, one_batch
from benchmarks.harness import Figure, step_seconds

# Left out: modes that hold a gradient of 11 million entries per record, and one that cannot handle a class token.
OPACUS_MODES = {
    "MLP": ("hooks", "ghost", "expanded weights"),
    "CNN 422k": ("hooks", "ghost", "expanded weights"),
    "ResNet-18": ("ghost",),
    "ViT": ("hooks", "ghost"),
}
# The network, the batch size, and the steps and rounds to time. Noise costs the same at any batch size.
CASES = [("MLP", 512, 20, 6), ("MLP", 4096, 6, 5), ("CNN 422k", 128, 6, 4), ("ResNet-18", 64, 3, 4), ("ViT", 16, 4, 4)]


def run(device: torch.device) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        figures = [figure for case in CASES for figure in _against_others(*case, device)]
        limited = [
            _peak_megabytes(
                make("CNN 422k", "private", max_physical_batch_size=32), one_batch("CNN 422k", size), device
            )
            - size * 28 * 28 * 4 / 1e6
            for size in (64, 512)
        ]
    yield from figures
    yield Figure(
        "DPSGD memory beyond the inputs, 32 at a time: batch 512 ÷ batch 64", limited[1] / limited[0], at_most=1.1
    )


def _against_others(network: str, size: int, steps: int, rounds: int, device: torch.device) -> Iterator[Figure]:
    data, modes, is_vit = one_batch(network, size), OPACUS_MODES[network], network == "ViT"

    def time(modes: Sequence[str], **length: int) -> dict[str, float]:
        return step_seconds({mode: partial(make, network, mode) for mode in modes}, data, device, **length)

    # On the large batch, the other modes would hold gigabytes of gradients.
    trial = time(modes, steps=1, skip=0, rounds=1) if len(modes) > 1 and size <= 512 else {"ghost": 0.0}
    best = min(trial, key=trial.__getitem__)
    if network == "ResNet-18":
        # One step of Opacus takes as long as all the others together.
        seconds = time(("plain", "private"), steps=steps, rounds=rounds) | time([best], steps=1, skip=0, rounds=1)
    else:
        seconds = time(("plain", "private", best), steps=steps, rounds=rounds)
    name = f"{network}, batch {data.batch_size}"
    yield Figure(f"DPSGD step ÷ ERM step, {name}", seconds["private"] / seconds["plain"], at_most=1.25)
    yield Figure(
        f"Opacus ({best}) step ÷ DPSGD step, {name}", seconds[best] / seconds["private"], at_least=1 if is_vit else 1.5
    )
    if not is_vit:
        ours, ghost = (_peak_megabytes(make(network, mode), data, device) for mode in ("private", "ghost"))
        yield Figure(f"DPSGD peak tensor memory ÷ Opacus (ghost), {name}", ours / ghost, at_most=1)


def _peak_megabytes(module: LightningModule, data: DataLoader, device: torch.device) -> float:
    """The most memory that torch's allocator lends during one step, which needs no fresh process."""
    trainer = Trainer(accelerator=device.type, devices=1, max_steps=1, barebones=True)
    # Tensors of an earlier fit that were freed during this one would be subtracted from its peak.
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        trainer.fit(module, data)
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        trainer.fit(module, data)
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 1e6
