"""CamVid's street scenes, trained by day and scored at dusk, with a decoder on a frozen ResNet-18."""

from collections.abc import Mapping
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.io import decode_image

from lightning_robust.tasks import Segmentation
from lightning_robust.tasks._segmentation import class_iou
from studies.matching.domains import Samples, Sets

CLASSES, DUSK = 11, "0001TP"
#: Pole, sign, fence, pedestrian and bicyclist.
RARE = [2, 6, 7, 9, 10]


def darken(images: Tensor) -> Tensor:
    """A guess at dusk: less light, more contrast and a colour cast."""
    count = len(images)
    gain = torch.empty(count, 1, 1, 1).uniform_(0.3, 0.9) * torch.empty(count, 3, 1, 1).uniform_(0.85, 1.15)
    return (gain * images ** torch.empty(count, 1, 1, 1).uniform_(1.0, 2.0)).clamp(0, 1)


def read(root: Path) -> Sets:
    """The dusk frames of the publisher's training set are kept out of training, and validate."""
    backbone = timm.create_model("resnet18", pretrained=True, features_only=True, out_indices=(2, 3)).eval()
    mean, std = (torch.tensor(backbone.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    def encode(images: Tensor) -> Tensor:
        stages = (backbone((part - mean) / std) for part in images.split(16))
        return torch.cat(
            [torch.cat([fine, F.interpolate(coarse, fine.shape[-2:], mode="bilinear")], 1) for fine, coarse in stages]
        )

    def frames(split: str, *, at_dusk: bool) -> tuple[Tensor, Tensor]:
        paths = [path for path in sorted((root / split).glob("*.jpg")) if path.name.startswith(DUSK) == at_dusk]
        masks = [decode_image(root / f"{split}annot" / f"{path.stem}.png")[0, 1::3, 1::3] for path in paths]
        return torch.stack([decode_image(path) for path in paths]) / 255, torch.stack(masks).long()

    def held_out(day: str, dusk: str) -> Samples:
        (clean, targets), (shifted, shifted_targets) = frames(day, at_dusk=False), frames(dusk, at_dusk=True)
        return Samples(encode(clean), targets, encode(shifted), shifted_targets)

    images, masks = frames("train", at_dusk=False)
    return Samples(encode(images), masks, encode(darken(images))), held_out("val", "train"), held_out("test", "test")


class Decoder(nn.Module):
    def __init__(self, channels: int = 384, width: int = 48) -> None:
        super().__init__()
        self.features = nn.Identity()
        self.narrow = nn.Sequential(nn.Conv2d(channels, width, 1), nn.GELU())
        self.context = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GELU())
        self.head = nn.Conv2d(width, CLASSES, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.context(self.narrow(self.features(features))))


class RareClasses(Segmentation):
    """Also logs the mean IoU of the rare classes."""

    def __init__(self) -> None:
        super().__init__(ignore_index=CLASSES)

    def summarise(self, columns: Mapping[str, Tensor]) -> Mapping[str, Tensor | float]:
        return {**super().summarise(columns), "rare_iou": class_iou(columns)[RARE].nanmean()}
