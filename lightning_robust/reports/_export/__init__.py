"""A trained classifier as files that need nothing from this library."""

from lightning_robust.reports._export._run import export

__all__ = ["export"]
