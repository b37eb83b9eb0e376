"""Any DataModule, evaluated under corruption."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Unpack

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset

from lightning_robust._checks import one_of
from lightning_robust._lightning import checkpoint_being_restored, loader_source, restore_nested_hyperparameters
from lightning_robust._signatures import passes_arguments_to
from lightning_robust.batch import split_batch
from lightning_robust.callbacks._attached import attach, detach
from lightning_robust.callbacks._corruption import CorruptionEvaluation, CorruptionOptions
from lightning_robust.corruptions._corrupt import check_shape
from lightning_robust.corruptions._suite import DEFAULT_CORRUPTIONS, Suite
from lightning_robust.data._demographic import DemographicDataModule
from lightning_robust.data._released import ReleasedSuite
from lightning_robust.evaluation import LoaderView, named_loaders

_FORWARDED_HOOKS = (
    "prepare_data",
    "train_dataloader",
    "val_dataloader",
    "test_dataloader",
    "predict_dataloader",
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "on_exception",
    "state_dict",
    "load_state_dict",
)


@passes_arguments_to(CorruptionEvaluation)
class CorruptedDataModule(LightningDataModule):
    """Trains on the clean data of `datamodule`, and validates and tests on clean and on corrupted images.

    Its dataloaders are the clean ones. It puts a :class:`CorruptionEvaluation`, `evaluation`, on the Trainer of any
    LightningModule, unless the Trainer has one. `corrupted_dataloader` gives the same images for a loop of your own.
    Attributes, hooks and checkpointed state are those of `datamodule`.

    Released files are ``labels.npy`` and ``<corruption>.npy``, paired with the clean images by order, or ImageNet-C's
    ``<corruption>/<severity>/<class>/``, paired by name. Labels that disagree, as under shuffling, are refused.

    Args:
        datamodule: Any DataModule of images in [0, 1], text or audio. By default the digits, with stand-in groups.
        corruptions: Names from `corruptions.CORRUPTIONS`, or ``all``, or ``common`` for the first 15. For text and
            audio, these sets and the default stand for `TEXT_CORRUPTIONS` and `AUDIO_CORRUPTIONS`.
        severities: From 1 to 5; all five by default.
        released: The folder of CIFAR-10-C, CIFAR-100-C or ImageNet-C, to test on instead of generated images.
            `datamodule` must test on its clean images. The logged keys then start with ``released_``.
    """

    def __init__(
        self,
        # The first class lets the command line set an option of the default without naming its class.
        datamodule: DemographicDataModule | LightningDataModule | None = None,
        corruptions: str | Sequence[str] = DEFAULT_CORRUPTIONS,
        severities: int | Sequence[int] | None = None,
        *,
        released: str | Path | None = None,
        **kwargs: Unpack[CorruptionOptions],
    ) -> None:
        super().__init__()
        datamodule = DemographicDataModule() if datamodule is None else datamodule
        if not isinstance(datamodule, LightningDataModule) or isinstance(datamodule, CorruptedDataModule):
            raise TypeError(
                f"`datamodule` is a {type(datamodule).__module__}.{type(datamodule).__name__}. Pass a "
                "`lightning.pytorch.LightningDataModule` of clean images."
            )
        restore_nested_hyperparameters(datamodule)
        self.evaluation = CorruptionEvaluation(corruptions, severities, **kwargs)
        self.datamodule = datamodule
        if released is not None:
            self.evaluation._suite = ReleasedSuite(released, self.evaluation._suite)
        self.prepare_data_per_node = datamodule.prepare_data_per_node
        self.allow_zero_length_dataloader_with_multiple_devices = (
            datamodule.allow_zero_length_dataloader_with_multiple_devices
        )
        # Lightning skips the hooks that a DataModule does not define, which the bound methods themselves show.
        for hook in _FORWARDED_HOOKS:
            if getattr(type(self), hook) is getattr(LightningDataModule, hook):
                setattr(self, hook, getattr(datamodule, hook))

    def evaluation_callbacks(self) -> list[Callback]:
        """Those of `datamodule`, and `evaluation`."""
        return [*getattr(self.datamodule, "evaluation_callbacks", list)(), self.evaluation]

    def setup(self, stage: str | None = None) -> None:
        inner: Any = self.datamodule
        inner.setup(stage=stage)
        (suite := self.evaluation._suite).use_for(getattr(inner, "modality", None))
        if suite.modality == "image" and (shape := getattr(inner, "input_shape", None)) is not None:
            check_shape(shape)
        if isinstance(suite, ReleasedSuite) and stage != "predict":
            if stage not in (None, "test"):
                # Missing files should not come to light only after training.
                inner.setup(stage="test")
            view = LoaderView(self._clean_loader("test"))
            # The files are published in the dataset's order, whatever order a sampler lists.
            view = view.select(torch.tensor(view.rows).argsort()) if view.is_indexed else view
            suite.match(view.samples("`released`"))
        self._attach_callbacks()

    def teardown(self, stage: str) -> None:
        self.datamodule.teardown(stage=stage)
        self._detach_callbacks()

    def corrupted_dataloader(
        self, corruption: str, severity: int | None = None, *, split: Literal["val", "test"] = "test"
    ) -> DataLoader:
        """The images that `evaluation` scores, in batches like the clean ones. Call `setup` first.

        Args:
            corruption: One of this DataModule's corruptions.
            severity: One of its severities. Leave it out if there is only one, or one per group.
            split: Which clean dataloader to corrupt.
        """
        suite = self.evaluation._suite
        one_of("corruption", corruption, suite.corruptions)
        one_of("split", split, ("test",) if suite.is_released else ("val", "test"))
        level = suite.levels[0] if severity is None and len(suite.levels) == 1 else severity
        if level not in suite.levels:
            remedy = "Each group has its own, so leave it out" if None in suite.levels else f"Use one of {suite.levels}"
            raise ValueError(f"`severity` is {severity!r}. {remedy}.")
        self.evaluation._name_groups(self)
        clean = self._clean_loader(split)
        return DataLoader(
            _Numbered(LoaderView(clean).samples("`corrupted_dataloader`")),
            batch_size=clean.batch_size or 64,
            collate_fn=_CorruptingCollate(clean.collate_fn, suite, corruption, level),
            num_workers=clean.num_workers,
            pin_memory=clean.pin_memory,
        )

    def wrapped_datamodule(self) -> LightningDataModule:
        """The DataModule of the clean data."""
        return self.datamodule

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "datamodule" not in vars(self):
            raise AttributeError(name)
        return getattr(self.datamodule, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # The Trainer sets `trainer`, and its Tuner `batch_size`.
        inner, is_own = vars(self).get("datamodule"), name in vars(self) or hasattr(type(self), name)
        is_inner = not is_own and inner is not None and hasattr(inner, name)
        if is_inner or (name == "trainer" and inner is not None):
            setattr(inner, name, value)
        if not is_inner:
            super().__setattr__(name, value)

    def _clean_loader(self, split: str) -> Any:
        loaders = self.test_dataloader() if split == "test" else self.val_dataloader()
        return next(iter(named_loaders(loaders).values()))

    def _attach_callbacks(self) -> None:
        """This library's methods have done so already. Any other module would see clean images alone."""
        trainer: Any = self.trainer
        if trainer is None or trainer.datamodule is not self or trainer.state.fn is None:
            return
        self._detach_callbacks()
        if not any(isinstance(callback, _InnerState) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _InnerState())
        # A Trainer keeps its last DataModule when it is given dataloaders, which may be corrupted already.
        if loader_source(trainer, trainer.state.fn.value).instance is not self:
            return
        attach(trainer, self.evaluation_callbacks(), first=True)
        if self.evaluation not in trainer.callbacks:
            warnings.warn(
                "The Trainer has a CorruptionEvaluation, so the corruptions and options of CorruptedDataModule are "
                "not used. Keep one of the two.",
                stacklevel=2,
            )

    def _detach_callbacks(self) -> None:
        trainer: Any = self.trainer
        if trainer is not None:
            kinds = tuple(type(callback) for callback in self.evaluation_callbacks())
            detach(trainer, [callback for callback in trainer.callbacks if isinstance(callback, kinds)])


class _InnerState(Callback):
    """Lightning files a DataModule's state under its class's name. This files it under the inner one's too.

    A checkpoint written with either of the two then restores the other. It stays on the Trainer, for later saves.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Callbacks are not shown a checkpoint that holds weights only.
        self._hook = pl_module.register_load_state_dict_post_hook(_restore_inner_state)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._hook.remove()
        del self._hook

    def on_save_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        data = trainer.datamodule
        if isinstance(data, CorruptedDataModule) and type(data).__qualname__ in checkpoint:
            checkpoint[type(data.datamodule).__qualname__] = checkpoint[type(data).__qualname__]


def _restore_inner_state(module: Any, _keys: Any) -> None:
    data, checkpoint = checkpoint_being_restored(module)
    is_ours_to_restore = isinstance(data, CorruptedDataModule) and type(data).__qualname__ not in checkpoint
    if is_ours_to_restore and (name := type(data.datamodule).__qualname__) in checkpoint:
        data.load_state_dict(checkpoint[name])


class _Numbered(Dataset):
    """Pairs each sample with its index, from which its corruption is drawn."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return index, self.samples[index]


@dataclass(frozen=True)
class _CorruptingCollate:
    collate: Callable[[list[Any]], Any]
    suite: Suite
    corruption: str
    level: int | None

    def __call__(self, numbered: list[tuple[int, Any]]) -> Any:
        batch = self.collate([sample for _, sample in numbered])
        clean, positions = split_batch(batch), torch.tensor([index for index, _ in numbered])
        images = self.suite.images(clean, positions, self.corruption, self.level)
        if isinstance(batch, Mapping):
            return {key: images if value is clean.inputs else value for key, value in batch.items()}
        return images, *batch[1:]
