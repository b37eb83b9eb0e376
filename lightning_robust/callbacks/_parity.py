"""Parity between groups, for any LightningModule."""

from collections.abc import Mapping

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_robust.batch import Batch
from lightning_robust.callbacks._evaluation import EvaluationCallback, predictor_of, require_classes
from lightning_robust.callbacks._records import Columns
from lightning_robust.evaluation import CleanProbe
from lightning_robust.metrics._parity import accuracy_parity, demographic_parity, equalised_odds


class ParityEvaluation(EvaluationCallback):
    """Logs the gaps ``demographic_parity``, ``equalised_odds`` and ``accuracy_parity`` under ``val/`` and ``test/``.

    0 is parity. The gaps are NaN for data without groups and for a network that returns NaN. The module's
    ``forward`` must return logits ``(B, K)``; it is called once more per batch.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_classes(self, pl_module)

    def measure(self, module: LightningModule, batch: Batch, positions: Tensor, stage: str) -> Columns:
        if batch.group is None:
            return {}
        return {**CleanProbe().measure(predictor_of(module), batch, positions), "group": batch.group}

    def summarise(self, module: LightningModule, columns: Columns, stage: str) -> Mapping[str, Tensor | float]:
        if "group" not in columns or columns["preds"].min() < 0:
            return dict.fromkeys(("demographic_parity", "equalised_odds", "accuracy_parity"), torch.nan)
        preds, target, groups = columns["preds"], columns["target"], columns["group"]
        num_groups, num_classes = int(groups.max()) + 1, int(preds.maximum(target).max()) + 1
        return {
            "demographic_parity": demographic_parity(preds, target, groups, num_groups, num_classes),
            "equalised_odds": equalised_odds(preds, target, groups, num_groups, num_classes),
            "accuracy_parity": accuracy_parity(preds, target, groups, num_groups),
        }
