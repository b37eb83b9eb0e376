"""A choice of corruptions and severities, and the images that it makes of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_robust._checks import indices_in_range, one_of, whole_number
from lightning_robust._files import printable
from lightning_robust.batch import Batch
from lightning_robust.corruptions._corrupt import (
    BY_MODALITY,
    CORRUPTIONS,
    PRESETS,
    SEVERITIES,
    Preset,
    check_inputs,
    corrupt,
    corruption_names,
    modality_of,
    resolve_preset,
    severity_levels,
)
from lightning_robust.models._text import raw_inputs

#: FairSAM's protocol: snow, noise and blur.
DEFAULT_CORRUPTIONS = ("snow", "gaussian_noise", "gaussian_blur")


class Suite:
    """Every corruption at every severity. With a severity per group there is one level, called None."""

    is_released = False

    def __init__(
        self,
        corruptions: str | Sequence[str],
        severities: int | Sequence[int] | None,
        group_severities: Mapping[str, int] | Sequence[int] | None,
        preset: Preset,
        seed: int,
    ) -> None:
        if severities is not None and group_severities is not None:
            raise ValueError("Both `severities` and `group_severities` are given. Leave one out.")
        one_of("preset", preset, PRESETS)
        self.preset, self.seed = preset, whole_number("seed", seed, at_least=0)
        self.corruptions = self._given_corruptions = corruption_names(corruptions)
        self._is_general = self.corruptions in (DEFAULT_CORRUPTIONS, CORRUPTIONS, CORRUPTIONS[:15])
        self.levels: Sequence[int | None] = severity_levels(SEVERITIES if severities is None else severities)
        self._given: dict[str, int] = {}
        self._by_group: list[int] = []
        self._is_by_name = isinstance(group_severities, Mapping)
        if group_severities is not None:
            pairs = group_severities.items() if isinstance(group_severities, Mapping) else enumerate(group_severities)
            self._given = {str(key): whole_number("group_severities", own, at_least=0, at_most=5) for key, own in pairs}
            if not self._given:
                raise ValueError("`group_severities` is empty. Give each group a severity from 0 (clean) to 5.")
            self.levels = (None,)

    @property
    def modality(self) -> str:
        """What its corruptions act on: ``image``, ``text`` or ``audio``."""
        return modality_of(self.corruptions[0])

    @property
    def is_substituted(self) -> bool:
        """Whether `use_for` has put other corruptions in place of those given."""
        return self.corruptions != self._given_corruptions

    def use_for(self, modality: str | None) -> None:
        """For data that declares text or audio, put its own corruptions in place of the default or of a whole set."""
        if self._is_general and not self.is_released:
            self.corruptions = BY_MODALITY[modality] if modality in ("text", "audio") else self._given_corruptions
        elif modality == "table" and self.modality != "image":
            raise ValueError(f"The corruptions {list(self.corruptions)} are for {self.modality}, and this is a table.")
        elif modality in BY_MODALITY and modality != self.modality:
            raise ValueError(
                f"The corruptions {list(self.corruptions)} are for {self.modality} data, and this is {modality} data. "
                f"Choose among {', '.join(BY_MODALITY[modality])}."
            )

    def name_groups(self, names: Sequence[str] | None) -> None:
        """Match `group_severities` to the data's groups, by name or else by number. A list goes by order."""
        if not self._given:
            return
        numbers = [str(index) for index in range(len(names or self._given))]
        choices = (names, numbers) if self._is_by_name else (numbers,)
        keys = next((keys for keys in choices if keys and set(keys) == set(self._given)), None)
        if keys is None:
            raise ValueError(
                printable(
                    f"`group_severities` names {list(self._given)}, but the groups are {list(names or numbers)}. "
                )
                + "Give each group a severity from 0 (clean) to 5."
            )
        self._by_group = [self._given[key] for key in keys]

    def severities(self, num_groups: int) -> Tensor:
        """What each group is given at each level, ``(levels, G)``."""
        return torch.tensor([self._by_group if level is None else [level] * num_groups for level in self.levels])

    @property
    def num_groups(self) -> int:
        """How many groups have a severity of their own."""
        return len(self._by_group)

    def check(self, inputs: Any) -> None:
        """Refuse inputs that its corruptions cannot act on."""
        check_inputs(raw_inputs(inputs), self.modality)

    def origin(self, shape: Sequence[int]) -> str:
        return f"generated ({resolve_preset(self.preset, shape)})" if self.modality == "image" else "generated"

    def images(self, batch: Batch, positions: Tensor, name: str, level: int | None) -> Any:
        """The corrupted inputs of `batch`, whose samples stand at `positions` in their dataset. Text comes back raw."""
        inputs = raw_inputs(batch.inputs)
        if level is not None:
            return corrupt(inputs, name, level, preset=self.preset, seed=self.seed, indices=positions)
        if batch.group is None:
            raise ValueError("`group_severities` is given, but the batches have no groups. Use `severities`.")
        indices_in_range("group", batch.group, len(self._by_group))
        wanted = torch.tensor(self._by_group)[batch.group.cpu()]
        if self.modality == "text":
            samples = zip(inputs, wanted.tolist(), positions.tolist(), strict=True)
            return [
                corrupt(text, name, own, seed=self.seed, indices=[at]) if own else text for text, own, at in samples
            ]
        result = batch.inputs.clone()
        for severity in set(self._by_group) - {0}:
            rows = (wanted == severity).nonzero()[:, 0]
            result[rows] = self.images(batch.select(rows), positions[rows], name, severity)
        return result
