"""Classifiers whose answers are known in advance."""

import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import audit
from tests.support import blobs

CLEAN_ONLY = {"corruptions": [], "attack_budgets": []}


class Told(nn.Module):
    """Predicts the label that one column of its input spells out."""

    def __init__(self, classes, column=0):
        super().__init__()
        self.classes, self.column = classes, column

    def forward(self, inputs):
        return -(inputs[:, self.column, None] - torch.arange(self.classes)).abs()


def told_loader(predicted, target, groups=None, batch_size=64, **options):
    inputs = torch.as_tensor(predicted).float().view(len(target), -1)
    columns = [torch.as_tensor(column) for column in (target, groups) if column is not None]
    return DataLoader(TensorDataset(inputs, *columns), batch_size, **options)


def run(model, data, **options):
    return audit(model, data, **{"output_dir": "report", "verbose": False, **options})


class RowReader(nn.Module):
    """Right on the blobs: the brightest row is the class. `bias` is added to the logits."""

    def __init__(self, bias: list[float] | None = None):
        super().__init__()
        self.bias, self.head = bias, nn.Linear(16, 3)
        with torch.no_grad():
            self.head.weight.copy_(torch.eye(4)[:3].repeat_interleave(4, 1))
            self.head.bias.copy_(torch.tensor(bias or [0.0] * 3))

    def forward(self, images):
        return self.head(images.flatten(1))


class Blobs(LightningDataModule):
    """A user's own DataModule, which declares nothing."""

    def __init__(self, size: int = 96):
        super().__init__()
        self.size = size

    def setup(self, stage):
        if stage == "fit":
            self.training = blobs(self.size)
        else:
            self.held_out = blobs(self.size, seed=1)

    def train_dataloader(self):
        return DataLoader(self.training, 32, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.held_out, 32)
