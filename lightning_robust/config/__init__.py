"""Objects as plain values, for checkpoints, config files and the command line. Nothing here is public."""

from lightning_robust.config._specs import Spec as Spec

__all__: list[str] = []
