"""A network for 32-pixel images that adversarial training can fit on one core."""

import torch
from torch import Tensor, nn


def block(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class SmallCNN(nn.Module):
    def __init__(self, width: int = 32, features: int = 128, classes: int = 10) -> None:
        super().__init__()
        blocks = block(3, width, 4, 2), block(width, 2 * width, 3, 2), block(2 * width, 2 * width, 3, 1)
        self.body = nn.Sequential(*blocks, block(2 * width, 4 * width, 3, 2)).to(memory_format=torch.channels_last)
        self.neck = nn.Sequential(nn.Linear(64 * width, features, bias=False), nn.BatchNorm1d(features), nn.ReLU())
        self.head = nn.Linear(features, classes)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.body((images - 0.5).contiguous(memory_format=torch.channels_last))
        return self.head(self.neck(maps.permute(0, 2, 3, 1).flatten(1)))
