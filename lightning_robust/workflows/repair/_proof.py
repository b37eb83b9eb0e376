"""The one look at the test data."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from rich.progress import Progress
from torch import nn

from lightning_robust._passes import evaluation_mode
from lightning_robust.batch import Batch
from lightning_robust.workflows.audit._measure import Measurement
from lightning_robust.workflows.repair._heads import Head
from lightning_robust.workflows.repair._last_layer import LastLayer
from lightning_robust.workflows.repair._splits import Splits


def measure_pair(
    splits: Splits, model: nn.Module, layer: LastLayer, head: Head | None, checks: Sequence[Any], bars: Progress
) -> Measurement:
    """`model` and the original, whose last layer is `layer`, on the same test samples.

    If the two differ only in `head`, one pass through the layers that they share serves both.
    """
    evaluator = splits.evaluator(model, "test", baseline=layer.subject.module)
    repaired, original = evaluator.subjects
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters()):
        head = None
    data, parts, precision = evaluator.data, [], evaluator.settings.precision

    def predicts_as(head: Head) -> bool:
        inputs = next(data.batches())[0].inputs
        return _agree(repaired(inputs).cpu(), head(layer.read(inputs)[1]), original.task.has_classes)

    def score(batch: Batch, _: torch.Tensor) -> tuple[Any, ...]:
        before, features = layer.read(batch.inputs)
        after = repaired(batch.inputs).cpu() if head is None else before if head is layer.original else head(features)
        return after.float(), before, layer.targets(batch), None if batch.group is None else batch.group.cpu()

    bar = bars.add_task("Test data", total=data.size if data.view.is_indexed else None)
    with evaluation_mode(layer.subject), layer.subject.computing_in(precision), repaired.computing_in(precision):
        with evaluator.leaving_no_trace():
            if head is not None and not evaluator.ranks.on_first(partial(predicts_as, head)):
                # The model is what users get, so it is what must be measured.
                head = None
        with evaluator.leaving_no_trace():
            for part in data.map(score):
                parts.append(part)
                bars.advance(bar, len(part[0]))
    bars.remove_task(bar)
    *logits, target, groups = (
        None if column[0] is None else torch.cat(column).cpu() for column in zip(*parts, strict=True)
    )
    return evaluator.measure(checks, outputs=[Batch(own, target, groups) for own in logits])  # type: ignore[arg-type]


def _agree(first: torch.Tensor, second: torch.Tensor, up_to_softmax: bool) -> bool:
    if not up_to_softmax:
        return torch.allclose(
            first.float(), second, atol=1e-4 * float(second.nan_to_num().abs().mean()), equal_nan=True
        )
    return torch.allclose(first.float().log_softmax(1), second.log_softmax(1), atol=1e-2, equal_nan=True)
