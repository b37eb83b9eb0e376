"""The matching penalty for preferences, whose nuisance is an answer's style."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number, one_of
from lightning_robust._passes import frozen_statistics
from lightning_robust._precision import at_least_fp32
from lightning_robust.batch import call_network
from lightning_robust.facts import DataFacts
from lightning_robust.models._head import find_head, recording_inputs
from lightning_robust.models._text import encode_inputs
from lightning_robust.penalties._base import Penalty, Step
from lightning_robust.penalties._features import capped, last_position
from lightning_robust.tasks import Preference
from lightning_robust.tasks._preference import rewrites_of, single_answers, tokens_only


class StylePenalty(Penalty):
    """Penalises what moves when both answers of a pair are rewritten in another style: λ·E‖φ(rewrite) − φ(answer)‖².

    It serves reward models and `DPO`, and takes a second pass. The batches must bring the rewrites, as those of
    `data.sources.Preferences(rewrites=...)` do.

    Args:
        weight: λ.
        keep: φ, which is kept still. ``margin`` is the chosen answer's reward less the other's. ``states`` is each
            answer's unit-length input to the head at its last token; the penalty is then λ·Tr Σ of their style.
        cap: The most the penalty may be, as a share of the task loss. None for no cap.
        control: ``content`` compares each pair with the next one in the batch, in place of its rewrite. It is scaled
            to the value that the matched penalty would have.
    """

    def __init__(
        self,
        weight: float = 0.7,
        *,
        keep: Literal["margin", "states"] = "margin",
        cap: float | None = 0.3,
        control: Literal["content"] | None = None,
    ) -> None:
        super().__init__()
        self.weight = number("weight", weight, at_least=0)
        self.keep = one_of("keep", keep, ("margin", "states"))
        self.cap = None if cap is None else number("cap", cap, above=0)
        self.control = None if control is None else one_of("control", control, ("content",))
        self._head: str | None = None
        self._has_compared = False

    def prepare(self, model: nn.Module, facts: DataFacts, *, head: str | None = None) -> None:
        self._head = head

    def watch(self, model: nn.Module) -> AbstractContextManager[Any]:
        return recording_inputs(find_head(model, self._head)) if self.keep == "states" else nullcontext()

    def states(self, model: nn.Module, pairs: Any) -> Tensor:
        """The unit-length states ``(B, 2, D)`` of a batch of pairs, which `metrics.StyleTDI` reads."""
        pairs = encode_inputs(model, pairs)
        with recording_inputs(find_head(model, self._head)) as seen:
            call_network(model, tokens_only(single_answers(pairs)))
        return _unit_states(seen[-1], pairs)

    def penalize(self, step: Step) -> Tensor:
        if not isinstance(step.task, Preference):
            raise ValueError("StylePenalty serves the preference task. For another, use MatchingPenalty.")
        rewrites = rewrites_of(step.inputs)
        if self.weight == 0:
            return step.task_loss.new_zeros(())
        is_matched = self.control is None and torch.is_grad_enabled()
        with frozen_statistics(step.model), torch.set_grad_enabled(is_matched):
            after = (
                self.states(step.model, rewrites) if self.keep == "states" else _margins(step.outputs(rewrites), step)
            )
        before = _unit_states(step.watched[-1], step.inputs) if self.keep == "states" else _margins(step.logits, step)
        if self.keep == "states" and torch.is_grad_enabled() and not before.requires_grad:
            raise ValueError("Nothing before the head is trained, so the states cannot move. Pass keep='margin'.")
        drift = _mean_square(after - before)
        if self.control == "content":
            drift = self._of_content(before, drift.detach())
        return capped(self.weight * drift, self.cap, step.task_loss)

    def _of_content(self, values: Tensor, size: Tensor) -> Tensor:
        # An epoch's last batch may hold one pair, and then adds nothing.
        if len(values) == 1 and not self._has_compared:
            raise ValueError("The content control compares the pairs of a batch. Use a `batch_size` of at least 2.")
        self._has_compared = True
        drift = _mean_square(values.roll(1, 0) - values)
        return drift * torch.where(drift > 0, size / drift, 0.0).detach()


def _unit_states(values: Tensor, pairs: Any) -> Tensor:
    answers = single_answers(pairs)
    mask = answers.get("attention_mask") if isinstance(answers, Mapping) else None
    return F.normalize(at_least_fp32(last_position(values, mask))).unflatten(0, (-1, 2))


def _margins(rewards: Tensor, step: Step) -> Tensor:
    first, second = at_least_fp32(rewards).unbind(1)
    return ((first - second) * (1 - 2 * step.target))[:, None]


def _mean_square(changes: Tensor) -> Tensor:
    return changes.square().sum(-1).mean()
