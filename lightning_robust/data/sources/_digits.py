"""The 8×8 digits that ship inside scikit-learn."""

from pathlib import Path

import torch

from lightning_robust.data.sources._base import Source, SourceData
from lightning_robust.data.sources._images import unlabelled_images
from lightning_robust.data.sources._split import Split


class Digits(Source):
    """1,797 handwritten digits (Alpaydin and Kaynak), every fourth of each class kept for testing.

    The digits have no demographics. As a stand-in, the lightest third of each class's images by amount of
    ink are the group ``light strokes``, and the rest ``heavy strokes``.
    """

    is_benchmark = True
    mirror_keeps_label = False

    def load(self) -> SourceData:
        from sklearn.datasets import load_digits  # Slow to import, and only this source needs it.

        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        targets = torch.tensor(digits.target, dtype=torch.long)
        groups, is_test = torch.zeros_like(targets), torch.zeros_like(targets, dtype=torch.bool)
        for digit in range(10):
            rows = (targets == digit).nonzero()[:, 0]
            ink = images[rows].sum((1, 2, 3))
            groups[rows] = (ink > ink.quantile(1 / 3)).long()
            is_test[rows[::4]] = True
        everything = Split(images, targets, groups)
        return SourceData(
            train=everything.select((~is_test).nonzero()[:, 0]),
            test=everything.select(is_test.nonzero()[:, 0]),
            class_names=[str(digit) for digit in range(10)],
            group_names=["light strokes", "heavy strokes"],
        )

    def load_unlabelled(self, path: Path) -> Split:
        """Images of light digits on a dark ground, scaled to 8×8."""
        return unlabelled_images(path, size=8, channels=1)
