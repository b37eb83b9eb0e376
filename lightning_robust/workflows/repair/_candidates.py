"""A candidate head, and its logits on validation samples that it was not fitted on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_robust.workflows.repair._heads import Head

Folds = frozenset[int]


@dataclass
class Candidate:
    """A way to get a head.

    Attributes:
        fix: The name of the fix, or of several joined by `` + ``.
        settings: What tells it from the other candidates of that fix.
        reads: The splits that it is fitted on.
        fit: Fits the head without the given folds of the validation data.
    """

    fix: str
    settings: Mapping[str, Any]
    reads: frozenset[str]
    fit: Callable[[Folds], Head]
    _heads: dict[Folds, Head] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def fixed(cls, fix: str, settings: Mapping[str, Any], head: Head, *reads: str) -> "Candidate":
        """A candidate that owes nothing to the validation data."""
        return cls(fix, settings, frozenset(reads), lambda _: head)

    def head(self, without: Folds = frozenset()) -> Head:
        key = without if "val" in self.reads else frozenset()
        if key not in self._heads:
            self._heads[key] = self.fit(key)
        return self._heads[key]

    def out_of_fold(self, features: Tensor, folds: Tensor, without: Folds = frozenset()) -> Tensor:
        """Each row's logits from a head that was fitted without the row's own fold, and without those of `without`."""
        if "val" not in self.reads:
            return self.head()(features)
        parts = {fold: self.head(without | {fold})(features[folds == fold]) for fold in folds.unique().tolist()}
        logits = torch.cat(list(parts.values()))
        return logits[folds.argsort(stable=True).argsort()]
