"""Activities from a phone's accelerometer and gyroscope (HAPT), for new people who wear the phone askew."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from studies.matching.domains import Samples, Sets

#: The others are brief transitions between these.
ACTIVITIES = 6
TILT, GAIN, BIAS = math.radians(20), 0.1, 0.1


def stress(windows: Tensor) -> Tensor:
    """Turn both sensors of each ``(6, T)`` window by one rotation, then give each axis its own gain and bias."""
    count = len(windows)
    turn = (TILT * torch.randn(count, 3, 3)).triu(1)
    rotation = torch.linalg.matrix_exp(turn - turn.mT)
    turned = (rotation[:, None] @ windows.unflatten(1, (2, 3))).flatten(1, 2)
    return turned * (1 + GAIN * torch.randn(count, 6, 1)) + BIAS * torch.randn(count, 6, 1)


def read(root: Path) -> Sets:
    """The publisher's test subjects, with every fourth of the others for validation.

    ``windows.npy`` is ``(N, 128, 6)``, the accelerometer first. ``windows.csv`` has each window's ``activity``, from 1,
    ``subject`` and ``split``.
    """
    rows = pd.read_csv(root / "windows.csv")
    windows = torch.from_numpy(np.load(root / "windows.npy")).float().mT.contiguous()
    labels = torch.tensor(rows.activity.to_numpy()) - 1
    is_val = rows.subject.isin(sorted(set(rows.subject[rows.split == "train"]))[::4])
    parts = ((rows.split == "train") & ~is_val, is_val, rows.split == "test")
    kept = (torch.tensor(part.to_numpy()) & (labels < ACTIVITIES) for part in parts)
    train, val, test = (Samples(windows[own], labels[own], stress(windows[own])) for own in kept)
    return train, val, test


class Network(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv1d(6, width, 8, 4), nn.GELU()),
            *(nn.Conv1d(width, width, 5, 2), nn.GELU()),
            *(nn.Conv1d(width, 2 * width, 3), nn.GELU()),
        )
        self.head = nn.Linear(2 * width, ACTIVITIES)

    def forward(self, windows: Tensor) -> Tensor:
        return self.head(self.encoder(windows).mean(-1))
