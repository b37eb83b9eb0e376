"""The 19 common corruptions of Hendrycks and Dietterich, batched and on the images' device; a few of text and audio."""

from lightning_robust.corruptions._corrupt import AUDIO_CORRUPTIONS, CORRUPTIONS, TEXT_CORRUPTIONS, corrupt
from lightning_robust.corruptions._transform import RandomCorruption

__all__ = ["AUDIO_CORRUPTIONS", "CORRUPTIONS", "TEXT_CORRUPTIONS", "RandomCorruption", "corrupt"]
