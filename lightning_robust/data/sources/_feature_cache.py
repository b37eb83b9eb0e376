"""Features on disk, filed under the content of the network and of each input, so that none can be stale."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.data._local_files import local_path

_FORMAT_VERSION = 1
_SECONDS_TO_WAIT = 600


class FeatureCache:
    """One SQLite file per network, which several processes may fill at once.

    Args:
        folder: Where the files are.
        network: Its weights and layers name the file.
        settings: Whatever else decides the features, as plain values.
    """

    def __init__(self, folder: str | Path, network: nn.Module, settings: Sequence[Any]) -> None:
        parts = [repr((_FORMAT_VERSION, *settings, network)), *network.state_dict().values()]
        self.path = local_path(folder) / f"features-{_digest(*parts).hex()}.sqlite"
        self._is_checked = False

    def features(self, inputs: Sequence[Tensor] | Tensor, compute: Callable[[list[int]], Tensor]) -> Tensor:
        """The features of `inputs`. `compute` gives those at the positions that are not stored yet."""
        keys = [_digest(sample) for sample in inputs]
        with self._opened() as table:
            found = [table.execute("SELECT vector FROM features WHERE input = ?", (key,)).fetchone() for key in keys]
        known = {at: torch.frombuffer(bytearray(row[0]), dtype=torch.float32) for at, row in enumerate(found) if row}
        if known and not self._is_checked:
            # Code is in no key, so one stored vector has to come out again.
            at, stored = next(iter(known.items()))
            fresh = compute([at])[0]
            if fresh.shape != stored.shape or not (fresh - stored).norm() <= 1e-2 * fresh.norm():
                known = {}
                with self._opened() as table:
                    table.execute("DELETE FROM features")
            self._is_checked = True
        if missing := [at for at in range(len(keys)) if at not in known]:
            known.update(zip(missing, compute(missing).float(), strict=True))
            with self._opened() as table:
                rows = ((keys[at], known[at].numpy().tobytes()) for at in missing)
                table.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)
        return torch.stack([known[at] for at in range(len(keys))])

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # A connection can be neither forked nor pickled, so none is kept.
            with closing(sqlite3.connect(self.path, timeout=_SECONDS_TO_WAIT)) as table, table:
                table.execute("CREATE TABLE IF NOT EXISTS features (input BLOB PRIMARY KEY, vector BLOB)")
                yield table
        except (sqlite3.Error, OSError) as error:
            raise OSError(
                f"The feature cache {self.path} cannot be used ({error}). Delete it if it is damaged, or choose "
                "another `cache_dir`."
            ) from None


def _digest(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(ascii(part).encode())
    return digest.digest()[:16]
