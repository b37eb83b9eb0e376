"""The one evaluation engine. It knows no Trainer."""

from lightning_robust.evaluation._view import LoaderView, named_loaders

__all__ = ["LoaderView", "named_loaders"]
