"""Estimates of how one content varies: over rewrites of an answer, or over the speakers of a word."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lightning_robust.batch import REWRITTEN, count_samples
from lightning_robust.nuisance._domains import labelled_rows
from lightning_robust.nuisance._estimator import LowRankEstimator
from lightning_robust.nuisance._moments import class_means
from lightning_robust.nuisance._reading import Reading
from lightning_robust.tasks._preference import rewrites_of


class StyleEstimator(LowRankEstimator):
    """D7 for preferences: the second moment of rewrite − answer, over batches of pairs that bring their rewrites.

    Σ describes one answer. Where it is added to inputs ``(B, 2, D)``, use ``broadcast="independent"``.

    >>> pairs = torch.rand(50, 2, 6)
    >>> StyleEstimator().estimate([({"inputs": pairs, "rewritten_inputs": pairs + 1}, torch.zeros(50))]).trace() > 5.99
    True
    """

    def _differences(self, reading: Reading) -> Iterator[Tensor]:
        for inputs in reading.inputs():
            rewrites, answers = rewrites_of(inputs), inputs
            if isinstance(inputs, Mapping):
                own = {key: values for key, values in inputs.items() if not key.startswith(REWRITTEN)}
                answers = own if isinstance(rewrites, Mapping) else own["inputs"]
            before, after = (reading.encoded(own) for own in (answers, rewrites))
            if before.shape != after.shape:
                raise ValueError(
                    f"The answers give {tuple(before.shape)} and their rewrites {tuple(after.shape)}. Encode each as "
                    "one vector, such as the head's input."
                )
            yield (after - before).reshape(2 * count_samples(inputs), -1)


class ContentResidualEstimator(LowRankEstimator):
    """The covariance of samples about the mean of their content, which their label names. Reads the data twice.

    It needs no pairs, and takes all that varies under one label for nuisance: the speakers of a word, say.
    A content with one sample adds nothing.
    """

    def _differences(self, reading: Reading) -> Iterator[Tensor]:
        if isinstance(reading.data, Iterator):
            raise TypeError("ContentResidualEstimator reads the data twice. Pass a DataLoader or a list.")
        found = class_means(labelled_rows(reading, reading.data))
        found = {label: (mean, count) for label, (mean, count) in found.items() if count > 1}
        if not found:
            raise ValueError("No label has two samples, so nothing shows how a content varies. Label by content.")
        for rows, labels in labelled_rows(reading, reading.data):
            kept = [(row, *found[label]) for row, label in enumerate(labels.tolist()) if label in found]
            if kept:
                places, means, counts = zip(*kept, strict=True)
                # A sample is part of its own mean, which shortens its residual.
                unbiased = rows.new_tensor([count / (count - 1) for count in counts]).sqrt()
                yield (rows[list(places)] - torch.stack(means).to(rows)) * unbiased[:, None]
