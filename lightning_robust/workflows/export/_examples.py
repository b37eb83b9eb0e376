"""The inputs that an export is traced with, and others of other sizes that it is checked on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._checks import whole_number
from lightning_robust.models._text import TEXT_KEY, encode_inputs, find_tokenizer
from lightning_robust.tasks import Preference, Task

_BATCH_SIZES = (2, 1, 3)
# Of unequal lengths, so that every batch has another width and two of them have padding.
_TEXTS = (("It is a good film.", "Yes"), ("Why not?",), ("No", "The plot was very bad, and so was the rest.", "A film"))
_LENGTHS = ((5, 3), (4,), (2, 7, 6))


@dataclass
class Examples:
    """Each batch is a tuple of tensors. `keywords` names them, if the network takes a mapping."""

    batches: list[tuple[Tensor, ...]]
    keywords: Sequence[str] = ()

    @property
    def traced(self) -> tuple[Tensor, ...]:
        return self.batches[0]

    @property
    def checked(self) -> list[tuple[Tensor, ...]]:
        return self.batches[1:]

    @property
    def names(self) -> list[str]:
        return list(self.keywords or ["inputs"])

    @property
    def axes(self) -> list[dict[int, str]]:
        """For each tensor, the axes whose size is free."""
        varies = [len({values.shape[1:2] for values in same}) > 1 for same in zip(*self.batches, strict=True)]
        return [{0: "batch", 1: "length"} if free else {0: "batch"} for free in varies]

    def describe(self) -> dict[str, Any]:
        """Shapes leave out the batch axis."""
        tensors = [
            {
                "shape": [axes.get(axis, size) for axis, size in enumerate(values.shape)][1:],
                "dtype": str(values.dtype).removeprefix("torch."),
            }
            for values, axes in zip(self.traced, self.axes, strict=True)
        ]
        return {"tensors": dict(zip(self.keywords, tensors, strict=True))} if self.keywords else tensors[0]


def make_examples(network: nn.Module, task: Task, example: Any, shape: Sequence[int] | None) -> Examples:
    """From the user's `example`, else made up: tokens for a network that reads them, or floats of `shape`."""
    generator = torch.Generator().manual_seed(0)
    if find_tokenizer(network) is not None:
        return _from_mappings([_tokenised(network, task, texts) for texts in _TEXTS])
    if example is not None:
        return _from_example(example)
    if readers := [part for part in network.modules() if getattr(part, "main_input_name", None) == "input_ids"]:
        reader: Any = readers[0]
        return _from_mappings([_random_tokens(reader.config, lengths, generator) for lengths in _LENGTHS])
    if shape is None:
        raise ValueError(
            "The shape of a sample is not known. Pass `input_shape`, such as [3, 224, 224], or a batch of inputs as "
            "`example`."
        )
    sides = task.network_input_shape([whole_number("input_shape", side) for side in shape])
    return Examples([(torch.rand(size, *sides, generator=generator),) for size in _BATCH_SIZES])


def _from_mappings(batches: Sequence[Mapping[str, Tensor]]) -> Examples:
    keywords = [key for key in batches[0] if key not in (TEXT_KEY, "labels")]
    return Examples([tuple(batch[key] for key in keywords) for batch in batches], keywords)


def _tokenised(network: nn.Module, task: Task, texts: Sequence[str]) -> Mapping[str, Tensor]:
    if not isinstance(task, Preference):
        return encode_inputs(network, list(texts))
    pairs = encode_inputs(network, [("The film", text, text) for text in texts])
    return {key: values[:, 0].contiguous() for key, values in pairs.items()}


def _random_tokens(config: Any, lengths: Sequence[int], generator: torch.Generator) -> dict[str, Tensor]:
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    tokens = torch.randint(config.vocab_size, mask.shape, generator=generator)
    batch = {"input_ids": tokens.masked_fill(mask == 0, config.pad_token_id or 0), "attention_mask": mask}
    # Left out, these would be zeros, and a pair of texts would silently be read as one.
    return batch | ({"token_type_ids": tokens % 2 * mask} if getattr(config, "type_vocab_size", 0) > 1 else {})


def _from_example(example: Any) -> Examples:
    tensors = dict(example) if isinstance(example, Mapping) else {"inputs": example}
    if not tensors or not all(isinstance(each, Tensor) and each.ndim and len(each) for each in tensors.values()):
        raise TypeError("`example` must be a batch of the network's inputs: a tensor, or a mapping of tensors.")
    tokens = tensors.get("input_ids", torch.empty(0))
    has_length = tokens.ndim == 2 and tokens.shape[1] > 2

    def part(values: Tensor, size: int) -> Tensor:
        rows = values.detach().cpu()[torch.arange(size) % len(values)]
        rows = rows[:, :-1].contiguous() if size == 1 and has_length and values.shape == tokens.shape else rows
        return rows.float() if rows.is_floating_point() else rows

    batches = [{key: part(values, size) for key, values in tensors.items()} for size in _BATCH_SIZES]
    return _from_mappings(batches) if isinstance(example, Mapping) else Examples([(b["inputs"],) for b in batches])
