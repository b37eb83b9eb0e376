"""``fit``, ``validate``, ``test`` and ``predict``, through LightningCLI."""

import itertools
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_robust._files import own_folder, printable
from lightning_robust._lightning import claim_log_folder, save_without_waiting_for_validation
from lightning_robust.checkpoint import TRAINING_ONLY_ARGUMENTS, RunRecord
from lightning_robust.cli._help import ShortHelp
from lightning_robust.cli._parser import Parser
from lightning_robust.cli._predictions import ONE_LOADER, PredictionSpool, check_output, write_predictions
from lightning_robust.cli._stored_settings import (
    StoreSettings,
    stored_settings,
    with_checkpoint_last,
)
from lightning_robust.config._arguments import class_path
from lightning_robust.config._specs import import_named_classes
from lightning_robust.data.sources._images import DamagedFileError
from lightning_robust.methods import RobustModule
from lightning_robust.protocols import source_backed
from lightning_robust.workflows._trial import DEFAULT_EPOCHS, LENGTH_OPTIONS, failing_if_stopped


def run(arguments: Sequence[str]) -> int:
    import_named_classes()
    with failing_if_stopped(), ExitStack() as resources:
        _CLI(arguments[0], with_checkpoint_last(arguments[1:]), resources)
    return 0


class _CLI(LightningCLI):
    def __init__(self, command: str, options: list[str], resources: ExitStack) -> None:
        self._command, self._resources = command, resources
        self._defaults, self._record = stored_settings(options, resumes=command == "fit")
        super().__init__(
            RobustModule,
            LightningDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=_SaveConfigBesideOthers if command == "fit" else None,
            # The optimizer is an argument of the method.
            auto_configure_optimizers=False,
            parser_class=Parser,
            parser_kwargs={"prog": "lightning-robust", "formatter_class": ShortHelp},
            args=[command, *options],
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        # Each subcommand's parser takes a while to build.
        return {self._command: LightningCLI.subcommands()[self._command] | {"return_predictions"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults(self._defaults)
        if self._command == "predict":
            parser.add_argument("--output", type=Path, default=Path("predictions.csv"), help="The table to write.")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint silently override the user's flags. See `stored_settings`."""

    def before_instantiate_classes(self) -> None:
        config = self.config[self._command]
        trainer = config.trainer
        if self._command == "fit":
            if trainer.max_epochs is None and trainer.max_steps == -1 and trainer.max_time is None:
                stored = (self._record or {}).get("trainer") or {"max_epochs": DEFAULT_EPOCHS}
                for name in stored.keys() & LENGTH_OPTIONS:
                    trainer[name] = stored[name]
            # A logger gives each run a folder. Without one, checkpoints go straight into the root.
            root = str(trainer.default_root_dir or ".")
            uses_root = trainer.logger in (False, []) and "://" not in root and rank_zero_only.rank == 0  # type: ignore[attr-defined]
            if uses_root and (folder := self._resources.enter_context(own_folder(root, "fit"))):
                warnings.warn(f"Another run is writing to {root}, so this one uses {folder}.", stacklevel=1)
                trainer.default_root_dir = str(folder)
        elif self._command == "predict":
            if config.ckpt_path is None:
                raise ValueError("`predict` needs trained weights. Pass --ckpt_path.")
            check_output(config.output, config.data.values())
            # One process keeps the rows in order and free of the sampler's padding.
            trainer.devices, trainer.num_nodes, trainer.strategy, trainer.logger = 1, 1, "auto", False
        elif config.ckpt_path is None:
            warnings.warn("There is no --ckpt_path, so this scores the network as it is built.", stacklevel=1)

    def after_instantiate_classes(self) -> None:
        if self._record is not None:
            self._check_against_checkpoint(self._record)
            # Built now, a pretrained network does not download the weights that the checkpoint replaces.
            self.model.restore(RunRecord.from_dict(self._record))
        trainer: Any = self.trainer
        for logger in trainer.loggers:
            claim_log_folder(logger)
        if self.config[self._command].ckpt_path == "last":
            trainer.callbacks.append(_RequireLastCheckpoint())
        if self._command != "fit":
            trainer.callbacks.append(_StopOnSignal())
        else:
            settings = self.parser.settings(self.config, "fit")  # type: ignore[attr-defined]
            trainer.callbacks.append(StoreSettings(settings["data"], settings["trainer"]))
            save_without_waiting_for_validation(trainer)
            stored = self._record
            if stored and stored["trainer"] and _rate(stored["arguments"]) != _rate(self.model.hparams):
                warnings.warn(
                    "A resumed run takes its optimizer's state from the checkpoint, so the new learning rate has no "
                    "effect. To change it, fit `load_from_checkpoint(path, learning_rate=...)` in Python.",
                    stacklevel=1,
                )

    def after_fit(self) -> None:
        if self.trainer.is_global_zero and (saved := getattr(self.trainer.checkpoint_callback, "best_model_path", "")):
            print(f"Checkpoint: {printable(saved)}")

    def predict(self, **arguments: Any) -> None:
        batches = PredictionSpool(self._resources.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        self.trainer.callbacks.append(batches)  # type: ignore[attr-defined]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Skipped [\d,]+ image\(s\):")
            try:
                self.trainer.predict(**arguments, return_predictions=False)
            except DamagedFileError as error:
                hint = "--data.skip_damaged true leaves such files of --data.predict_path out, and lists them."
                raise ValueError(f"{str(error).strip()}\n{hint}") from error
        if not batches.batches:
            raise ValueError(ONE_LOADER)
        path, dataset = self.config.predict.output, getattr(self.trainer.predict_dataloaders, "dataset", None)
        count = write_predictions(path, batches, self.model.task, self.model.facts.class_names, dataset)
        print(f"Wrote {count} predictions to {printable(str(path))}")
        if skipped := getattr(source_backed(self.datamodule), "skipped", ()):
            print(f"Left out {len(skipped)} damaged file(s):", *map(printable, skipped), sep="\n  ", file=sys.stderr)

    def _check_against_checkpoint(self, record: dict[str, Any]) -> None:
        if class_path(type(self.model)) != record["class_path"]:
            raise ValueError(
                f"The checkpoint was written by {record['class_path'].rpartition('.')[2]}, not "
                f"{type(self.model).__name__}. Leave out --model, and the checkpoint's own method is used."
            )
        given = self.config[self._command].model.init_args
        defaults = self.parser.parse_object(
            {self._command: {"model": record["class_path"], "data": "LightningDataModule"}}
        )
        for name, kind in record["objects"].items():
            if given.get(name) != defaults[self._command].model.init_args.get(name):
                continue
            if self._command == "fit" or name not in TRAINING_ONLY_ARGUMENTS:
                raise ValueError(
                    f"The checkpoint's module was built in Python with `{name}` ({kind}), which a checkpoint cannot "
                    f"store. Name its class with --model.{name}, or use load_from_checkpoint in Python."
                )
            self.model.missing_objects[name] = kind


def _rate(arguments: Mapping[str, Any]) -> float | None:
    optimizer = arguments.get("optimizer")
    own = optimizer.get("init_args", {}).get("lr") if isinstance(optimizer, Mapping) else None
    return arguments.get("learning_rate") or own


class _StopOnSignal(Callback):
    """Outside `fit`, Lightning notes SIGTERM and carries on."""

    def on_test_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.received_sigterm:
            raise SIGTERMException

    on_validation_batch_end = on_predict_batch_end = on_test_batch_end


class _RequireLastCheckpoint(Callback):
    """Where Lightning finds no ``last`` checkpoint it goes on with new weights, which only a first fit can want."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Each run logs to a new folder, so only a fixed one can ever hold an earlier run's checkpoint.
        folders = [Path(getattr(saver, "dirpath", None) or "") for saver in trainer.checkpoint_callbacks]
        is_fixed = any(not folder.parent.name.startswith("version_") for folder in folders)
        if not is_fixed:
            self.on_test_start(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            raise ValueError(
                "`--ckpt_path last` found no checkpoint: it looks only in the `dirpath` of a ModelCheckpoint with "
                "`save_last`. Give the file's path, such as lightning_logs/version_0/checkpoints/last.ckpt."
            )

    on_predict_start = on_test_start

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self.on_test_start(trainer, pl_module)


class _SaveConfigBesideOthers(SaveConfigCallback):
    """Saves ``config.yaml``, or ``config-2.yaml`` and so on in a folder that an earlier run has used."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        system, folder = url_to_fs(trainer.log_dir or ".")
        names = ("config.yaml" if number == 1 else f"config-{number}.yaml" for number in itertools.count(1))
        self.config_filename = next(name for name in names if not system.exists(f"{folder}/{name}"))
        self.overwrite = True
        super().setup(trainer, pl_module, stage)
