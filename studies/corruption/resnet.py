"""A pretrained ResNet-18 of which the last stage and the head are trained."""

from functools import cache

import timm
import torch
from torch import Tensor, nn

from studies.frozen import Remembered
from studies.precision import DTYPE


@cache
def early_stages() -> Remembered:
    network = timm.create_model("resnet18", pretrained=True, features_only=True, out_indices=(3,)).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    network = network.to(DTYPE, memory_format=torch.channels_last)
    return Remembered(lambda images: network(((images - mean) / std).to(DTYPE))[0])


class LastStage(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frozen = nn.Identity()
        self.stage = timm.create_model("resnet18", pretrained=True).layer4.to(memory_format=torch.channels_last)
        self.head = nn.Linear(512, 2)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stage(self.frozen(early_stages()(images))).mean((2, 3)))
