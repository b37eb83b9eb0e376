"""PyTorch Lightning modules that make a classifier hold up for its worst-off class or group."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_robust.methods import *  # noqa: F403

__version__ = "0.2.0"

_METHODS: list[str] = [
    "AdversarialTraining",
    "AugmentedTraining",
    "CAR",
    "CORAL",
    "ConCutMix",
    "DPO",
    "DPSGD",
    "ERM",
    "FairReg",
    "FairSAM",
    "GML",
    "GroupDRO",
    "GroupSAM",
    "IRMv1",
    "LDAM",
    "LOS",
    "MART",
    "MCAT",
    "PMH",
    "REAT",
    "Reweighing",
    "RoBal",
    "RobustModule",
    "SAM",
    "SelfDistillation",
    "TAET",
    "TRADES",
]
_REPORTS: list[str] = [
    "audit",
    "compare",
    "repair",
]
_PACKAGES = [
    "attacks",
    "batch",
    "callbacks",
    "corruptions",
    "data",
    "facts",
    "losses",
    "methods",
    "metrics",
    "models",
    "nuisance",
    "penalties",
    "privacy",
    "protocols",
    "reports",
    "schedules",
    "sharpness",
    "tasks",
]
__all__ = [*_METHODS, *_REPORTS]


def __getattr__(name: str) -> Any:
    # Lazy, so that importing a piece such as `lightning_robust.losses` does not load Lightning.
    if name in _PACKAGES:
        return _import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(_import_module(f"{__name__}.{'methods' if name in _METHODS else 'reports'}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES, "__version__"])
