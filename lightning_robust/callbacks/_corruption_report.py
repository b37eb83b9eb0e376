"""The full result of one corruption evaluation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_robust._files import printable, require_ours, write_csv, write_json
from lightning_robust.metrics._degradation import spread

FORMAT_VERSION = 1
_MOST_PRINTED_GROUPS = 20


@dataclass(frozen=True, kw_only=True)
class CorruptionReport:
    """Scores by corruption (C), severity (S) and group (G). Undefined figures are NaN. Prints as a summary.

    Attributes:
        origin: ``released`` for a benchmark's files, else ``generated (cifar)`` or ``generated (imagenet)``.
        metric: What `clean` and `corrupted` measure.
        reference: Whether `clean` is from the evaluated samples (``test``) or the training set (``train``).
        corruptions: C names.
        severities: ``(S, G)``, the severity that each group was given.
        group_names: G names. Data without groups has the one group ``all``.
        sizes: Evaluated samples per group, ``(G,)``.
        clean_sizes: Samples per group in the reference, ``(G,)``.
        clean: ``(G,)``.
        corrupted: ``(C, S, G)``.
        accuracy: Corrupted accuracy over all samples, whatever `metric` is, ``(C, S)``.
        intervals: 95% bootstrap intervals of `disparities`, ``(C, S, 2)``. NaN during `fit`.
        interval: The same for `disparity`, ``(2,)``.
    """

    origin: str
    metric: str
    reference: str
    corruptions: tuple[str, ...]
    severities: Tensor
    group_names: tuple[str, ...]
    sizes: Tensor
    clean_sizes: Tensor
    clean: Tensor
    corrupted: Tensor
    accuracy: Tensor
    intervals: Tensor
    interval: Tensor

    @property
    def drops(self) -> Tensor:
        """Clean minus corrupted, ``(C, S, G)``."""
        return self.clean - self.corrupted

    @property
    def disparities(self) -> Tensor:
        """Δp, ``(C, S)``."""
        return spread(self.drops.abs())

    @property
    def disparity(self) -> float:
        """The mean of `disparities`."""
        return float(self.disparities.nanmean())

    @property
    def errors(self) -> dict[str, float]:
        """The error rate per corruption over all severities: what `baseline_errors` takes."""
        return dict(zip(self.corruptions, (1 - self.accuracy.mean(1)).tolist(), strict=True))

    def __str__(self) -> str:
        corrupted = self.corrupted.mean((0, 1))
        drops = self.clean - corrupted
        order = drops.nan_to_num(-torch.inf).argsort(descending=True, stable=True).tolist()
        lines = [
            f"Mean {self.metric} under corruption, {self.origin}, against the clean "
            f"{'training set' if self.reference == 'train' else 'samples'}:",
            f"{'size':>9}  clean  corrupted    drop  group",
            *(
                f"{self.sizes[group]:9d}  {self.clean[group]:5.3f}  {corrupted[group]:9.3f}  {drops[group]:+6.3f}  "
                + printable(self.group_names[group])
                for group in order[:_MOST_PRINTED_GROUPS]
            ),
        ]
        if len(order) > _MOST_PRINTED_GROUPS:
            lines.append(f"and {len(order) - _MOST_PRINTED_GROUPS} groups with smaller drops")
        if len(order) > 1:
            low, high = self.interval.tolist()
            interval = "" if self.interval.isnan().any() else f", 95% interval {low:.3f} to {high:.3f}"
            lines.append(f"Mean degradation disparity {self.disparity:.3f}{interval}")
        return "\n".join(lines)

    def rows(self) -> list[dict[str, Any]]:
        """One record per corruption, severity and group, ready for ``pandas.DataFrame``."""
        low, high = self.intervals[:, :, None].unbind(-1)
        columns = {
            "severity": self.severities,
            "size": self.sizes,
            "clean_size": self.clean_sizes,
            "clean": self.clean,
            "corrupted": self.corrupted,
            "drop": self.drops,
            "overall_accuracy": self.accuracy[..., None],
            "disparity": self.disparities[..., None],
            "disparity_low": low,
            "disparity_high": high,
        }
        figures = zip(*(own.flatten().tolist() for own in torch.broadcast_tensors(*columns.values())), strict=True)
        labels = (
            {"origin": self.origin, "metric": self.metric, "corruption": corruption, "group": group}
            for corruption in self.corruptions
            for group in self.group_names * len(self.severities)
        )
        return [label | dict(zip(columns, row, strict=True)) for label, row in zip(labels, figures, strict=True)]

    def write(self, folder: str | Path, name: str = "corruptions") -> None:
        """Write `rows` as ``<name>.csv``, and with the summary as ``<name>.json``."""
        rows, stem = self.rows(), Path(folder, name)
        require_ours(f"{stem}.csv", rb"origin,metric,corruption,group,")
        require_ours(f"{stem}.json", rb'{\s*"format_version": \d+,\s*"origin"')
        write_csv(f"{stem}.csv", list(rows[0]), (list(row.values()) for row in rows))
        summary = {
            "format_version": FORMAT_VERSION,
            "origin": self.origin,
            "metric": self.metric,
            "reference": self.reference,
            "corrupted_accuracy": float(self.accuracy.mean()),
            "degradation_disparity": self.disparity,
            "degradation_disparity_interval": self.interval.tolist(),
            "errors": self.errors,
        }
        write_json(f"{stem}.json", {**summary, "rows": rows})
