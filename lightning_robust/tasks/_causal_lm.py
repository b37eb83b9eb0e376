"""The next token of a text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._labels import unwrap_logits
from lightning_robust._precision import at_least_fp32
from lightning_robust.batch import Batch, is_text, split_batch
from lightning_robust.tasks._base import (
    Columns,
    Task,
    keep_rows,
    worst_group,
    wrong_outputs,
    wrong_targets,
)

IGNORED = -100
# What `transformers` models return whose logits have a language model's shape, and are not about the next token.
_OTHER_OUTPUTS = ("MaskedLMOutput", "TokenClassifierOutput", "Seq2SeqLMOutput", "Seq2SeqMoEOutput")


class CausalLM(Task):
    """Logits ``(B, T, V)`` and ``labels`` ``(B, T)``, with -100 for a token that is not scored.

    The labels line up with the inputs, as in Hugging Face, and are shifted here. Without labels, the tokens of
    the inputs are predicted. A sample's loss is the mean over its tokens; perplexity is over all tokens alike.

    >>> CausalLM().scores(torch.zeros(1, 3, 4), torch.tensor([[1, 2, -100]]))["tokens"]
    tensor([1])
    """

    name = "causal_lm"

    def unpack(self, batch: Any) -> Batch:
        inputs, target, group = split_batch(batch, needs_target=False)
        if is_text(inputs):
            # Raw texts have no tokens until a network that is built by name has read them.
            return Batch(inputs, torch.zeros(len(inputs), 0, dtype=torch.long), group)
        return Batch(inputs, self.read_target(_own_tokens(inputs) if target is None else target), group)

    def read_target(self, target: Tensor) -> Tensor:
        if not isinstance(target, Tensor) or target.ndim != 2 or target.is_floating_point():
            raise wrong_targets(self, target, "token ids, (batch, length)")
        return target.long()

    def read_outputs(self, returned: Any) -> Tensor:
        if (kind := type(returned).__name__) in _OTHER_OUTPUTS:
            raise ValueError(
                f"The network returned a {kind}, whose logits are not those of the next token. Use a left-to-right "
                "model from AutoModelForCausalLM. For labels of each token, subclass `tasks.Task` and pass it as task=."
            )
        logits = unwrap_logits(returned)
        if not isinstance(logits, Tensor) or logits.ndim != 3:
            raise wrong_outputs(self, logits, "logits for every position, (batch, length, vocabulary)")
        return logits

    def check_targets(self, outputs: Tensor, target: Tensor) -> None:
        if target.shape != outputs.shape[:2]:
            raise wrong_targets(self, target, f"one label per input token, unshifted, {tuple(outputs.shape[:2])}")
        if (is_wrong := (target != IGNORED) & ((target < 0) | (target >= outputs.shape[2]))).any():
            raise ValueError(
                f"Found the token {int(target[is_wrong][0])}, out of range for a vocabulary of {outputs.shape[2]}. "
                f"Use the network's own tokenizer, and {IGNORED} for labels to leave out."
            )

    def classes_in_targets(self, target: Tensor) -> int:
        return int(target.max()) + 1 if target.numel() else 1

    def classes_in_outputs(self, outputs: Tensor) -> int:
        return outputs.shape[2]

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        surprise, tokens = _totals(outputs, target)
        return surprise / tokens.clamp(min=1)

    def scores(self, outputs: Tensor, target: Tensor) -> Columns:
        surprise, tokens = _totals(outputs, target)
        loss = surprise / tokens.clamp(min=1) if type(self).losses is CausalLM.losses else self.losses(outputs, target)
        return {"loss": loss, "negative_log_likelihood": surprise, "tokens": tokens}

    def summarise(self, columns: Columns) -> Mapping[str, Tensor | float]:
        columns = keep_rows(columns, columns["tokens"] > 0)
        return {
            "loss": columns["loss"].mean(),
            "perplexity": _perplexity(columns),
            "worst_group_perplexity": worst_group(columns, _perplexity, highest=True),
        }

    def predict(self, outputs: Tensor) -> Tensor:
        """The likeliest token after each position, ``(B, T)``; -1 where the output is NaN."""
        best, tokens = outputs.max(2)
        return tokens.masked_fill(best.isnan(), -1)

    def predictions(self, network: Callable[..., Any], inputs: Any) -> Tensor:
        """As `predict`, with -100 at the padding."""
        tokens = super().predictions(network, inputs)
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        return tokens if mask is None else tokens.masked_fill(mask == 0, IGNORED)

    def tabulate(self, predictions: Tensor, class_names: Sequence[str]) -> dict[str, list[Any]]:
        return {"predicted_tokens": [" ".join(map(str, row[row != IGNORED].tolist())) for row in predictions]}


def _own_tokens(inputs: Any) -> Any:
    if not isinstance(inputs, Mapping):
        return inputs
    tokens, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if tokens is None or mask is None:
        return tokens
    # After padding on the left, the first token has nothing to be predicted from.
    return tokens.masked_fill((mask == 0) | (mask.cumsum(-1) == 1), IGNORED)


def _totals(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's negative log-likelihood, and how many tokens it is over."""
    # Shifting the labels spares a copy of the logits.
    following = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    losses = F.cross_entropy(at_least_fp32(logits).flatten(0, 1), following.flatten(), reduction="none")
    return losses.view_as(following).sum(1), (following != IGNORED).sum(1)


def _perplexity(columns: Columns) -> Tensor:
    return (columns["negative_log_likelihood"].double().sum() / columns["tokens"].sum()).exp()
