"""Hashes by which a sample is recognised wherever it stands and whatever it is called.

Checkpoints store them, so a change to any hash here is a change of format.
"""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

_VALUES_AT_A_TIME = 2**20
_ROWS_EXAMINED, _COLUMNS_EXAMINED = 1024, 512
# A column is a measurement rather than a category if two rows agree in it less often than this.
_MEASUREMENT = 0.05
_NEGLIGIBLE = 1e-5
_WHOLE_FILE_BYTES, _PIECE_BYTES = 65_536, 4096
_FILES_AT_A_TIME = 512


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """One hash per sample.

    Attributes:
        keys: ``(N,)`` uint64, equal for equal inputs.
        identify: Whether equal inputs must be one sample. In a categorical table they are different people.
        traces: ``(N, T)`` further hashes that outlast an edit: a file's path, or each half of a row's columns.
    """

    keys: np.ndarray
    identify: bool
    traces: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def select(self, rows: Any) -> "Fingerprints":
        return Fingerprints(self.keys[rows], self.identify, self.traces[rows])

    @classmethod
    def joined(cls, parts: Sequence["Fingerprints"]) -> "Fingerprints":
        """The samples of all `parts`, judged like the first."""
        width = min(part.traces.shape[1] for part in parts)
        traces = np.concatenate([part.traces[:, :width] for part in parts])
        return cls(np.concatenate([part.keys for part in parts]), parts[0].identify, traces)


@runtime_checkable
class Fingerprinted(Protocol):
    """Samples that say how they are recognised."""

    def fingerprints(self, rows: Tensor, /) -> Fingerprints: ...


def value_fingerprints(read: Callable[[Tensor], Any], rows: Tensor) -> Fingerprints:
    """Of the values that `read` stacks for `rows`."""
    if not len(rows):
        return Fingerprints(np.empty(0, np.uint64), False, np.empty((0, 2), np.uint64))
    step = max(1, _VALUES_AT_A_TIME // max(1, _flat(read(rows[:1])).shape[1]))
    halves = np.concatenate([_hash_halves(_flat(read(chunk))) for chunk in rows.split(step)])
    examined = rows[:: math.ceil(len(rows) / _ROWS_EXAMINED)].split(step)
    chance = _chance_of_agreeing(np.concatenate([_some_columns(_flat(read(chunk))) for chunk in examined]))
    # Half a row is a trace only where no other row could share it.
    traces = halves if max(chance) * len(rows) < _NEGLIGIBLE else halves[:, :0]
    return Fingerprints(_mix(halves[:, 0] + halves[:, 1]), math.prod(chance) * len(rows) < _NEGLIGIBLE, traces)


def file_fingerprints(paths: Sequence[str | os.PathLike]) -> Fingerprints:
    """Of the files' bytes. Of a large file only its size, start, middle and end are read."""
    chunks = (paths[start : start + _FILES_AT_A_TIME] for start in range(0, len(paths), _FILES_AT_A_TIME))
    # On network storage nearly all the time goes into waiting.
    with ThreadPoolExecutor() as pool:
        digests = b"".join(pool.map(lambda chunk: b"".join(map(_file_digest, chunk)), chunks))
    places = text_hashes(os.path.abspath(path) for path in paths)  # noqa: PTH100
    return Fingerprints(np.frombuffer(digests, "<u8"), True, places[:, None])


def name_fingerprints(names: Iterable[str]) -> Fingerprints:
    """Names may repeat from one dataset to the next, so an equal one is evidence rather than proof."""
    keys = text_hashes(names)
    return Fingerprints(keys, False, np.empty((len(keys), 0), np.uint64))


def text_hashes(texts: Iterable[str]) -> np.ndarray:
    return np.frombuffer(b"".join(_digest(text.encode(errors="backslashreplace")) for text in texts), "<u8")


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=8).digest()


def _file_digest(path: str | os.PathLike) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            if size <= _WHOLE_FILE_BYTES:
                return _digest(file.read())
            pieces = [str(size).encode()]
            for start in (0, size // 2, size - _PIECE_BYTES):
                file.seek(start)
                pieces.append(file.read(_PIECE_BYTES))
            return _digest(b"".join(pieces))
    except OSError:
        # Whoever needs the file's content reports the fault.
        return _digest(os.fsencode(path))


def _flat(values: Any) -> np.ndarray:
    tensor = torch.as_tensor(values).detach().cpu()
    tensor = tensor.to_dense().reshape(len(tensor), -1)
    # Adding zero turns -0.0 into 0.0.
    return (tensor.float() + 0 if tensor.is_floating_point() else tensor).numpy()


def _hash_halves(values: np.ndarray) -> np.ndarray:
    """``(N, 2)``: a weighted sum of the even columns' bits, and one of the odd columns'."""
    bits = (values.view(np.uint32) if values.dtype == np.float32 else values).astype(np.uint64)
    if values.dtype == np.float32:
        # Round numbers end in zeros, which would waste most of a product's bits.
        bits ^= bits >> np.uint64(16)
    weights = _mix(np.arange(1, bits.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return np.stack([bits[:, half::2] @ weights[half::2] for half in (0, 1)], 1)


def _mix(words: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))


def _some_columns(values: np.ndarray) -> np.ndarray:
    # An odd stride keeps even and odd columns apart.
    return values[:, :: (values.shape[1] // _COLUMNS_EXAMINED) | 1]


def _chance_of_agreeing(values: np.ndarray) -> list[float]:
    """That two unrelated rows agree in all measurements among the even columns, and among the odd ones."""
    shares = [np.unique(column, return_counts=True)[1] / len(values) for column in values.T]
    agreement = [float(share @ share) for share in shares]
    return [math.prod(chance for chance in agreement[half::2] if chance < _MEASUREMENT) for half in (0, 1)]
