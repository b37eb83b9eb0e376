"""ViT-B/16 at 160 px, of which only the last block's MLP and the head are run again in each step."""

import copy
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel

from studies.frozen import Remembered
from studies.precision import DTYPE

BACKBONE, SIDE = "google/vit-base-patch16-224", 160


@cache
def pretrained() -> nn.Module:
    return AutoModel.from_pretrained(BACKBONE, add_pooling_layer=False).eval()


@cache
def class_tokens() -> Remembered:
    """The class token as it enters the last MLP, which reads no other token."""
    network = copy.deepcopy(pretrained()).to(DTYPE)
    network.layers[-1].mlp = nn.Threshold(torch.inf, 0.0)  # Adds nothing to the token.
    network.layernorm = nn.Identity()

    def stage(images: Tensor) -> Tensor:
        pixels = 2 * F.interpolate(images, SIDE, mode="bicubic").clamp(0, 1) - 1
        return network(pixels.to(DTYPE), interpolate_pos_encoding=True).last_hidden_state[:, 0]

    return Remembered(stage, network)


class LastBlock(nn.Module):
    def __init__(self, classes: int = 100) -> None:
        super().__init__()
        block, norm = pretrained().layers[-1], pretrained().layernorm
        self.mlp = copy.deepcopy(nn.Sequential(block.layernorm_after, block.mlp)).train()
        self.norm = copy.deepcopy(norm).train()
        self.head = nn.Linear(norm.normalized_shape[0], classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = class_tokens()(images)
        return self.head(self.norm(tokens + self.mlp(tokens)))
