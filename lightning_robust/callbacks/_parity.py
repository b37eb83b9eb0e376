"""Parity between groups, for any LightningModule."""

from collections.abc import Mapping

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_robust.batch import Batch
from lightning_robust.callbacks._evaluation import EvaluationCallback
from lightning_robust.callbacks._records import Columns
from lightning_robust.metrics._parity import accuracy_parity, demographic_parity, equalised_odds
from lightning_robust.metrics._tally import predicted_labels


class ParityEvaluation(EvaluationCallback):
    """Logs the gaps ``demographic_parity``, ``equalised_odds`` and ``accuracy_parity`` under ``val/`` and ``test/``.

    0 is parity. The gaps are NaN for data without groups and for a network that returns NaN. The module's
    ``forward`` must return logits ``(B, K)``; it is called once more per batch.
    """

    def measure(self, module: LightningModule, batch: Batch, positions: Tensor, stage: str) -> Columns:
        target = predicted_labels(batch.target)
        if batch.group is None:
            return {"target": target}
        # Hooks run outside autocast, and the gaps should describe the predictions that the accuracy does.
        with module.trainer.precision_plugin.forward_context():
            logits = module(batch.inputs)
        preds = predicted_labels(logits).masked_fill(logits.reshape(len(logits), -1).isnan().any(1), -1)
        return {"preds": preds, "target": target, "group": batch.group}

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
