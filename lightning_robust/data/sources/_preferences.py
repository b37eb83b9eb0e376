"""Pairs of answers to a prompt, of which one is preferred."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lightning_robust.data.sources._split import Inputs, Split
from lightning_robust.data.sources._table import Table
from lightning_robust.data.sources._texts import Texts
from lightning_robust.data.tables._arrow import Frame
from lightning_robust.data.tables._sheet import Categories, Sheet


class Preferences(Table):
    """Rows of a prompt, a chosen answer and a rejected one. A sample's inputs are these three strings.

    Pairs that share a prompt stay on one side of every split. The other options are those of :class:`Table`.

    Args:
        path: A JSON Lines file, or any other table.
        prompt: The column of prompts.
        chosen: The column of preferred answers.
        rejected: The column of the other answers.
    """

    def __init__(
        self,
        path: str | Path | Frame,
        *,
        prompt: str = "prompt",
        chosen: str = "chosen",
        rejected: str = "rejected",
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
        # Published sets share a few prompts. The DataModule leaves those pairs out, and says so.
        self._refuses_shared_units = self.unit is not None

    def load_unlabelled(self, path: Path) -> Split:
        pairs, names = self._inputs(self._read_file(path, self._input_columns()))
        return Split(pairs, torch.full((len(names),), -1), names=names)

    def _input_columns(self) -> list[str]:
        return [self.prompt, self.chosen, self.rejected]

    def _inputs(self, sheet: Sheet) -> tuple[Inputs, Sequence[str]]:
        return Texts(*(self._texts(sheet, name) for name in self._input_columns())), self._row_names(sheet)

    def _units(self, sheet: Sheet) -> Categories | None:
        if self.unit is not None:
            return super()._units(sheet)
        ids: dict[str, int] = {}
        codes = [ids.setdefault(sheet.value_key(prompt), len(ids)) for prompt in sheet.written(self.prompt)]
        return Categories(np.array(codes), list(ids))
