"""A trained classifier as files that need nothing from this library."""

from lightning_robust.workflows.export._run import export

__all__ = ["export"]
