"""Robust accuracy in validation and test."""

import logging
import warnings
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import Any, Literal, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import IterableDataset

from lightning_robust._checks import indices_in_range, one_of, whole_number
from lightning_robust._distributed import gather_objects
from lightning_robust._labels import hard_labels
from lightning_robust._passes import forked_rng
from lightning_robust.attacks import NFGSM, PGD, Attack
from lightning_robust.attacks._nfgsm import TRAINING_ONLY
from lightning_robust.batch import Batch
from lightning_robust.callbacks._clean_reference import prepare_batch
from lightning_robust.callbacks._evaluation import (
    EvaluationCallback,
    current_evaluation,
    task_without_classes,
    unpack_for,
)
from lightning_robust.callbacks._records import Columns
from lightning_robust.evaluation import AttackProbe, LoaderView, Predictor, WorstCaseProbe, named_loaders
from lightning_robust.evaluation._labels import read_labels, stored_labels
from lightning_robust.evaluation._subsets import stratified_subset
from lightning_robust.facts import DataFacts
from lightning_robust.losses._counts import read_counts
from lightning_robust.metrics._robust import tail_classes
from lightning_robust.protocols import ProvidesAttack
from lightning_robust.tasks import Task

_log = logging.getLogger("lightning.pytorch.lightning_robust")
_KEYS = ("robust_accuracy", "balanced_robust_accuracy", "tail_robust_accuracy")


class AttackEvaluation(EvaluationCallback):
    """Logs ``robust_accuracy``, ``balanced_robust_accuracy`` and ``tail_robust_accuracy`` for any LightningModule.

    The module's ``forward`` must return logits. The attack runs in fp32 whatever the Trainer's precision, and a
    sample is robust only if it is also right when clean and the attack had a usable gradient.

    Under a task without one class per sample, it logs each of the task's figures at the worst inputs that PGD or
    FGSM finds, with ``robust_`` in front, as in ``robust_mae``.

    Args:
        attack: By default PGD with 20 steps, at an adversarial method's own budget and otherwise at 8/255.
        max_samples: Attack a subset of this size, the same one every time. For costly attacks. It is drawn from
            every class and group, and weighted so that the figures are unbiased. Of a stream without a length, the
            first samples are attacked. Under a task without classes it is a plain random subset.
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
        if isinstance(attack, NFGSM):
            raise TypeError(TRAINING_ONLY)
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
        # The module's task, if its samples have no one class.
        self._task: Task | None = None
        # By dataloader: whether the subset is still to be attacked, and the subset itself.
        self._due: set[int] = set()
        self._subsets: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._subsets.clear()
        if self._has_default_attack:
            self.attack = pl_module.evaluation_attack() if isinstance(pl_module, ProvidesAttack) else PGD(steps=20)
        self._task = task = task_without_classes(pl_module)
        if self._task is not None and not (isinstance(self.attack, PGD) and self.attack.loss != "margin"):
            raise ValueError(
                f"This attack needs one class per sample, and the task is {type(task).__name__}. Use PGD or FGSM "
                "with the default `loss`."
            )
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            is_twin = other is not self and isinstance(other, AttackEvaluation) and other.name == self.name
            if is_twin and set(other.stages) & set(self.stages):
                raise ValueError("Two AttackEvaluation callbacks would log the same keys. Give one a `name`.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only `fit` can count the training labels. A stream may never end, private counts are refused, and
        # any other failure costs the tail's figure rather than the run.
        facts, dataset = getattr(pl_module, "facts", None), getattr(trainer.train_dataloader, "dataset", None)
        can_count = isinstance(facts, DataFacts) and dataset is not None and not isinstance(dataset, IterableDataset)
        if self.class_counts is None and can_count and self._task is None:
            with suppress(ValueError, RuntimeError):
                _ = facts.class_counts  # type: ignore[union-attr]

    def runs_in(self, trainer: Trainer, stage: str, dataloader_idx: int) -> bool:
        self._loader_index = dataloader_idx
        return stage in self.stages and (self.dataloaders is None or dataloader_idx in self.dataloaders)

    def measure(self, module: LightningModule, batch: Batch, positions: Tensor, stage: str) -> Columns:
        trainer = module.trainer
        if self._task is not None:
            return self._worst_case(module, batch, positions)
        if self.max_samples is None:
            return self._attack(module, batch, positions)
        if _has_length(self._loader(trainer, self._loader_index)) and not trainer.sanity_checking:
            self._due.add(self._loader_index)
            return {}
        chosen = positions < self.max_samples
        columns = self._attack(module, batch.select(chosen), positions[chosen]) if chosen.any() else {}
        return {**columns, "served": hard_labels(batch.target)}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A subset is spread thinly over the loop's batches, so it is read apart, in full ones.
        for index in sorted(set().union(*gather_objects(self._due))):
            with forked_rng(pl_module.device):
                self._attack_subset(pl_module, index)
        self._due.clear()
        super().on_validation_epoch_end(trainer, pl_module)

    on_test_epoch_end = on_validation_epoch_end

    def summarise(self, module: LightningModule, columns: Columns, stage: str) -> Mapping[str, Tensor | float]:
        if self._task is not None:
            prefix = "robust_" if self.name is None else f"{self.name}_robust_"
            return {prefix + key: value for key, value in self._task.summarise(columns).items()} if columns else {}
        keys = [key if self.name is None else f"{self.name}_{key}" for key in _KEYS]
        if "robust" not in columns:
            return dict.fromkeys(keys, torch.nan)
        robust, target = columns["robust"][:, 0], columns["target"]
        if stage == "test" and module.trainer.is_global_zero:
            _log.info(
                f"Attacked {len(target)} samples with {', '.join(self.attacks_used)} at {self.attack.norm} budget "
                f"{self.attack.eps:.4g}; {int(columns['masked'].sum())} had a masked gradient."
            )
        left_out = len(columns.get("served", target).unique()) - len(target.unique())
        if left_out and not module.trainer.sanity_checking:
            warnings.warn(
                f"The {len(target)} attacked samples leave out {left_out} classes, and so do the robust accuracies. "
                "Raise `max_samples`.",
                stacklevel=1,
            )
        weights, counts = columns.get("weight", torch.ones(len(target))).double(), self._training_counts(module)
        by_class = target.bincount(weights * robust, 0 if counts is None else len(counts))
        by_class /= target.bincount(weights, len(by_class))
        figures: tuple[Tensor | float, ...] = (
            (weights * robust).sum() / weights.sum(),
            by_class.nanmean(),
            torch.nan if counts is None else by_class[_tail(counts, target)].nanmean(),
        )
        return dict(zip(keys, figures, strict=True))

    def _attack(self, module: LightningModule, batch: Batch, positions: Tensor) -> Columns:
        probe = AttackProbe([self.attack], self.seed)
        columns = probe.measure(Predictor(module), batch, positions)
        self.attacks_used = probe.names
        return {**columns, "target": hard_labels(batch.target)}

    def _worst_case(self, module: LightningModule, batch: Batch, positions: Tensor) -> Columns:
        if self.max_samples is not None:
            loader, turns = self._loader(module.trainer, self._loader_index), positions
            if _has_length(loader) and hasattr(loader, "dataset") and not module.trainer.sanity_checking:
                size = max(len(LoaderView(loader).positions), int(positions.max()) + 1)
                turns = torch.randperm(size, generator=torch.Generator().manual_seed(self.seed))[positions]
            if not (chosen := turns < self.max_samples).any():
                return {}
            batch, positions = batch.select(chosen), positions[chosen]
        probe = WorstCaseProbe(cast(PGD, self.attack), self.seed)
        self.attacks_used = (type(self.attack).__name__.lower(),)
        columns = probe.measure(Predictor(module), batch, positions)
        return columns if batch.group is None else {**columns, "group": batch.group}

    def _attack_subset(self, module: LightningModule, index: int) -> None:
        trainer: Any = module.trainer
        prepare = partial(prepare_batch, module, dataloader_idx=index)
        view = LoaderView.as_served(self._loader(trainer, index))
        # A loader that is read as a stream has already been divided among the ranks.
        shard = (trainer.global_rank, trainer.world_size) if view.is_indexed else (0, 1)
        if index not in self._subsets or trainer.reload_dataloaders_every_n_epochs:
            stored = stored_labels(view, partial(unpack_for, module), prepare=prepare)
            target, groups = stored or read_labels(view, prepare)
            size = -(-(self.max_samples or 0) * shard[1] // trainer.world_size)
            target = hard_labels(target)
            self._subsets[index] = *stratified_subset(target, groups, size, self.seed), target.unique()
        chosen, weights, classes = self._subsets[index]
        self._records.add(index, {"served": classes})
        for batch, positions in view.select(chosen).shard(*shard).batches(prepare):
            own = weights[torch.searchsorted(chosen, positions)]
            self._records.add(index, {**self._attack(module, batch, positions), "weight": own})

    @staticmethod
    def _loader(trainer: Trainer, index: int) -> Any:
        return list(named_loaders(current_evaluation(trainer)[1]).values())[index]

    def _training_counts(self, module: LightningModule) -> Any:
        if self.class_counts is not None:
            return self.class_counts
        if isinstance(facts := getattr(module, "facts", None), DataFacts):
            return facts.known().get("class_counts")
        declared = getattr(getattr(module.trainer, "datamodule", None), "class_counts", None)
        return None if callable(declared) else declared


def _has_length(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", loader), Sized)


def _tail(counts: Any, target: Tensor) -> Tensor:
    indices_in_range("label", target, len(counts))
    return tail_classes(read_counts(counts)).cpu()
