"""What is predicted: how a batch is read, and each sample's loss and scores."""

from lightning_robust.tasks._base import Task
from lightning_robust.tasks._multiclass import Multiclass

__all__ = ["Multiclass", "Task"]
