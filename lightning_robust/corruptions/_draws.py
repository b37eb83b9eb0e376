"""Random numbers that are a hash of (seed, sample, position), and so do not depend on how samples are batched."""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_MOST_CACHED = 2**20


class Draws:
    """Each call gives fresh numbers of shape ``(len(indices), *shape)``, made on `device`."""

    def __init__(self, seed: int, stream: str, indices: np.ndarray, device: torch.device) -> None:
        self._seed, self._stream, self._device = seed, stream, device
        self._samples = _scramble(indices.astype(np.uint64))
        self._calls = 0

    def bits(self, shape: Sequence[int], count: int) -> Tensor:
        """Whole numbers from 0 to 2^`count` − 1, as int32."""
        return self._words(shape).bitwise_right_shift_(32 - count).bitwise_and_(2**count - 1)

    def uniform(self, shape: Sequence[int], low: float = 0.0, high: float = 1.0) -> Tensor:
        return self._odd(shape).mul_((high - low) / 2**25).add_((high + low) / 2)

    def normal(self, shape: Sequence[int], std: float = 1.0) -> Tensor:
        return self._odd(shape).mul_(2.0**-24).erfinv_().mul_(math.sqrt(2) * std)

    def _odd(self, shape: Sequence[int]) -> Tensor:
        # These are exact in float32 and never reach ±2^24.
        return self._words(shape).bitwise_right_shift_(7).bitwise_or_(1).float()

    def _words(self, shape: Sequence[int]) -> Tensor:
        self._calls += 1
        call = hashlib.blake2b(f"{self._seed} {self._stream} {self._calls}".encode(), digest_size=8).digest()
        keys = _scramble(self._samples ^ np.uint64(int.from_bytes(call, "little"))).view(np.int32)
        first, second = torch.from_numpy(keys).to(self._device).view(-1, 2, 1).unbind(1)
        count = math.prod(shape)
        positions = (_positions if count <= _MOST_CACHED else _positions.__wrapped__)(count, self._device)
        # Rounds of multiply and xor-shift, wrapping at 32 bits. Only the high bits of the result are used.
        words = positions.bitwise_xor(first).mul_(0x21F0AAAD)
        words = _fold(words).add_(second).mul_(0x735A2D97)
        return _fold(words).mul_(0x297A2D39).view(-1, *shape)


@lru_cache(maxsize=16)
def _positions(count: int, device: torch.device) -> Tensor:
    """The first round, which no key enters."""
    with torch.inference_mode(False):
        return _fold(torch.arange(count, dtype=torch.int32, device=device).mul_(0x2C1B3C6D))


def _fold(words: Tensor) -> Tensor:
    return words.bitwise_xor_((words >> 16).bitwise_and_(0xFFFF))


def _scramble(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser, a bijection of 64-bit words."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)
