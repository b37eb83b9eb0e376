"""Streaming statistics whose memory does not grow with the number of samples."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_robust._distributed import gather_objects, rank, world_size
from lightning_robust.nuisance._covariance import NEGLIGIBLE, LowRankCovariance
from lightning_robust.nuisance._spectrum import suggest_rank

_NARROWEST = 128
_MANY_ROWS = 4096
_CLASSES_PER_MESSAGE = 16


class SecondMoment:
    """The leading eigenpairs of E[δδᵀ], uncentred, by incremental SVD.

    It keeps at least twice the wanted rank, and is exact while the rows span no more than that.
    """

    def __init__(self, rank: int | None) -> None:
        self.rank = rank
        self.width = max(2 * (rank or 0), _NARROWEST)
        self.count = 0
        self.energy = 0.0
        self._rows = torch.empty(0, 0)
        self._filled = 0

    def add(self, differences: Tensor) -> None:
        """Take in rows ``(n, d)``."""
        self.count += len(differences)
        self.energy += float(torch.linalg.vector_norm(differences, dim=1).cpu().double().square().sum())
        # Non-finite rows are refused in `finish`, where all ranks fail together.
        if self.energy < torch.inf:
            if len(differences) > max(_MANY_ROWS, 2 * differences.shape[1]):
                # The triangle has the same second moment as all the pixels of a batch of feature maps.
                differences = torch.linalg.qr(differences.cpu(), mode="r").R.to(differences.device)
            self._append(differences)

    def finish(self, *, is_sample: bool = True) -> LowRankCovariance:
        """The estimate from the rows of all ranks, bit for bit the same on each.

        Args:
            is_sample: False if the rows are all that there are, as with one per class: Σ then ends where they do.
        """
        self._compress()
        parts = gather_objects((self.count, self.energy))
        count, energy = sum(part[0] for part in parts), sum(part[1] for part in parts)
        check_differences(count, energy)
        rows = self._merged_rows()
        size = rows.shape[1]
        if self.rank is not None and self.rank > min(count, size):
            limit = f"{count} differences" if count < size else f"{size} values of a sample"
            raise ValueError(f"`rank` is {self.rank}, above the {limit} it would be estimated from. Lower it.")
        values = rows.square().sum(1) / count
        values = values.where(values > NEGLIGIBLE * values[0], 0.0)
        # The far end of the sketch, and of a spectrum from few samples, falls steeply even for white noise.
        trusted = size if size <= self.width else self.width // 2 + 1
        if self.width < count < 4 * size or size / 4 < count <= self.width:
            trusted = min(trusted, max(count // 2, 2))
        if not is_sample and count <= self.width and count < size:
            values, trusted = torch.cat([values, values.new_zeros(1)]), count + 1
        spectrum = values[: max(trusted, (self.rank or 0) + 1)]
        wanted = self.rank or suggest_rank(tuple(spectrum.tolist()), energy / count)
        covariance = LowRankCovariance(rows[: min(wanted, int(values.count_nonzero()))].T / count**0.5)
        covariance.spectrum, covariance.spectrum_total = spectrum, spectrum.new_tensor(energy / count)
        return covariance

    def _append(self, rows: Tensor) -> None:
        if not self._rows.numel():
            self._rows = rows.new_empty(2 * self.width, rows.shape[1])
        check_same_size(self._rows.shape[1], rows.shape[1])
        while len(rows):
            if self._filled == len(self._rows):
                self._compress()
            taken = min(len(rows), len(self._rows) - self._filled)
            self._rows[self._filled : self._filled + taken] = rows[:taken]
            self._filled, rows = self._filled + taken, rows[taken:]

    def _compress(self) -> None:
        """Rotate the rows to be orthogonal, longest first, and drop all but `width` of them."""
        if self._filled:
            rows = self._rows[: self._filled]
            self._filled = min(self._filled, self.width, rows.shape[1])
            with torch.autocast(rows.device.type, enabled=False):
                _, rotation = torch.linalg.eigh((rows @ rows.T).cpu().double())
                self._rows[: self._filled] = rotation.flip(1)[:, : self._filled].T.to(rows) @ rows

    def _merged_rows(self) -> Tensor:
        rows = self._rows[: self._filled].cpu()
        if world_size() == 1:
            return rows
        # One rank at a time keeps memory bounded, and rank 0's result stands for all.
        merged = SecondMoment(self.rank)
        for sender in range(world_size()):
            if len(part := _from_rank(sender, rows)):
                merged._append(part)
        merged._compress()
        return _from_rank(0, merged._rows[: merged._filled])


def class_means(batches: Iterable[tuple[Tensor, Tensor]]) -> dict[int, tuple[Tensor, int]]:
    """The mean row and the count of each class present on any rank, from batches of rows and labels."""
    totals: dict[int, tuple[Tensor, int]] = {}
    for rows, labels in batches:
        classes, which, counts = labels.unique(return_inverse=True, return_counts=True)
        sums = rows.new_zeros(len(classes), rows.shape[1]).index_add_(0, which.to(rows.device), rows).cpu()
        _add_sums(totals, zip(classes.tolist(), zip(sums, counts.tolist(), strict=True), strict=True))
    present = sorted(set().union(*gather_objects(set(totals))))
    if world_size() > 1:
        # A few classes at a time, or each rank would hold the sums of all the others.
        for start in range(0, len(present), _CLASSES_PER_MESSAGE):
            chosen = present[start : start + _CLASSES_PER_MESSAGE]
            for part in gather_objects([(label, totals.pop(label)) for label in chosen if label in totals]):
                _add_sums(totals, part)
    return {label: (totals[label][0].div_(totals[label][1]), totals[label][1]) for label in present}


def check_differences(count: int, energy: float) -> None:
    if not count:
        raise ValueError("The data gave no samples to estimate from. Pass a DataLoader that is not empty.")
    if not energy < torch.inf:
        raise ValueError("The differences hold NaN or infinity. Remove those samples, or fix the transform.")
    if energy == 0:
        raise ValueError(
            "All differences are zero, so there is no nuisance to estimate. Check that the two sides of each pair, "
            "the transforms or the attack really change the inputs."
        )


def check_same_size(first: int, second: int) -> None:
    if first != second:
        raise ValueError(f"Some samples have {first} values and others {second}. Bring them all to one shape.")


def _add_sums(totals: dict[int, tuple[Tensor, int]], parts: Iterable[tuple[int, tuple[Tensor, int]]]) -> None:
    for label, (total, count) in parts:
        before, seen = totals.get(label) or (torch.zeros_like(total), 0)
        check_same_size(len(before), len(total))
        totals[label] = before.add_(total), seen + count


def _from_rank(sender: int, rows: Tensor) -> Tensor:
    message = [rows.clone() if rank() == sender else rows[:0]]
    torch.distributed.broadcast_object_list(message, src=sender)
    return message[0]
