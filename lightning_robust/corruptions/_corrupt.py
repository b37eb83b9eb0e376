"""From a name and a severity to corrupted images, text or audio."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_robust._checks import one_of, whole_number
from lightning_robust.corruptions import _blur, _digital, _jpeg, _noise, _weather
from lightning_robust.corruptions._audio import DECIBELS, corrupt_audio
from lightning_robust.corruptions._draws import Draws
from lightning_robust.corruptions._severities import TABLES
from lightning_robust.corruptions._text import SHARES, corrupt_text

Preset = Literal["auto", "imagenet", "cifar"]
PRESETS = ("auto", *TABLES)
SEVERITIES = (1, 2, 3, 4, 5)
SMALLEST_SIDE, LARGEST_SIDE = 4, 8192
_LARGEST_SMALL_SIDE = 64
# Resampling can leave pixels this far outside [0, 1].
_SLACK = 1e-3
# Values per chunk: what a CPU's cache holds, and what keeps an accelerator busy in bounded memory.
_CPU_CHUNK, _DEVICE_CHUNK = 2**20, 2**24

_ALL: Sequence[Callable[..., Tensor]] = (
    _noise.gaussian_noise,
    _noise.shot_noise,
    _noise.impulse_noise,
    _blur.defocus_blur,
    _blur.glass_blur,
    _blur.motion_blur,
    _blur.zoom_blur,
    _weather.snow,
    _weather.frost,
    _weather.fog,
    _digital.brightness,
    _digital.contrast,
    _digital.elastic_transform,
    _digital.pixelate,
    _jpeg.jpeg_compression,
    _noise.speckle_noise,
    _blur.gaussian_blur,
    _weather.spatter,
    _digital.saturate,
)
_FUNCTIONS = {function.__name__: function for function in _ALL}

#: The benchmark's 15 test corruptions, then the 4 that it sets aside for validation.
CORRUPTIONS = tuple(_FUNCTIONS)
#: Those of strings, and of waveforms.
TEXT_CORRUPTIONS = tuple(SHARES)
AUDIO_CORRUPTIONS = tuple(DECIBELS)
BY_MODALITY = {"image": CORRUPTIONS, "text": TEXT_CORRUPTIONS, "audio": AUDIO_CORRUPTIONS}
_MODALITIES = {name: modality for modality, names in BY_MODALITY.items() for name in names}


@torch.no_grad()
def corrupt(
    images: Any,
    name: str,
    severity: int,
    *,
    preset: Preset = "auto",
    seed: int | None = None,
    indices: Tensor | Sequence[int] | None = None,
) -> Any:
    """Return corrupted copies of `images`, with the same shape, dtype and device.

    An image's sides may have 4 to 8,192 pixels. From severity 1 to 5, ``typos`` change 5, 10, 20, 35 and 50% of the
    words of four letters or more, and ``letter_case``, which an uncased tokenizer undoes, 10, 25, 50, 75 and 100% of
    all words. ``white_noise`` leaves a signal-to-noise ratio of 30, 20, 15, 10 and 5 dB, and spares the padding.
    ``gain`` is 6, 12, 18, 24 and 30 dB up or down, and clips at full scale.

    Args:
        images: ``(B, C, H, W)`` or ``(C, H, W)``, grey or RGB; uint8, or floats in [0, 1] before normalisation.
            Or a string or a list of them; or float waveforms ``(B, samples)`` or ``(samples,)``.
        name: One of `CORRUPTIONS`, `TEXT_CORRUPTIONS` or `AUDIO_CORRUPTIONS`.
        severity: From 1 to 5.
        preset: The table of severities. ``auto`` is ``cifar`` if the shorter side is at most 64, else ``imagenet``.
        seed: With `indices`, all that a sample's randomness depends on. By default drawn from torch's generator.
        indices: A whole number per image that identifies it, such as its row. By default 0, 1, 2, …

    >>> images = torch.rand(4, 3, 32, 32)
    >>> noisy = corrupt(images, "gaussian_noise", 3, seed=0)
    >>> torch.equal(noisy[2], corrupt(images[2], "gaussian_noise", 3, seed=0, indices=[2]))
    True
    >>> corrupt("Where is my card?", "letter_case", 5, seed=0).lower()
    'where is my card?'
    """
    modality = modality_of(one_of("name", name, tuple(_MODALITIES)))
    severity = whole_number("severity", severity, at_most=5)
    check_inputs(images, modality)
    seed = int(torch.randint(2**62, ())) if seed is None else whole_number("seed", seed, at_least=0)
    if modality == "text":
        texts = [images] if isinstance(images, str) else images
        numbered = zip(texts, _identities(indices, len(texts)).tolist(), strict=True)
        texts = [corrupt_text(text, name, severity, seed, index) for text, index in numbered]
        return texts[0] if isinstance(images, str) else texts
    if modality == "audio":
        waves = torch.atleast_2d(images).float()
        draws = Draws(seed, name, _identities(indices, len(waves)), images.device)
        return (
            (corrupt_audio(waves, name, severity, draws) if waves.numel() else waves).to(images.dtype).view_as(images)
        )
    function = _FUNCTIONS[name]
    settings = TABLES[resolve_preset(preset, images.shape)][name][severity - 1]
    settings = settings if isinstance(settings, tuple) else (settings,)
    batch = images if images.ndim == 4 else images[None]
    identities = _identities(indices, len(batch))
    result = torch.empty_like(batch)
    size = max(1, (_CPU_CHUNK if images.device.type == "cpu" else _DEVICE_CHUNK) // batch.shape[1:].numel())
    with torch.autocast(images.device.type, enabled=False):
        for start in range(0, len(batch), size):
            rows = slice(start, start + size)
            draws = Draws(seed, name, identities[rows], images.device)
            pixels = function(_as_pixels(batch[rows]), draws, *settings)
            result[rows] = _as_levels(pixels) if images.dtype == torch.uint8 else pixels.clamp_(0, 1)
    return result if images.ndim == 4 else result[0]


def resolve_preset(preset: str, shape: Sequence[int]) -> str:
    """The table that `preset` means for images of `shape`."""
    if one_of("preset", preset, PRESETS) != "auto":
        return preset
    return "cifar" if min(shape[-2:]) <= _LARGEST_SMALL_SIDE else "imagenet"


def corruption_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Checked names without repeats. ``all`` stands for the 19 and ``common`` for the benchmark's 15.

    ``text`` and ``audio`` stand for all of their kind.
    """
    sets = {"all": CORRUPTIONS, "common": CORRUPTIONS[:15], "text": TEXT_CORRUPTIONS, "audio": AUDIO_CORRUPTIONS}
    given = [one_of("corruptions", name, (*_MODALITIES, *sets)) for name in _several("corruptions", names)]
    chosen = tuple(dict.fromkeys(member for name in given for member in sets.get(name, (name,))))
    if len(kinds := sorted(set(map(modality_of, chosen)))) > 1:
        raise ValueError(f"`corruptions` mixes those for {' and '.join(kinds)}. Keep those that suit the data.")
    return chosen


def modality_of(name: str) -> str:
    """What the corruption acts on: ``image``, ``text`` or ``audio``."""
    return _MODALITIES[name]


def severity_levels(severities: int | Iterable[int]) -> tuple[int, ...]:
    """Checked severities without repeats."""
    levels = (whole_number("severities", level, at_most=5) for level in _several("severities", severities))
    return tuple(dict.fromkeys(levels))


def check_shape(shape: Sequence[int]) -> None:
    """Refuse a sample's shape unless it is that of an image that can be corrupted."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError(
            f"Corruptions take grey or RGB images with the channels first, (1 or 3, height, width), but a sample "
            f"has shape {tuple(shape)}. Pass images, and move a last axis of channels with `movedim(-1, -3)`."
        )
    if min(shape[1:]) < SMALLEST_SIDE or max(shape[1:]) > LARGEST_SIDE:
        raise ValueError(
            f"The images are {shape[1]}×{shape[2]} pixels, and corruptions take sides from {SMALLEST_SIDE} to "
            f"{LARGEST_SIDE}. Resize them."
        )


def check_inputs(inputs: Any, modality: str) -> None:
    """Refuse what the corruptions of `modality` cannot act on."""
    is_text = isinstance(inputs, str) or (
        isinstance(inputs, list | tuple) and all(isinstance(text, str) for text in inputs)
    )
    is_audio = isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.ndim in (1, 2)
    if modality == "image" and not is_text:
        check_images(inputs)
    elif not {"image": False, "text": is_text, "audio": is_audio}[modality]:
        wanted = {"image": "images", "text": "strings", "audio": "float waveforms (B, samples)"}[modality]
        found = f"a tensor of shape {tuple(inputs.shape)}" if isinstance(inputs, Tensor) else f"{inputs!r:.60}"
        raise TypeError(
            f"These corruptions take {wanted}, but the inputs are {found}. Choose among {', '.join(TEXT_CORRUPTIONS)} "
            f"for text, {', '.join(AUDIO_CORRUPTIONS)} for audio, and `CORRUPTIONS` for images."
        )


def check_images(images: Tensor) -> None:
    """Refuse anything but pixels. Waits for the device if they are floats."""
    if not isinstance(images, Tensor) or not (images.is_floating_point() or images.dtype == torch.uint8):
        kind = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise TypeError(f"The images are of type {kind}. Pass a tensor of uint8, or of floats in [0, 1].")
    check_shape(images.shape[1:] if images.ndim in (2, 4) else images.shape)
    if images.is_floating_point() and images.numel():
        low, high = torch.stack(images.aminmax()).tolist()
        if not (low >= -_SLACK and high <= 1 + _SLACK):
            raise ValueError(
                f"The images' values run from {low:.3g} to {high:.3g}, so they are not pixels in [0, 1]. If they "
                "are normalised, move the normalisation into the network; if they run to 255, divide by 255; if "
                "resizing overshot, clamp them."
            )


def _as_pixels(images: Tensor) -> Tensor:
    pixels = images.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return pixels.div_(255) if images.dtype == torch.uint8 else pixels.clamp_(0, 1)


def _as_levels(pixels: Tensor) -> Tensor:
    # A cast truncates. Adding a little over a half first rounds, and settles exact ties one way.
    torch.add(pixels.new_full((), 0.501), pixels, alpha=255, out=pixels)
    # A CPU reaches uint8 more than twice as fast by way of int16.
    return pixels.short().clamp_(0, 255)


def _identities(indices: Tensor | Sequence[int] | None, count: int) -> np.ndarray:
    if indices is None:
        return np.arange(count)
    identities = np.atleast_1d(indices.cpu().numpy() if isinstance(indices, Tensor) else indices)
    if identities.shape != (count,) or (count and identities.dtype.kind not in "iu"):
        raise ValueError(
            f"`indices` has shape {identities.shape} and type {identities.dtype}. Give one whole number for each "
            f"of the {count} images."
        )
    return identities


def _several(name: str, values: object) -> list:
    several = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not several:
        raise ValueError(f"`{name}` is empty. Give at least one.")
    return several
