"""The part of a method that is not training: its network, its facts, its scores and its checkpoints."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, ClassVar, Self, cast

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import indices_in_range, whole_number
from lightning_robust._lightning import built_by_cli, loader_source
from lightning_robust._passes import forked_rng
from lightning_robust.batch import Batch, unpack_batch, unpack_inputs
from lightning_robust.callbacks._evaluation import current_evaluation, log_figures
from lightning_robust.callbacks._records import Columns, Records
from lightning_robust.config import _arguments
from lightning_robust.facts import DataFacts
from lightning_robust.methods import _checkpoint
from lightning_robust.methods._discovery import Discovery, check_logits, declared_facts
from lightning_robust.methods._same_data import TALLIES, check_same_data, encodes_inputs
from lightning_robust.metrics.functional import balanced_accuracy, worst_class_accuracy, worst_group_accuracy
from lightning_robust.models import build_model, find_head
from lightning_robust.models._build import UnbuiltNetwork, check_model_name


class Classifier(LightningModule):
    """Builds the network from the data, scores it the same way for every method, and saves it safely."""

    # Private training may not read or store class counts.
    _private: ClassVar[bool] = False
    # Arguments whose whole effect is in the state dict, so that loading need not ask for them again.
    _restored_arguments: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        model: str | nn.Module,
        *,
        num_classes: int | None,
        pretrained: bool,
        freeze_backbone: bool,
        head: str | None,
        model_options: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        self._save_arguments()
        if isinstance(model, str):
            check_model_name(model, pretrained=pretrained)
        elif not isinstance(model, nn.Module):
            raise TypeError(f"`model` is a {type(model).__name__}. Pass an nn.Module or the name of a network.")
        elif pretrained or model_options:
            raise ValueError("`pretrained` and `model_options` apply to a network given by name. Leave them out.")
        self._model_name = model if isinstance(model, str) else None
        self._model_options = {"pretrained": pretrained, **(model_options or {})}
        self._built_for: tuple[tuple[int, ...], int] | None = None
        self._explicit = {} if num_classes is None else {"num_classes": whole_number("num_classes", num_classes)}
        self._missing_objects: dict[str, str] = {}
        self._records = Records()
        self.model: nn.Module = UnbuiltNetwork(model) if isinstance(model, str) else model
        self.freeze_backbone = freeze_backbone
        self.head = head
        self.facts = DataFacts(self._explicit)
        self._source_state: dict[str, Any] | None = None
        self._is_adapted = self._has_restored_facts = self._has_trained_on_facts = False
        self.register_state_dict_post_hook(_attach_facts)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A `pytorch_lightning` Trainer rejects this module with an `isinstance` check whose message does not say
        # why. Such a check consults `__class__` when it is about to fail, which is the only chance to explain.
        if sys._getframe(1).f_globals.get("__name__") == "pytorch_lightning.utilities.compile":
            raise TypeError(
                f"{type(self).__name__} is built on `lightning`, which does not mix with `pytorch_lightning`. "
                "Use `from lightning.pytorch import Trainer`."
            )
        return type(self)

    def forward(self, inputs: Tensor) -> Tensor:
        """Logits ``(B, K)``."""
        return self.model(inputs)

    def unpack_batch(self, batch: Any) -> Batch:
        """Override this for batches that are neither tuples nor dicts with the usual keys."""
        return unpack_batch(batch)

    def adapt_model(self, model: nn.Module) -> nn.Module:
        """Override this to edit the network once, before any weights are restored into it."""
        return model

    def evaluation_callbacks(self) -> list[Callback]:
        """Evaluations that this method always wants. A callback of the same type on the Trainer wins."""
        return []

    def configure_callbacks(self) -> Sequence[Callback]:
        trainer: Any = self.trainer
        for data in (trainer.datamodule, loader_source(trainer, trainer.state.fn.value).instance):
            if any(base.__module__.startswith("pytorch_lightning") for base in type(data).__mro__):
                raise TypeError(
                    f"{type(data).__name__} is built on `pytorch_lightning`, which does not mix with `lightning`. "
                    "Change its import to `from lightning.pytorch import LightningDataModule`."
                )
        # Lightning keeps a module's callbacks on the trainer, where they would outlive the module or its data.
        trainer.callbacks = [c for c in trainer.callbacks if not getattr(c, "_attached_by_module", False)]
        wanted = [*self.evaluation_callbacks(), *getattr(trainer.datamodule, "evaluation_callbacks", list)()]
        added: list[Any] = [new for new in wanted if not any(isinstance(old, type(new)) for old in trainer.callbacks)]
        for callback in added:
            callback._attached_by_module = True
        return added

    def setup(self, stage: str) -> None:
        stage = getattr(stage, "value", stage)
        own = self.facts.known()
        if stage == "fit" and self._has_trained_on_facts and not self._has_restored_facts:
            # The network is tied to its classes and inputs, but a further fit counts its own data.
            own = {name: value for name, value in own.items() if name not in TALLIES}
            self._has_trained_on_facts = False
        known = {**self._meet_data(own, stage), **own}
        datamodule: Any = getattr(self.trainer, "datamodule", None)
        if stage == "fit" and encodes_inputs(datamodule):
            self._source_state = datamodule.state_dict()
        network = self.model if self._model_name is None or self._built_for else None
        discover = Discovery(
            self.trainer,
            stage,
            self.unpack_batch,
            network,
            num_classes=DataFacts(known).known().get("num_classes"),
            private=self._private,
        )
        if stage != "fit":
            # Counts describe the data that the weights were trained on, which only `fit` or a checkpoint knows.
            known = {name: value for name, value in known.items() if "counts" not in name or name in own}
        self.facts = DataFacts(known, discover=discover)
        # Unlabelled data cannot say how many classes there are; the checkpoint that follows does.
        if not (stage == "predict" and network is None and "num_classes" not in self.facts.known()):
            self._build_network(download=True)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_backbone and self._is_adapted:
            self.model.eval()
            find_head(self.model, self.head).train(mode)
        return self

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        unpacked = self.unpack_batch(batch)
        logits = check_logits(self(unpacked.inputs)).float()
        self._check_labels(logits, unpacked.target)
        columns = {
            "loss": F.cross_entropy(logits, unpacked.target, reduction="none"),
            # A NaN output is never a right answer.
            "preds": logits.argmax(1).masked_fill(logits.isnan().any(1), -1),
            "target": unpacked.target if unpacked.target.ndim == 1 else unpacked.target.argmax(1),
            **({} if unpacked.group is None else {"group": unpacked.group}),
        }
        real = len(self._records.positions(current_evaluation(self.trainer)[1], dataloader_idx, len(logits)))
        self._records.add(dataloader_idx, {name: values[:real] for name, values in columns.items()})

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_validation_epoch_start(self) -> None:
        self._records = Records()

    def on_test_epoch_start(self) -> None:
        self._records = Records()

    def on_validation_epoch_end(self) -> None:
        self._log_scores()

    def on_test_epoch_end(self) -> None:
        self._log_scores()

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Class probabilities ``(B, K)``."""
        is_overridden = type(self).unpack_batch is not Classifier.unpack_batch
        inputs = self.unpack_batch(batch).inputs if is_overridden else unpack_inputs(batch)
        return check_logits(self(inputs)).float().softmax(1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_checkpoint.RECORD_KEY] = {
            "format_version": _checkpoint.FORMAT_VERSION,
            "class_path": _arguments.class_path(type(self)),
            "facts": self.facts.known(),
            "source_state": self._source_state,
            "objects": {**self._missing_objects, **self._objects},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = _checkpoint.read_record(checkpoint)
        self._source_state = record.get("source_state")
        if self._trainer is not None and self.trainer.state.fn is not None:
            self._meet_data(record["facts"], self.trainer.state.fn.value)
        self._restore_facts(record["facts"])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        attached = getattr(state_dict, "_metadata", {}).get("", {})
        if attached.get("facts") and not self._is_adapted:
            self._source_state = attached.get("source_state")
            self._restore_facts(attached["facts"])
        if missing := self._missing_objects:
            # A training-only object that was not passed again leaves its default, and the default's state.
            own = {key: value for key, value in self.state_dict().items() if key.split(".")[0] in missing}
            state_dict = own | {key: value for key, value in state_dict.items() if key.split(".")[0] not in missing}
        return super().load_state_dict(state_dict, strict=strict, assign=assign)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path | IO,
        map_location: Any = None,
        hparams_file: None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Rebuild the module that wrote a checkpoint; `RobustModule.load_from_checkpoint` opens any method's.

        Keyword arguments replace stored ones. A network given as an object must be passed again. So must
        your own criterion, penalties, optimizer or scheduler, but only to train further.
        """
        if hparams_file is not None:
            raise ValueError("`hparams_file` is not supported. Pass the arguments to change as keywords.")
        checkpoint = _checkpoint.read_checkpoint(checkpoint_path, "cpu", weights_only=weights_only is not False)
        method: Any = cls
        try:
            stored = _arguments.trusted_class(_checkpoint.read_record(checkpoint)["class_path"])
        except _arguments.NotPlainError as error:
            if cls.__module__.startswith("lightning_robust."):
                raise ValueError(f"This checkpoint was written by {error}. Load it with that class.") from None
        else:
            if not issubclass(stored, cls) and not issubclass(cls, stored):
                raise ValueError(
                    f"This checkpoint was written by {stored.__name__}, not {cls.__name__}. Load it with "
                    f"{stored.__name__}.load_from_checkpoint, and pass its `.model` to another method if you wish."
                )
            method = stored if issubclass(stored, cls) else cls
        arguments, missing = _checkpoint.stored_arguments(checkpoint, kwargs, method._restored_arguments)
        with forked_rng(torch.device("cpu")):
            module = method(**arguments)
            module._missing_objects = missing
            module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=strict is not False)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    def _save_arguments(self) -> None:
        self._objects: dict[str, str] = {}
        if built_by_cli():
            self.save_hyperparameters()
            return
        plain = {}
        for name, value in _arguments.constructor_arguments(self).items():
            try:
                plain[name] = _arguments.describe(value)
            except _arguments.NotPlainError:
                self._objects[name] = type(value).__name__
        self._set_hparams(plain)
        self._hparams_initial = dict(plain)

    def _meet_data(self, trained: Mapping[str, Any], stage: str) -> dict[str, Any]:
        """Have the DataModule encode inputs as in training, and return the facts that it then declares.

        Lightning restores a DataModule only from a full checkpoint, and only one of the class that wrote it.
        """
        datamodule: Any = getattr(self.trainer, "datamodule", None)
        if self._source_state is not None and encodes_inputs(datamodule):
            datamodule.load_state_dict(self._source_state)
        declared = declared_facts(datamodule, private=self._private)
        check_same_data(trained, DataFacts(declared).known(), stage)
        return declared

    def _restore_facts(self, facts: Mapping[str, Any]) -> None:
        self._has_restored_facts = True
        self.facts = DataFacts({**self.facts.known(), **facts}, discover=self.facts._discover)
        self._build_network(download=False)

    def _build_network(self, *, download: bool) -> None:
        if self._model_name is not None:
            wanted = (self.facts.input_shape, self.facts.num_classes)
            if wanted != self._built_for:
                self.model = build_model(self._model_name, *wanted, download=download, **self._model_options)
                self.model.to(cast(torch.dtype, self.dtype))
                self._built_for, self._is_adapted = wanted, False
        if not self._is_adapted:
            if self.freeze_backbone:
                self.model.requires_grad_(False)
                find_head(self.model, self.head).requires_grad_(True)
            self.model = self.adapt_model(self.model)
            self._is_adapted = True
            if self.freeze_backbone:
                self.train(self.training)

    def _check_labels(self, logits: Tensor, target: Tensor) -> None:
        check_logits(logits)
        # On an accelerator the check waits for the device, so it runs in the first epoch only.
        if target.ndim == 1 and (target.device.type == "cpu" or self.current_epoch == 0):
            indices_in_range("label", target, logits.shape[1])

    def _log_scores(self) -> None:
        for index, columns in self._records.gather().items():
            log_figures(self, _scores(columns), index)
        self._records = Records()


def _attach_facts(module: Classifier, _state: Any, _prefix: str, metadata: dict[str, Any]) -> None:
    # Under ddp_spawn only the state dict returns to the main process, whose module was never set up.
    if module._is_adapted:
        metadata.update(facts=module.facts.known(), source_state=module._source_state)


def _scores(columns: Columns) -> dict[str, Tensor | float]:
    preds, target, groups = columns["preds"], columns["target"], columns.get("group")
    num_classes = int(target.max()) + 1
    return {
        "loss": columns["loss"].mean(),
        "accuracy": (preds == target).float().mean(),
        "balanced_accuracy": balanced_accuracy(preds, target, num_classes),
        "worst_class_accuracy": worst_class_accuracy(preds, target, num_classes),
        "worst_group_accuracy": (
            torch.nan if groups is None else worst_group_accuracy(preds, target, groups, int(groups.max()) + 1)
        ),
    }
