"""The covariance Σ of a nuisance that keeps the label: its forms, estimators, checks and controls."""

from lightning_robust.nuisance._controls import content_control, isotropic_control, signal_control, wrong_control
from lightning_robust.nuisance._covariance import (
    Covariance,
    CovarianceFile,
    DiagonalCovariance,
    IsotropicCovariance,
    LowRankCovariance,
)
from lightning_robust.nuisance._domains import DomainEstimator, SubspaceEstimator
from lightning_robust.nuisance._estimator import Estimator
from lightning_robust.nuisance._estimators import (
    AttackEstimator,
    AugmentationEstimator,
    CoordinateEstimator,
    IsotropicEstimator,
    PairEstimator,
    SequenceEstimator,
)
from lightning_robust.nuisance._lighting import LightingShift
from lightning_robust.nuisance._projection import NuisanceProjection
from lightning_robust.nuisance._spectrum import Eigengap, EigengapWarning, eigengap
from lightning_robust.nuisance._style import ContentResidualEstimator, StyleEstimator
from lightning_robust.nuisance._water_filling import water_fill

__all__ = [
    "AttackEstimator",
    "AugmentationEstimator",
    "ContentResidualEstimator",
    "CoordinateEstimator",
    "Covariance",
    "CovarianceFile",
    "DiagonalCovariance",
    "DomainEstimator",
    "Eigengap",
    "EigengapWarning",
    "Estimator",
    "IsotropicCovariance",
    "IsotropicEstimator",
    "LightingShift",
    "LowRankCovariance",
    "NuisanceProjection",
    "PairEstimator",
    "SequenceEstimator",
    "StyleEstimator",
    "SubspaceEstimator",
    "content_control",
    "eigengap",
    "isotropic_control",
    "signal_control",
    "water_fill",
    "wrong_control",
]
