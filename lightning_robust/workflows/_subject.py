"""The model to audit or export, behind one interface whatever its kind."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_robust._labels import unwrap_logits
from lightning_robust._lightning import attached_trainer
from lightning_robust._mismatch import advice_for_outputs
from lightning_robust.batch import Batch, call_network, count_samples, map_inputs
from lightning_robust.checkpoint import RunRecord
from lightning_robust.evaluation import Predictor
from lightning_robust.evaluation._autocast import DTYPES, Autocast
from lightning_robust.evaluation._layout import ChannelsLast
from lightning_robust.methods import DPO, RobustModule
from lightning_robust.methods._same_data import restore_data
from lightning_robust.models._build import UnbuiltNetwork
from lightning_robust.models._hugging_face import HuggingFaceNetwork
from lightning_robust.models._text import encode_batch, encode_inputs, raw_inputs
from lightning_robust.protocols import is_private, source_backed
from lightning_robust.tasks import CausalLM, Multiclass, Task


class History(NamedTuple):
    """What a model's Trainer knew of it."""

    epochs: int
    records: list[RunRecord]


#: In a spawned process, those of the models that came without their Trainers.
HISTORIES: dict[nn.Module, History] = {}


class Subject(Predictor):
    """Takes inputs on any device, and returns the outputs of its `task`. `normalise` comes first.

    Under the multiclass task, one logit comes back as two columns.
    """

    def __init__(
        self,
        module: nn.Module,
        role: str = "model",
        *,
        task: Task | None = None,
        normalise: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"`{role}` is a {type(module).__name__}. Pass an nn.Module or a LightningModule; "
                "`RobustModule.load_from_checkpoint(path)` opens a checkpoint."
            )
        super().__init__(module, task=task)
        if isinstance(self.network, UnbuiltNetwork):
            raise ValueError(f"`{role}` has no weights yet. Fit it, or load a checkpoint, first.")
        self.facts = self.module.facts.known() if self.is_method else {}
        self.is_private = is_private(module)
        self.has_one_output, self._normalise = False, normalise
        self._through: Autocast | ChannelsLast | None = None

    @property
    def device(self) -> torch.device:
        return next(chain(self.module.parameters(), self.module.buffers()), torch.empty(0)).device

    @property
    def title(self) -> str:
        name = type(self.module).__name__
        if not self.is_method:
            return getattr(self.module, "timm_arguments", {}).get("model_name", name)
        network = self.module.network_spec.name or type(self.network).__name__
        return name if network == "auto" else f"{name} ({network})"

    @property
    def epochs(self) -> int:
        """How long the module's Trainer has trained it; 0 if that is not known."""
        if HISTORIES and self.module in HISTORIES:
            return HISTORIES[self.module].epochs
        return getattr(attached_trainer(self.module), "current_epoch", 0)

    def like(self, module: nn.Module) -> "Subject":
        """Another model that takes the same inputs."""
        return Subject(module, task=self.task, normalise=self._normalise)

    @contextmanager
    def computing_in(self, precision: str, *, any_layout: bool = False) -> Iterator[None]:
        """Inside, calls run under the autocast that `precision` names, if any.

        With `any_layout`, float32 too may use a faster layout, which changes the last bit of the outputs.
        """
        before = self._through
        if DTYPES[precision] is not None:
            self._through = Autocast(self.module, self.head, precision, self.device)
        else:
            self._through = ChannelsLast(self.module, any_layout and self.device.type == "cpu")
        try:
            yield
        finally:
            self._through = before

    def describe(self, name: str | None) -> dict[str, Any]:
        return {"name": name or self.title, "parameters": sum(weight.numel() for weight in self.network.parameters())}

    def detached_copy(self) -> Any:
        """All that predicting needs, in float32, on the CPU and in eval mode."""
        needed = self.network if type(self.module).forward in (RobustModule.forward, DPO.forward) else self.module
        trainer = attached_trainer(self.module)
        return copy.deepcopy(needed, {id(trainer): None}).to("cpu", torch.float32).eval()

    def unpack(self, batch: Any) -> Batch:
        """Texts come back raw, for each model to tokenise in its own way, unless the tokens are the targets."""
        batch = (
            self.module.unpack_batch(batch) if self.is_method else self.task.unpack(encode_batch(self.module, batch))
        )
        return batch if isinstance(self.task, CausalLM) else batch._replace(inputs=raw_inputs(batch.inputs))

    def call(self, *args: Any, **named: Any) -> Any:
        inputs: Any = args[0] if args else named
        expected = encode_inputs(self.module, inputs) if self._normalise is None else self._normalise(inputs)
        forward, placed = partial(call_network, self.module), map_inputs(self._placed, expected)
        returned = forward(placed) if self._through is None else self._through(forward, placed)
        size = count_samples(inputs)
        if not isinstance(self.task, Multiclass):
            # A network may squeeze away the batch axis of a single sample.
            is_squeezed = isinstance(returned, Tensor) and returned.ndim == 1 and len(returned) > size == 1
            return returned[None] if is_squeezed else returned
        logits = unwrap_logits(returned)
        if not isinstance(logits, Tensor) or logits.ndim > 2 or logits.numel() % size:
            got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise ValueError(
                f"The model returned {got}. Wrap it so that it returns logits, (batch, classes)."
                + advice_for_outputs(logits, self.task.name)
            )
        device = inputs.device if isinstance(inputs, Tensor) else logits.device
        logits = logits.reshape(size, -1).to(device, torch.promote_types(logits.dtype, torch.float32))
        self.has_one_output = logits.shape[1] == 1
        return torch.cat([torch.zeros_like(logits), logits], 1) if self.has_one_output else logits

    def _placed(self, values: Tensor) -> Tensor:
        weight = next((weight for weight in self.module.parameters() if weight.is_floating_point()), values)
        # A copy, because a network may normalise its input in place.
        return values.to(self.device, weight.dtype if values.is_floating_point() else values.dtype, copy=True)

    @property
    def records(self) -> list[RunRecord]:
        """What is known of its training data: from the first method in it, else from its Trainer's DataModule."""
        if records := [part.record for part in self.module.modules() if isinstance(part, RobustModule)]:
            return records[:1]
        if HISTORIES and self.module in HISTORIES:
            return HISTORIES[self.module].records
        data = source_backed(getattr(attached_trainer(self.module), "datamodule", None))
        state = {} if data is None else data.state_dict()
        return [RunRecord(source_state=state, split=state["split"])] if "split" in state else []

    @property
    def configured_classes(self) -> list[str]:
        """The names in a Hugging Face model's config. One by name that was trained here has the data's instead."""
        network = self.network
        if isinstance(network, HuggingFaceNetwork) and network.head is None and "class_names" not in self.facts:
            network = network.backbone
        names = getattr(getattr(network, "config", None), "id2label", None)
        return [str(name) for _, name in sorted(names.items())] if isinstance(names, dict) else []

    def privacy(self) -> dict[str, Any]:
        if not hasattr(type(self.module), "privacy_statement"):
            return {"skipped": "The model carries no privacy statement: it was not trained privately (DPSGD)."}
        return dict(self.module.privacy_statement())


def restore_encoders(subjects: Sequence[Subject], datamodule: Any, *, training: bool = False) -> None:
    """Have `datamodule` encode and divide its data as in training, rather than afresh."""
    for network in (subject.network for subject in subjects):
        if isinstance(network, HuggingFaceNetwork):
            network.check_sample_rate(getattr(datamodule, "sample_rate", None))
    restore_data([record for subject in subjects for record in subject.records], datamodule, training=training)
