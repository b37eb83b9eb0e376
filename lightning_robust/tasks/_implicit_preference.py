"""Which of two answers is the better, by how much likelier a language model has made each."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lightning_robust._checks import number
from lightning_robust._labels import unwrap_logits
from lightning_robust.batch import call_network
from lightning_robust.tasks._causal_lm import CausalLM, _own_tokens, _totals
from lightning_robust.tasks._preference import REFERENCE, Preference, single_answers, tokens_only


class ImplicitPreference(Preference):
    """The preference task as `DPO` poses it: an answer's reward is β·(log π − log π_ref), summed over its tokens.

    If the inputs bring log π_ref, the network is π. Otherwise it must return the rewards, as a `DPO` module does.
    """

    def __init__(self, beta: float = 0.1) -> None:
        self.beta = number("beta", beta, above=0)

    def unpack_inputs(self, batch: Any) -> Any:
        # The labels say where an answer starts, so a prediction needs them too.
        return self.unpack(batch).inputs if isinstance(batch, Mapping) else super().unpack_inputs(batch)

    def outputs(self, network: Callable[..., Any], inputs: Any) -> Tensor:
        answers = labelled_answers(inputs)
        if REFERENCE in answers:
            return self.rewards(network, answers).view(-1, 2)
        rewards = unwrap_logits(call_network(network, answers))
        if rewards.shape[1:] not in ((), (1,)):
            raise ValueError(
                "A language model's rewards are relative to a reference, which only DPO holds. Use DPO, or pass "
                "task='causal_lm' to train this network on texts."
            )
        return rewards.reshape(-1, 2)

    def rewards(self, policy: Callable[..., Any], answers: Mapping[str, Tensor]) -> Tensor:
        return self.beta * (log_likelihoods(policy, answers) - answers[REFERENCE])


def labelled_answers(pairs: Any) -> dict[str, Tensor]:
    """A row per answer. Without labels the prompt is scored too, which cancels between a pair's answers."""
    if not isinstance(pairs, Mapping) or "input_ids" not in pairs:
        raise ValueError(
            "DPO reads tokens. Name a language model, such as 'hf:distilbert/distilgpt2', which brings its tokenizer, "
            "or give a mapping with the tensors `input_ids`, `attention_mask` and `labels`, each (batch, 2, length)."
        )
    answers = single_answers(pairs)
    return answers if "labels" in answers else {**answers, "labels": _own_tokens(answers)}


def log_likelihoods(policy: Callable[..., Any], answers: Mapping[str, Tensor]) -> Tensor:
    """The log-probability of each row's labelled tokens, ``(N,)``."""
    logits = unwrap_logits(call_network(policy, tokens_only(answers)))
    if not isinstance(logits, Tensor) or logits.shape[:-1] != answers["labels"].shape:
        raise ValueError(
            "DPO trains a language model, which returns a tensor of logits (batch, length, vocabulary). "
            "For a reward model, use ERM or PMH with task='preference'."
        )
    if logits.device.type == "cpu":
        CausalLM().check_targets(logits, answers["labels"])
    return -_totals(logits, answers["labels"])[0]
