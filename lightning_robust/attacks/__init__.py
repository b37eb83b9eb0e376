"""Adversarial attacks on any network that returns logits."""

__all__: list[str] = []
