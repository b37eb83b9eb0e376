"""One module trained with one seed, and scored. What is on disk is never done again."""

import json
import logging
import pickle
import random
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_robust._distributed import world_size
from lightning_robust._files import replacing, write_json
from lightning_robust.config._specs import build_trainer
from lightning_robust.protocols import is_private

FORMAT_VERSION = 1
DEFAULT_EPOCHS = 30
#: A resumed run keeps all three, unless one of them is given.
LENGTH_OPTIONS = ("max_epochs", "max_steps", "max_time")
_SECONDS_BETWEEN_SAVES = 20
_QUIET_TRAINER = {
    "devices": 1,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
Data = LightningDataModule | Mapping[str, Any]


@dataclass
class Trial:
    """Trains a module quietly on one device, and leaves the caller's random state as it was.

    Attributes:
        model: A module, which is trained in place, or a function that makes one once the seed is set.
        data: A DataModule, loaders under ``train``, ``val`` and ``test``, or a function that makes either.
        trainer: Options of Lightning's Trainer. Training lasts 30 epochs unless they say otherwise.
        seed: None goes on from the present random state.
        folder: Keeps the weights and the scores, and the last saved epoch of an interrupted fit. Whatever is there
            is taken as this trial's, so its name must change with the settings. None keeps nothing.
        callbacks: Added to the Trainer's as they are. Those among its options are copied.
    """

    model: LightningModule | Callable[[], LightningModule]
    data: Data | Callable[[], Data]
    trainer: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    seed: int | None = 0
    folder: Path | None = None
    callbacks: Sequence[Callback] = ()
    _figures: dict[str, float] | None = field(default=None, init=False)

    def fit(self) -> LightningModule:
        """The trained module."""
        with quiet(), isolate_rng():
            if self._figures is None and (figures := self._stored_fit()) is not None:
                checkpoint = torch.load(self._path("final.ckpt"), map_location="cpu", weights_only=True)
                self._module.on_load_checkpoint(checkpoint)
                self._module.load_state_dict(checkpoint["state_dict"])
                self._figures = figures
            if self._figures is None:
                self._figures = self._train()
        return self._module

    def scores(self, stage: str) -> dict[str, float]:
        """What ``val`` or ``test`` logs, without its prefix, with the fit's ``seconds`` and any ``epsilon``."""
        if (scores := self.stored_scores(stage)) is None:
            figures = self._figures or self._stored_fit()
            if figures is None:
                self.fit()
            logged = self.evaluate(stage)
            if not logged:
                raise ValueError(f"The data has no {stage} split to score. Hold one out, or choose another `stage`.")
            scores = {key.removeprefix(f"{stage}/"): value for key, value in logged.items()}
            scores |= figures or self._figures or {}
            self._store(stage, scores)
        return scores

    def stored_scores(self, stage: str) -> dict[str, float] | None:
        """The scores that `folder` holds already."""
        self._drop_requeue_checkpoints()
        return self._read(stage)

    def evaluate(self, stage: str) -> dict[str, float]:
        """What ``val`` or ``test`` logs for the stored weights, or else for the module as it is. Trains nothing."""
        # `limit_val_batches: 0` is how a config skips validation during training, not the scoring.
        options = {key: value for key, value in self.trainer.items() if key != "limit_val_batches"}
        stored = self._path("final.ckpt") if self._figures is None and self._stored_fit() else None
        with quiet(), isolate_rng(), self._running(options) as trainer:
            run = trainer.test if stage == "test" else trainer.validate
            results = run(self._module, **self._loaders(dataloaders=stage), ckpt_path=stored, verbose=False)
        return {key: value for result in results for key, value in result.items()}

    @cached_property
    def _data(self) -> Data:
        _seed(self.seed)
        return self.data() if callable(self.data) else self.data

    @cached_property
    def _module(self) -> LightningModule:
        _seed(self.seed)
        return self.model if isinstance(self.model, LightningModule) else self.model()

    def _loaders(self, **splits: str) -> dict[str, Any]:
        if isinstance(self._data, Mapping):
            return {argument: self._data.get(split) for argument, split in splits.items()}
        return {"datamodule": self._data}

    def _train(self) -> dict[str, float]:
        saver = _SaveToResume(None if self.folder is None else self._path("resume.ckpt"))
        with self._running(self.trainer) as trainer:
            trainer.callbacks.append(saver)
            loaders = self._loaders(train_dataloaders="train", val_dataloaders="val")
            trainer.fit(self._module, **loaders, ckpt_path=saver.saved())
            trainer.callbacks.remove(saver)
            figures = {"seconds": saver.seconds}
            if is_private(self._module):
                figures["epsilon"] = float(self._module.epsilon)  # type: ignore[arg-type]
            if self.folder is not None:
                with replacing(self._path("final.ckpt")) as draft:
                    trainer.save_checkpoint(draft)
                self._store("fit", figures)
                self._path("resume.ckpt").unlink(missing_ok=True)
        return figures

    @contextmanager
    def _running(self, options: Mapping[str, Any]) -> Iterator[Any]:
        """A Trainer, with the data and the module built and the seed set."""
        self._drop_requeue_checkpoints()
        with _as_only_process(), tempfile.TemporaryDirectory() as scratch, failing_if_stopped():
            _ = self._data, self._module
            trainer: Any = quiet_trainer({**options, "default_root_dir": str(self.folder or scratch)})
            trainer.callbacks.extend(self.callbacks)
            _seed(self.seed)
            yield trainer
            # Lightning forgets a signal that comes in its last batch.
            if trainer.received_sigterm:
                raise SIGTERMException

    def _drop_requeue_checkpoints(self) -> None:
        """Under SLURM, Lightning would load these half-trained weights for `test` too, so no score beside one holds."""
        if self.folder is not None and (saved := list(self.folder.glob("hpc_ckpt_*.ckpt"))):
            for path in (self._path("val.json"), self._path("test.json"), *saved):
                path.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / name

    def _stored_fit(self) -> dict[str, float] | None:
        figures = self._read("fit")
        return figures if figures is not None and self._path("final.ckpt").exists() else None

    def _store(self, name: str, scores: Mapping[str, float]) -> None:
        if self.folder is not None:
            write_json(self._path(f"{name}.json"), {"format_version": FORMAT_VERSION, "scores": scores})

    def _read(self, name: str) -> dict[str, float] | None:
        if self.folder is None:
            return None
        try:
            stored = json.loads((path := self._path(f"{name}.json")).read_bytes())
            version, scores = stored["format_version"], stored["scores"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        if version > FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer lightning_robust. Upgrade, or use another `output_dir`.")
        return {key: float("nan") if value is None else value for key, value in scores.items()}


class _SaveToResume(Checkpoint):
    """Times a fit across interruptions. It saves between epochs, from where a resumed fit takes the same steps."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._started = self._saved_at = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def saved(self) -> Path | None:
        if self._path is None or not self._path.exists():
            return None
        try:
            self._started -= torch.load(self._path, map_location="cpu", weights_only=True)["seconds"]
        except pickle.UnpicklingError:
            # A user's module may put objects into its checkpoints. Training again is safer than loading them.
            return None
        return self._path

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._path is not None:
            checkpoint["seconds"] = self.seconds

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # After an error, unlike an interruption, the code may be changed, and must not go on from the old code's work.
        if self._path is not None and isinstance(exception, Exception):
            self._path.unlink(missing_ok=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_due = trainer.received_sigterm or time.perf_counter() - self._saved_at >= _SECONDS_BETWEEN_SAVES
        if self._path is not None and is_due and not trainer.fit_loop.done:
            with replacing(self._path) as draft:
                trainer.save_checkpoint(draft)
            self._saved_at = time.perf_counter()


def quiet_trainer(options: Mapping[str, Any]) -> Trainer:
    """The Trainer of a trial."""
    length = {} if options.keys() & LENGTH_OPTIONS else {"max_epochs": DEFAULT_EPOCHS}
    saves = {"enable_checkpointing": "ModelCheckpoint" in repr(options.get("callbacks"))}
    trainer = build_trainer({**_QUIET_TRAINER, **length, **saves, **options})
    if trainer.world_size > 1:
        raise ValueError(
            "Each run takes one device. Leave out the Trainer's `devices`: `compare` has its own, which share the runs."
        )
    return trainer


@contextmanager
def failing_if_stopped() -> Iterator[None]:
    """Exit as a shell expects of a signal. Lightning exits with 0 after SIGTERM, and with 1 after Ctrl-C."""
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop, SIGTERMException):
            raise SystemExit(128 + signal.SIGTERM) from None
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise SystemExit(128 + signal.SIGINT) from None
        raise


@contextmanager
def _as_only_process() -> Iterator[None]:
    """Hide the job that this process is a rank of. Its other ranks train something else, or nothing."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(rank_zero_only, "rank", 0))
        if world_size() > 1:
            # Lightning, torchmetrics and this library all ask this before they wait for other ranks.
            stack.enter_context(patch.object(torch.distributed, "is_initialized", lambda: False))
        yield


def _seed(seed: int | None) -> None:
    # `seed_everything` would also leave variables in the caller's environment.
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)


@contextmanager
def quiet() -> Iterator[None]:
    """Hide Lightning's banners and advice, which would repeat for every run. Other warnings still show."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", ".*LeafSpec.*")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
