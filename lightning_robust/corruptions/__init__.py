"""The 19 common corruptions of Hendrycks and Dietterich, batched and on the images' device."""

from lightning_robust.corruptions._corrupt import CORRUPTIONS, corrupt
from lightning_robust.corruptions._transform import RandomCorruption

__all__ = ["CORRUPTIONS", "RandomCorruption", "corrupt"]
