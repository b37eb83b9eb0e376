"""Clipping, sampling, noise and accounting for private training."""

__all__: list[str] = []
