"""Dividing a source's samples: by a seeded draw, or as they were divided when a model was trained."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lightning_robust._files import printable
from lightning_robust._splits import NEW, TEST, TRAIN, VAL, Fingerprints, SampleRecord, text_hashes
from lightning_robust.data._hold_out import held_out
from lightning_robust.data._targets import label_codes, strata
from lightning_robust.data.sources import Source, SourceData, Split

# Not the user's seed: under another seed, a run would otherwise be tested on what it had trained or tuned on.
_TEST_SEED = 0
_SET_NAMES = {VAL: "validation", TEST: "test"}
_SCORE_ALL = "If they are new samples, score them all with `test_fraction=1`."


@dataclass(frozen=True)
class Draw:
    """The settings that decide which samples a fresh run holds out."""

    test_fraction: float
    val_fraction: float
    seed: int


class Samples:
    """What a source has loaded, with the fingerprints that are costly to take twice."""

    def __init__(self, source: Source, data: SourceData, *, same_per_class: bool = False) -> None:
        self.source, self.data, self.same_per_class = source, data, same_per_class
        #: The sets that the source gives, by role. The others are drawn from its training samples.
        self.given = {role: split for role, split in ((VAL, data.val), (TEST, data.test)) if split is not None}
        self.drawn = [role for role in (VAL, TEST) if role not in self.given]
        self._splits = [data.train, *self.given.values()]

    @cached_property
    def fingerprints(self) -> Fingerprints:
        """Of the training samples and then the given sets. A table's encoders must be fitted first."""
        return Fingerprints.joined([split.fingerprints() for split in self._splits if len(split)])

    @cached_property
    def labels(self) -> np.ndarray:
        return np.concatenate([label_codes(split) for split in self._splits])

    @cached_property
    def units(self) -> np.ndarray | None:
        hashes = [_unit_hashes(split, self.data.unit_names) for split in self._splits]
        return None if any(part is None for part in hashes) else np.concatenate(hashes)  # type: ignore[arg-type]

    def draw(self, draw: Draw, rows: np.ndarray | None = None) -> np.ndarray:
        """A role for each training sample, or for each at `rows`."""
        split = self.data.train if rows is None else self.data.train.select(torch.from_numpy(rows))
        roles = np.full(len(split), TRAIN, np.int8)
        if TEST in self.drawn:
            roles[held_out(split, draw.test_fraction, _TEST_SEED).numpy()] = TEST
        if VAL in self.drawn:
            rest, evenly = np.flatnonzero(roles == TRAIN), self.same_per_class and rows is None
            is_held = held_out(
                split.select(torch.from_numpy(rest)), draw.val_fraction, draw.seed, same_per_class=evenly
            )
            roles[rest[is_held.numpy()]] = VAL
        return roles

    def select(self, roles: np.ndarray, role: int) -> Split:
        return self.data.train.select(torch.from_numpy(np.flatnonzero(roles == role)))


class Division:
    """The training, validation and test sets of one source, in which no held-out sample has been seen.

    Args:
        samples: The source's.
        draw: The DataModule's settings.
        stored: What `record` returned when the model was trained, if there is a model.
        training: Whether the training set is about to be trained on.
        keep_overlap: Draw as if there were no model, and leave out nothing.
        protocol: Chooses the training samples to keep.

    Attributes:
        fresh_train: What a fresh run would train on, to which the source is fitted.
        is_trainable: Whether `train` has every class and group of `fresh_train`.
        notes: What the user should know, by the role of the set that it concerns.
    """

    def __init__(
        self,
        samples: Samples,
        draw: Draw,
        stored: Mapping[str, Any] | None,
        *,
        training: bool,
        keep_overlap: bool,
        protocol: Callable[[Split], Split] = lambda split: split,
    ) -> None:
        self.notes: dict[int, list[str]] = {VAL: [], TEST: []}
        self._samples, self._training, self._keep_overlap = samples, training, keep_overlap
        self._stored = stored = stored or {}
        self._earlier = SampleRecord.from_dict(stored["samples"]) if "samples" in stored else None
        self._doubt: str = stored.get("doubt", "")
        self._refuses = self._is_new_data = False
        self._tests_all = draw.test_fraction == 1 and TEST in samples.drawn
        self._draw = self._choose_draw(replace(draw, test_fraction=0) if self._tests_all else draw)

        self._roles = self._fresh = fresh = samples.draw(self._draw)
        self.fresh_train = protocol(samples.select(fresh, TRAIN))
        samples.source.fit(self.fresh_train)
        # A record of the user's own dataloaders has no test set to restore, only samples to leave out.
        self._restores = self._earlier is not None and not (keep_overlap or stored.get("from_loaders"))
        if self._tests_all:
            self._roles = np.full_like(fresh, TEST)
        elif self._earlier is not None and self._restores and samples.drawn:
            self._roles = self._restore_roles(self._earlier, fresh)
        if "draw" in stored or "class_counts" in stored:
            self._roles = np.minimum(self._roles, self._check_unchanged(fresh))
        self._say(self._doubt, samples.drawn)

        self._is_fresh = np.array_equal(self._roles, fresh)
        self.train, self.is_trainable = self.fresh_train, True
        if not self._is_fresh:
            train = samples.select(self._roles, TRAIN)
            self.is_trainable = _labels_in(train) >= _labels_in(self.fresh_train)
            self.train = protocol(train) if self.is_trainable else train
        self.val, self.test = self._held_out(VAL), self._held_out(TEST)

    def record(self, *, private: bool) -> dict[str, Any]:
        """What a model that trains on `train` has to remember, as plain values."""
        doubt = {"doubt": self._doubt} if self._doubt else {}
        if not private:
            return {"samples": self._after_training.to_dict(), **doubt}
        is_lost = self._refuses or bool(self._doubt) or not self._is_fresh
        checkable = self._samples.source.was_fitted_on(self.train) is True
        return {"draw": asdict(self._draw), "outline": None if is_lost else self._outline(), "encoders": checkable}

    def without_seen(self, test: Split, unit_names: Sequence[str] | None) -> Split:
        """A second source's samples, which take the place of `test`."""
        self.notes[TEST] = []
        return self._leave_out_seen(test, TEST, test.fingerprints(), _unit_hashes(test, unit_names))

    # With a record of the samples

    def _restore_roles(self, earlier: SampleRecord, fresh: np.ndarray) -> np.ndarray:
        samples, size = self._samples, len(fresh)
        places = earlier.find(samples.fingerprints, samples.labels)
        own, labels = samples.fingerprints.select(slice(size)), samples.labels[:size]
        is_unchanged = size == earlier.divided and np.array_equal(places[:size], np.arange(size))
        if not is_unchanged and earlier.is_edited_in_place(own, labels, places):
            if (places[:size] < 0).all():
                self._say(
                    "No sample is recognised, but the labels are those of training in their order, so these are taken "
                    f"for edited versions of the training data. {_SCORE_ALL}",
                    samples.drawn,
                )
            places[places < earlier.divided], places[: earlier.divided] = -1, np.arange(earlier.divided)
        elif not is_unchanged and earlier.is_unrelated_to(own, places[:size]):
            places[:size] = -1
        own_roles = earlier.roles_at(places[:size])
        roles = self._by_unit(own_roles)
        is_new, missing = roles == NEW, int((np.delete(earlier.roles, places[places >= 0]) < TEST).sum())
        lacks_units = len(earlier.units) > 0 and samples.data.train.units is None
        if (places[:size] < 0).all():
            if lacks_units:
                self._say(
                    "Training had a `unit` and this data has none, so the same people may be in both.", samples.drawn
                )
            return self._divide_new_data(roles, fresh, is_edited=earlier.has_traces_in(own))

        fate = f"{is_new.sum():,} are new, and were divided in the usual shares." if is_new.any() else ""
        if is_new.any() and (lacks_units or (missing and not earlier.is_categorical)):
            why = "may be of people who were" if lacks_units else f"may be edited versions of the {missing:,} missing"
            fate = f"{is_new.sum():,} are not recognised, and none of them is held out: they {why} "
            fate += f"{'trained on' if lacks_units else 'from training'}. {_SCORE_ALL}"
            roles[is_new] = TRAIN
        else:
            roles[is_new] = samples.draw(self._draw, np.flatnonzero(is_new))
            if missing and is_new.any():
                fate += " If the whole table is new, score all of it with `test_fraction=1`."
        if moved := int(((roles < own_roles) & (own_roles < NEW)).sum()):
            fate += f" {moved:,} lose their place in a held-out set, because the model has seen others of their unit."
        roles = self._without_unwanted_sets(roles)
        if not is_unchanged or not np.array_equal(roles, fresh):
            self._say(
                f"The data or its settings have changed since training, so the checkpoint's split is kept: "
                f"{size - is_new.sum():,} of {size:,} samples stay on the side that they, or their unit, had. "
                + fate.strip(),
                samples.drawn,
            )
        return roles

    def _divide_new_data(self, roles: np.ndarray, fresh: np.ndarray, *, is_edited: bool) -> np.ndarray:
        samples, is_new = self._samples, roles == NEW
        if is_edited:
            self._say(
                "These samples look like edited versions of the training data, but cannot be matched to it one by "
                f"one, so none is held out. Use the data as it was in training. {_SCORE_ALL}",
                samples.drawn,
            )
            return np.full_like(fresh, TRAIN)
        self._is_new_data = True
        if self._training or TEST not in samples.drawn:
            roles[is_new] = fresh if is_new.all() else samples.draw(self._draw, np.flatnonzero(is_new))
            fate = "They were divided afresh."
        else:
            roles[is_new], self._tests_all, fate = TEST, True, "They are all in the test set."
        if not is_new.all():
            fate += f" The exceptions are {(~is_new).sum():,} whose unit it has seen, which stay on that unit's side."
        self._say(
            f"The model has seen none of these {len(roles):,} samples. {fate} If they are converted or rounded "
            "copies of its training data, the scores are too high.",
            samples.drawn,
        )
        return self._without_unwanted_sets(roles)

    def _by_unit(self, roles: np.ndarray) -> np.ndarray:
        """Every sample of a unit takes the lowest role that the unit, or any of its samples, has had."""
        units, hashes = self._samples.data.train.units, self._samples.units
        if hashes is not None and self._earlier is not None:
            roles = np.minimum(roles, self._earlier.unit_roles(hashes[: len(roles)]))
        if units is None:
            return roles
        ids = units.unique(return_inverse=True)[1].numpy()
        lowest = np.full(ids.max() + 1, NEW, np.int8)
        np.minimum.at(lowest, ids, roles)
        return lowest[ids]

    def _without_unwanted_sets(self, roles: np.ndarray) -> np.ndarray:
        for role, fraction in ((VAL, self._draw.val_fraction), (TEST, self._draw.test_fraction)):
            if role not in self._samples.drawn or (fraction == 0 and self._training):
                roles[roles == role] = TRAIN
        return roles

    # Without one: a private model, or a checkpoint of the first format

    def _choose_draw(self, draw: Draw) -> Draw:
        if "draw" not in self._stored or self._keep_overlap:
            return draw
        trained = Draw(**self._stored["draw"])
        if self._training and draw.val_fraction == 0:
            trained = replace(trained, val_fraction=0)
        if trained != draw and not self._tests_all:
            settings = ", ".join(f"`{name}={value}`" for name, value in asdict(trained).items())
            self._say(f"The model was trained with {settings}, so these settings divide the data.", self._samples.drawn)
        return trained

    def _check_unchanged(self, fresh: np.ndarray) -> np.ndarray:
        stored, samples, is_private = self._stored, self._samples, "draw" in self._stored
        is_fitted = samples.source.was_fitted_on(self.fresh_train) if stored.get("encoders", True) else None
        if is_private:
            has_changed = is_fitted is False or stored["outline"] != self._outline()
        else:
            counts = strata(self.fresh_train).bincount(minlength=len(samples.data.class_names)).tolist()
            is_recounted = stored.get("class_counts") not in (None, counts) and not samples.source.is_benchmark
            has_changed = is_fitted is False or is_recounted
        owner = "A private checkpoint lists no samples" if is_private else "This older checkpoint lists no samples"
        if self._tests_all and not (is_fitted and not has_changed):
            self._say(f"{owner}, so nothing checked that the model has not been trained on these.", [TEST])
            return np.full_like(fresh, TEST)
        if self._tests_all:
            self._say("This is the table that the model was trained on, so only its test set is scored.", [TEST])
        elif has_changed and is_private and not self._keep_overlap:
            self._say(
                f"{owner}, and the data has changed since it was trained, so nothing can be held out. Use the data "
                f"as it was, or give a `test_source`. {_SCORE_ALL}",
                samples.drawn,
            )
            self._refuses = True
        elif has_changed and samples.drawn:
            self._doubt = (
                f"{owner}, and the data or its settings have changed since it was trained. The held-out sets were "
                "drawn again and may hold training samples, which makes the scores too high. Use the data as it was."
            )
        elif is_private and is_fitted is None and not samples.source.is_benchmark:
            self._say(
                f"{owner}. The data has the size that it had in training, but if its order has changed, as when "
                "files are renamed, the scores are too high. A test set of its own does not depend on the order.",
                samples.drawn,
            )
        return fresh

    def _outline(self) -> dict[str, Any]:
        """What decides the draw and is taken as public: the number of samples, and how they are grouped."""
        data, drawn = self._samples.data, self._samples.drawn
        return {
            "size": len(data.train),
            "groups": data.group_names,
            "units": data.train.units is not None,
            "drawn": drawn,
        }

    # The same sample on both sides

    @cached_property
    def _after_training(self) -> SampleRecord:
        samples = self._samples
        given = (np.full(len(split), role, np.int8) for role, split in samples.given.items())
        roles = np.concatenate([self._roles, *given])
        record = SampleRecord.of(
            samples.fingerprints, samples.labels, roles, divided=len(self._roles), units=samples.units
        )
        return record if self._earlier is None else record.after(self._earlier, is_unrelated=self._is_new_data)

    def _held_out(self, role: int) -> Split:
        samples = self._samples
        if role in samples.given:
            split = samples.given[role]
            start = len(self._roles) + (len(samples.given.get(VAL, ())) if role == TEST else 0)
            rows = np.arange(start, start + len(split))
        else:
            # Where all is tested nothing is trained or tuned, so `validate` may have its usual share too.
            is_shared = (self._tests_all and not self._training) & (self._roles == TEST) & (self._fresh == VAL)
            rows = np.flatnonzero(((self._roles == role) | is_shared) & (not self._refuses))
            split = samples.data.train.select(torch.from_numpy(rows))
        if not len(split) or (samples.source.is_benchmark and self._is_own_data()):
            return split
        units = None if samples.units is None else samples.units[rows]
        is_drawn = role in samples.drawn and not self._tests_all and (self._restores or self._earlier is None)
        return self._leave_out_seen(split, role, samples.fingerprints.select(rows), units, is_drawn=is_drawn)

    def _is_own_data(self) -> bool:
        """Whether the model, if there is one, was trained on this source as it is divided here."""
        earlier, size = self._earlier, len(self._samples.labels)
        return earlier is None or (self._restores and not self._tests_all and len(earlier.entries) == size)

    def _leave_out_seen(
        self, split: Split, role: int, samples: Fingerprints, units: np.ndarray | None, *, is_drawn: bool = False
    ) -> Split:
        record = self._after_training if self._training or self._earlier is None else self._earlier
        if is_drawn and not record.identify:
            # A draw treats equal rows like any others, so they are on both sides only by chance.
            return split
        is_seen, name = record.copies(samples, record.roles < role), _SET_NAMES[role]
        # Some protocols validate on the test set. That is the user's to choose, but not to overlook.
        if role == TEST and (is_tuned := self._in_given_val(samples)).any():
            is_seen &= ~is_tuned | record.copies(samples, record.roles == TRAIN)
            self._say(f"{_some(split, is_tuned, name)} are validation samples too, so they are not held out.", [role])
        if units is not None:
            is_seen |= record.unit_roles(units) < role
        if not is_seen.any():
            return split
        seen = f"{_some(split, is_seen, name)} are {'training' if role == VAL else 'training or validation'} samples"
        seen += " too" if units is None else " too, or of the same unit as one"
        # Data that consists of repeats has nothing else to draw, like a table of categories.
        if self._keep_overlap or (is_drawn and self._is_fresh and is_seen.all()):
            self._say(f"{seen}, so they are not held out and the scores are too high.", [role])
            return split
        self._say(f"{seen}, so they are not held out, and were left out. `keep_overlap=True` keeps them.", [role])
        return split.select(torch.from_numpy(np.flatnonzero(~is_seen)))

    def _in_given_val(self, others: Fingerprints) -> np.ndarray:
        size = len(self._samples.given.get(VAL, ()))
        val = self._samples.fingerprints.select(slice(len(self._roles), len(self._roles) + size))
        record = SampleRecord.of(val, np.zeros(size), np.full(size, VAL), divided=size)
        return record.copies(others, np.ones(size, bool))

    def _say(self, note: str, roles: Sequence[int]) -> None:
        for role in roles if note else ():
            self.notes[role].append(note.strip())


def _labels_in(split: Split) -> set[tuple[str, int]]:
    # Other tasks can be trained without some label, as long as they have samples.
    classes = split.targets if split.task == "multiclass" else torch.zeros(len(split))
    columns = {"class": classes} | ({} if split.groups is None else {"group": split.groups})
    return {(kind, label) for kind, labels in columns.items() for label in labels.unique().tolist()}


def _unit_hashes(split: Split, names: Sequence[str] | None) -> np.ndarray | None:
    if split.units is None or names is None:
        return None
    ids, places = split.units.unique(return_inverse=True)
    return text_hashes(names[unit] for unit in ids.tolist())[places.numpy()]


def _some(split: Split, are_meant: np.ndarray, name: str) -> str:
    example = printable(split.select(torch.tensor([are_meant.argmax()])).sample_names()[0])
    return f"{are_meant.sum():,} of the {len(split):,} {name} samples, such as {example!r},"
