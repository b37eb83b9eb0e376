"""The common image corruptions, batched in PyTorch."""

__all__: list[str] = []
