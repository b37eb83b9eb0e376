"""Reading CelebA's annotations at their size and at ten times that, and a user's table of measurements."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Figure, call_seconds
from lightning_robust.data.sources import CelebA, Table
from lightning_robust.data.sources._images import ImageFiles
from lightning_robust.data.tables._sheet import Sheet

CELEBA_ROWS = 202_599
CPU = torch.device("cpu")


class _Annotations(CelebA):
    """CelebA without the check that its images exist, so that two million files need not be written."""

    def _inputs(self, sheet: Sheet) -> tuple[ImageFiles, Sequence[str]]:
        folder, names = self._image_files(sheet)
        return ImageFiles([f"{folder}/{name}" for name in names], size=self.size), names


def run(device: torch.device) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        small, large = (_write_celeba(Path(folder, f"{scale}x"), scale * CELEBA_ROWS) for scale in (1, 10))
        times = call_seconds({"small": small.load, "large": large.load}, CPU, rounds=3)
        yield Figure("CelebA's 202,599 annotation rows", times["small"], "s", at_most=5)
        yield Figure("Ten times as many rows, against that", times["large"] / times["small"], at_most=13)

        table = _write_measurements(Path(folder, "table.csv"), rows=100_000, columns=20)
        seconds = call_seconds({"table": lambda: table.fit(table.load().train)}, CPU, rounds=1)["table"]
        yield Figure("A CSV of 100,000 rows × 20 measurements, read and encoded", seconds, "s")


def _write_celeba(folder: Path, rows: int) -> CelebA:
    (folder / "img_align_celeba").mkdir(parents=True)
    names = ["Blond_Hair", "Male", *(f"Attribute_{index}" for index in range(38))]
    patterns = [" ".join(row) for row in np.random.default_rng(0).choice([" 1", "-1"], (997, len(names)))]
    with (folder / "list_attr_celeba.txt").open("w", newline="\r\n") as file:
        file.write(f"{rows}\n{' '.join(names)} \n")
        file.writelines(f"{row:06}.jpg {patterns[row % len(patterns)]}\n" for row in range(1, rows + 1))
    with (folder / "list_eval_partition.txt").open("w", newline="\r\n") as file:
        file.writelines(f"{row + 1:06}.jpg {max(0, 10 * row // rows - 7)}\n" for row in range(rows))
    return _Annotations(folder)


def _write_measurements(path: Path, *, rows: int, columns: int) -> Table:
    header = ",".join(f"x{index}" for index in range(columns))
    np.savetxt(path, np.random.default_rng(0).normal(size=(rows, columns)), "%.6f", ",", header=header, comments="")
    return Table(path, target="x0 > 0", group="x1 cut at -1, 1")
