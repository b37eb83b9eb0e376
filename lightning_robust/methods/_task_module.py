"""The part of a method that is not training: it joins a network, a task, the data's facts and a checkpoint."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, ClassVar, Literal, Self, cast

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn

from lightning_robust._checks import whole_number
from lightning_robust._lightning import attached_trainer, built_by_cli, loader_source, set_hyperparameters
from lightning_robust._passes import forked_rng
from lightning_robust._splits import combined
from lightning_robust.batch import Batch, call_network, without_sample_index
from lightning_robust.callbacks._attached import attach, detach
from lightning_robust.callbacks._evaluation import current_evaluation, log_figures
from lightning_robust.callbacks._records import Records
from lightning_robust.checkpoint import RECORD_KEY, RunRecord, read_checkpoint, read_record
from lightning_robust.checkpoint._arguments import revive_arguments, split_arguments
from lightning_robust.checkpoint._state import renamed_for, uncompiled_name
from lightning_robust.config._arguments import NotPlainError, class_path, constructor_arguments, trusted_class
from lightning_robust.facts import DataFacts, declares_groups
from lightning_robust.methods._discovery import Discovery, declared_facts
from lightning_robust.methods._same_data import (
    TALLIES,
    check_class_names,
    check_same_data,
    held_out_notes,
    record_loaders,
)
from lightning_robust.methods._task_support import check_method
from lightning_robust.models._adapters import merge_adapters
from lightning_robust.models._adjusted import AdjustedLogits
from lightning_robust.models._build import UnbuiltNetwork
from lightning_robust.models._hugging_face import HuggingFaceNetwork
from lightning_robust.models._identity import base_weights, without_base
from lightning_robust.models._spec import NetworkSpec
from lightning_robust.models._text import encode_batch, encode_inputs
from lightning_robust.protocols import SourceBacked, is_private, source_backed
from lightning_robust.tasks import Task
from lightning_robust.tasks._names import as_task, check_suits, check_trained_for

_NETWORK_ARGUMENTS = ("model", "pretrained", "model_options")


class TaskModule(LightningModule):
    """Builds the network from the data, has the task score it, and saves it safely."""

    #: The tasks that the method serves. Any other is refused at set-up.
    supported_tasks: ClassVar[tuple[type[Task], ...]] = (Task,)

    def __init__(self, model: str | nn.Module, spec: NetworkSpec, task: str | Task, num_classes: int | None) -> None:
        super().__init__()
        objects: dict[str, str] = {}
        if built_by_cli():
            self.save_hyperparameters()
        else:
            plain, objects = split_arguments(constructor_arguments(self))
            set_hyperparameters(self, plain)
        self.task, self.network_spec = as_task(task), spec
        self.model: nn.Module = UnbuiltNetwork(model) if isinstance(model, str) else model
        self.facts = DataFacts({} if num_classes is None else {"num_classes": whole_number("num_classes", num_classes)})
        self.record = RunRecord(
            class_path(type(self)), type(self.task).__name__, objects=objects, trains_all_heads=True
        )
        #: Training-only objects that the checkpoint's module had, and that were not passed again.
        self.missing_objects: dict[str, str] = {}
        self._counts_from: Literal["fit", "checkpoint"] | None = None
        self._records = Records()
        self._reached: set[str] = set()
        self.register_state_dict_post_hook(_attach_record)

    @classmethod
    def serves(cls, task: str | Task) -> bool:
        """Whether the method can train for `task`."""
        return isinstance(as_task(task), cls.supported_tasks)

    @property
    def head(self) -> str | None:
        return self.network_spec.head

    @head.setter
    def head(self, name: str | None) -> None:
        self.network_spec.head = name

    @property
    def freeze_backbone(self) -> bool:
        return self.network_spec.freeze_backbone

    @freeze_backbone.setter
    def freeze_backbone(self, frozen: bool) -> None:
        self.network_spec.freeze_backbone = frozen

    def forward(self, inputs: Any = None, **named: Any) -> Any:
        """What the network returns, such as logits ``(B, K)``. A mapping of inputs may also come as keywords."""
        if inputs is None:
            return call_network(self.model, named)
        return self.model(inputs, **named) if named else call_network(self.model, inputs)

    def unpack_batch(self, batch: Any) -> Batch:
        """Override this for batches that are neither tuples nor dicts with the usual keys."""
        return self.task.unpack(encode_batch(self.model, batch))

    def unpack_inputs(self, batch: Any) -> Any:
        """The inputs of a batch that may have no targets; through `unpack_batch`, if that is overridden."""
        is_overridden = type(self).unpack_batch is not TaskModule.unpack_batch
        inputs = self.unpack_batch(batch).inputs if is_overridden else self.task.unpack_inputs(batch)
        return encode_inputs(self.model, inputs)

    def adapt_model(self, model: nn.Module) -> nn.Module:
        """Override this to edit the network once, before any weights are restored into it."""
        return model

    def evaluation_callbacks(self) -> list[Callback]:
        """Evaluations that this method always wants. A callback of the same type on the Trainer wins."""
        return []

    # The network and the data

    def build(self, facts: DataFacts | Mapping[str, Any], *, download: bool = True) -> Self:
        """Take `facts` as the data's, and make, freeze and adapt the network. `setup` and loading call this.

        A named network needs ``input_shape`` and ``num_classes``, and is made anew only if they change.
        With `download` false, a pretrained one is left without its weights, for others to be loaded into it.
        """
        self.facts = facts if isinstance(facts, DataFacts) else DataFacts(facts)
        spec, datamodule = self.network_spec, getattr(attached_trainer(self), "datamodule", None)
        self.model = spec.build(
            self.model,
            self.facts,
            self.adapt_model,
            inherit=self._adapt_as_before,
            dtype=cast(torch.dtype, self.dtype),
            download=download,
            has_whole_images=source_backed(datamodule) is not None,
            task=self.task,
        )
        if isinstance(self.model, HuggingFaceNetwork):
            self.model.check_sample_rate(getattr(datamodule, "sample_rate", None))
        if self.record.adjusts_logits and not isinstance(self.model, AdjustedLogits):
            self.model = AdjustedLogits(self.model, self.record.adjusts_logits)
        return self.train(self.training) if spec.freeze_backbone else self

    def configure_callbacks(self) -> Sequence[Callback]:
        trainer: Any = self.trainer
        for data in (trainer.datamodule, loader_source(trainer, trainer.state.fn.value).instance):
            if any(base.__module__.startswith("pytorch_lightning") for base in type(data).__mro__):
                raise TypeError(
                    f"{type(data).__name__} is built on `pytorch_lightning`, which does not mix with `lightning`. "
                    "Change its import to `from lightning.pytorch import LightningDataModule`."
                )
        detach(trainer)
        wanted = [*self.evaluation_callbacks(), *getattr(trainer.datamodule, "evaluation_callbacks", list)()]
        # Callbacks that are returned would displace any of the user's that they inherit from.
        attach(trainer, wanted)
        return []

    def setup(self, stage: str) -> None:
        stage = getattr(stage, "value", stage)
        check_method(type(self), self.task)
        own = self.facts.known()
        if stage == "fit" and self._counts_from == "fit":
            # The network is tied to its classes and inputs, but a further fit counts its own data.
            own, self._counts_from = _without_counts(own), None
        known = {**self._meet_data(own, stage), **own}
        if stage == "fit" and (data := self._source_datamodule()):
            if self.record.source_state is None:
                data.withhold_rare_values(withhold=is_private(self))
            self.record.source_state = {key: value for key, value in data.state_dict().items() if key != "split"}
        has_layers = not isinstance(self.model, UnbuiltNetwork)
        discover = Discovery(
            loader_source(self.trainer, stage).dataloader,
            self.unpack_batch,
            task=self.task,
            stage=stage,
            network=self.model if has_layers else None,
            known=known,
            private=is_private(self),
        )
        if stage != "fit":
            # Counts describe the data that the weights were trained on, which only `fit` or a checkpoint knows.
            known = {name: value for name, value in known.items() if "counts" not in name or name in own}
        self.facts = DataFacts(known, discover=discover)
        # Unlabelled data cannot say how many outputs there are; the checkpoint that follows does.
        if stage != "predict" or has_layers or "num_classes" in self.facts.known():
            self.build(self.facts)

    def on_train_start(self) -> None:
        self._counts_from = self._counts_from or "fit"
        trainer: Any = self.trainer
        if (data := self._source_datamodule()) is not None:
            split, earlier = data.record_split(private=is_private(self)), self.record.split
            # A DataModule whose loader was passed alone has not been told of earlier training.
            self.record.split = split if data is source_backed(trainer.datamodule) else combined(split, earlier or {})
            return
        known = self.facts.known().get("class_names")
        names = check_class_names(check_class_names(known, trainer.train_dataloader), trainer.val_dataloaders)
        if known is None and names is not None and len(names) == self.facts.num_classes:
            self.facts = self.facts.updated({"class_names": names})
        if not is_private(self):
            self.record.split = record_loaders(self.record.split, trainer.train_dataloader, trainer.val_dataloaders)
            self._check_held_out(trainer.val_dataloaders, "val")

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "validate" and not source_backed(loader_source(self.trainer, "validate").instance):
            self._check_held_out(self.trainer.val_dataloaders, "val")

    def on_test_start(self) -> None:
        if not source_backed(loader_source(self.trainer, "test").instance):
            self._check_held_out(self.trainer.test_dataloaders, "test")

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network_spec.set_modes(self.model, mode)
        return self

    def _meet_data(self, trained: Mapping[str, Any], stage: str) -> dict[str, Any]:
        """Have the DataModule encode and divide its data as in training, and return the facts that it then declares.

        Lightning restores a DataModule only from a full checkpoint, and only one of the class that wrote it.
        """
        datamodule = getattr(self.trainer, "datamodule", None)
        if (data := source_backed(datamodule)) is not None:
            if self.record.source_state is not None:
                data.load_state_dict(self.record.source_state)
            data.keep_split(self.record.split, training=stage == "fit")
        check_suits(self.task, datamodule)
        declared = declared_facts(datamodule, private=is_private(self))
        check_same_data(trained, DataFacts(declared).known(), stage)
        return declared

    def _source_datamodule(self) -> SourceBacked | None:
        """The library's DataModule that this fit trains on. A Trainer keeps its last one when given dataloaders."""
        trainer: Any = self.trainer
        given = source_backed(loader_source(trainer, "fit").instance)
        # Private training puts its own loader in the DataModule's place.
        return given or (source_backed(trainer.datamodule) if is_private(self) else None)

    def _check_held_out(self, loaders: Any, split: Literal["val", "test"]) -> None:
        """For the user's own dataloaders, from which nothing can be left out."""
        check_class_names(self.facts.known().get("class_names"), loaders)
        for note in held_out_notes([self.record], None, loaders, split):
            warnings.warn(note, stacklevel=1)

    # Scores

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        unpacked = self.unpack_batch(batch)
        outputs = self._checked(self.task.outputs(self, unpacked.inputs), unpacked.target)
        columns = self.task.scores(outputs, unpacked.target)
        if unpacked.group is not None:
            columns = {**columns, "group": unpacked.group}
        real = len(self._records.positions(current_evaluation(self.trainer)[1], dataloader_idx, len(outputs)))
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
        """The task's predictions, such as class probabilities ``(B, K)``."""
        return self.task.predictions(self, self.unpack_inputs(batch))

    def _checked(self, returned: Any, target: Tensor) -> Tensor:
        """The outputs in what the network `returned`, if they go with `target`."""
        outputs = self.task.read_outputs(returned)
        # On an accelerator the check waits for the device, so it runs in the first epoch only.
        if self.device.type == "cpu" or self.current_epoch == 0:
            self.task.check_targets(outputs, target)
        return outputs

    def _log_scores(self) -> None:
        has_declared_groups = declares_groups(getattr(self.trainer, "datamodule", None))
        for index, columns in self._records.gather().items():
            if "group" in columns and not has_declared_groups and without_sample_index(columns["group"]) is None:
                del columns["group"]
            log_figures(self, self.task.summarise(columns), index)
        self._records = Records()

    # Checkpoints

    def restore(self, record: RunRecord) -> None:
        """Take over what a checkpoint recorded, and build the network that its weights belong to."""
        check_trained_for(self.task, record.task)
        own = self.record
        self.record = replace(
            record, class_path=own.class_path, task=own.task, objects=own.objects, facts={}, base=None
        )
        if record.adapted_by != own.adapted_by:
            # A named network that `setup` has made has other layers than the checkpoint's.
            self.network_spec.sizes = None
        if not record.trains_all_heads:
            self.network_spec.keep_to_last_head(self.model)
        self._counts_from = "checkpoint"
        self.build(self.facts.updated(record.facts), download=record.base is not None)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY] = _current_record(self)
        if (spec := self.network_spec).base_digests:
            checkpoint["state_dict"], identity = without_base(self, checkpoint["state_dict"], spec.base_digests)
            checkpoint[RECORD_KEY]["base"] = {"name": spec.name or type(self.model).__name__, **identity}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = RunRecord.from_dict(read_record(checkpoint))
        self.record.source_state, self.record.split = record.source_state, record.split
        if (trainer := attached_trainer(self)) is not None and trainer.state.fn is not None:
            self._meet_data(record.facts, trainer.state.fn.value)
        self.restore(record)
        if record.base is not None:
            own = {uncompiled_name(name): value for name, value in self.state_dict().items()}
            identity = {**record.base, "weights": [uncompiled_name(name) for name in record.base["weights"]]}
            checkpoint["state_dict"].update(base_weights(own, identity))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        attached = getattr(state_dict, "_metadata", {}).get("", {})
        if "facts" in attached and not self.network_spec.is_built:
            self.restore(RunRecord.from_dict(attached))
        elif attached.get("split") and strict:
            # The split belongs to the weights, and its hashes to the encoders.
            self.record.source_state, self.record.split = attached["source_state"], attached["split"]
        state = renamed_for(self, state_dict)
        if missing := self.missing_objects:
            # A training-only object that was not passed again leaves its default, and the default's state.
            for key in [key for key in state if key.split(".")[0] in missing]:
                del state[key]
            state.update((key, value) for key, value in self.state_dict().items() if key.split(".")[0] in missing)
        return super().load_state_dict(state, strict=strict, assign=assign)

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
        checkpoint = read_checkpoint(checkpoint_path, "cpu", weights_only=weights_only is not False)
        record = RunRecord.from_dict(read_record(checkpoint))
        method = _method_that_opens(record, cls)
        arguments, missing = revive_arguments(checkpoint.get("hyper_parameters", {}), record.objects, kwargs)
        with forked_rng(torch.device("cpu")):
            module = method(**arguments, **kwargs)
            module.missing_objects = missing
            module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=strict is not False)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    @classmethod
    def from_module(cls, trained: "TaskModule", **kwargs: Any) -> Self:
        """Start this method from a copy of the network that another has trained. `kwargs` are its own arguments.

        The task, the head, the classes and the data's encoders carry over, and so does the privacy ledger
        between two private methods. A network that had a name still reloads by that name. An adapter goes on
        training; `adapter=None` merges it and trains every weight.
        """
        spec, record = trained.network_spec, copy.deepcopy(trained.record)
        if isinstance(trained.model, UnbuiltNetwork):
            raise ValueError("The module has no weights yet. Fit it, or load a checkpoint, first.")
        if clashes := [name for name in _NETWORK_ARGUMENTS if name in kwargs]:
            raise ValueError(f"The network comes from the trained module. Leave out `{clashes[0]}`.")
        network = copy.deepcopy(trained.model).train()
        if spec.freeze_backbone and spec.adapter is None:
            network.requires_grad_(True)
        source = {"model": network}
        if spec.name is not None:
            source = {"model": spec.name, "pretrained": spec.pretrained, "model_options": spec.options}  # type: ignore[dict-item]
            if type(trained).adapt_model is not TaskModule.adapt_model or spec.cosine_scale is not None:
                record.adapted_by.append({"class_path": record.class_path, "init_args": dict(trained.hparams)})
        module = cls(**{**source, "task": trained.task, "head": spec.head, "adapter": spec.adapter, **kwargs})
        if spec.adapter is not None and module.network_spec.adapter is None:
            merge_adapters(network)
            network.requires_grad_(True)
        if module.network_spec.leaves_out_base:
            module.network_spec.base_digests = spec.base_digests
        module.model, module.network_spec.sizes = network, spec.sizes
        own = module.record
        module.record = replace(record, class_path=own.class_path, task=own.task, objects=own.objects)
        module.build(_without_counts(trained.facts.known()))
        if module.network_spec.sizes != spec.sizes:
            raise ValueError(
                f"The task {module.task.name!r} needs another head than the trained network has, so its weights would "
                "be lost. Pass a `task` that keeps the head, such as 'causal_lm' for a language model."
            )
        if is_private(module) and is_private(trained):
            module.get_submodule("ledger").load_state_dict(trained.get_submodule("ledger").state_dict())
        return module

    def _adapt_as_before(self, network: nn.Module) -> nn.Module:
        for earlier in self.record.adapted_by:
            try:
                method = trusted_class(earlier["class_path"])
            except NotPlainError as error:
                raise ValueError(f"This network's layers were changed by {error}. Import that class first.") from None
            module = method(**revive_arguments(earlier["init_args"], {}, ())[0])
            network = module.adapt_model(module.network_spec.with_own_head(network))
        return network


def _without_counts(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if name not in TALLIES}


def _current_record(module: TaskModule) -> dict[str, Any]:
    objects = {**module.missing_objects, **module.record.objects}
    split = module.record.split
    if split is not None and is_private(module):
        split = {name: part for name, part in split.items() if "samples" not in part} or None
    return replace(module.record, facts=module.facts.known(), objects=objects, split=split).to_dict()


def _attach_record(module: TaskModule, _state: Any, _prefix: str, metadata: dict[str, Any]) -> None:
    # Under ddp_spawn only the state dict returns to the main process, whose module was never set up.
    if module.network_spec.is_built:
        metadata.update(_current_record(module))


def _method_that_opens(record: RunRecord, asked: type[TaskModule]) -> Any:
    try:
        stored = trusted_class(record.class_path)
    except NotPlainError as error:
        if asked.__module__.startswith("lightning_robust."):
            raise ValueError(f"This checkpoint was written by {error}. Load it with that class.") from None
        return asked
    if not issubclass(stored, asked) and not issubclass(asked, stored):
        raise ValueError(
            f"This checkpoint was written by {stored.__name__}, not {asked.__name__}. Load it with "
            f"{stored.__name__}.load_from_checkpoint, and pass that to {asked.__name__}.from_module if you wish."
        )
    return stored if issubclass(stored, asked) else asked
