"""The one evaluation engine: a view of a loader, probes, tallies and intervals. It knows no Trainer."""

from lightning_robust.evaluation._predictor import Predictor
from lightning_robust.evaluation._probes import (
    AttackProbe,
    CleanProbe,
    CorruptionProbe,
    DriftProbe,
    Probe,
    WorstCaseProbe,
)
from lightning_robust.evaluation._scores import mean_figure, paired
from lightning_robust.evaluation._tally import Tally
from lightning_robust.evaluation._view import LoaderView, named_loaders

__all__ = [
    "AttackProbe",
    "CleanProbe",
    "CorruptionProbe",
    "DriftProbe",
    "LoaderView",
    "Predictor",
    "Probe",
    "Tally",
    "WorstCaseProbe",
    "mean_figure",
    "named_loaders",
    "paired",
]
