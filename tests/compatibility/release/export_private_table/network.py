"""Rebuilds the exported network. `load()` returns it in eval mode; model.json says how to feed it."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def build():
    network = nn.Sequential(OrderedDict([
        ('flatten', nn.Flatten(start_dim=1, end_dim=-1)),
        ('hidden1', nn.Sequential(OrderedDict([
            ('0', nn.Linear(in_features=8, out_features=6, bias=True)),
            ('1', nn.ReLU()),
            ('2', nn.Dropout(p=0.0, inplace=False)),
        ]))),
        ('head', nn.Linear(in_features=6, out_features=3, bias=True)),
    ]))
    return network


def load():
    network = build()
    network.load_state_dict(torch.load(Path(__file__).with_name("weights.pt"), weights_only=True))
    return network.eval()
