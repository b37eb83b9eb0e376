"""One method trained with one seed, and scored. What is on disk is never done again."""

import json
import logging
import random
import re
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_robust._files import replacing, write_json
from lightning_robust.config._specs import build, build_trainer, fingerprint
from lightning_robust.penalties import Penalty

FORMAT_VERSION = 1
DEFAULT_EPOCHS = 30
_QUIET_TRAINER = {
    "devices": 1,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


@dataclass(frozen=True)
class Run:
    """Everything that decides a trained model."""

    label: str
    seed: int
    model: Any
    data: Any
    trainer: Mapping[str, Any]


class Runner:
    """Trains and scores runs under one folder, reporting each run's progress to `progress`."""

    def __init__(self, folder: Path, progress: Callback) -> None:
        self._folder, self._progress = folder, progress
        self._last_data: tuple[str, LightningDataModule] | None = None
        self._fingerprints: dict[int, tuple[Any, str]] = {}
        self._trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def folder_of(self, run: Run) -> Path:
        settings = fingerprint([self._fingerprint(part) for part in (run.model, run.data, run.trainer)])
        name = re.sub(r"[^A-Za-z0-9]+", "-", run.label).strip("-")[:40] or "method"
        return self._folder / f"{name}-{settings}" / f"seed-{run.seed}"

    def scores(self, run: Run, stage: str) -> dict[str, float]:
        """The figures logged in `stage`, without their prefix."""
        folder = self.folder_of(run)
        stored = _read_scores(folder / f"{stage}.json")
        if stored is None:
            with _quiet(), isolate_rng():
                stored = self._train_and_score(run, stage, folder)
            write_json(folder / f"{stage}.json", {"format_version": FORMAT_VERSION, "scores": stored})
        return stored

    def _fingerprint(self, part: Any) -> str:
        # Taken once, because training changes objects such as a DataModule that was passed ready-made.
        if id(part) not in self._fingerprints:
            self._fingerprints[id(part)] = part, fingerprint(part)
        return self._fingerprints[id(part)][1]

    def _train_and_score(self, run: Run, stage: str, folder: Path) -> dict[str, float]:
        data = self._datamodule(run)
        _seed(run.seed)
        module = build(run.model, LightningModule)
        self._require_new(module)
        checkpoint, figures = folder / "final.ckpt", _read_scores(folder / "fit.json")
        is_trained = figures is not None and checkpoint.exists()
        if figures is None or not is_trained:
            trainer, start = self._trainer(run.trainer, folder), time.perf_counter()
            _seed(run.seed)
            trainer.fit(module, datamodule=data)
            figures = {"seconds": time.perf_counter() - start}
            if hasattr(module, "privacy_statement"):
                figures["epsilon"] = float(module.epsilon)
            with replacing(checkpoint) as draft:
                trainer.save_checkpoint(draft)
            write_json(folder / "fit.json", {"format_version": FORMAT_VERSION, "scores": figures})
        # `limit_val_batches: 0` is how a config skips validation during training, not the scoring.
        trainer = self._trainer({k: v for k, v in run.trainer.items() if k != "limit_val_batches"}, folder)
        _seed(run.seed)
        evaluate = trainer.test if stage == "test" else trainer.validate
        results = evaluate(module, datamodule=data, ckpt_path=checkpoint if is_trained else None, verbose=False)
        if not results:
            raise ValueError(f"The data has no {stage} split to score. Hold one out, or choose another `stage`.")
        return {key.removeprefix(f"{stage}/"): value for result in results for key, value in result.items()} | figures

    def _require_new(self, module: LightningModule) -> None:
        parts: list[Any] = [weight for weight in module.parameters() if weight.requires_grad]
        parts += [part for part in module.modules() if isinstance(part, Penalty)]
        if any(id(part) in self._trained for part in parts):
            raise ValueError(
                "This run was given a network or a penalty that an earlier run has trained. Build it inside the "
                "function, as in `lambda: ERM(MyNetwork())`, or pass a `copy.deepcopy` of it there."
            )
        self._trained.update({id(part): part for part in parts})

    def _datamodule(self, run: Run) -> LightningDataModule:
        # Reading a dataset can take longer than training on it, so consecutive runs share one.
        if not isinstance(run.data, Mapping):
            _seed(run.seed)
            return build(run.data, LightningDataModule)
        if self._last_data is None or self._last_data[0] != self._fingerprint(run.data):
            self._last_data = self._fingerprint(run.data), build(run.data, LightningDataModule)
        return self._last_data[1]

    def _trainer(self, options: Mapping[str, Any], folder: Path) -> Trainer:
        length = {} if {"max_epochs", "max_steps", "max_time"} & set(options) else {"max_epochs": DEFAULT_EPOCHS}
        saves = {"enable_checkpointing": "ModelCheckpoint" in repr(options.get("callbacks"))}
        trainer: Any = build_trainer({**_QUIET_TRAINER, **length, **saves, **options, "default_root_dir": str(folder)})
        if trainer.world_size > 1:
            raise ValueError("`compare` runs on one device. Leave out `devices`, or use `fit` for each method.")
        trainer.callbacks.append(self._progress)
        return trainer


def _read_scores(path: Path) -> dict[str, float] | None:
    try:
        stored = json.loads(path.read_bytes())
        version, scores = stored["format_version"], stored["scores"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer lightning_robust. Upgrade, or use another `output_dir`.")
    return {key: float("nan") if value is None else value for key, value in scores.items()}


def _seed(seed: int) -> None:
    # `seed_everything` would also leave variables in the caller's environment.
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def _quiet() -> Iterator[None]:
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
