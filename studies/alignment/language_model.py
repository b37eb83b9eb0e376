"""SmolLM2-135M-Instruct, of which only the last blocks are run again in each step."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel

from studies.frozen import Remembered
from studies.precision import DTYPE

BACKBONE, TRAINED_BLOCKS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 128


@cache
def pretrained() -> Any:
    return AutoModel.from_pretrained(BACKBONE, dtype=torch.float32).eval()


@cache
def early_blocks() -> Remembered:
    network = copy.deepcopy(pretrained()).to(DTYPE)
    network.layers, network.norm = network.layers[:-TRAINED_BLOCKS], nn.Identity()
    return Remembered(lambda tokens: network(tokens, use_cache=False).last_hidden_state.flatten(1), network)


class LastBlocks(nn.Module):
    """Reads and predicts positions in `vocabulary`, since a softmax over all tokens would cost more than the blocks.

    Padding must be on the right, where no token sees it.
    """

    def __init__(self, vocabulary: Tensor) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.blocks = copy.deepcopy(pretrained()).train()
        self.blocks.layers = self.blocks.layers[-TRAINED_BLOCKS:]
        # The published head shares its weights with the embedding.
        rows, self.blocks.embed_tokens = self.blocks.embed_tokens.weight.data[vocabulary], None
        self.head = nn.Linear(rows.shape[1], len(rows), bias=False)
        self.head.weight.data = rows

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def states(self, input_ids: Tensor) -> Tensor:
        length = input_ids.shape[1]
        early = early_blocks()(self.vocabulary[F.pad(input_ids, (0, LENGTH - length))]).unflatten(1, (LENGTH, -1))
        return self.blocks(inputs_embeds=early[:, :length], use_cache=False).last_hidden_state

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.head(self.states(input_ids))
