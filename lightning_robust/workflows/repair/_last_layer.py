"""Reading a network's features, and writing a new head into a copy of it."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._lightning import attached_trainer
from lightning_robust._passes import evaluation_mode, uncompiled
from lightning_robust.batch import Batch
from lightning_robust.models._adjusted import AdjustedLogits
from lightning_robust.models._head import find_layer, recording_inputs
from lightning_robust.workflows._subject import Subject
from lightning_robust.workflows.repair._heads import Head


def copy_of(module: nn.Module) -> Any:
    """A deep copy that leaves any Trainer behind."""
    with torch.inference_mode(False):
        # Torch refuses to copy what a forward pass has left behind, as `weight_norm` and kept activations do.
        held = (value for part in module.modules() for value in vars(part).values())
        left = {id(own): own.detach().clone() for own in held if isinstance(own, Tensor) and not own.is_leaf}
        return copy.deepcopy(module, {id(attached_trainer(module)): None, **left})


class LastLayer:
    """The part of a model that a head fix replaces.

    That is its last nn.Linear, if a trial shows that writing to it gives the logits that it should. Otherwise the
    logits stand in for the features, and the fix becomes a layer on top.

    Attributes:
        original: The head as it is, with a row per class also where the network has one logit.
    """

    def __init__(self, subject: Subject, inputs: Any, name: str | None = None) -> None:
        self.subject, self._inputs = subject, inputs
        with torch.no_grad(), evaluation_mode(subject):
            classes = subject(inputs).shape[1]
            self.original = Head(torch.eye(classes), torch.zeros(classes))
            # A network that was repaired before has its last layer on top.
            is_adjusted = isinstance(subject.network, AdjustedLogits)
            layer = (
                subject.network.adjustment
                if is_adjusted
                else subject.head
                if name is None
                else find_layer(subject.network, name)
            )
            self._layer: Any = layer if isinstance(layer, nn.Linear) else None
            self._outputs = 1 if subject.has_one_output else classes
            if self._layer is not None and not self._is_writable():
                self._layer = None
            if self._layer is None and name is None:
                # Layers need not be defined in the order in which they run.
                self._layer = self._last_called()
                self._layer = self._layer if self._layer not in (None, layer) and self._is_writable() else None
        if self._layer is not None:
            weight = self._layer.weight.detach().float().cpu().clone()
            bias = torch.zeros(len(weight)) if self._layer.bias is None else self._layer.bias.detach().float().cpu()
            missing = classes - len(weight)
            self.original = Head(nn.functional.pad(weight, (0, 0, missing, 0)), nn.functional.pad(bias, (missing, 0)))

    @property
    def is_found(self) -> bool:
        return self._layer is not None

    @property
    def is_searched(self) -> bool:
        """Whether its features are those in which the audit searches for slices."""
        return self.is_found and self._layer is self.subject.head

    def read(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """The model's logits and features on the CPU, in float32."""
        if self._layer is None:
            logits = self.subject(inputs).float().cpu()
            return logits, logits
        with recording_inputs(self._layer) as seen:
            logits = self.subject(inputs)
        return logits.float().cpu(), seen[-1].reshape(len(logits), -1).float().cpu()

    def targets(self, batch: Batch) -> Tensor:
        """The batch's classes, or else its labels or values in the shape of the outputs, on the CPU."""
        classes = self.subject.task.classes(batch.target)
        return (batch.target.float().reshape(len(batch.target), -1) if classes is None else classes).cpu()

    def with_head(self, head: Head) -> nn.Module:
        """A copy of the model that predicts what `head` does."""
        module, weight, bias = copy_of(self.subject.module), head.weight, head.bias
        if head is self.original:
            return module
        if self._outputs < len(bias):
            # The one logit is the second class's lead over the first.
            weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
        if self._layer is None:
            return self._with_adjustment(module, weight[:, -self._outputs :], bias)
        name = next(name for name, layer in self.subject.module.named_modules() if layer is self._layer)
        layer = module.get_submodule(name)
        with torch.no_grad():
            layer.weight.copy_(weight)
            if layer.bias is None:
                return self._with_adjustment(module, torch.eye(self._outputs), bias)
            layer.bias.copy_(bias)
        return module

    def _with_adjustment(self, module: Any, weight: Tensor, bias: Tensor) -> nn.Module:
        adjusted: Any = AdjustedLogits(module.model if self.subject.is_method else module, self._outputs)
        adjusted.adjustment.load_state_dict({"weight": weight, "bias": bias})
        if not self.subject.is_method:
            return adjusted
        module.model, module.record.adjusts_logits = adjusted, self._outputs
        return module

    def _last_called(self) -> nn.Module | None:
        called: list[nn.Module] = []
        with uncompiled(), ExitStack() as hooks:
            for layer in self.subject.network.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(lambda own, _: called.append(own)))
            self.subject(self._inputs)
        return called[-1] if called else None

    def _is_writable(self) -> bool:
        with recording_inputs(self._layer) as seen:
            logits = self.subject(self._inputs)
        if self._layer.out_features != self._outputs or len(seen) != 1:
            return False
        if seen[0].numel() != len(logits) * self._layer.in_features:
            return False
        features, generator = self.read(self._inputs)[1].nan_to_num(), torch.Generator().manual_seed(0)
        weight = torch.randn(logits.shape[1], features.shape[1], generator=generator)
        weight /= features.norm(dim=1).max().clamp(min=1e-6)
        head = Head(weight, torch.randn(len(weight), generator=generator))
        found, wanted = self.subject.like(self.with_head(head)).eval()(self._inputs).float().cpu(), head(features)
        tolerance = max(0.01, 16 * torch.finfo(self._layer.weight.dtype).eps)
        # A final softmax or log-softmax changes no predicted class.
        up_to_softmax = (found.log_softmax(1), wanted.log_softmax(1)), (found, wanted.softmax(1))
        pairs = up_to_softmax if self.subject.task.has_classes else [(found, wanted)]
        return any(((one - other).nan_to_num().abs() <= tolerance).all() for one, other in pairs)
