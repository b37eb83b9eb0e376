"""One class per pixel."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._checks import whole_number
from lightning_robust._labels import predicted_labels, unwrap_logits
from lightning_robust._precision import at_least_fp32
from lightning_robust.batch import Batch
from lightning_robust.metrics._tally import nanmin
from lightning_robust.tasks._base import (
    Columns,
    Task,
    keep_rows,
    share_wrong,
    worst_group,
    wrong_outputs,
    wrong_targets,
)


class Segmentation(Task):
    """Logits ``(B, K, H, W)`` and masks ``(B, H, W)``. Logits of another size are resized, bilinearly.

    An image's loss is the mean over its labelled pixels. A class's IoU is over the pixels of all images, and a
    class that is neither present nor predicted is left out.

    Args:
        ignore_index: The label of pixels that are neither trained on nor scored. Negative labels are ignored too.

    >>> Segmentation().scores(torch.eye(2).view(1, 2, 1, 2), torch.tensor([[[0, 255]]]))["union"]
    tensor([[1, 0]])
    """

    name = "segmentation"

    def __init__(self, *, ignore_index: int = 255) -> None:
        self.ignore_index = whole_number("ignore_index", ignore_index, at_least=-(2**31))

    def unpack(self, batch: Any) -> Batch:
        unpacked = super().unpack(batch)
        # The labels of pairs of texts have the shape of masks.
        if isinstance(inputs := unpacked.inputs, Mapping) and "input_ids" in inputs and "pixel_values" not in inputs:
            raise wrong_targets(self, unpacked.target, "the masks of images")
        return unpacked

    def read_target(self, target: Tensor) -> Tensor:
        masks = target.squeeze(1) if isinstance(target, Tensor) and target.ndim == 4 else target
        if not isinstance(masks, Tensor) or masks.ndim != 3 or (masks.is_floating_point() and masks.frac().any()):
            raise wrong_targets(self, target, "masks of whole numbers, (batch, height, width)")
        return masks.long()

    def outputs(self, network: Callable[..., Any], inputs: Any) -> Tensor:
        logits = super().outputs(network, inputs)
        images = inputs.get("pixel_values") if isinstance(inputs, Mapping) else inputs
        return _resized(logits, images) if isinstance(images, Tensor) and images.ndim == 4 else logits

    def read_outputs(self, returned: Any) -> Tensor:
        logits = unwrap_logits(returned)
        if not isinstance(logits, Tensor) or logits.ndim != 4 or logits.shape[1] < 2:
            raise wrong_outputs(self, logits, "one logit per class and pixel, (batch, classes, height, width)")
        return logits

    def check_targets(self, outputs: Tensor, target: Tensor) -> None:
        if target.ndim != 3:
            raise wrong_targets(self, target, "masks, (batch, height, width)")
        if outputs.shape[1] > self.ignore_index == 255:
            warnings.warn(
                f"Class 255 of the {outputs.shape[1]} is ignored. To train and score it, pass "
                "task=tasks.Segmentation(ignore_index=-100).",
                stacklevel=1,
            )
        if (highest := int(self._labels(target).max())) >= outputs.shape[1]:
            raise ValueError(
                f"A mask holds the label {highest}, out of range for {outputs.shape[1]} classes. If it marks pixels "
                f"to leave out, pass task=tasks.Segmentation(ignore_index={highest}); else correct `num_classes`."
            )

    def classes_in_targets(self, target: Tensor) -> int:
        return max(2, int(self._labels(target).max()) + 1)

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        labels, logits = self._labels(target), _resized(at_least_fp32(outputs), target)
        losses = F.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
        return losses.sum((1, 2)) / (labels >= 0).sum((1, 2)).clamp(min=1)

    def attack_objective(self, outputs: Tensor, target: Tensor) -> Tensor:
        labels, logits = self._labels(target)[:, None], _resized(outputs, target)
        own = labels.clamp(min=0)
        return share_wrong(logits.gather(1, own) - logits.scatter(1, own, -torch.inf).amax(1, True), labels >= 0)

    def scores(self, outputs: Tensor, target: Tensor) -> Columns:
        labels, preds = self._labels(target).flatten(1), predicted_labels(_resized(outputs, target)).flatten(1)
        is_labelled = labels >= 0

        def count(classes: Tensor, where: Tensor) -> Tensor:
            return labels.new_zeros(outputs.shape[:2]).scatter_add(1, classes.clamp(min=0), where.long())

        pixels, intersection = count(labels, is_labelled), count(labels, is_labelled & (preds == labels))
        union = pixels + count(preds, is_labelled & (preds >= 0) & (preds != self.ignore_index)) - intersection
        return {"loss": self.losses(outputs, target), "pixels": pixels, "intersection": intersection, "union": union}

    def summarise(self, columns: Columns) -> Mapping[str, Tensor | float]:
        columns = keep_rows(columns, columns["pixels"].any(1))
        return {
            "loss": columns["loss"].mean(),
            "mean_iou": class_iou(columns).nanmean(),
            "worst_class_iou": nanmin(class_iou(columns)),
            "worst_group_mean_iou": worst_group(columns, lambda own: class_iou(own).nanmean()),
        }

    def predict(self, outputs: Tensor) -> Tensor:
        """Each pixel's class, ``(B, H, W)``; -1 where the output is NaN."""
        return predicted_labels(outputs)

    def tabulate(self, predictions: Tensor, class_names: Sequence[str]) -> dict[str, list[Any]]:
        shares = torch.stack([predictions.eq(label).float().mean((1, 2)) for label in range(len(class_names))])
        return {
            "prediction": [class_names[label] for label in shares.argmax(0)],
            **{f"share_{name}": share for name, share in zip(class_names, shares.tolist(), strict=True)},
        }

    def _labels(self, target: Tensor) -> Tensor:
        """The masks with -1 for every ignored pixel."""
        return target.masked_fill(target == self.ignore_index, -1).clamp(min=-1)


def class_iou(columns: Columns) -> Tensor:
    """Each class's intersection over union, ``(K,)``. NaN for one that is neither present nor predicted."""
    return columns["intersection"].sum(0) / columns["union"].sum(0)


def _resized(logits: Tensor, like: Tensor) -> Tensor:
    size = like.shape[-2:]
    return logits if logits.shape[-2:] == size else F.interpolate(logits, size, mode="bilinear")
