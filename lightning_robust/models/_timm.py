"""timm networks fitted to the data's channels and size, with normalisation inside."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import one_of
from lightning_robust.models._pixels import register_statistics, resize_pixels

_SMALL_SIDE = 64


class TimmClassifier(nn.Module):
    """A timm network that takes pixels in [0, 1], so that attack budgets are in pixel units.

    Args:
        name: The timm name.
        input_shape: ``(channels, height, width)`` of the data.
        num_classes: The number of logits.
        pretrained: Adapt to the published weights: inputs are resized to the size they were trained at.
        download: Load those weights. False builds the same network for weights that come from a checkpoint.
        input_size: Resize inputs to this side instead of the size chosen by default.
        small_stem: Give a ResNet a 3×3 stem without pooling. By default on when training from scratch on
            images of at most 64 pixels.
        preprocessing: ``published`` resizes and crops about the centre as timm's evaluation does, with the
            weights' own interpolation. ``resize`` stretches the whole image, bilinearly. ``auto`` is ``resize``
            without `pretrained`; with it, ``published`` except for images that have the network's size already.
            Loading a state dict brings back the choice that it was saved with.
        options: Passed to ``timm.create_model``.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        pretrained: bool = False,
        download: bool = True,
        input_size: int | None = None,
        small_stem: bool | None = None,
        preprocessing: Literal["auto", "published", "resize"] = "auto",
        **options: Any,
    ) -> None:
        super().__init__()
        import timm  # Slow to import, and the built-in networks do without it.

        if len(input_shape) != 3:
            raise ValueError(
                f"{name!r} takes images, but a sample has shape {tuple(input_shape)}. Use 'mlp' or 'linear'."
            )
        channels, height, width = input_shape
        with torch.device("meta"):
            outline: Any = timm.create_model(name)
        config, is_resnet = outline.pretrained_cfg, isinstance(outline, timm.models.ResNet)
        has_patches = isinstance(outline, timm.models.VisionTransformer | timm.models.Eva)
        takes_size = has_patches or isinstance(outline, timm.models.SwinTransformer)
        if input_size is not None:
            self.size = (input_size, input_size)
        elif pretrained or (config.get("fixed_input_size") and not takes_size):
            self.size = tuple(config["input_size"][1:])
        elif is_resnet:
            self.size = (height, width)
        else:
            # Most networks halve an image five times; transformers also need whole patches.
            unit = 8 if has_patches and max(height, width) <= _SMALL_SIDE else 32
            smallest = config.get("min_input_size", (0, 0, 0))[1] if not takes_size else 0
            self.size = (max(smallest, -(-height // unit) * unit), max(smallest, -(-width // unit) * unit))
        is_small = not pretrained and max(self.size) <= _SMALL_SIDE
        if takes_size:
            options = {"img_size": self.size, **options}
            if has_patches and is_small:
                options = {"patch_size": max(2, min(self.size) // 8), **options}
        self.timm_arguments = {
            "model_name": name,
            "num_classes": num_classes,
            "in_chans": channels,
            **options,
        }
        self.backbone: Any = timm.create_model(pretrained=pretrained and download, **self.timm_arguments)
        self.small_stem = is_resnet and is_small if small_stem is None else small_stem
        if self.small_stem:
            if not is_resnet:
                raise ValueError(f"`small_stem` is for ResNets, and {name!r} is not one. Leave it out.")
            self.backbone.conv1 = nn.Conv2d(channels, outline.bn1.num_features, 3, padding=1, bias=False)
            self.backbone.maxpool = nn.Identity()
        register_statistics(self, config, channels)
        self.crop = (
            config.get("crop_pct") or timm.data.DEFAULT_CROP_PCT,
            config.get("crop_mode") or "center",
            "bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
        )
        one_of("preprocessing", preprocessing, ("auto", "published", "resize"))
        self._use("resize" if preprocessing == "auto" and not pretrained else preprocessing)
        self.register_load_state_dict_pre_hook(_take_stored_preprocessing)

    def get_classifier(self) -> nn.Module:
        return self.backbone.get_classifier()

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        if self.preprocessing == "published" or (self.preprocessing == "auto" and (height, width) != self.size):
            fraction, mode, interpolation = self.crop
            rows, columns = int(self.size[0] / fraction), int(self.size[1] / fraction)
            if mode == "border":  # The whole image inside the frame, on the mean colour.
                scale = min(rows / height, columns / width)
                rows, columns = round(height * scale), round(width * scale)
            elif mode == "center":
                rows, columns = max(rows, columns * height // width), max(columns, rows * width // height)
            resized = resize_pixels(images, (rows, columns), interpolation)
            spare = rows - self.size[0], columns - self.size[1]
            top, left = (round(side / 2) if side > 0 else -(-side // 2) for side in spare)
            margins = -left, self.size[1] + left - columns, -top, self.size[0] + top - rows
            return self.backbone(F.pad((resized.to(images.dtype) - self.mean) / self.std, margins))
        if (height, width) != self.size:
            shrinks = height > self.size[0] or width > self.size[1]
            images = F.interpolate(images, self.size, mode="bilinear", antialias=shrinks)
        return self.backbone((images - self.mean) / self.std)

    def _use(self, preprocessing: str) -> None:
        # The buffer takes the choice into state dicts. Those without it were trained with `resize`.
        self.preprocessing = preprocessing
        stored = None if preprocessing == "resize" else self.mean.new_tensor(preprocessing == "published")
        self.register_buffer("always_crops", stored)


def _take_stored_preprocessing(network: TimmClassifier, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}mean" in state:
        stored = state.get(f"{prefix}always_crops")
        network._use("resize" if stored is None else "published" if stored > 0.5 else "auto")
