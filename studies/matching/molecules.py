"""The HOMO-LUMO gap of QM9's molecules, in eV, from atom positions with and without noise."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lightning_robust.nuisance import DiagonalCovariance
from studies.matching.domains import Samples, Sets

ELEMENTS, MOST_ATOMS = (1, 6, 7, 8, 9), 29
EV_PER_HARTREE = 27.211386
#: In ångström.
NOISE, CUTOFF = 0.1, 3.0


def read(root: Path) -> Sets:
    """An atom is its position and its one-hot element. Padding is all zeros.

    ``z.npy`` holds atomic numbers ``(N, 29)``, padded with 0, and ``pos.npy`` positions ``(N, 29, 3)`` in ångström.
    ``molecules.csv`` has each molecule's ``HOMO_LUMO_gap_au`` and ``split``.
    """
    rows = pd.read_csv(root / "molecules.csv")
    elements = (torch.from_numpy(np.load(root / "z.npy"))[..., None] == torch.tensor(ELEMENTS)).float()
    positions = torch.from_numpy(np.load(root / "pos.npy")).float()
    moved = positions + NOISE * torch.randn_like(positions) * elements.sum(-1, keepdim=True)
    clean, noisy = torch.cat([positions, elements], -1), torch.cat([moved, elements], -1)
    gaps = torch.tensor(rows.HOMO_LUMO_gap_au.to_numpy()).float() * EV_PER_HARTREE
    parts = [torch.tensor(rows.split.str.startswith(name).to_numpy()) for name in ("train", "val", "test")]
    gaps -= gaps[parts[0]].mean()
    train, val, test = (Samples(clean[own], gaps[own], noisy[own]) for own in parts)
    return train, val, test


class PositionNoise(DiagonalCovariance):
    """σ²·I on the positions, and nothing on the elements."""

    def __init__(self) -> None:
        super().__init__(torch.tensor([NOISE**2] * 3 + [0.0] * len(ELEMENTS)).repeat(MOST_ATOMS))


class Network(nn.Module):
    """Describes each atom by its distances to each element, and averages over the atoms."""

    centres: Tensor

    def __init__(self, shells: int = 16, width: int = 64) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.9, CUTOFF, shells))
        self.atom = nn.Sequential(
            nn.Linear((shells + 1) * len(ELEMENTS), width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.molecule = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.head = nn.Linear(width, 1)

    def forward(self, atoms: Tensor) -> Tensor:
        positions, elements = atoms[..., :3], atoms[..., 3:]
        is_atom = elements.amax(-1, keepdim=True) > 0.5
        elements = elements * is_atom
        offsets = (torch.cdist(positions, positions)[:, :, None] - self.centres[:, None]) / self.centres.diff()[0]
        neighbours = (1 - offsets.abs()).clamp(min=0).flatten(1, 2) @ elements
        described = self.atom(torch.cat([neighbours.reshape(*atoms.shape[:2], -1), elements], -1))
        return self.head(self.molecule((described * is_atom).sum(1) / is_atom.sum(1)))
