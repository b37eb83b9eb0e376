"""Linear networks, whose worst case has a closed form, and other things that the adversarial tests share."""

import torch
from torch import nn


def linear_problem(classes=2, size=48, features=8, seed=0):
    """A linear network, inputs well inside [0, 1], and labels that it mostly gets right."""
    generator = torch.Generator().manual_seed(seed)
    layer = nn.Linear(features, classes)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(classes, features, generator=generator))
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
        inputs = 0.3 + 0.4 * torch.rand(size, features, generator=generator)
        target = layer(inputs).argmax(1)
    target[::8] = (target[::8] + 1) % classes
    return layer, inputs, target


@torch.no_grad()
def truly_robust(layer, inputs, target, eps, norm="linf"):
    """A lead over class k survives if it exceeds ε times the dual norm of w_y − w_k."""
    logits = layer(inputs)
    reach = eps * (layer.weight[target][:, None] - layer.weight).norm(p=1 if norm == "linf" else 2, dim=2)
    lead = logits.gather(1, target[:, None]) - logits - reach
    return lead.scatter(1, target[:, None], 1.0).min(1).values > 0


def distances(adversarial, inputs, norm):
    return (adversarial.float() - inputs.float()).flatten(1).norm(p=torch.inf if norm == "linf" else 2, dim=1)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)
