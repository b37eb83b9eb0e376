"""The samples that a model was trained, validated and tested on, in eight bytes each."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import bdtrc, betaincinv

from lightning_robust._splits._fingerprints import Fingerprints

#: A sample's role. Of two roles, the lower one binds.
TRAIN, VAL, TEST, NEW = range(4)

_ROLE, _LABEL, _KEY = np.uint64(0b11), np.uint64(0xFF << 2), ~np.uint64(0x3FF)
_TRACED_SAMPLES = 256
_FALSE_ALARMS = 1e-3
# Fewer rows than this can make the same table twice by design.
_SMALLEST_COPY = 30
# Labels that compress to less follow a pattern, which another dataset may follow too.
_IRREGULAR_BYTES = 64


@dataclass(frozen=True, eq=False)
class SampleRecord:
    """Hashes only: no sample can be read from it, but one can be looked up, so a private model keeps none.

    Attributes:
        entries: Per sample, 54 bits of its fingerprint, 8 of its label and 2 for its role.
        divided: How many entries, from the first, are the data that the held-out sets were drawn from, in its order.
        identify: Whether equal fingerprints mean the same sample.
        units: Per person or patient, a hash of the name and the lowest role.
        traces: Those of a few training samples.
    """

    entries: np.ndarray
    divided: int
    identify: bool
    units: np.ndarray
    traces: np.ndarray

    @classmethod
    def of(
        cls,
        samples: Fingerprints,
        labels: np.ndarray,
        roles: np.ndarray,
        *,
        divided: int,
        units: np.ndarray | None = None,
    ) -> "SampleRecord":
        """`units` holds a hash per sample."""
        trained = np.flatnonzero(roles == TRAIN)
        traces = samples.traces[trained[:: len(trained) // _TRACED_SAMPLES + 1]].ravel()
        per_unit = np.empty(0, np.uint64) if units is None else _lowest_roles(units & _KEY | roles.astype(np.uint64))
        return cls(_entries(samples, labels) | roles.astype(np.uint64), divided, samples.identify, per_unit, traces)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "SampleRecord":
        arrays = {name: np.frombuffer(base64.b64decode(stored[name]), "<u8") for name in ("entries", "units", "traces")}
        return cls(divided=stored["divided"], identify=stored["identify"], **arrays)

    def to_dict(self) -> dict[str, Any]:
        arrays = {"entries": self.entries, "units": self.units, "traces": self.traces}
        texts = {name: base64.b64encode(array.astype("<u8").tobytes()).decode() for name, array in arrays.items()}
        return {"divided": self.divided, "identify": bool(self.identify), **texts}

    @property
    def roles(self) -> np.ndarray:
        return (self.entries & _ROLE).astype(np.int8)

    def find(self, samples: Fingerprints, labels: np.ndarray) -> np.ndarray:
        """Each sample's place among the entries, or -1. Equal samples take equal entries in turn."""
        return self._pair(_entries(samples, labels))

    def roles_at(self, places: np.ndarray) -> np.ndarray:
        return np.append(self.roles, np.int8(NEW))[places]

    def unit_roles(self, units: np.ndarray) -> np.ndarray:
        """The lowest role that each of these hashed names has had."""
        known, wanted = self.units & _KEY, units & _KEY
        if not len(known):
            return np.full(len(units), NEW, np.int8)
        places = np.searchsorted(known, wanted).clip(max=len(known) - 1)
        return np.where(known[places] == wanted, self.units[places] & _ROLE, NEW).astype(np.int8)

    def is_edited_in_place(self, samples: Fingerprints, labels: np.ndarray, places: np.ndarray) -> bool:
        """Whether these start with the recorded samples in their order, whatever has become of their inputs."""
        count, ours = self.divided, self.entries[: self.divided]
        theirs = _entries(samples, labels)[:count]
        if len(theirs) < count or ((ours ^ theirs) & _LABEL).any():
            return False
        is_same, is_found = (ours ^ theirs) & _KEY == 0, places[:count] >= 0
        # Where rows are equal by chance, an edited one may well equal another.
        if (is_found & ~is_same).sum() > (0 if self.identify else is_same.sum()):
            return False
        packed = zlib.compress((labels[:count] % 256).astype(np.uint8).tobytes())
        return len(samples) == count or is_same.any() or len(packed) >= _IRREGULAR_BYTES + count // 100

    def is_unrelated_to(self, samples: Fingerprints, places: np.ndarray) -> bool:
        """Whether the few of these that were found equal an entry by chance."""
        are_few = (places >= 0).sum() < min(len(samples), len(self.entries)) / 2
        return bool(are_few and not self.is_categorical and not self.copies(samples, self.roles < NEW).any())

    def has_traces_in(self, samples: Fingerprints) -> bool:
        """Whether these are, in good part, edited versions of the training samples."""
        return len(self.traces) > 0 and np.isin(self.traces, samples.traces).mean() > 0.1

    @property
    def is_categorical(self) -> bool:
        """Whether most rows have an equal, so that a model cannot tell a row that it has seen from another."""
        return not self.identify and _with_an_equal(self.entries & _KEY) > len(self.entries) / 2

    def copies(self, samples: Fingerprints, among: np.ndarray) -> np.ndarray:
        """Which of `samples` are those at the mask `among` over again, rather than equal to them by chance."""
        seen, keys = self.entries[among] & _KEY, samples.keys & _KEY
        is_equal = np.isin(keys, seen)
        if self.identify or not is_equal.any() or (_exceeds_chance(is_equal, seen) and _copies_rare_rows(keys, seen)):
            return is_equal
        ours = self.entries[: self.divided] & _KEY
        if len(ours) >= _SMALLEST_COPY and np.array_equal(np.sort(keys[: len(ours)]), np.sort(ours)):
            # The same table again, perhaps with more rows at its end.
            return np.append(among[: len(ours)], False)[_pair_in_turn(keys, ours)]
        return np.zeros(len(keys), bool)

    def after(self, earlier: "SampleRecord", *, is_unrelated: bool = False) -> "SampleRecord":
        """This record, in which whatever `earlier` lists as seen counts as seen.

        Test samples that are absent here stay test samples, unless a new sample could be an edited version of one.
        """
        places = earlier._pair(self.entries & ~_ROLE)
        entries = self.entries & ~_ROLE | np.minimum(self.roles, earlier.roles_at(places)).astype(np.uint64)
        absent = np.delete(earlier.entries, places[places >= 0])
        if not is_unrelated and (places < 0).any():
            absent = absent[absent & _ROLE < TEST]
        return replace(
            self,
            entries=np.concatenate([entries, absent]),
            units=_lowest_roles(np.concatenate([self.units, earlier.units])),
            traces=np.union1d(self.traces, earlier.traces),
        )

    def _pair(self, wanted: np.ndarray) -> np.ndarray:
        places = _pair_in_turn(wanted, self.entries & ~_ROLE)
        # A sample whose label was corrected is still that sample.
        unplaced, free = np.flatnonzero(places < 0), np.delete(np.arange(len(self.entries)), places[places >= 0])
        places[unplaced] = np.append(free, -1)[_pair_in_turn(wanted[unplaced] & _KEY, self.entries[free] & _KEY)]
        return places


def combined(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """From the stored splits of two models, one that holds out only what neither has seen."""
    both = {**second, **first}
    for name in first.keys() & second.keys():
        ours, theirs = first[name], second[name]
        both[name] = one = {**theirs, **ours}
        if ours == theirs:
            continue
        if "samples" in ours and "samples" in theirs:
            records = [SampleRecord.from_dict(part["samples"]) for part in (ours, theirs)]
            one["from_loaders"] = ours.get("from_loaders", False) and theirs.get("from_loaders", False)
            # The first keeps its order and its test set.
            records = records[::-1] if ours.get("from_loaders") else records
            one["samples"] = records[0].after(records[1]).to_dict()
        if "draw" in ours and "draw" in theirs:
            one["outline"] = ours["outline"] if ours["outline"] == theirs["outline"] else None
            if ours["draw"] != theirs["draw"]:
                # A smaller test set is part of a larger one, but validation sets are not nested.
                smaller = min(ours["draw"]["test_fraction"], theirs["draw"]["test_fraction"])
                one["draw"], one["encoders"] = {**ours["draw"], "test_fraction": smaller, "val_fraction": 0}, False
    return both


def _entries(samples: Fingerprints, labels: np.ndarray) -> np.ndarray:
    return samples.keys & _KEY | (labels.astype(np.uint64) << np.uint64(2)) & _LABEL


def _lowest_roles(entries: np.ndarray) -> np.ndarray:
    entries = np.sort(entries)
    return entries[np.unique(entries & _KEY, return_index=True)[1]]


def _pair_in_turn(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For the k-th occurrence of each value in `wanted`, the place of its k-th occurrence in `known`, or -1."""
    if np.array_equal(wanted, known):
        return np.arange(len(wanted))
    theirs, ours = wanted.argsort(kind="stable"), known.argsort(kind="stable")
    wanted, known = wanted[theirs], known[ours]
    turns = np.searchsorted(known, wanted) + np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
    is_found = turns < np.searchsorted(known, wanted, "right")
    places = np.full(len(wanted), -1)
    places[theirs[is_found]] = ours[turns[is_found]]
    return places


def _with_an_equal(keys: np.ndarray) -> int:
    counts = np.unique(keys, return_counts=True)[1]
    return int(counts[counts > 1].sum())


def _exceeds_chance(is_equal: np.ndarray, seen: np.ndarray) -> bool:
    """A fresh row equals a seen one about as often as a seen row equals another (Good and Turing)."""
    # Equal rows come in pairs, so they are half as many observations.
    repeated = _with_an_equal(seen) / 2
    highest = betaincinv(repeated + 1, max(len(seen) / 2 - repeated, 0.5), 1 - _FALSE_ALARMS)
    return bool(bdtrc(is_equal.sum() - 1, len(is_equal), highest) < _FALSE_ALARMS)


def _copies_rare_rows(keys: np.ndarray, seen: np.ndarray) -> bool:
    """Whether an excess of equal rows falls on those seen once, as copies do and a shift to common rows does not."""
    distinct, counts = np.unique(seen, return_counts=True)
    once, by_chance = (counts == 1).sum() / len(seen), 2 * (counts == 2).sum() / len(seen)
    copied = 1 - np.isin(keys, seen, invert=True).mean() / once if once else 0.0
    # Halfway from what chance gives to what that share of copies would.
    return bool(np.isin(keys, distinct[counts == 1]).mean() > by_chance + copied * max(once - by_chance, 0) / 2)
