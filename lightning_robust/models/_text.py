"""Raw text on its way to the tensors that methods work with, and back for corruptions."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_robust.batch import REWRITTEN, is_text, split_batch

IGNORED = -100
#: Each sample's UTF-8 bytes. As a tensor beside the tokens, the text survives any selection of rows.
TEXT_KEY = "text"
_PAD_BYTE = 0xFF  # Never occurs in UTF-8.


class Tokenizer(nn.Module):
    """A Hugging Face tokenizer that pads on the right, to the longest sample.

    Args:
        tokenizer: The model's own.
        max_length: Longer samples are cut to this many tokens.
        is_decoder: The model reads from left to right, so a prompt and its answer form one text.
        predicts_tokens: The tokens are also the targets.
    """

    def __init__(self, tokenizer: Any, max_length: int, *, is_decoder: bool, predicts_tokens: bool) -> None:
        super().__init__()
        self.tokenizer, self.max_length = tokenizer, max_length
        self.is_decoder, self.predicts_tokens = is_decoder, predicts_tokens
        # Padding is masked, so any token serves where a model has none for it.
        self.pad_id = next((i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id) if i is not None), 0)
        self.register_buffer("placement", torch.empty(0), persistent=False)

    def forward(self, samples: Sequence[Any]) -> dict[str, Tensor]:
        """Texts give tensors ``(B, T)``; rows of prompt, chosen and rejected give ``(B, 2, T)``.

        Two further texts in a row are the answers in another style, whose tensors have keys of their own.
        """
        if not isinstance(samples[0], str) and len(samples[0]) == 5:
            rewrites = self([(row[0], *row[3:]) for row in samples])
            return self([row[:3] for row in samples]) | {REWRITTEN + key: own for key, own in rewrites.items()}
        if isinstance(samples[0], str):
            rows = self.tokenizer(list(samples), truncation=True, max_length=self.max_length)["input_ids"]
            tokens = self._padded({"input_ids": [row or [self.pad_id] for row in rows]})
            tokens[TEXT_KEY] = _pad([list(text.encode(errors="replace")) for text in samples], _PAD_BYTE, torch.uint8)
        else:
            pairs = [self._pair("".join(row[:-2]), answer) for row in samples for answer in row[-2:]]
            tokens = self._padded({key: [pair[key] for pair in pairs] for key in pairs[0]})
            tokens = {key: values.unflatten(0, (-1, 2)) for key, values in tokens.items()}
        return {key: values.to(self.get_buffer("placement").device) for key, values in tokens.items()}

    def _pair(self, prompt: str, answer: str) -> dict[str, list[int]]:
        if not self.is_decoder:
            found = self.tokenizer(prompt, answer, truncation=True, max_length=self.max_length)
            return {key: found[key] for key in ("input_ids", "token_type_ids") if key in found}
        start = self.tokenizer(prompt)["input_ids"] or [self.pad_id]
        end = self.tokenizer(answer, add_special_tokens=False)["input_ids"]
        end += [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        # Cutting from the right alone could leave two answers with nothing to tell them apart. The prompt's cut
        # does not depend on the answer, so both follow the same context.
        start = start[-(self.max_length // 2) :]
        end = end[: self.max_length - len(start)]
        return {"input_ids": start + end, "labels": [IGNORED] * len(start) + end}

    def _padded(self, columns: Mapping[str, list[list[int]]]) -> dict[str, Tensor]:
        masks = [[1] * len(row) for row in columns["input_ids"]]
        if max(map(len, masks)) == self.max_length:
            warnings.warn(f"Texts are cut at {self.max_length} tokens, the network's `max_length`.", stacklevel=1)
        fill = {"input_ids": self.pad_id, "labels": IGNORED}
        return {key: _pad(rows, fill.get(key, 0)) for key, rows in {**columns, "attention_mask": masks}.items()}


def find_tokenizer(model: Any) -> Tokenizer | None:
    parts = model.modules() if isinstance(model, nn.Module) else ()
    return next((part for part in parts if isinstance(part, Tokenizer)), None)


def encode_inputs(model: Any, inputs: Any) -> Any:
    """Texts as the tokens of the tokenizer within `model`. Anything else comes back as it is."""
    return tokenizer(inputs) if is_text(inputs) and (tokenizer := find_tokenizer(model)) else inputs


def raw_inputs(inputs: Any) -> Any:
    """The texts that `encode_inputs` was given. Anything else comes back as it is."""
    if isinstance(inputs, Mapping) and getattr(text := inputs.get(TEXT_KEY), "dtype", None) == torch.uint8:
        return [bytes(row).rstrip(bytes([_PAD_BYTE])).decode() for row in text.tolist()]  # type: ignore[union-attr]
    return inputs


def encode_batch(model: Any, batch: Any) -> Any:
    """A dataloader's batch with tokens in place of texts, and as its target too for a language model."""
    is_bare = is_text(batch)
    parts = batch.values() if isinstance(batch, Mapping) else batch[:1] if isinstance(batch, Sequence) else ()
    if not (is_bare or any(map(is_text, parts))) or (tokenizer := find_tokenizer(model)) is None:
        return batch
    inputs, target, group = split_batch(batch, needs_target=False)
    if not is_text(inputs):
        return batch
    tokens = tokenizer(inputs)
    if tokenizer.predicts_tokens and tokens["input_ids"].ndim == 2:
        target = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, IGNORED)
    return tokens, target, group


def _pad(rows: Sequence[list[int]], value: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True, padding_value=value)
