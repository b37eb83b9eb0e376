"""A problem with a known weakness, and a model that has it."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import repair


def shortcut(size, seed, agreement=0.9):
    """The first input tells the class. The second tells the group, which mostly agrees with the class."""
    generator = torch.Generator().manual_seed(seed)
    target = torch.randint(2, (size,), generator=generator)
    group = torch.where(torch.rand(size, generator=generator) < agreement, target, 1 - target)
    inputs = torch.randn(size, 4, generator=generator)
    inputs[:, 0] += 3 * (target - 0.5)
    inputs[:, 1] = 0.2 * inputs[:, 1] + 2 * group - 1
    return TensorDataset(inputs, target, group)


def loaders(train=600, val=600, test=800, **options):
    sizes = {"train": train, "val": val, "test": test}
    return {
        split: DataLoader(shortcut(size, seed, 0.9 if split == "train" else 0.5), 128, **options)
        for seed, (split, size) in enumerate(sizes.items())
        if size
    }


def biased(reliance=1.5, outputs=2, bias=True):
    """A linear model that leans on the group, behind a layer that changes nothing."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, outputs, bias=bias)).requires_grad_(False)
    model[0].weight.copy_(torch.eye(4))
    for weight in (model[0].bias, *model[1].parameters()):
        weight.zero_()
    model[1].weight[-1, :2] = torch.tensor([1.0, reliance])
    return model.requires_grad_(True)


def quick_repair(model, data, **options):
    """With two cheap fixes, where the test is not about which ones are tried."""
    return repair(model, data, **{"fixes": ["balanced_head", "equalising_offsets"], "verbose": False, **options})


@torch.no_grad()
def worst_cell(model, loader):
    inputs, target, group = loader.dataset.tensors
    logits = model(inputs)
    logits = getattr(logits, "logits", logits).reshape(len(inputs), -1)
    hits = ((logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)) == target
    return min(hits[(target == k) & (group == g)].float().mean().item() for k in (0, 1) for g in (0, 1))
