"""The model to audit or export, behind one interface whatever its kind."""

import copy
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._lightning import attached_trainer
from lightning_robust.batch import Batch, unpack_batch
from lightning_robust.methods import RobustModule
from lightning_robust.methods._same_data import encodes_inputs
from lightning_robust.models._build import UnbuiltNetwork
from lightning_robust.models._head import find_head, recording_inputs

DIFFERENT_ENCODINGS = (
    "The two models were trained on data that was encoded differently, so one set of inputs cannot serve both. "
    "Audit each alone, or train both with the same data settings."
)


class Subject(nn.Module):
    """Takes inputs on any device, and returns a tensor of logits with at least two columns."""

    def __init__(self, module: nn.Module, role: str = "model") -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"`{role}` is a {type(module).__name__}. Pass an nn.Module or a LightningModule; "
                "`RobustModule.load_from_checkpoint(path)` opens a checkpoint."
            )
        self.module: Any = module
        self.is_method = isinstance(module, RobustModule)
        if isinstance(self.network, UnbuiltNetwork):
            raise ValueError(f"`{role}` has no weights yet. Fit it, or load a checkpoint, first.")
        self.facts = module.facts.known() if isinstance(module, RobustModule) else {}
        self.is_private = hasattr(module, "privacy_statement")
        self.has_one_output = False

    @property
    def network(self) -> nn.Module:
        return self.module.model if self.is_method else self.module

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
        return getattr(attached_trainer(self.module), "current_epoch", 0)

    def describe(self, name: str | None) -> dict[str, Any]:
        return {"name": name or self.title, "parameters": sum(weight.numel() for weight in self.network.parameters())}

    def detached_copy(self) -> Any:
        """All that predicting needs, in float32, on the CPU and in eval mode."""
        needed = self.network if type(self.module).forward is RobustModule.forward else self.module
        trainer = attached_trainer(self.module)
        return copy.deepcopy(needed, {id(trainer): None}).to("cpu", torch.float32).eval()

    def unpack(self, batch: Any) -> Batch:
        return (self.module.unpack_batch if self.is_method else unpack_batch)(batch)

    def forward(self, inputs: Tensor) -> Tensor:
        weight = next((weight for weight in self.module.parameters() if weight.is_floating_point()), inputs)
        # A copy, because a network may normalise its input in place.
        dtype = weight.dtype if inputs.is_floating_point() else inputs.dtype
        output = self.module(inputs.to(self.device, dtype, copy=True))
        logits = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim > 2 or logits.numel() % len(inputs):
            got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise ValueError(f"The model returned {got}. Wrap it so that it returns logits, (batch, classes).")
        logits = logits.reshape(len(inputs), -1).to(inputs.device, torch.promote_types(logits.dtype, torch.float32))
        self.has_one_output = logits.shape[1] == 1
        return torch.cat([torch.zeros_like(logits), logits], 1) if self.has_one_output else logits

    def predict(self, inputs: Tensor) -> Tensor:
        return predictions(self(inputs))

    def predict_with_features(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Labels, and the head's input if the network has a head that sees one row per sample."""
        try:
            head = find_head(self.network, self.module.head if self.is_method else None)
        except ValueError:
            return self.predict(inputs), None
        if isinstance(head, torch.jit.ScriptModule):
            return self.predict(inputs), None
        with recording_inputs(head) as seen:
            labels = self.predict(inputs)
        return labels, seen[-1].flatten(1).float() if seen and len(seen[-1]) == len(inputs) else None

    def privacy(self) -> dict[str, Any]:
        if not self.is_private:
            return {"skipped": "The model carries no privacy statement: it is not a DPSGD module or checkpoint."}
        return dict(self.module.privacy_statement())


def restore_encoders(subjects: Sequence[Subject], datamodule: Any) -> None:
    """Have `datamodule` prepare inputs as in training, rather than fit a table's encoders afresh."""
    states = [state for subject in subjects if subject.is_method and (state := subject.module.record.source_state)]
    states = [state for state in states if state["source"]] if encodes_inputs(datamodule) else []
    if any(state["source"] != states[0]["source"] for state in states):
        raise ValueError(DIFFERENT_ENCODINGS)
    if states:
        datamodule.load_state_dict(states[0])


def predictions(logits: Tensor) -> Tensor:
    """The labels, with -1 for a NaN output, which is never a right answer."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)
