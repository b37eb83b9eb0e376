"""Evaluations that work on any LightningModule whose forward returns logits."""

__all__: list[str] = []
