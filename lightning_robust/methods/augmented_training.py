"""Training on samples that have been changed as deployment will change them."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from lightning_robust._checks import number
from lightning_robust._normalisation import Normalisation
from lightning_robust.batch import Batch, count_samples, is_text
from lightning_robust.corruptions import RandomCorruption
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.models._text import encode_inputs, raw_inputs
from lightning_robust.tasks import CausalLM, Preference, Segmentation, Task
from lightning_robust.tasks._names import as_task

_MOVE_PIXELS = ("elastic_transform", "motion_blur", "zoom_blur")


class AugmentedTraining(RobustModule):
    """Ordinary training in which a share of each batch is transformed, on its device. It suits any DataLoader.

    Targets stay as they are, so do not move the pixels of an image that has a mask. A score under the transform that
    was trained on says little about other changes.

    Args:
        model: A network or the name of one.
        transform: Maps a tensor of inputs to one of the same shape, or a list of texts to as many. By default a
            :class:`~lightning_robust.corruptions.RandomCorruption` of the 15 common corruptions of images.
        share: Each sample's chance of being transformed. At 0 this is :class:`ERM`.
        mean: The mean with which the loader normalises its images. The transform then sees pixels.
        std: Likewise, the standard deviation.
    """

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        transform: nn.Module | Callable[[Any], Any] | None = None,
        share: float = 0.5,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        if transform is not None and (isinstance(transform, type) or not callable(transform)):
            raise TypeError(f"`transform` is {transform!r}. Pass an object such as RandomCorruption('fog').")
        self.transform = RandomCorruption("common") if transform is None else transform
        self.share = number("share", share, at_least=0, at_most=1)
        self._normalisation = None if mean is None and std is None else Normalisation(mean, std)
        moving = [name for name in getattr(self.transform, "corruptions", ()) if name in _MOVE_PIXELS]
        if moving and isinstance(self.task, Segmentation):
            warnings.warn(
                f"Under {', '.join(moving)} an image's pixels move and its mask does not, so some labels will be "
                "wrong. Name other corruptions in `transform`.",
                stacklevel=2,
            )

    @classmethod
    def serves(cls, task: str | Task) -> bool:
        # Their inputs are also their answers.
        return super().serves(task) and not isinstance(as_task(task), CausalLM | Preference)

    def training_loss(self, batch: Batch) -> Tensor:
        if self.share > 0:
            inputs = partly_transformed(raw_inputs(batch.inputs), self._transformed, self.share)
            batch = batch._replace(inputs=encode_inputs(self.model, inputs))
        return self.objective(self.model, batch)

    def _transformed(self, inputs: Any) -> Any:
        if (normalise := self._normalisation) is None:
            return self.transform(inputs)
        if is_text(inputs):
            raise ValueError("`mean` and `std` are for images, and the inputs are texts. Leave them out.")
        return normalise(self.transform(normalise.undo(inputs)))


@torch.no_grad()
def partly_transformed(inputs: Any, transform: Callable[[Any], Any], share: float) -> Any:
    """A copy of `inputs` in which each sample has been transformed with the probability `share`."""
    if not (isinstance(inputs, Tensor) or is_text(inputs)):
        raise TypeError(
            f"A transform takes one tensor or raw texts, and the inputs are a {type(inputs).__name__}. Name a Hugging "
            "Face model, which takes raw inputs, or transform the samples in your dataset and use ERM."
        )
    if not (rows := (torch.rand(count_samples(inputs)) < share).nonzero()[:, 0].tolist()):
        return inputs
    if is_text(inputs):
        texts = dict(zip(rows, transform([inputs[row] for row in rows]), strict=True))
        return [texts.get(row, text) for row, text in enumerate(inputs)]
    changed, wanted = transform(inputs[rows]), (len(rows), *inputs.shape[1:])
    if getattr(changed, "shape", None) != wanted:
        found = tuple(changed.shape) if isinstance(changed, Tensor) else f"a {type(changed).__name__}"
        raise ValueError(f"`transform` turned inputs of shape {wanted} into {found}. It must keep their shape.")
    if changed.is_floating_point() != inputs.is_floating_point():
        raise TypeError(f"`transform` turned inputs of {inputs.dtype} into {changed.dtype}. It must keep their type.")
    result = inputs.clone()
    result[rows] = changed.to(inputs.dtype)
    return result
