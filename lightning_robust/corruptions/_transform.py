"""Corruptions as a torchvision transform."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_robust._checks import number, one_of
from lightning_robust.corruptions._corrupt import (
    PRESETS,
    SEVERITIES,
    Preset,
    check_inputs,
    corrupt,
    corruption_names,
    modality_of,
    severity_levels,
)


class RandomCorruption(v2.Transform):
    """Apply one corruption at one severity, both drawn per call from those given, using torch's generator.

    Takes tensors, `tv_tensors.Image` and PIL images, and passes labels, masks and boxes through. Put it before
    `Normalize`. The images of a batch share the corruption and the severity, but not the noise.

    Args:
        corruptions: Names from `CORRUPTIONS`, or ``all``, or ``common`` for the first 15. Or those of text
            or audio, for strings or waveforms.
        severities: From 1 to 5.
        p: The probability of corrupting at all.
        preset: The table of severities, as in :func:`corrupt`.

    >>> RandomCorruption("fog", 3)(torch.rand(3, 32, 32)).shape
    torch.Size([3, 32, 32])
    """

    _transformed_types = (tv_tensors.Image, Image.Image, v2.functional.is_pure_tensor)

    def __init__(
        self,
        corruptions: str | Sequence[str] = "all",
        severities: int | Sequence[int] = SEVERITIES,
        *,
        p: float = 1.0,
        preset: Preset = "auto",
    ) -> None:
        super().__init__()
        one_of("preset", preset, PRESETS)
        self.corruptions, self.severities = corruption_names(corruptions), severity_levels(severities)
        self.p, self.preset = number("p", p, at_least=0, at_most=1), preset
        if modality_of(self.corruptions[0]) == "text":
            self._transformed_types = (str,)  # type: ignore[assignment]

    def check_inputs(self, flat_inputs: list[Any]) -> None:
        # Whatever is not of the corruptions' kind is passed through, which must not be everything.
        kind = modality_of(self.corruptions[0])
        if flat_inputs and all(isinstance(part, str) != (kind == "text") for part in flat_inputs):
            check_inputs(flat_inputs[0], kind)

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        if torch.rand(()) >= self.p:
            return {}
        return {
            "name": self.corruptions[torch.randint(len(self.corruptions), ())],
            "severity": self.severities[torch.randint(len(self.severities), ())],
            "seed": int(torch.randint(2**62, ())),
        }

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if not params:
            return inpt
        if isinstance(inpt, str):
            # Each text of a call comes here on its own, and must not repeat the draws of the one before.
            params["seed"] += 1
            return corrupt(inpt, **params)
        if isinstance(inpt, Image.Image):
            if inpt.mode not in ("L", "RGB"):
                raise ValueError(f"The image has the mode {inpt.mode}. Convert it to 'RGB' or 'L' first.")
            return v2.functional.to_pil_image(self.transform(v2.functional.pil_to_tensor(inpt), params))
        corrupted = corrupt(inpt.as_subclass(torch.Tensor), preset=self.preset, **params)
        return tv_tensors.wrap(corrupted, like=inpt) if isinstance(inpt, tv_tensors.Image) else corrupted
