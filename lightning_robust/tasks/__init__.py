"""What is predicted: how a batch is read, and each sample's loss and scores."""

from lightning_robust.tasks._base import Task
from lightning_robust.tasks._binary import Binary
from lightning_robust.tasks._causal_lm import CausalLM
from lightning_robust.tasks._multiclass import Multiclass
from lightning_robust.tasks._multilabel import Multilabel
from lightning_robust.tasks._preference import Preference
from lightning_robust.tasks._regression import Regression
from lightning_robust.tasks._segmentation import Segmentation

__all__ = ["Binary", "CausalLM", "Multiclass", "Multilabel", "Preference", "Regression", "Segmentation", "Task"]
