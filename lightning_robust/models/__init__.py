"""Networks by name, and access to the features of any network."""

from lightning_robust.models._adapters import Adapter, BiasOnly, LoRA
from lightning_robust.models._build import build_model
from lightning_robust.models._cosine import CosineHead, use_cosine_head
from lightning_robust.models._head import find_head, find_layer, forward_with_features
from lightning_robust.models._segmenter import Segmenter
from lightning_robust.models._timm import TimmClassifier

__all__ = [
    "Adapter",
    "BiasOnly",
    "CosineHead",
    "LoRA",
    "Segmenter",
    "TimmClassifier",
    "build_model",
    "find_head",
    "find_layer",
    "forward_with_features",
    "use_cosine_head",
]
