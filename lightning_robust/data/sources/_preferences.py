"""Pairs of answers to a prompt, of which one is preferred."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lightning_robust.data._local_files import local_path
from lightning_robust.data.sources._split import Inputs, Split
from lightning_robust.data.sources._styled_pairs import read_styled_pairs
from lightning_robust.data.sources._table import Table
from lightning_robust.data.sources._texts import Texts
from lightning_robust.data.tables._arrow import Frame
from lightning_robust.data.tables._sheet import Categories, Sheet


class Preferences(Table):
    """Rows of a prompt, a chosen answer and a rejected one. A sample's inputs are these three strings.

    Pairs that share a prompt stay on one side of every split. The other options are those of :class:`Table`.

    A ``.json`` file, or a folder of them, is a list of objects. If each has its answers in several styles, as in
    RM-Bench, every chosen answer meets every rejected one. The rows then gain the columns ``chosen_style`` and
    ``rejected_style``, from 0; ``difficulty``, which is ``hard``, ``same_style`` or ``easy`` as the chosen answer's
    style comes before, with or after the other's; ``file``; and ``chosen_rewrite`` and ``rejected_rewrite``.

    Args:
        path: A JSON Lines file, or any other table.
        prompt: The column of prompts.
        chosen: The column of preferred answers.
        rejected: The column of the other answers.
        rewrites: The two columns that hold the chosen and the rejected answer in another style. A sample's inputs
            then end with these.
    """

    def __init__(
        self,
        path: str | Path | Frame,
        *,
        prompt: str = "prompt",
        chosen: str = "chosen",
        rejected: str = "rejected",
        rewrites: list[str] | None = None,
        group: str | list[str] | None = None,
        val_path: str | Path | Frame | None = None,
        test_path: str | Path | Frame | None = None,
        split: str | None = None,
        unit: str | None = None,
        name: str | None = None,
        where: str | None = None,
        drop_incomplete: bool = False,
        encoding: str | None = None,
    ) -> None:
        super().__init__(
            path,
            target=None,
            text=prompt,
            group=group,
            val_path=val_path,
            test_path=test_path,
            split=split,
            unit=unit,
            name=name,
            where=where,
            drop_incomplete=drop_incomplete,
            encoding=encoding,
        )
        self.prompt, self.chosen, self.rejected, self._task = prompt, chosen, rejected, "preference"
        if rewrites is not None and (isinstance(rewrites, str) or len(rewrites) != 2):
            raise ValueError(f"`rewrites` is {rewrites!r}. List two columns: the chosen answer's, then the other's.")
        self.rewrites = rewrites
        # Published sets share a few prompts. The DataModule leaves those pairs out, and says so.
        self._refuses_shared_units = self.unit is not None

    def load_unlabelled(self, path: Path) -> Split:
        sheet = self._read_file(path, columns := self._input_columns()[:3])
        pairs = Texts(*(self._texts(sheet, name) for name in columns))
        return Split(pairs, torch.full((len(sheet),), -1), names=self._row_names(sheet))

    def _read_file(self, path: str | Path | Frame, expected: Sequence[str]) -> Sheet:
        if isinstance(path, str | os.PathLike) and ((local := local_path(path)).is_dir() or local.suffix == ".json"):
            return self._with_options(read_styled_pairs(local, self.chosen, self.rejected, self.encoding))
        return super()._read_file(path, expected)

    def _input_columns(self) -> list[str]:
        return [self.prompt, self.chosen, self.rejected, *(self.rewrites or ())]

    def _inputs(self, sheet: Sheet) -> tuple[Inputs, Sequence[str]]:
        return Texts(*(self._texts(sheet, name) for name in self._input_columns())), self._row_names(sheet)

    def _units(self, sheet: Sheet) -> Categories | None:
        if self.unit is not None:
            return super()._units(sheet)
        ids: dict[str, int] = {}
        codes = [ids.setdefault(sheet.value_key(prompt), len(ids)) for prompt in sheet.written(self.prompt)]
        return Categories(np.array(codes), list(ids))
