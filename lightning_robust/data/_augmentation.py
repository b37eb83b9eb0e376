"""Changes to training images: the standard crop and flip, the user's own transforms, MixUp and CutMix."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust.data.sources._split import IGNORED, collate_stacked

MIXINGS = ("mixup", "cutmix", "both")

# Below this side a shift by even one pixel cuts off much of the picture.
_SMALLEST_SHIFTED_SIDE = 16
_NEED_PIL = {"ToTensor", "PILToTensor"}
_NEED_UINT8 = {"AugMix", "AutoAugment", "JPEG", "RandAugment", "TrivialAugmentWide"}
_OLDER_NEED_UINT8 = {"RandomEqualize", "RandomPosterize"}
_LIFT = 1000
_MASK_REMEDY = "Use torchvision.transforms.v2, or a function that maps (image, mask) to (image, mask)."


class CropAndFlip:
    """Shifts each image of a batch by up to an eighth of its sides, filling with black, and mirrors half of them."""

    def __init__(self, *, flip: bool) -> None:
        self.flip = flip

    def __call__(self, images: Tensor, masks: Tensor | None = None) -> Any:
        if masks is not None:
            # As one more channel, the masks move with their images, and the black border is ignored.
            both = self(torch.cat([images.float(), (masks[:, None] - IGNORED).float()], 1))
            return both[:, :-1].to(images.dtype).contiguous(), both[:, -1].long() + IGNORED
        count, _, height, width = images.shape
        if min(height, width) >= _SMALLEST_SHIFTED_SIDE:
            down, across = height // 8, width // 8
            windows = F.pad(images, (across, across, down, down)).unfold(2, height, 1).unfold(3, width, 1)
            tops, lefts = torch.randint(2 * down + 1, (count,)), torch.randint(2 * across + 1, (count,))
            images = windows[torch.arange(count), :, tops, lefts].contiguous()
        if self.flip:
            mirrored = (torch.rand(count) < 0.5).nonzero()[:, 0]
            images = images.index_copy(0, mirrored, images.index_select(0, mirrored).flip(3))
        return images


class EachSample:
    """Applies transforms written for one sample to each sample of a batch, with fresh random draws for each.

    They get a float tensor, or a uint8 or PIL image if a torchvision transform among them needs one.
    """

    def __init__(self, option: str, transforms: Callable | Sequence[Callable]) -> None:
        self.transforms = list(transforms) if isinstance(transforms, Sequence) else [transforms]
        if not all(callable(step) and not isinstance(step, type) for step in self.transforms):
            raise TypeError(
                f"`{option}` is {transforms!r}. Give a transform, such as torchvision.transforms.v2.RandomCrop(32), "
                "or a list of them."
            )
        steps = [type(step) for step in _flatten(self.transforms) if type(step).__module__.startswith("torchvision")]
        names = {step.__name__ for step in steps}
        if "Normalize" in names:
            raise ValueError(
                f"`{option}` contains Normalize. Remove it: images stay in [0, 1] and the network normalises them, "
                "so that attacks and corruptions work on pixels."
            )
        older = {step.__name__ for step in steps if ".v2." not in step.__module__}
        self._as_pil = bool(names & _NEED_PIL) and "ToPILImage" not in names
        self._as_uint8 = self._as_pil or bool(names & _NEED_UINT8 or older & _OLDER_NEED_UINT8)

    def __call__(self, inputs: Any, masks: Tensor | None = None) -> Any:
        if not isinstance(inputs, Tensor):
            return [reduce(lambda text, transform: transform(text), self.transforms, text) for text in inputs]
        if masks is not None:
            if not len(inputs):
                return self(inputs), masks
            pairs = zip(inputs.mul(255).round().to(torch.uint8) if self._as_uint8 else inputs, masks, strict=True)
            return tuple(map(torch.stack, zip(*(self._apply_to_both(*pair) for pair in pairs), strict=True)))
        if not len(inputs):
            return self(inputs.new_zeros(1, *inputs.shape[1:]))[:0]
        samples = inputs.mul(255).round().to(torch.uint8) if self._as_uint8 else inputs
        return torch.stack([self._apply(sample) for sample in samples])

    def _apply(self, sample: Any) -> Tensor:
        from torchvision.transforms.v2 import functional as images  # Slow to import.

        sample = images.to_pil_image(sample) if self._as_pil else sample
        for transform in self.transforms:
            sample = transform(sample)
        sample = (sample if isinstance(sample, Tensor) else images.to_image(sample)).as_subclass(Tensor)
        return sample / 255 if sample.dtype == torch.uint8 else sample

    def _apply_to_both(self, image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        from torchvision import tv_tensors

        # Transforms fill new pixels with 0 or a given value. Labels are lifted clear of both, and these are ignored.
        pair: Any = tv_tensors.Image(image), tv_tensors.Mask(mask + _LIFT)
        for transform in self.transforms:
            try:
                pair = transform(*pair)
            except TypeError as error:
                raise TypeError(f"{transform!r:.80} cannot take a mask ({error}). {_MASK_REMEDY}") from error
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{transform!r:.80} returned no mask. {_MASK_REMEDY}")
        image, mask = (part.as_subclass(Tensor) for part in pair)
        return image / 255 if image.dtype == torch.uint8 else image, torch.where(mask >= _LIFT, mask - _LIFT, IGNORED)


class MixingCollate:
    """Collates a batch and mixes it with torchvision's MixUp or CutMix. A mix of two samples has no group."""

    #: Private training must refuse this: one record shapes two samples.
    couples_records = True

    def __init__(self, mixing: str, alpha: float, num_classes: int) -> None:
        from torchvision.transforms import v2  # Slow to import.

        kinds = {"mixup": [v2.MixUp], "cutmix": [v2.CutMix], "both": [v2.MixUp, v2.CutMix]}[mixing]
        self._mixers = [kind(alpha=alpha, num_classes=num_classes) for kind in kinds]

    def __call__(self, samples: Sequence[Any]) -> tuple[Tensor, Tensor]:
        inputs, target, *_ = collate_stacked(samples)
        return self._mixers[int(torch.randint(len(self._mixers), ()))](inputs, target)


def _flatten(transforms: Any) -> Iterator[Any]:
    for transform in transforms:
        yield transform
        inner = getattr(transform, "transforms", None)
        yield from _flatten(inner if isinstance(inner, list | tuple | torch.nn.ModuleList) else ())
        yield from _flatten(transform if isinstance(transform, torch.nn.Sequential) else ())
