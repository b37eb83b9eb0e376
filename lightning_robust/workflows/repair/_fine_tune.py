"""Training the whole network further, with the library's methods for all findings at once."""

import math
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule
from rich.progress import Progress
from torch import Tensor, nn
from torch.utils.data import WeightedRandomSampler

from lightning_robust.attacks import PGD
from lightning_robust.batch import Batch
from lightning_robust.config._fingerprint import fingerprint
from lightning_robust.corruptions import RandomCorruption
from lightning_robust.evaluation import LoaderView
from lightning_robust.losses import BalancedSoftmaxLoss
from lightning_robust.methods import ERM, AdversarialTraining, GroupDRO
from lightning_robust.nuisance import AugmentationEstimator
from lightning_robust.penalties import ConfusionSpectralPenalty, MatchingPenalty, Penalty
from lightning_robust.protocols import source_backed
from lightning_robust.schedules import CosineDecay
from lightning_robust.workflows._placement import copy_from_first_rank
from lightning_robust.workflows._trial import Trial
from lightning_robust.workflows.audit import Evaluator
from lightning_robust.workflows.audit._remedies import PRIOR_SCALE, class_remedy
from lightning_robust.workflows.repair._heads import equal_shares
from lightning_robust.workflows.repair._last_layer import copy_of
from lightning_robust.workflows.repair._samples import Samples

_BATCH_SIZE = 64
# A Trial resumes from the end of an epoch, so these are short.
_STEPS_PER_EPOCH = 25
_LEAST_STEPS, _PASSES = 200, 2
_SMALL_NETWORK = 1_000_000
_COVARIANCE_BATCHES, _COVARIANCE_RANK = 8, 32


@dataclass
class FineTuning:
    """One recipe for the `kinds` of finding.

    Attributes:
        evaluator: Of the training data.
        samples: Its labels, and its groups or slices.
        attack: To train against, if any.
    """

    evaluator: Evaluator
    samples: Samples
    kinds: Collection[str]
    attack: PGD | None
    steps: int | None

    def __post_init__(self) -> None:
        self.steps = self.steps or max(_LEAST_STEPS, _PASSES * len(self.samples) // _BATCH_SIZE)
        settings, kinds = self.evaluator.settings, set(self.kinds)
        self._has_groups = bool(self.samples.group.any()) and self.samples.slices is None
        self._resamples = bool(kinds & {"group", "intersection", "slice"}) and self.evaluator.data.view.is_indexed
        self._class_counts = self.samples.target.bincount(minlength=self.samples.num_classes)
        self._has_many_classes = class_remedy(self._class_counts.numpy()) == "class_among_many"
        self._penalises_confusion = "class" in kinds and not self._has_many_classes
        is_corrupted = bool(kinds & {"degradation", "unequal_degradation"})
        self._corrupt = RandomCorruption(settings.corruptions, settings.severity) if is_corrupted else None

    @property
    def learning_rates(self) -> tuple[float, ...]:
        """A small network is cheap to train twice, and was usually trained at a higher rate."""
        weights = sum(weight.numel() for weight in self.evaluator.subjects[0].network.parameters())
        return (3e-4, 2e-3) if weights < _SMALL_NETWORK else (3e-4,)

    @property
    def methods(self) -> list[str]:
        """What is combined, for the report."""
        parts = {
            "CAR": self._penalises_confusion,
            "Balanced Softmax": self._needs_prior,
            "corrupted samples": self._corrupt is not None,
            "PMH": self._corrupt is not None,
            "balanced batches": self._resamples,
        }
        step = self._method().func.__name__
        return [*([] if step == "ERM" else [step]), *(name for name, is_used in parts.items() if is_used)] or [step]

    def run(self, learning_rate: float, folder: Path, bars: Progress) -> nn.Module:
        """A trained copy of the model."""
        original, seed = self.evaluator.subjects[0], self.evaluator.settings.seed
        subject = original.like(copy_of(original.module))
        were_trained = {weight: weight.requires_grad for weight in subject.parameters()}
        modes = {layer: layer.training for layer in subject.modules()}
        subject.train()
        if subject.trains_only_head or not any(were_trained.values()):
            subject.network.requires_grad_(True).train()
        data = _TrainingData(self)
        prior_scale = PRIOR_SCALE if self._has_many_classes and self.attack is None else 1.0
        method = self._method()(
            subject,
            criterion=BalancedSoftmaxLoss(prior_scale=prior_scale) if self._needs_prior else None,
            penalties=self._penalties(data),
            learning_rate=learning_rate,
            scheduler=partial(CosineDecay, warmup=0.1),
        )
        device = original.device
        options = {
            "max_steps": self.steps,
            "limit_val_batches": 0,
            "accelerator": device.type,
            "devices": [device.index or 0] if device.type == "cuda" else 1,
        }
        with self.evaluator.leaving_no_trace():
            first = next(self.evaluator.data.batches())[0].inputs
        recipe = self.methods, learning_rate, self.steps, repr(self.attack), repr(self.evaluator.settings)
        network = repr(original.network), original.network.state_dict()
        name = fingerprint(network, recipe, self.samples.cells, self.samples.features.sum(1), first)
        trial = Trial(method, data, options, seed=seed, folder=folder / name, callbacks=[_Steps(bars)])
        # On one rank, since batches split among several would train another model than one device does.
        self.evaluator.ranks.on_first(lambda: bool(trial.fit()))
        copy_from_first_rank(subject.module, self.evaluator.ranks)
        for weight, was_trained in were_trained.items():
            weight.requires_grad_(was_trained).grad = None
        for layer, mode in modes.items():
            layer.training = mode
        return subject.module.to(device)

    @property
    def _needs_prior(self) -> bool:
        is_balanced_already = self._resamples or self._method().func is GroupDRO
        return bool({"class", "tail_attack"} & set(self.kinds)) and not is_balanced_already and self._has_every_class

    @property
    def _has_every_class(self) -> bool:
        return bool(self._class_counts.all())

    def _method(self) -> partial[Any]:
        if self.attack is not None:
            return partial(AdversarialTraining, attack=self.attack)
        if self._has_groups and {"group", "intersection"} & set(self.kinds):
            return partial(GroupDRO, by="group_and_label")
        return partial(ERM)

    def _penalties(self, data: "_TrainingData") -> list[Penalty]:
        penalties: list[Penalty] = []
        if self._penalises_confusion:
            penalties.append(ConfusionSpectralPenalty(weight=0.25, norm="worst_class", frequency_offset=1.0))
        if self._corrupt is not None:
            with self.evaluator.leaving_no_trace(), warnings.catch_warnings():
                # Noise has no leading directions. Validation judges whether the penalty helped all the same.
                warnings.filterwarnings("ignore", "The eigengap")
                batches = [self.evaluator.data.prepare(raw).inputs for raw in islice(data.raw(), _COVARIANCE_BATCHES)]
                covariance = AugmentationEstimator([self._corrupt], rank=_COVARIANCE_RANK).estimate(batches)
                penalties.append(MatchingPenalty(covariance))
        return penalties


class _TrainingData(LightningDataModule):
    def __init__(self, recipe: FineTuning) -> None:
        super().__init__()
        self._recipe, samples = recipe, recipe.samples
        self.num_classes, self.num_groups = samples.num_classes, int(samples.group.max()) + 1
        counts = samples.cells.bincount(minlength=self.num_groups * self.num_classes).view(self.num_groups, -1)
        self.group_class_counts = (
            counts.clamp(max=1) * math.ceil(counts.float().mean()) if recipe._resamples else counts
        )
        self.class_counts = self.group_class_counts.sum(0)

    def raw(self) -> Any:
        data, samples = self._recipe.evaluator.data, self._recipe.samples
        if not data.view.is_indexed:
            return data.view.loader
        # This library's DataModules were read without augmentation. Their samples keep their order with it.
        is_ours = source_backed(data.datamodule) is not None
        view = LoaderView(data.datamodule.train_dataloader()) if is_ours else data.view  # type: ignore[union-attr]
        weights = equal_shares(samples.cells) if self._recipe._resamples else torch.ones(len(samples))
        sampler = WeightedRandomSampler(weights, _STEPS_PER_EPOCH * _BATCH_SIZE)  # type: ignore[arg-type]
        return view.dataloader(_BATCH_SIZE, sampler=sampler, collate_fn=data.view.loader.collate_fn)

    def train_dataloader(self) -> Any:
        return _Prepared(self)

    def prepared(self) -> Iterator[Batch]:
        corrupt = self._recipe._corrupt
        for batch in map(self._recipe.evaluator.data.prepare, self.raw()):
            yield batch if corrupt is None else batch._replace(inputs=_half_corrupted(batch.inputs, corrupt))


@dataclass
class _Prepared:
    data: _TrainingData

    def __iter__(self) -> Iterator[Batch]:
        return self.data.prepared()


class _Steps(Callback):
    def __init__(self, bars: Progress) -> None:
        self._bars = bars

    def on_train_start(self, trainer: Any, _: Any) -> None:
        self._bar = self._bars.add_task("Fine-tuning", total=trainer.max_steps)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._bars.update(self._bar, completed=trainer.global_step)

    def on_train_end(self, *_: Any) -> None:
        self._bars.remove_task(self._bar)


def _half_corrupted(images: Tensor, corrupt: RandomCorruption) -> Tensor:
    half = len(images) // 2
    return torch.cat([corrupt(images[:half].clamp(0, 1)), images[half:]]) if half else images
