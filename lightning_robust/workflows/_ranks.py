"""Processes that run the same workflow, and divide its costly parts."""

import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import islice, zip_longest
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
U = TypeVar("U")

# A rank may wait for another's whole training run. One that has died closes its connections, which ends the wait.
_LONGEST_WAIT = timedelta(days=20)
_ROUND = 8


class _Failure(NamedTuple):
    """An error on its way to the other ranks. After one that `is_final`, its rank sends nothing more."""

    error: Exception
    is_final: bool


class Ranks:
    """This process and its peers; by default it has none. All must call the same methods in the same order.

    They talk over a group of their own, so that a Trainer on one of them takes itself for the only process.

    Attributes:
        device: This rank's, or None to leave a model where it is.
    """

    def __init__(self, rank: int = 0, size: int = 1, local_rank: int = 0, device: torch.device | None = None) -> None:
        self.rank, self.size, self.local_rank, self.device = rank, size, local_rank, device
        self._store: Any = None
        self._group: Any = None
        self._ending: Exception | None = None
        self._queues = 0

    @contextmanager
    def connected(self, store: Any) -> Iterator[None]:
        """Inside, the ranks can talk, and an error that ends the block on one of them is raised on all."""
        self._store, self._group = store, dist.ProcessGroupGloo(store, self.rank, self.size, _LONGEST_WAIT)
        try:
            yield
            self._exchange(None)
        except Exception as error:
            with suppress(Exception):
                self._exchange(self._failure(error, is_final=True))
            raise
        finally:
            self._store = self._group = None

    def gather(self, function: Callable[[], T]) -> list[T]:
        """What `function` returns on each rank. If it raises on one, it raises on all."""
        if self.size == 1:
            return [function()]
        try:
            outcome: Any = function()
        except Exception as error:
            outcome = self._failure(error)
        return list(map(_unless_failed, self._exchange(outcome)))

    def on_first(self, function: Callable[[], T]) -> T:
        """Call `function` on rank zero alone, and give all its result."""
        return self.gather(lambda: function() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def on_each_node(self, function: Callable[[], Any]) -> None:
        """Call `function` once per machine, as Lightning calls `prepare_data`, while the other ranks wait."""
        self.gather(lambda: None if self.local_rank else bool(function()))

    def require_same(self, what: str, summarise: Callable[[], str]) -> None:
        """Refuse to go on if `summarise`, which a single process never calls, differs between ranks."""
        if self.size > 1 and len(set(self.gather(summarise))) > 1:
            raise ValueError(
                f"The processes that share this work have different {what}. Give all the same, or pass `devices=1` "
                "for each to work alone."
            )

    def interleave(self, own: Iterator[T]) -> Iterator[T]:
        """Every rank's first item, then every rank's second, and so on. An error is raised in its item's place."""
        if self.size == 1:
            yield from own
            return
        while True:
            items: list[Any] = []
            try:
                for item in islice(own, _ROUND):
                    items.append(item)
            except Exception as error:
                items.append(self._failure(error))
            parts = self._exchange(items)
            yield from (_unless_failed(item) for row in zip_longest(*parts) for item in row if item is not None)
            if all(len(part) < _ROUND for part in parts):
                return

    def map(self, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """`function` of every item. Whichever rank is free takes the next, since some may take far longer."""
        if self.size == 1:
            return [function(item) for item in items]
        self._queues += 1
        queue = f"queue-{self._queues}"

        def take_turns() -> dict[int, U]:
            done = {}
            try:
                while (index := self._store.add(queue, 1) - 1) < len(items):
                    done[index] = function(items[index])
            except BaseException:
                self._store.add(queue, len(items))
                raise
            return done

        results = {index: result for part in self.gather(take_turns) for index, result in part.items()}
        return [results[index] for index in range(len(items))]

    def _exchange(self, value: Any) -> list[Any]:
        if self._ending is not None:
            raise self._ending
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(data)]))]
        parts = self._all_gather(torch.cat([data, data.new_zeros(max(sizes) - len(data))]))
        values = [value if rank == self.rank else pickle.loads(part.numpy().data) for rank, part in enumerate(parts)]
        self._ending = next((own.error for own in values if isinstance(own, _Failure) and own.is_final), None)
        if self._ending is not None:
            raise self._ending
        return values

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        with torch.inference_mode(False):
            parts = [torch.empty_like(tensor) for _ in range(self.size)]
            try:
                self._group.allgather([parts], [tensor]).wait()
            except RuntimeError as error:
                self._ending = ConnectionError("Another process of this job has stopped. Its own output says why.")
                raise self._ending from error
        return parts

    def _failure(self, error: Exception, *, is_final: bool = False) -> _Failure:
        return _Failure(portable(error, self.rank), is_final)


def portable(error: Exception, rank: int) -> Exception:
    """A copy of `error` that another process can raise, with a note of where it happened."""
    try:
        twin = pickle.loads(pickle.dumps(error))
        if str(twin) != str(error):
            raise pickle.PickleError
    except Exception:
        twin = RuntimeError(f"{type(error).__name__}: {error}")
    if not any(note.startswith("On rank ") for note in getattr(twin, "__notes__", ())):
        twin.add_note(f"On rank {rank}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return twin


def _unless_failed(outcome: Any) -> Any:
    if isinstance(outcome, _Failure):
        raise outcome.error
    return outcome
