"""Which of two answers is the better: a reward model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._labels import unwrap_logits
from lightning_robust._mismatch import advice_for_targets
from lightning_robust._precision import at_least_fp32
from lightning_robust.batch import (
    REWRITTEN,
    Batch,
    as_indices,
    call_network,
    count_samples,
    is_text,
    map_inputs,
    split_batch,
)
from lightning_robust.tasks._base import Columns, Task, worst_group, wrong_outputs, wrong_targets

#: The key under which DPO adds each answer's log-likelihood under its reference to the inputs.
REFERENCE = "reference_log_likelihood"
_PAIRS = "The preference task takes two answers per sample: tensors of shape (batch, 2, ...), or texts."


class Preference(Task):
    """A sample is a pair of answers, and the network gives each one reward. The loss is Bradley and Terry's.

    Inputs are ``(B, 2, ...)``, a mapping of such tensors, or a list of (prompt, answer, answer) texts. The chosen
    answer comes first, unless a target ``(B,)`` gives its place. The outputs are the rewards ``(B, 2)``.
    A tie counts as wrong.

    For `penalties.StylePenalty`, a sample also brings its answers in another style: as two more texts, or in a
    mapping under keys such as ``rewritten_input_ids``. One tensor and its rewrite are ``inputs`` and
    ``rewritten_inputs``.

    >>> Preference().scores(torch.tensor([[1.0, 0.0], [1.0, 1.0]]), torch.tensor([0, 0]))["accuracy"]
    tensor([1., 0.])
    """

    name = "preference"
    num_classes = 2

    def unpack(self, batch: Any) -> Batch:
        target: Any
        inputs, target, group = split_batch(batch, needs_target=False)
        if not _are_pairs(inputs):
            raise ValueError(_PAIRS + advice_for_targets(target, self.name))
        if isinstance(inputs, Mapping) and isinstance(target, Tensor) and target.ndim == 3:
            # These mark each answer's tokens, and do not say which is chosen.
            inputs, target = {**inputs, "labels": target}, None
        if target is None:
            first = next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs
            target = torch.zeros(count_samples(inputs), device=getattr(first, "device", None), dtype=torch.long)
        return Batch(inputs, self.read_target(target), group)

    def read_target(self, target: Tensor) -> Tensor:
        return as_indices("labels", target, task="preference")

    def outputs(self, network: Callable[..., Any], inputs: Any) -> Tensor:
        rewards = unwrap_logits(call_network(network, tokens_only(single_answers(inputs))))
        if not isinstance(rewards, Tensor) or rewards.shape[1:] not in ((), (1,)):
            raise wrong_outputs(self, rewards, "one reward per answer, as from a classifier with num_labels=1")
        return rewards.reshape(-1, 2)

    def check_targets(self, outputs: Tensor, target: Tensor) -> None:
        if target.shape != outputs.shape[:1] or ((target != 0) & (target != 1)).any():
            raise wrong_targets(self, target, "the place of the chosen answer, 0 or 1")

    def num_outputs(self, num_classes: int) -> int:
        return 1

    def network_input_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(input_shape[1:])

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        return F.softplus(-_margins(outputs, target))

    def scores(self, outputs: Tensor, target: Tensor) -> Columns:
        margins = _margins(outputs, target)
        return {"loss": self.losses(outputs, target), "margin": margins, "accuracy": (margins > 0).float()}

    def summarise(self, columns: Columns) -> Mapping[str, Tensor | float]:
        return {
            "loss": columns["loss"].mean(),
            "accuracy": columns["accuracy"].mean(),
            "worst_group_accuracy": worst_group(columns, lambda own: own["accuracy"].mean()),
        }

    def predict(self, outputs: Tensor) -> Tensor:
        """Both answers' rewards, ``(B, 2)``."""
        return outputs.float()

    def tabulate(self, predictions: Tensor, class_names: Sequence[str]) -> dict[str, list[Any]]:
        first, second = predictions.T.tolist()
        better = ["first" if a > b else "second" if b > a else "tie" for a, b in zip(first, second, strict=True)]
        return {"prediction": better, "reward_first": first, "reward_second": second}


def single_answers(pairs: Any) -> Any:
    """A row per answer, ``(2B, ...)``, without the rewrites."""
    if not _are_pairs(pairs):
        raise ValueError(_PAIRS)
    if is_text(pairs):
        return ["\n\n".join([*texts[:3][:-2], answer]) for texts in pairs for answer in texts[:3][-2:]]
    if isinstance(pairs, Mapping) and any(key.startswith(REWRITTEN) for key in pairs):
        pairs = _bare({key: values for key, values in pairs.items() if not key.startswith(REWRITTEN)})
    return map_inputs(lambda values: values.flatten(0, 1), pairs)


def rewrites_of(pairs: Any) -> Any:
    """The same pairs in the other style."""
    if is_text(pairs) and len(pairs[0]) == 5:
        return [(texts[0], *texts[3:]) for texts in pairs]
    if not isinstance(pairs, Mapping) or not (keys := [key for key in pairs if key.startswith(REWRITTEN)]):
        raise ValueError(
            "The batch has no rewrites of its answers. Name their columns with Preferences(..., rewrites=[...]), or "
            f"add tensors such as `{REWRITTEN}input_ids` to the inputs."
        )
    return _bare({key.removeprefix(REWRITTEN): pairs[key] for key in keys})


def tokens_only(answers: Any) -> Any:
    """What of `answers` a network takes."""
    if not isinstance(answers, Mapping):
        return answers
    return {key: values for key, values in answers.items() if key not in ("labels", REFERENCE)}


def _bare(inputs: dict[str, Any]) -> Any:
    return inputs["inputs"] if list(inputs) == ["inputs"] else inputs


def _are_pairs(inputs: Any) -> bool:
    if isinstance(inputs, Mapping):
        return all(_are_pairs(values) for key, values in inputs.items() if not key.endswith(REFERENCE))
    if is_text(inputs):
        return all(not isinstance(pair, str) and len(pair) in (2, 3, 5) for pair in inputs)
    return isinstance(inputs, Tensor) and inputs.ndim > 2 and inputs.shape[1] == 2


def _margins(rewards: Tensor, target: Tensor) -> Tensor:
    """How much more the chosen answer is rewarded than the other."""
    first, second = at_least_fp32(rewards).unbind(1)
    return (first - second) * (1 - 2 * target)
