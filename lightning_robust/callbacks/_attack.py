"""Robust accuracy in validation and test."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import IterableDataset

from lightning_robust._checks import one_of, whole_number
from lightning_robust._labels import hard_labels
from lightning_robust.attacks import PGD, Attack
from lightning_robust.batch import Batch
from lightning_robust.callbacks._evaluation import EvaluationCallback, current_evaluation
from lightning_robust.callbacks._records import Columns
from lightning_robust.evaluation import AttackProbe, Predictor, named_loaders
from lightning_robust.facts import DataFacts
from lightning_robust.losses._counts import read_counts
from lightning_robust.metrics._robust import balanced_robust_accuracy, tail_robust_accuracy
from lightning_robust.protocols import ProvidesAttack

_log = logging.getLogger("lightning.pytorch.lightning_robust")
_KEYS = ("robust_accuracy", "balanced_robust_accuracy", "tail_robust_accuracy")


class AttackEvaluation(EvaluationCallback):
    """Logs ``robust_accuracy``, ``balanced_robust_accuracy`` and ``tail_robust_accuracy`` for any LightningModule.

    The module's ``forward`` must return logits. The attack runs in fp32 whatever the Trainer's precision, and a
    sample is robust only if it is also right when clean and the attack had a usable gradient.

    Args:
        attack: By default PGD with 20 steps, at an adversarial method's own budget and otherwise at 8/255.
        max_samples: Attack a random subset of this size, the same one every time. For costly attacks.
        stages: Where to run.
        dataloaders: The indices of the dataloaders to attack, if there are several. All by default.
        class_counts: Training samples per class, which say what the tail is. By default the module's or the
            DataModule's; without any, the tail's figure is NaN.
        name: Goes in front of the keys, as in ``test/autoattack_robust_accuracy``, to tell attacks apart.
        seed: Decides the random starts and the subset.

    Attributes:
        attacks_used: The names of the attacks behind the latest figures.
    """

    def __init__(
        self,
        attack: Attack | None = None,
        *,
        max_samples: int | None = None,
        stages: Sequence[Literal["val", "test"]] = ("val", "test"),
        dataloaders: Sequence[int] | None = None,
        class_counts: Sequence[int] | None = None,
        name: str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if attack is not None and not isinstance(attack, Attack):
            raise TypeError(f"`attack` is a {type(attack).__name__}. Pass a PGD, FGSM or AutoAttack object.")
        self.attack = PGD(steps=20) if attack is None else attack
        self._has_default_attack = attack is None
        self.max_samples = None if max_samples is None else whole_number("max_samples", max_samples)
        self.stages = [one_of("stages", s, ("val", "test")) for s in ([stages] if isinstance(stages, str) else stages)]
        self.dataloaders = (
            None if dataloaders is None else [whole_number("dataloaders", index, at_least=0) for index in dataloaders]
        )
        self.class_counts = None if class_counts is None else read_counts(class_counts).tolist()
        self.name = name
        self.seed = whole_number("seed", seed, at_least=0)
        self.attacks_used: tuple[str, ...] = ()
        self._loader_index = 0
        self._subsets: dict[int, Tensor] = {}
        self._waiting: dict[int, list[Batch]] = defaultdict(list)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._has_default_attack:
            self.attack = pl_module.evaluation_attack() if isinstance(pl_module, ProvidesAttack) else PGD(steps=20)
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            is_twin = other is not self and isinstance(other, AttackEvaluation) and other.name == self.name
            if is_twin and set(other.stages) & set(self.stages):
                raise ValueError("Two AttackEvaluation callbacks would log the same keys. Give one a `name`.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only `fit` can count the training labels. A stream may never end, private counts are refused, and
        # any other failure costs the tail's figure rather than the run.
        facts, dataset = getattr(pl_module, "facts", None), getattr(trainer.train_dataloader, "dataset", None)
        can_count = isinstance(facts, DataFacts) and dataset is not None and not isinstance(dataset, IterableDataset)
        if self.class_counts is None and can_count:
            with suppress(ValueError, RuntimeError):
                _ = facts.class_counts  # type: ignore[union-attr]

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_start(trainer, pl_module)
        self._subsets.clear()
        self._waiting.clear()

    on_test_epoch_start = on_validation_epoch_start

    def runs_in(self, trainer: Trainer, stage: str, dataloader_idx: int) -> bool:
        self._loader_index = dataloader_idx
        return stage in self.stages and (self.dataloaders is None or dataloader_idx in self.dataloaders)

    def measure(self, module: LightningModule, batch: Batch, positions: Tensor, stage: str) -> Columns:
        if self.max_samples is None:
            return self._attack(module, [batch])
        # The subset is spread thinly over the batches, so its samples wait until they fill one.
        waiting = self._waiting[self._loader_index]
        waiting.append(batch.select(torch.isin(positions, self._subset(module.trainer, self.max_samples))))
        if sum(len(part.target) for part in waiting) < len(positions):
            return {}
        return self._attack(module, self._waiting.pop(self._loader_index))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._waiting:
            index, waiting = self._waiting.popitem()
            self._records.add(index, self._attack(pl_module, waiting))
        super().on_validation_epoch_end(trainer, pl_module)

    on_test_epoch_end = on_validation_epoch_end

    def summarise(self, module: LightningModule, columns: Columns, stage: str) -> Mapping[str, Tensor | float]:
        keys = [key if self.name is None else f"{self.name}_{key}" for key in _KEYS]
        if not columns:
            return dict.fromkeys(keys, torch.nan)
        robust, target = columns["robust"][:, 0], columns["target"]
        if stage == "test" and module.trainer.is_global_zero:
            _log.info(
                f"Attacked {len(target)} samples with {', '.join(self.attacks_used)} at {self.attack.norm} budget "
                f"{self.attack.eps:.4g}; {int(columns['masked'].sum())} had a masked gradient."
            )
        preds, counts = torch.where(robust, target, -1), self._training_counts(module)
        figures: tuple[Tensor | float, ...] = (
            robust.float().mean(),
            balanced_robust_accuracy(preds, preds, target, int(target.max()) + 1),
            torch.nan if counts is None else tail_robust_accuracy(preds, preds, target, counts),
        )
        return dict(zip(keys, figures, strict=True))

    def _attack(self, module: LightningModule, parts: Sequence[Batch]) -> Columns:
        target = torch.cat([part.target for part in parts])
        if len(target) == 0:
            return {}
        probe, batch = AttackProbe([self.attack], self.seed), Batch(torch.cat([part.inputs for part in parts]), target)
        columns = probe.measure(Predictor(module), batch, torch.arange(len(target)))
        self.attacks_used = probe.names
        return {**columns, "target": hard_labels(target)}

    def _subset(self, trainer: Trainer, size: int) -> Tensor:
        """Random positions, since a dataset may be sorted by class; the first ones if its length is unknown."""
        if self._loader_index not in self._subsets:
            loader = list(named_loaders(current_evaluation(trainer)[1]).values())[self._loader_index]
            total = _count_samples(loader) or size
            order = torch.randperm(total, generator=torch.Generator().manual_seed(self.seed))
            self._subsets[self._loader_index] = order[:size]
        return self._subsets[self._loader_index]

    def _training_counts(self, module: LightningModule) -> Any:
        if self.class_counts is not None:
            return self.class_counts
        if isinstance(facts := getattr(module, "facts", None), DataFacts):
            return facts.known().get("class_counts")
        declared = getattr(getattr(module.trainer, "datamodule", None), "class_counts", None)
        return None if callable(declared) else declared


def _count_samples(loader: Any) -> int | None:
    sampler = getattr(loader, "sampler", None)
    # A sampler may leave samples out; a distributed one knows only its rank's share, but also its dataset.
    for sized in (getattr(sampler, "dataset", sampler), getattr(loader, "dataset", None)):
        if hasattr(sized, "__len__"):
            return len(sized)  # type: ignore[arg-type]
    return None
