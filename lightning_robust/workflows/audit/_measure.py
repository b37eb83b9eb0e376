"""The passes over the data. Each batch is reduced to sums and let go."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal

import torch
from rich.progress import Progress
from torch import Tensor

from lightning_robust._checks import indices_in_range
from lightning_robust.attacks import PGD
from lightning_robust.batch import Batch
from lightning_robust.corruptions import corrupt
from lightning_robust.corruptions._corrupt import check_shape
from lightning_robust.workflows._subject import Subject, predictions
from lightning_robust.workflows.audit._samples import Samples
from lightning_robust.workflows.audit._settings import Settings
from lightning_robust.workflows.audit._tallies import Mistake, Tallies

MOST_GROUPS = 1_000
MOST_CELLS = 5_000_000
# Resizing can overshoot [0, 1] by a rounding error.
_SLACK = 1e-3
# The first pulls towards all rivals at once, and misses samples that the nearest one alone would win.
_ATTACK_LOSSES: tuple[Literal["cross_entropy", "margin"], ...] = ("cross_entropy", "margin")


class Examiner:
    """Fills `tallies` for `subjects`, all of which see the very same samples, noise and corruptions."""

    def __init__(
        self, subjects: Sequence[Subject], samples: Samples, settings: Settings, tallies: Tallies, bars: Progress
    ) -> None:
        self.subjects, self.samples, self.settings, self.tallies, self.bars = subjects, samples, settings, tallies, bars

    @torch.no_grad()
    def clean(self, num_groups: int | None) -> None:
        tallies = self.tallies
        tallies.num_groups = num_groups or 1
        suspects = list(self.subjects)
        for batch in self._batches("Classes and groups", self.settings.clean_limit):
            indices_in_range("label", batch.target, tallies.num_classes)
            self._note_inputs(batch, num_groups)
            logits = [subject(batch.inputs) for subject in self.subjects]
            suspects = [
                subject
                for subject, own in zip(self.subjects, logits, strict=True)
                if subject in suspects and subject.has_one_output and ((own >= 0) & (own <= 1)).all()
            ]
            labels = torch.stack([predictions(own) for own in logits])
            hits = labels == batch.target
            tallies.clean.add(hits, _groups(batch) * tallies.num_classes + batch.target)
            tallies.non_finite += int((labels[0] < 0).sum())
            shared = [(labels[0], ~hits[0] & (labels[0] == labels[1]))] if len(labels) == 2 else []
            for counter, (taken, wrong) in zip(
                tallies.confusions, [*zip(labels, ~hits, strict=True), *shared], strict=True
            ):
                counter.update(zip(batch.target[wrong].tolist(), taken[wrong].tolist(), strict=True))
            if self.settings.examples and self._why_not_images() is None:
                confidence = logits[0].softmax(1).amax(1)
                for row in (~hits[0] & confidence.isfinite()).nonzero()[:, 0].tolist():
                    image = batch.inputs[row].clamp(0, 1).cpu()
                    mistake = Mistake(float(confidence[row]), int(batch.target[row]), int(labels[0, row]), image)
                    tallies.keep_mistake(mistake, self.settings.examples)
        if suspects:
            raise ValueError(
                f"The one output of {suspects[0].title} is always between 0 and 1, like a probability. Read as a "
                "logit, it would always mean the second class. Remove the final sigmoid, or return a column per class."
            )

    @torch.no_grad()
    def corruptions(self) -> None:
        tallies, settings, seen = self.tallies, self.settings, 0
        reason = self._why_not_images() if settings.corruptions else "No corruptions were asked for."
        if reason:
            tallies.skipped["corruptions"] = reason
            return
        for batch in self._batches("Corruptions", settings.corruption_limit):
            clean, groups = self._hits(batch.inputs, batch.target), _groups(batch)
            indices, seen = range(seen, seen + len(groups)), seen + len(groups)
            hits: dict[str | None, Tensor] = {}
            for name in settings.corruptions:
                images = corrupt(batch.inputs, name, settings.severity, seed=settings.seed, indices=indices)
                hits[name] = self._hits(images, batch.target)
            hits[None] = torch.stack(list(hits.values())).mean(0)
            for key, scores in hits.items():
                tallies.corrupted[key].add(scores, groups)
                tallies.drops[key].add(clean - scores, groups)

    def attacks(self) -> None:
        tallies, settings = self.tallies, self.settings
        is_pixels = self.is_pixels
        reason = self._why_not_continuous() if settings.budgets else "No attack budgets were asked for."
        if reason is None and not is_pixels and not settings.has_own_budgets:
            reason = "The default budgets are for images in [0, 1]. Give `attack_budgets` in the units of these inputs."
        if reason:
            tallies.skipped["attacks"] = reason
            return
        if is_pixels and settings.budgets[-1] >= 1:
            raise ValueError(
                f"An attack budget of {settings.budgets[-1]:g} covers all of [0, 1]. Write budgets like 8/255."
            )
        bounds = (0.0, 1.0) if is_pixels else None
        attacks = {
            budget: [PGD(budget, steps=settings.attack_steps, bounds=bounds, loss=loss) for loss in _ATTACK_LOSSES]
            for budget in settings.budgets
        }
        for batch in self._batches("Attacks", settings.attack_limit):
            with torch.no_grad():
                holds = self._hits(batch.inputs, batch.target).bool()
            tallies.attacked[0.0].add(holds, batch.target)
            inputs = batch.inputs.clamp(0, 1) if is_pixels else batch.inputs
            for budget, ensemble in attacks.items():
                # What a smaller budget has fooled, a larger one can; so only the survivors are attacked again.
                for attack, (index, subject) in product(ensemble, enumerate(self.subjects)):
                    if len(rows := holds[index].nonzero()[:, 0]):
                        with warnings.catch_warnings():
                            warnings.filterwarnings("ignore", "The network's input gradient")
                            result = attack.evaluate(subject, inputs[rows], batch.target[rows], seed=settings.seed)
                        holds[index, rows] = result.robust
                        tallies.masked[index] += int(result.masked.sum())
                tallies.attacked[budget].add(holds, batch.target)

    @torch.no_grad()
    def drift(self) -> None:
        tallies = self.tallies
        if reason := self._why_not_continuous():
            tallies.skipped["drift"] = reason
            return
        generator = torch.Generator().manual_seed(self.settings.seed)
        for batch in self._batches("Drift", self.settings.corruption_limit):
            # Drawn a sample at a time, so that the batch size does not change the figures.
            noise = torch.stack([torch.randn(row.shape, generator=generator) for row in batch.inputs])
            noisy = batch.inputs + self.settings.drift_noise * noise.to(batch.inputs)
            flips, squares = [], []
            for subject in self.subjects:
                labels, features = subject.predict_with_features(batch.inputs)
                noisy_labels, moved = subject.predict_with_features(noisy)
                flips.append(labels != noisy_labels)
                if features is None or moved is None:
                    features = moved = torch.full((len(labels), 1), torch.nan)
                squares += [(moved - features).square().sum(1).cpu(), features.square().sum(1).cpu()]
            tallies.drift.add(torch.stack(squares))
            tallies.flips.add(torch.stack(flips), torch.zeros_like(batch.target))

    @property
    def is_pixels(self) -> bool:
        return len(self.tallies.input_shape) == 3 and self._is_in_unit_range

    def _batches(self, title: str, limit: int | None) -> Iterator[Batch]:
        task = self.bars.add_task(title, total=self.samples.count(limit))
        for batch in self.samples.batches(limit):
            yield batch
            self.bars.advance(task, len(batch.target))

    def _hits(self, inputs: Tensor, target: Tensor) -> Tensor:
        return torch.stack([subject.predict(inputs) == target for subject in self.subjects]).float()

    def _note_inputs(self, batch: Batch, num_groups: int | None) -> None:
        tallies = self.tallies
        tallies.input_shape, tallies.is_float = tuple(batch.inputs.shape[1:]), batch.inputs.is_floating_point()
        if not batch.inputs.isfinite().all():
            raise ValueError("The audited inputs hold NaN or infinite values. Remove or fill them first.")
        low, high = (float(end) for end in batch.inputs.float().aminmax())
        tallies.input_range = min(low, tallies.input_range[0]), max(high, tallies.input_range[1])
        if batch.group is None:
            tallies.skipped["groups"] = "The batches carry no groups. Yield (inputs, target, group) to audit them."
            return
        tallies.num_groups = num_groups or max(tallies.num_groups, int(batch.group.max()) + 1)
        if tallies.num_groups > MOST_GROUPS or tallies.num_groups * tallies.num_classes > MOST_CELLS:
            raise ValueError(
                f"The batches' third item runs to {tallies.num_groups:,} groups, and an audit takes at most "
                f"{MOST_GROUPS:,} groups and {MOST_CELLS:,} pairs of group and class. Merge groups; or, if that "
                "item is a sample's index, leave it out."
            )
        indices_in_range("group", batch.group, tallies.num_groups)

    @property
    def _is_in_unit_range(self) -> bool:
        return self.tallies.input_range[0] >= -_SLACK and self.tallies.input_range[1] <= 1 + _SLACK

    def _why_not_continuous(self) -> str | None:
        return None if self.tallies.is_float else "The inputs are integers, which cannot be changed by a little."

    def _why_not_images(self) -> str | None:
        try:
            check_shape(self.tallies.input_shape)
        except ValueError:
            return f"Corruptions are for grey or RGB images, and a sample has shape {self.tallies.input_shape}."
        if self.tallies.is_float and self._is_in_unit_range:
            return None
        return (
            "Corruptions need floats in [0, 1], and these images run from {:.3g} to {:.3g}. Move the "
            "normalisation into the model.".format(*self.tallies.input_range)
        )


def _groups(batch: Batch) -> Tensor:
    return torch.zeros_like(batch.target) if batch.group is None else batch.group
