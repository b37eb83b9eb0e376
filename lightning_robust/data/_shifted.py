"""Train on one domain, and meet another at deployment."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_robust._checks import whole_number
from lightning_robust._passes import forked_rng
from lightning_robust.data._base import DataOptions, SourceDataModule
from lightning_robust.data._division import Samples
from lightning_robust.data._local_files import local_path
from lightning_robust.data._transfer import transfer_split
from lightning_robust.data._validation import check_source
from lightning_robust.data.sources import Source, SourceData, Split
from lightning_robust.data.sources._split import collate_stacked, sample_shape
from lightning_robust.nuisance import LightingShift


class ShiftedDataModule(SourceDataModule):
    """A source and a second domain, scored side by side as ``accuracy`` and ``shifted_accuracy``.

    The second domain is the source under `shift`, or `shifted_source`, or the files in `shifted_path`. Methods
    reach its training samples through `shifted_dataloader` and `paired_dataloader`, never its validation or
    test samples.

    Args:
        source: The dataset to train on; the digits by default.
        shift: Maps a batch to a shifted batch, drawing from torch's generator. Each sample gets one fixed draw,
            whatever the batch size, worker or rank. :class:`~lightning_robust.nuisance.LightingShift` by default.
        shifted_source: A second dataset with the same class names. Its images are resized to the source's.
        shifted_path: Unlabelled samples in the source's format. There is then no shifted score.
        labelled: False hides the labels of the second domain's training samples, as -1.
        shifted_samples: Keep this many of the second domain's training samples. All by default.
        train_on_shifted: Add those samples to the training set, with the two domains as its groups.
    """

    shifted_train_set: Split
    shifted_val_set: Split | None
    shifted_test_set: Split | None

    def __init__(
        self,
        source: Source | None = None,
        *,
        shift: nn.Module | Callable[[Tensor], Tensor] | None = None,
        shifted_source: Source | None = None,
        shifted_path: str | Path | None = None,
        labelled: bool = True,
        shifted_samples: int | None = None,
        train_on_shifted: bool = False,
        **kwargs: Unpack[DataOptions],
    ) -> None:
        super().__init__(source, **kwargs)
        given = sum(option is not None for option in (shift, shifted_source, shifted_path))
        if given > 1:
            raise ValueError("Give one of `shift`, `shifted_source` and `shifted_path`: each is the second domain.")
        if shift is not None and not callable(shift):
            raise TypeError(f"`shift` is a {type(shift).__name__}. Pass a callable that maps a batch to a batch.")
        if train_on_shifted and (shifted_path is not None or not labelled):
            raise ValueError("`train_on_shifted` needs the second domain's labels. For unlabelled data use CORAL.")
        if train_on_shifted and self._own_augmentation is not None and self._eval_transform is not None:
            raise ValueError(
                "With `train_on_shifted`, your `augmentation` would run on top of `eval_transform`. Leave one out, "
                "and resize in the source or normalise in the network."
            )
        self.shift = shift if given else LightingShift()
        self.shifted_source = None if shifted_source is None else check_source("shifted_source", shifted_source)
        self.shifted_path, self.labelled, self.train_on_shifted = shifted_path, labelled, train_on_shifted
        self.shifted_samples = None if shifted_samples is None else whole_number("shifted_samples", shifted_samples)

    def _make_sets(self) -> None:
        super()._make_sets()
        if isinstance(self.shift, LightingShift) and self.modality in ("text", "audio"):
            raise ValueError(
                f"The default shift is for images. For {self.modality}, give a `shift` or a second source."
            )
        if self.train_on_shifted and (self.modality == "text" or self.task == "segmentation"):
            raise ValueError("`train_on_shifted` serves neither text nor masks. Join the two tables, with a `group`.")
        if self.shift is not None and self.task == "segmentation" and self._eval_transform is not None:
            raise ValueError("With masks, `shift` cannot follow an `eval_transform`. Resize in the source instead.")
        train, self.shifted_val_set, self.shifted_test_set = self._second_domain()
        order = torch.randperm(len(train), generator=torch.Generator().manual_seed(self.seed))
        kept = order[: self.shifted_samples].sort().values
        train = train.select(kept)
        self.shifted_train_set = train if self.labelled else _unlabelled(train)
        self._originals = None if self.shift is None else self.train_set.select(kept)
        if len(train) and (shape := sample_shape(train)) != self.input_shape:
            raise ValueError(f"The second domain's samples have shape {shape}, not {self.input_shape}. Resize them.")
        if self.train_on_shifted:
            self._join_domains()

    def shifted_dataloader(self) -> DataLoader:
        """The second domain's training samples."""
        return self._loader(self.shifted_train_set, shuffle=True, batch_size=self.batch_size)

    def paired_dataloader(self) -> DataLoader:
        """Batches of (original, shifted): training samples without and with the shift."""
        if self._originals is None:
            raise ValueError(
                "Two datasets have no pairs, and differences between unrelated samples contain the signal itself. "
                "Use DomainEstimator, which aligns their classes."
            )
        if self.modality == "text":
            raise ValueError("Pairs are differences of inputs, which text does not have. Use `shifted_dataloader`.")
        pairs = Split(_Pairs(self._originals, self.shifted_train_set), torch.full((len(self._originals),), -1))
        return self._loader(pairs, batch_size=self.batch_size, collate_fn=_collate_pairs)

    def val_dataloader(self) -> Any:
        return self._beside(super().val_dataloader(), self.shifted_val_set)

    def test_dataloader(self) -> Any:
        return self._beside(super().test_dataloader(), self.shifted_test_set)

    def _beside(self, clean: Any, shifted: Split | None) -> Any:
        has_both = isinstance(clean, DataLoader) and shifted is not None and len(shifted)
        return {"clean": clean, "shifted": self._loader(shifted)} if has_both else clean  # type: ignore[arg-type]

    def _download(self) -> None:
        super()._download()
        if self.shifted_source is not None:
            self.shifted_source.download()

    def _second_domain(self) -> tuple[Split, Split | None, Split | None]:
        if self.shifted_path is not None:
            unlabelled = self.source.load_unlabelled(local_path(self.shifted_path))
            return unlabelled.transformed(self._eval_transform), None, None
        if self.shifted_source is None:
            train, val, test = (
                Split(_Shifted(split, self.shift, stream), split.targets, split.groups, task=split.task)  # type: ignore[arg-type]
                for stream, split in enumerate((self.train_set, self.val_set, self.test_set))
            )
            return train, val, test
        ours = SourceData(train=self._before_eval_transform, class_names=self.class_names or [])
        if "shifted_source" not in self._loaded:
            theirs = self._read_second(self.shifted_source, ours)
            if not len(theirs.train):
                raise ValueError(
                    "`shifted_source` has no training samples. To test on it alone, give it as `test_source`."
                )
            given = replace(theirs, val=theirs.val or None, test=theirs.test or None)
            self._loaded["shifted_source"] = Samples(self.shifted_source, given)
        theirs, division = self._loaded["shifted_source"].data, self._divide("shifted_source")

        def fitted(part: Split) -> Split:
            adapted = transfer_split(replace(theirs, test=part), ours, {}) if len(part) else part
            return adapted.transformed(self._eval_transform)

        return fitted(division.train), fitted(division.val), fitted(division.test)

    def _join_domains(self) -> None:
        first, second = self.train_set, self.shifted_train_set
        domains = torch.tensor([0] * len(first) + [1] * len(second))
        joined = _Joined(first, second, repeats_records=isinstance(second.inputs, _Shifted))
        units = None
        if first.units is not None or second.units is not None:
            # Private training states units that repeat. The two domains number theirs separately.
            ids = [torch.arange(len(part)) if part.units is None else part.units for part in (first, second)]
            units = 2 * torch.cat(ids) + domains
        self.train_set = Split(joined, torch.cat([first.targets, second.targets]), domains, units, task=first.task)
        self._before_eval_transform = self.train_set
        self.group_names, self.group_attributes = ["clean", "shifted"], None
        self._declare_facts()
        # The source's own groups would be mistaken for the domains.
        for name in ("val_set", "test_set", "shifted_val_set", "shifted_test_set"):
            setattr(self, name, replace(getattr(self, name), groups=None))


def _unlabelled(split: Split) -> Split:
    return replace(split, targets=torch.full((len(split),), -1), task="multiclass")


class _Shifted:
    """The inputs of `split`, each under a draw of `shift` that depends on its position alone."""

    def __init__(self, split: Split, shift: Callable[[Tensor], Tensor], stream: int) -> None:
        self._split, self._shift, self._stream = split, shift, stream

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, rows: Tensor) -> Any:
        inputs, shifted = self._split.batch(rows)[0], []
        with forked_rng(torch.device("cpu")):
            for place, row in enumerate(rows.tolist()):
                torch.default_generator.manual_seed(3 * row + self._stream)
                shifted.append(self._shift(inputs[place : place + 1]))
        if not isinstance(inputs, Tensor):
            return [text for texts in shifted for text in texts]
        return torch.cat(shifted) if shifted else inputs


class _Joined:
    """The inputs of `first`, then those of `second`."""

    def __init__(self, first: Split, second: Split, *, repeats_records: bool = False) -> None:
        self._first, self._second = first, second
        # Read by private training, which must refuse a record that comes twice.
        self.repeats_records = repeats_records

    def __len__(self) -> int:
        return len(self._first) + len(self._second)

    def __getitem__(self, rows: Tensor) -> Tensor:
        is_first = rows < len(self._first)
        parts = ((self._first, rows[is_first]), (self._second, rows[~is_first] - len(self._first)))
        stacked = torch.cat([split.batch(own)[0] for split, own in parts if len(own)])
        return stacked[(~is_first).argsort(stable=True).argsort()]


class _Pairs(_Joined):
    """Each input of `first` stacked with the one of `second` at its position."""

    def __len__(self) -> int:
        return len(self._first)

    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.stack([self._first.batch(rows)[0], self._second.batch(rows)[0]], 1)


def _collate_pairs(samples: Any) -> tuple[Tensor, ...]:
    return collate_stacked(samples)[0].unbind(1)
