"""Randomness that no seed, checkpoint or output of training reveals.

torch's CPU generator keeps 32 bits of a seed and is not cryptographic, so draws and noise are made from the bytes
of OpenSSL's generator, which the operating system seeds.
"""

import math
import random
import ssl
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_robust._checks import whole_number
from lightning_robust._passes import seed_generators

# Blocks stay in a CPU's cache, which makes them several times quicker to fill than one long buffer.
_BLOCK = 2**17
_THREADS = 4
# Where the Mersenne Twister's words lie in the state of torch's CPU generator. A test pins this.
_TWISTER_BYTES, _TWISTER_START, _TWISTER_WORDS = 5056, 24, 624


@dataclass(frozen=True)
class Randomness:
    """Secret randomness, or a reproducible stream if it has a `key`."""

    key: tuple[int, ...] | None = None

    def at(self, *position: int) -> "Randomness":
        """An independent stream."""
        return self if self.key is None else Randomness((*self.key, len(position), *position))

    def words(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Integers whose every bit is uniform."""
        size = count * dtype.itemsize
        data = (
            ssl.RAND_bytes(size) if self.key is None else np.random.default_rng((len(self.key), *self.key)).bytes(size)
        )
        return torch.frombuffer(bytearray(data), dtype=dtype)

    def uniform(self, count: int) -> Tensor:
        """float64 in (0, 1]."""
        return (self.words(count).double().abs_() + 0.5) / 2.0**63

    def add_noise(self, values: Tensor, deviation: Tensor | float) -> None:
        """Add Gaussian noise to a flat fp32 or fp64 tensor, in place."""
        blocks, word = values.split(_BLOCK), _word_for(values.dtype)
        words = (self.at(index).words(_even(len(block)), word) for index, block in enumerate(blocks))
        _add_gaussian(zip(blocks, words, strict=True), deviation, self)

    def poisson_sample(self, size: int, rate: float) -> Tensor:
        """Sorted indices below `size`, each present independently with probability `rate`."""
        if rate >= 1:
            return torch.arange(size)
        # The gaps between chosen indices are geometric, so the cost follows the batch and not the dataset.
        count = int(size * rate + 4 * math.sqrt(size * rate)) + 8
        parts: list[Tensor] = []
        last = -1
        while last < size - 1:
            gaps = (self.at(len(parts)).uniform(count).log() / math.log1p(-rate)).clamp(max=size).long() + 1
            parts.append(last + gaps.cumsum(0))
            last = int(parts[-1][-1])
        indices = torch.cat(parts)
        return indices[indices < size]

    def seed_torch(self, device: torch.device) -> None:
        """Set torch's global generators on the CPU and on `device` from this stream."""
        words = self.words(_TWISTER_WORDS + 1)
        seed_generators(int(words[-1]) % 2**63, device)
        state = torch.get_rng_state()
        if len(state) == _TWISTER_BYTES:
            state[_TWISTER_START:][: 8 * _TWISTER_WORDS] = (words[:-1] & 0xFFFFFFFF).view(torch.uint8)
            torch.set_rng_state(state)

    def seed_everything(self, device: torch.device) -> None:
        """Set the global generators of torch, NumPy and Python, which augmentation draws from."""
        self.at(0).seed_torch(device)
        words = self.at(1).words(16, torch.int32).numpy().view(np.uint32)
        np.random.seed(words[:8])
        random.seed(words[8:].tobytes())


class NoiseDrawnAhead:
    """The noise for one flat tensor. Other threads draw its bits, so that an accelerator need not wait for them."""

    def __init__(self, randomness: Randomness, size: int, dtype: torch.dtype) -> None:
        self._randomness = randomness
        self._words = torch.empty(_even(size), dtype=_word_for(dtype), device="cpu")
        blocks = self._words.split(_BLOCK)

        def fill(first: int) -> None:
            for index in range(first, len(blocks), _THREADS):
                blocks[index].copy_(randomness.at(index).words(len(blocks[index]), blocks[index].dtype))

        pool = ThreadPoolExecutor(_THREADS)
        self._filling = [pool.submit(fill, first) for first in range(min(_THREADS, len(blocks)))]
        pool.shutdown(wait=False)

    def add_noise(self, values: Tensor, deviation: Tensor | float) -> None:
        """As `Randomness.add_noise`, but only once."""
        for thread in self._filling:
            thread.result()
        # An accelerator prefers few, large calls.
        blocks = zip(values.split(128 * _BLOCK), self._words.split(128 * _BLOCK), strict=True)
        del self._words
        _add_gaussian(blocks, deviation, self._randomness)


def _add_gaussian(blocks: Iterable[tuple[Tensor, Tensor]], deviation: Tensor | float, randomness: Randomness) -> None:
    """The Box–Muller transform, on blocks of values that each come with an even number of random words."""
    offset = float(randomness.at().uniform(1))
    for block, words in blocks:
        step, half = 2.0 ** (1 - 8 * words.dtype.itemsize), len(words) // 2
        # A blocking copy: `words` may be freed while a non-blocking one still reads it.
        radius, angle = words.to(block.device).to(block.dtype).mul_(step).chunk(2)
        # The smallest word would end the tails at 6.7 σ. A fraction of a step changes nothing but the small words.
        radius.abs_().add_(step * offset).log_().mul_(-2 * deviation**2).sqrt_()
        angle.mul_(math.pi)
        block[:half].addcmul_(radius, angle.cos())
        block[half:].addcmul_(radius[: len(block) - half], angle.sin_()[: len(block) - half])


def _word_for(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype == torch.float64 else torch.int32


def _even(count: int) -> int:
    return count + count % 2


def run_randomness(insecure_seed: int | None) -> Randomness:
    if insecure_seed is None:
        return Randomness()
    warnings.warn("`insecure_seed` makes draws and noise reproducible: the run is not private.", stacklevel=3)
    return Randomness((whole_number("insecure_seed", insecure_seed, at_least=0),))
