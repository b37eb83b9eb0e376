"""Networks that give a class to every pixel: feature maps at several scales, and a light decoder over them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import whole_number
from lightning_robust.models._pixels import register_statistics

# Finer maps than this cost the decoder more than they add.
_FINEST_STRIDE = 4


class Segmenter(nn.Module):
    """Maps images in [0, 1] to logits ``(B, K, H, W)``. The decoder is its head, which `freeze_backbone` trains.

    Args:
        name: A timm name; ``cnn`` or ``auto`` for a small encoder; ``linear`` or ``mlp`` to judge each pixel alone.
        input_shape: ``(channels, height, width)`` of the data.
        num_classes: K.
        pretrained: Start the backbone from its published weights.
        download: Load those weights. False builds the same network for weights that come from a checkpoint.
        width: The channels of the decoder.
        activation_checkpointing: Compute a timm backbone's blocks again in the backward pass, to save memory.
        options: Passed to ``timm.create_model``.

    >>> Segmenter("cnn", (3, 20, 30), 5)(torch.rand(2, 3, 20, 30)).shape
    torch.Size([2, 5, 20, 30])
    """

    mean: Tensor
    std: Tensor
    #: How many of the backbone's finest maps are not used.
    skipped = 0

    def __init__(
        self,
        name: str,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        pretrained: bool = False,
        download: bool = True,
        width: int = 64,
        activation_checkpointing: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise ValueError(f"Segmentation takes images, and a sample has shape {tuple(input_shape)}.")
        if name in ("strided_cnn", "resnet32"):
            raise ValueError(f"{name!r} cannot segment. Use 'cnn', or a timm name such as 'resnet18'.")
        channels, width = input_shape[0], whole_number("width", width)
        config: dict[str, Any] = {"mean": [0.5], "std": [0.5]}
        self.backbone: Any
        if name in ("auto", "cnn", "linear", "mlp"):
            if options or activation_checkpointing:
                raise ValueError(f"For segmentation, the only option of {name!r} is `width`. Leave out the others.")
            self.backbone = _Encoder(channels, (16, 32, 64) if name in ("auto", "cnn") else ())
            depth = self.backbone.depth
        else:
            import timm  # Slow to import, and the built-in networks do without it.

            self.backbone = timm.create_model(
                name, pretrained=pretrained and download, features_only=True, in_chans=channels, **options
            )
            if activation_checkpointing:
                self.backbone.set_grad_checkpointing()
            config, maps = self.backbone.pretrained_cfg, self.backbone.feature_info
            self.skipped = sum(stride < _FINEST_STRIDE for stride in maps.reduction()[:-1])
            depth = sum(maps.channels()[self.skipped :])
        self.size = options.get("img_size", config["input_size"][1:]) if config.get("fixed_input_size") else None
        register_statistics(self, config, channels)
        blocks = {"linear": (), "mlp": (1, 1)}.get(name, (1, 3))
        hidden = [_block(width if index else depth, width, kernel) for index, kernel in enumerate(blocks)]
        self.decoder = nn.Sequential(*hidden, nn.Conv2d(width if hidden else depth, num_classes, 1))

    def get_classifier(self) -> nn.Module:
        return self.decoder

    def forward(self, images: Tensor) -> Tensor:
        maps = self.backbone((_resized(images, self.size) - self.mean) / self.std)[self.skipped :]
        if getattr(self.backbone, "output_fmt", None) == "NHWC":
            maps = [own.permute(0, 3, 1, 2) for own in maps]
        features = torch.cat([_resized(own, maps[0].shape[2:]) for own in maps], 1)
        return _resized(self.decoder(features), images.shape[2:])


class _Encoder(nn.Module):
    """The maps after each of a few strided convolutions; without any, the image itself."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        pairs = zip((channels, *widths), widths, strict=False)
        self.stages = nn.ModuleList(_block(before, after, 3, stride=2) for before, after in pairs)
        self.depth = sum(widths) or channels

    def forward(self, images: Tensor) -> list[Tensor]:
        return [images := stage(images) for stage in self.stages] or [images]


def _block(before: int, after: int, kernel: int, *, stride: int = 1) -> nn.Module:
    # GroupNorm, since batches of large images are small, and private training allows no BatchNorm.
    return nn.Sequential(nn.Conv2d(before, after, kernel, stride, kernel // 2), nn.GroupNorm(1, after), nn.ReLU())


def _resized(maps: Tensor, size: Any) -> Tensor:
    return maps if size is None or maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear")
