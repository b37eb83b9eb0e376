"""Random numbers that are a hash of (seed, sample, position), and so do not depend on how samples are batched."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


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
        return self._symmetric(shape).mul_((high - low) / 2).add_((high + low) / 2)

    def normal(self, shape: Sequence[int], std: float = 1.0) -> Tensor:
        return self._symmetric(shape).erfinv_().mul_(math.sqrt(2) * std)

    def _symmetric(self, shape: Sequence[int]) -> Tensor:
        # Odd multiples of 2^-24 are exact in float32 and never reach ±1.
        return self._words(shape).bitwise_right_shift_(7).bitwise_or_(1).float().mul_(2.0**-24)

    def _words(self, shape: Sequence[int]) -> Tensor:
        self._calls += 1
        call = hashlib.blake2b(f"{self._seed} {self._stream} {self._calls}".encode(), digest_size=8).digest()
        keys = _scramble(self._samples ^ np.uint64(int.from_bytes(call, "little"))).view(np.int32)
        first, second = torch.from_numpy(keys).to(self._device).view(-1, 2, 1).unbind(1)
        positions = torch.arange(math.prod(shape), dtype=torch.int32, device=self._device)
        # Rounds of multiply and xor-shift, wrapping at 32 bits. Only the high bits of the result are used.
        words = _fold(positions.mul_(0x2C1B3C6D)).bitwise_xor(first).mul_(0x21F0AAAD)
        words = _fold(words).add_(second).mul_(0x735A2D97)
        return _fold(words).mul_(0x297A2D39).view(-1, *shape)


def _fold(words: Tensor) -> Tensor:
    return words.bitwise_xor_((words >> 16).bitwise_and_(0xFFFF))


def _scramble(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser, a bijection of 64-bit words."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)
