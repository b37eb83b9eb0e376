"""Direct preference optimization (Rafailov et al., 2023)."""

import copy
from collections.abc import Mapping
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from lightning_robust._passes import evaluation_mode
from lightning_robust.batch import REWRITTEN, Batch
from lightning_robust.facts import DataFacts
from lightning_robust.methods._task_module import TaskModule
from lightning_robust.methods.base import OptionsBesideTask, RobustModule
from lightning_robust.models._adapters import adapter_weights, without_adapters
from lightning_robust.models._build import UnbuiltNetwork
from lightning_robust.models._hugging_face import is_hugging_face
from lightning_robust.penalties import StylePenalty
from lightning_robust.tasks import Preference, Task
from lightning_robust.tasks._implicit_preference import ImplicitPreference, labelled_answers, log_likelihoods
from lightning_robust.tasks._preference import REFERENCE, rewrites_of


class DPO(RobustModule):
    """Make a language model prefer the chosen answers: descend −log σ(s(chosen) − s(rejected)).

    An answer's reward is s = β·(log π − log π_ref), summed over its tokens. The reference π_ref is the network as it
    was given. With a new LoRA, that is the network with its adapters off. Otherwise it is a frozen copy, `reference`,
    which checkpoints hold. The network's own dropout is set to 0, so that π starts equal to π_ref.

    Args:
        model: A left-to-right language model, or ``hf:<id>``.
        beta: β. The larger it is, the closer the network stays to the reference.
        task: ``preference``.
    """

    supported_tasks = (Preference,)

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        beta: float = 0.1,
        task: str | Task = "preference",
        **kwargs: Unpack[OptionsBesideTask],
    ) -> None:
        super().__init__(model, task=task, **kwargs)
        self._implicit = ImplicitPreference(beta)
        if type(self.task) in (Preference, ImplicitPreference):
            self.task = self._implicit
        elif isinstance(self.task, Preference):
            raise ValueError("DPO computes the rewards itself. Leave out `task`; for another loss, pass `criterion`.")
        self.network_spec.task = "causal_lm"
        self.reference: nn.Module | None = None
        self._keeps_copy: bool | None = None

    @property
    def beta(self) -> float:
        return self._implicit.beta

    def forward(self, inputs: Any = None, **named: Any) -> Any:
        """The language model's logits. Given tokens with ``labels``, the reward of each row's labelled tokens."""
        answers = named if inputs is None else inputs
        if not isinstance(answers, Mapping) or "labels" not in answers:
            return super().forward(inputs, **named)
        return self._implicit.rewards(self.model, {**answers, REFERENCE: self._reference_log_likelihoods(answers)})

    def training_loss(self, batch: Batch) -> Tensor:
        if self.reference is None and not self._trains_adapters_alone():
            raise ValueError(
                "The base model is DPO's reference, and some of its weights have been unfrozen. Keep them frozen, or "
                "start a second stage with DPO.from_module(trained, adapter=None)."
            )
        pairs = {REFERENCE: batch.inputs}
        if any(isinstance(penalty, StylePenalty) and penalty.keep == "margin" for penalty in self.penalties):
            pairs[REWRITTEN + REFERENCE] = rewrites_of(batch.inputs)
        # Before the penalties start to watch, which must see the policy's pass alone.
        found = {key: self._reference_log_likelihoods(labelled_answers(own)).view(-1, 2) for key, own in pairs.items()}
        return self.objective(self.model, batch._replace(inputs={**batch.inputs, **found}))

    def build(self, facts: DataFacts | Mapping[str, Any], *, download: bool = True) -> Self:
        if isinstance(self.model, UnbuiltNetwork) and not is_hugging_face(self.model.name):
            raise ValueError(
                f"DPO trains a language model, and {self.model.name!r} is none. Pass one as `model`, such as "
                "'hf:distilbert/distilgpt2' with `pretrained=True`."
            )
        earlier = self.model
        super().build(facts, download=download)
        if self.model is not earlier:
            self.reference = None
        _switch_off_dropout(self.model)
        self._settle_reference()
        return self

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._keeps_copy = _has_reference(checkpoint["state_dict"])
        super().on_load_checkpoint(checkpoint)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if strict or _has_reference(state_dict):
            self._keeps_copy = _has_reference(state_dict)
        if self.network_spec.is_built:
            self._settle_reference()
        result = super().load_state_dict(state_dict, strict=strict, assign=assign)
        if self._keeps_copy is False and not self._trains_adapters_alone():
            # These are another method's weights, so they are where this one starts.
            self._keeps_copy = True
            self._settle_reference()
        return result

    @classmethod
    def from_module(cls, trained: TaskModule, **kwargs: Any) -> Self:
        """Start from a language model that another method has trained, which also becomes the reference."""
        return super().from_module(trained, **{"task": "preference", **kwargs})

    def _settle_reference(self) -> None:
        if self._keeps_copy is None:
            updates = [weight for name, weight in self.model.named_parameters() if "lora_B" in name]
            is_new = bool(updates) and all(weight.is_meta or not weight.any() for weight in updates)
            self._keeps_copy = not (is_new and self._trains_adapters_alone())
        if not self._keeps_copy:
            self.reference = None
        elif self.reference is None:
            self.reference = copy.deepcopy(getattr(self.model, "_orig_mod", self.model)).requires_grad_(False)

    def _trains_adapters_alone(self) -> bool:
        adapters = set(adapter_weights(self.model))
        return all(weight in adapters for weight in self.model.parameters() if weight.requires_grad)

    @torch.no_grad()
    def _reference_log_likelihoods(self, answers: Mapping[str, Tensor]) -> Tensor:
        if self._keeps_copy is None:
            self.build(self.facts)
        if self.reference is not None:
            with evaluation_mode(self.reference):
                return log_likelihoods(self.reference, answers)
        with without_adapters(self.model):
            return log_likelihoods(self.model, answers)


def _has_reference(state: Mapping[str, Any]) -> bool:
    return any(key.startswith("reference.") for key in state)


def _switch_off_dropout(network: nn.Module) -> None:
    """Not by eval mode, in which Hugging Face's models also give up activation checkpointing. LoRA keeps its own."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Dropout) and "lora_dropout" not in name:
            layer.p = 0.0
        # Attention that runs as one kernel holds its rate as a number.
        for key, value in vars(layer).items():
            if key.endswith("dropout") and isinstance(value, float):
                setattr(layer, key, 0.0)
