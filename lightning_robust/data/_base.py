"""From a source to dataloaders."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerStatus
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust._distributed import rank, world_size
from lightning_robust._passes import forked_rng
from lightning_robust._signatures import show_shared_arguments
from lightning_robust._splits import TEST, VAL
from lightning_robust.data._augmentation import MIXINGS, CropAndFlip, EachSample, MixingCollate
from lightning_robust.data._division import Division, Draw, Samples
from lightning_robust.data._hold_out import is_balanced
from lightning_robust.data._local_files import local_path
from lightning_robust.data._sampler import BALANCED_SAMPLINGS, BalancedSampler, seed_worker
from lightning_robust.data._targets import WITH_CLASSES, class_counts
from lightning_robust.data._transfer import transfer_split
from lightning_robust.data._validation import check_source, checked_data, require_every_class
from lightning_robust.data.sources import Digits, Source, SourceData, Split
from lightning_robust.data.sources._feature_source import FeatureSource
from lightning_robust.data.sources._images import without_damaged
from lightning_robust.data.sources._split import collate_stacked, sample_shape
from lightning_robust.protocols import is_private

# The list comes first, or jsonargparse takes it for one module when it saves a config, and loses it.
Transforms = list[nn.Module | Callable[[Tensor], Tensor]] | nn.Module | Callable[[Tensor], Tensor]

# Format 1 has no split.
_FORMAT_VERSION = 2


class DataOptions(TypedDict, total=False):
    """The keywords of `SourceDataModule`, for editors to offer in its subclasses."""

    batch_size: int
    eval_batch_size: int | None
    val_fraction: float
    test_fraction: float
    seed: int
    keep_overlap: bool
    augmentation: bool | Transforms | None
    eval_transform: Transforms | None
    mixing: Literal["mixup", "cutmix", "both"] | None
    mixing_alpha: float
    sampling: Literal["shuffle", "class_balanced", "group_balanced", "group_class_balanced"]
    test_source: Source | None
    test_names: dict[str, str | None] | None
    predict_path: str | Path | None
    skip_damaged: bool
    num_workers: int
    persistent_workers: bool
    pin_memory: bool | None


class SourceDataModule(LightningDataModule):
    """Serves a source as it is. After `setup` it declares the facts that methods ask for.

    `train_set`, `val_set` and `test_set` then hold the samples, without augmentation. A trained module brings its
    split along, so that what it has seen stays out of the held-out sets however the data has changed.

    Args:
        source: The dataset; the digits by default.
        batch_size: Samples per batch and rank.
        eval_batch_size: The same outside training; `batch_size` by default.
        val_fraction: The share of the training data held out if the source has no validation set. With 0,
            `fit` runs without validation.
        test_fraction: The share held out, first, if the source has no test set. With 1, every sample that the
            model has not seen is tested, and there is nothing to train on.
        seed: Decides which samples are held out for validation, and which a protocol keeps.
        keep_overlap: Keep held-out samples that were trained on, and draw the split whatever the checkpoint says.
        augmentation: True for the standard crop and flip of images, False for none, or transforms for one sample.
            Masks move with their images.
        eval_transform: Transforms for one sample, applied everywhere but under your own `augmentation`.
        mixing: Mix each training batch with MixUp, CutMix, or one of the two at random.
        mixing_alpha: The parameter of the Beta distribution that the mixing weight comes from.
        sampling: Shuffle, or draw each class, group, or pair of group and class equally often. A sample with
            several labels, or a mask, counts as its rarest class.
        test_source: A second dataset to test on. Its classes and groups are matched by name.
        test_names: New names for classes and groups of `test_source`. Those mapped to None are left out.
        predict_path: New samples for `predict`, which otherwise reads the test set.
        skip_damaged: Leave out files of `predict_path` that cannot be read, and list them in `skipped` and in a
            warning. Otherwise the first is an error.
        num_workers: Worker processes per dataloader.
        persistent_workers: Keep workers between epochs. A resumed run then draws other augmentations.
        pin_memory: By default, on when the trainer runs on CUDA.
    """

    train_set: Split
    val_set: Split
    test_set: Split
    task: str
    modality: str
    class_names: list[str]
    num_classes: int
    input_shape: tuple[int, ...]
    class_counts: Tensor
    group_names: list[str] | None
    num_groups: int | None
    group_counts: Tensor | None
    group_class_counts: Tensor | None
    group_attributes: dict[str, list[str]] | None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        show_shared_arguments(cls)

    def __init__(
        self,
        source: Source | None = None,
        *,
        batch_size: int = 64,
        eval_batch_size: int | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        seed: int = 0,
        keep_overlap: bool = False,
        augmentation: bool | Transforms | None = True,
        eval_transform: Transforms | None = None,
        mixing: Literal["mixup", "cutmix", "both"] | None = None,
        mixing_alpha: float = 1.0,
        sampling: Literal["shuffle", "class_balanced", "group_balanced", "group_class_balanced"] = "shuffle",
        test_source: Source | None = None,
        test_names: dict[str, str | None] | None = None,
        predict_path: str | Path | None = None,
        skip_damaged: bool = False,
        num_workers: int = 0,
        persistent_workers: bool = False,
        pin_memory: bool | None = None,
    ) -> None:
        super().__init__()
        self.source = Digits() if source is None else check_source("source", source)
        self.sample_rate = _sample_rate(self.source)
        self.batch_size = whole_number("batch_size", batch_size)
        self.eval_batch_size = None if eval_batch_size is None else whole_number("eval_batch_size", eval_batch_size)
        self.val_fraction = number("val_fraction", val_fraction, at_least=0, below=1)
        self.test_fraction = number("test_fraction", test_fraction, at_least=0, at_most=1)
        self.seed = whole_number("seed", seed, at_least=0, at_most=2**62)
        self.keep_overlap = keep_overlap
        self.augmentation, self.eval_transform = augmentation, eval_transform
        self._own_augmentation = None
        if augmentation is not None and not isinstance(augmentation, bool):
            self._own_augmentation = EachSample("augmentation", augmentation)
        self._eval_transform = None if eval_transform is None else EachSample("eval_transform", eval_transform)
        self.mixing = None if mixing is None else one_of("mixing", mixing, MIXINGS)
        self.mixing_alpha = number("mixing_alpha", mixing_alpha, above=0)
        self.sampling = one_of("sampling", sampling, ("shuffle", *BALANCED_SAMPLINGS))
        self.test_source = None if test_source is None else check_source("test_source", test_source)
        if test_names and test_source is None:
            raise ValueError("`test_names` renames the classes and groups of `test_source`. Give one, or leave it out.")
        self.test_names, self.predict_path = test_names, predict_path
        self.skip_damaged = skip_damaged
        self.skipped: list[str] = []
        self.num_workers = whole_number("num_workers", num_workers, at_least=0)
        self.persistent_workers, self.pin_memory = persistent_workers, pin_memory
        self._is_set_up = self._is_restored = self._trains = self._scores_only = False
        self._loaded: dict[str, Samples] = {}
        self._divisions: dict[str, Division] = {}
        # The split of the model at hand, and the one that training on these sets has made of it.
        self._kept: Mapping[str, Any] | None = None
        self._recorded: dict[str, Any] | None = None
        self._warned: set[str] = set()

    def select_training(self, train: Split) -> Split:
        """The protocol: which of the training samples to keep, once validation is held out."""
        return train

    def holds_out_validation(self) -> bool:
        """Whether the validation set was drawn from the training data. Known after `setup`."""
        return "source" in self._loaded and VAL in self._loaded["source"].drawn

    def keep_split(self, split: Mapping[str, Any] | None, *, training: bool) -> None:
        """Hold out nothing that the model with this `record_split` has seen; None for a new model.

        Args:
            split: The model's record.
            training: Whether it will be trained further, in which case data that is new to it is not all tested.
        """
        if split is not None and split == self._recorded:
            return
        # Once data is divided for training on, it must not all be tested afterwards.
        training = training or (self._trains and split == self._kept)
        has_changed = split != self._kept or (split is not None and training != self._trains)
        self._kept, self._trains, self._recorded = split, training, None
        if has_changed:
            self._set_up_again()

    def record_split(self, *, private: bool) -> dict[str, Any]:
        """What a model that is trained on `train_set` must remember, as plain values. Call `setup` first."""
        if private or self._recorded is None or "samples" not in self._recorded["source"]:
            self._recorded = {name: division.record(private=private) for name, division in self._divisions.items()}
        return self._recorded

    def split_notes(self, split: Literal["val", "test"]) -> list[str]:
        """What was done to keep that set held out, and what could not be checked. Call `setup` first."""
        role = VAL if split == "val" else TEST
        return [
            note if name == "source" else f"In `{name}`: {note}"
            for name, division in self._divisions.items()
            for note in division.notes[role]
        ]

    def stores_training_values(self) -> bool:
        """Whether its state holds something that was fitted on the training samples. Known after `setup`."""
        source = self.source
        if isinstance(source, FeatureSource):
            return source.fit_on is None and bool(source.feature_names)
        return type(source).fit is not Source.fit and bool(source.state_dict())

    def withhold_rare_values(self, *, withhold: bool) -> None:
        """Keep the values of single records out of a table's encoders, or no longer. Call `setup` first."""
        source = self.source
        if not isinstance(source, FeatureSource) or not self._is_set_up:
            return
        if source.withhold_rare_values(self._divisions["source"].fresh_train, withhold=withhold):
            # Rows are recognised by their encoded values.
            samples = Samples(source, self._loaded["source"].data, same_per_class=self._is_balanced)
            self._loaded, self._recorded = {"source": samples}, None
            self._set_up_again()

    def prepare_data(self) -> None:
        if self.trainer is None or not self._predicts_new_samples(self.trainer.state.fn):
            self._download()

    def setup(self, stage: str | None = None) -> None:
        """Read the source and divide it, once. New samples to predict need none of it, given a checkpoint."""
        if self._predicts_new_samples(stage):
            return
        if self._is_running() and self._recorded is None:
            self.keep_split(self._kept, training=self._is_running("fit"))
        if not self._is_set_up:
            with forked_rng(torch.device("cpu")):
                self._make_sets()
            if self._scores_only:
                self.train_set = self.train_set.select(torch.arange(0))
                self.class_counts = self.group_counts = self.group_class_counts = None  # type: ignore[assignment]
            self._is_set_up = True
        # Under a Trainer, a checkpoint's split may be yet to come.
        if not self._is_running():
            self._warn(self.split_notes("val") + self.split_notes("test"))

    def train_dataloader(self) -> DataLoader:
        self._require_training_samples()
        if self._is_running("fit"):
            self._warn(self.split_notes("val") + self.split_notes("test"))
            self.record_split(private=is_private(self.trainer.lightning_module))  # type: ignore[union-attr]
        split = self._augmented()
        sampler = None if self.sampling == "shuffle" else BalancedSampler(self.train_set, self.sampling)
        per_rank = math.ceil(len(split) / world_size())
        options: dict[str, Any] = {"sampler": sampler}
        if self.mixing is not None:
            options["collate_fn"] = MixingCollate(self.mixing, self.mixing_alpha, self.num_classes)
        loader: Any = self._loader(
            split,
            shuffle=sampler is None,
            batch_size=self.batch_size,
            # BatchNorm cannot train on a single sample. Shuffling leaves out another one each epoch.
            drop_last=per_rank > 1 and per_rank % self.batch_size == 1,
            **options,
        )
        # A module that is given this loader alone must still learn the encoders and the split.
        loader.wrapped_datamodule = self._itself
        return loader

    def plain_train_dataloader(self) -> DataLoader:
        """The training samples in order, without augmentation, mixing or resampling, for scoring them."""
        self._require_training_samples()
        return self._loader(self.train_set)

    def val_dataloader(self) -> Any:
        notes = self.split_notes("val")
        if not len(self.val_set) and self.trainer is not None and self.trainer.state.fn == "validate":
            remedy = " ".join(notes) or "Train and validate with `val_fraction` above 0."
            raise ValueError(f"There are no validation samples. {remedy}")
        self._warn(notes)
        return self._loader(self.val_set) if len(self.val_set) else []

    def test_dataloader(self) -> Any:
        return self._loader(self._test_samples())

    def predict_dataloader(self) -> DataLoader:
        if self.predict_path is None:
            return self._loader(self._test_samples())
        if not self._is_set_up and not self._is_restored:
            self._download()
            self.setup()
        samples = self.source.load_unlabelled(local_path(self.predict_path))
        if self.skip_damaged:
            samples, self.skipped = without_damaged(samples)
            if self.skipped:
                kind = "clip" if self.source.modality == "audio" else "image"
                warnings.warn("\n".join([f"Skipped {len(self.skipped):,} {kind}(s):", *self.skipped]), stacklevel=2)
        return self._loader(samples.transformed(self._eval_transform))

    def state_dict(self) -> dict[str, Any]:
        """What the source learned, such as a table's encoders, and under a Trainer the model's split."""
        state = {
            "format_version": _FORMAT_VERSION,
            "source_class": type(self.source).__qualname__,
            "source": self.source.state_dict(),
        }
        split = self._recorded or self._kept
        if split is None or self.trainer is None:
            return state
        lists_samples = any("samples" in part for part in split.values())
        uses_opacus = any(type(optimizer).__module__.startswith("opacus.") for optimizer in self.trainer.optimizers)
        is_secret = uses_opacus or is_private(self.trainer.lightning_module)
        return state if lists_samples and is_secret else {**state, "split": split}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("format_version") not in range(1, _FORMAT_VERSION + 1):
            raise ValueError("The checkpoint's data state has a format that this version cannot read. Upgrade it.")
        # Lightning restores after `setup`, whose result depends on this state.
        was_set_up = self._is_set_up
        are_tables = "encodings" in state_dict["source"] and isinstance(self.source, FeatureSource)
        if state_dict["source_class"] == type(self.source).__qualname__ or are_tables:
            if state_dict["source"] != self.source.state_dict():
                self._loaded, self._is_set_up, self._recorded = {}, False, None
            self.source.load_state_dict(state_dict["source"])
            self._is_restored = True
        if "split" in state_dict:
            self.keep_split(state_dict["split"], training=self._is_running("fit"))
        if was_set_up and not self._is_set_up:
            self.setup()

    def _itself(self) -> "SourceDataModule":
        return self

    def _set_up_again(self) -> None:
        if self._is_set_up:
            self._is_set_up = False
            self.setup()

    def _is_running(self, stage: str | None = None) -> bool:
        state = None if self.trainer is None else self.trainer.state
        return state is not None and state.status == TrainerStatus.RUNNING and stage in (None, state.fn)

    def _warn(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._warned:
                self._warned.add(note)
                warnings.warn(note, stacklevel=3)

    def _predicts_new_samples(self, stage: str | None) -> bool:
        return stage == "predict" and self.predict_path is not None

    def _download(self) -> None:
        self.source.download()
        if self.test_source is not None:
            self.test_source.download()

    def _make_sets(self) -> None:
        self._divisions, self._warned = {}, set()
        if "source" not in self._loaded:
            data = checked_data(self.source)
            is_single = data.train.task == "multiclass"
            self._is_balanced = is_single and is_balanced(class_counts(data.train, len(data.class_names)))
            self._loaded["source"] = Samples(self.source, data, same_per_class=self._is_balanced)
        data = grouped = self._loaded["source"].data
        # A language model's task has no classes to declare.
        self.class_names, self.num_classes = list(data.class_names) or None, len(data.class_names) or None  # type: ignore[assignment]
        self.task = data.train.task
        division = self._divide("source", self._checked_protocol)
        self._scores_only = not division.is_trainable
        # Data that only serves for scoring is described as a fresh run would find it.
        train, test = division.fresh_train if self._scores_only else division.train, division.test
        if self.test_source is not None:
            theirs = self._read_second(self.test_source, data)
            self.test_source.fit(theirs.train)
            test = division.without_seen(transfer_split(theirs, data, self.test_names or {}), theirs.unit_names)
            grouped = data if data.group_names else theirs
        self.group_names, self.group_attributes = grouped.group_names, grouped.group_attributes
        self.train_set, self.val_set, self.test_set = (
            split.transformed(self._eval_transform) for split in (train, division.val, test)
        )
        self._before_eval_transform = train
        self._declare_facts()
        self._check_training_options()

    def _divide(self, name: str, protocol: Callable[[Split], Split] = lambda split: split) -> Division:
        self._divisions[name] = Division(
            self._loaded[name],
            Draw(self.test_fraction, self.val_fraction, self.seed),
            (self._kept or {}).get(name),
            training=self._trains,
            keep_overlap=self.keep_overlap,
            protocol=protocol,
        )
        return self._divisions[name]

    def _checked_protocol(self, train: Split) -> Split:
        train = self.select_training(train)
        require_every_class(train, self.class_names)
        return train

    def _require_training_samples(self) -> None:
        if self._scores_only:
            cause = " ".join(self.split_notes("test")) or "Set `test_fraction` below 1."
            raise ValueError(f"This data has no training samples for some of its classes or groups. {cause}")

    def _read_second(self, second: Source, data: SourceData) -> SourceData:
        if (second.modality, _sample_rate(second)) != (self.source.modality, self.sample_rate):
            raise ValueError("The two sources differ in their kind of inputs or in `sample_rate`. Give them the same.")
        is_table = len(sample_shape(data.train)) == 1
        if is_table and (encoders := self.source.state_dict()):
            if type(second) is not type(self.source):
                raise ValueError(
                    f"`test_source` is a {type(second).__name__}, which cannot encode its rows as the training "
                    f"{type(self.source).__name__} does. Use the same class for both."
                )
            second.load_state_dict(encoders)
        return checked_data(second, for_training=False)

    def _declare_facts(self) -> None:
        train, groups, has_classes = self.train_set, self.train_set.groups, self.task in WITH_CLASSES
        self.input_shape = sample_shape(train)
        self.modality = self.source.modality or {0: "text", 3: "image"}.get(len(self.input_shape), "table")
        self.class_counts = class_counts(train, self.num_classes) if has_classes else None  # type: ignore[assignment]
        self.num_groups = self.group_counts = self.group_class_counts = None
        if groups is not None and self.group_names is not None:
            self.num_groups = len(self.group_names)
            self.group_counts = groups.bincount(minlength=self.num_groups)
            if has_classes:
                members = groups.argsort().split(self.group_counts.tolist())
                self.group_class_counts = torch.stack(
                    [class_counts(train.select(rows), self.num_classes) for rows in members]
                )

    def _check_training_options(self) -> None:
        if self.mixing is not None and len(self.input_shape) != 3:
            raise ValueError(f"`mixing` needs images, and the samples have shape {self.input_shape}. Leave it out.")
        if self.mixing is not None and self.task != "multiclass":
            raise ValueError(f"`mixing` needs one class per image, and this data is for {self.task}. Leave it out.")
        if self.sampling != "shuffle":
            BalancedSampler(self.train_set, self.sampling)
        if (shape := sample_shape(self._augmented())) != self.input_shape:
            raise ValueError(
                f"`augmentation` makes samples of shape {shape}, but other samples have {self.input_shape}. "
                "Change the source's `size`, or give an `eval_transform` that ends at the same shape."
            )

    def _augmented(self) -> Split:
        if self._own_augmentation is not None:
            plain = self.train_set if self._eval_transform is None else self._before_eval_transform
            return plain.transformed(self._own_augmentation)
        if self.augmentation and len(self.input_shape) == 3:
            return self.train_set.transformed(CropAndFlip(flip=self.source.mirror_keeps_label))
        return self.train_set

    def _test_samples(self) -> Split:
        notes = self.split_notes("test")
        if not len(self.test_set):
            remedy = " ".join(notes) or "Set `test_fraction` above 0, or give a `test_source`."
            raise ValueError(f"There are no test samples. {remedy}")
        self._warn(notes)
        return self.test_set

    def _loader(self, split: Split, *, shuffle: bool = False, **options: Any) -> DataLoader:
        on_cuda = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        defaults: dict[str, Any] = {
            "batch_size": self.eval_batch_size or self.batch_size,
            "collate_fn": collate_stacked,
            "num_workers": self.num_workers,
            "persistent_workers": self.persistent_workers and self.num_workers > 0,
            "pin_memory": on_cuda if self.pin_memory is None else self.pin_memory,
            "worker_init_fn": partial(seed_worker, rank()),
        }
        return DataLoader(split, shuffle=shuffle, **{**defaults, **options})


def _sample_rate(source: Source) -> int | None:
    return source.sample_rate if source.modality == "audio" else None
