"""The record of every private step that a module has taken."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lightning_robust.privacy._accounting import Spent, default_delta, spent
from lightning_robust.privacy._renyi import RENYI_ORDERS, Phase, renyi_curve, renyi_to_epsilon


class Mechanism(NamedTuple):
    """What one step did."""

    sample_rate: float
    noise_multiplier: float
    records: int
    is_secret: bool


class Caveat(IntEnum):
    """Something known about a run's data that its ε does not cover. The values are stored in checkpoints."""

    REPEATED_FILES = 0
    REPEATED_UNITS = 1
    FITTED_ENCODERS = 2


class Ledger(nn.Module):
    """Counts steps by mechanism. It travels in the state dict, and loading one never takes a step away.

    The counts are neither buffers nor parameters, which casting would round and weight averaging would average.
    """

    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[Mechanism, int] = {}
        # What a private search adds to the Rényi curve of the steps, by order.
        self.search_cost: dict[float, float] = {}
        self.caveats: set[Caveat] = set()

    @property
    def steps(self) -> int:
        return sum(self.entries.values())

    @property
    def phases(self) -> list[Phase]:
        return [Phase(entry.sample_rate, entry.noise_multiplier, steps) for entry, steps in self.entries.items()]

    def default_delta(self, records: int = 0) -> float:
        """The default δ for the largest dataset among those trained on and one of `records` records."""
        return default_delta(max([records, *(entry.records for entry in self.entries)]))

    def record(self, mechanism: Mechanism) -> None:
        """Count one step. The latest mechanism comes last."""
        self.entries[mechanism] = self.entries.pop(mechanism, 0) + 1

    def include(self, other: "Ledger") -> None:
        """Add the steps of an earlier, separate run."""
        for entry, steps in other.entries.items():
            self.entries[entry] = self.entries.get(entry, 0) + steps
        for order, cost in other.search_cost.items():
            self.search_cost[order] = self.search_cost.get(order, 0.0) + cost
        self.caveats |= other.caveats

    def charge_search(self, curve: np.ndarray) -> None:
        """From now on account for the whole search, of Rényi `curve`, that chose these steps' result."""
        self.search_cost = dict(zip(RENYI_ORDERS, (curve - renyi_curve(self.phases)).tolist(), strict=True))

    def spent(self, delta: float) -> Spent:
        if not self.search_cost:
            return spent(self.phases, delta)
        orders = list(self.search_cost)
        curve = renyi_curve(self.phases, orders) + np.array(list(self.search_cost.values()))
        return Spent(renyi_to_epsilon(curve, delta, orders), "RDP")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        tables: dict[str, list] = {
            "steps": [[*entry, steps] for entry, steps in self.entries.items()],
            "search": list(self.search_cost.items()),
        }
        if self.caveats:
            tables["caveats"] = sorted(self.caveats)
        for name, rows in tables.items():
            destination[prefix + name] = torch.tensor(rows, dtype=torch.float64, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *_: Any, **__: Any) -> None:  # type: ignore[override]
        tables = [state.get(prefix + name) for name in ("steps", "search")]
        if any(table is None or table.dtype != torch.float64 for table in tables):
            raise ValueError(
                "These weights come without an intact privacy ledger, so their ε is unknown. If they are public, "
                "load them into the network and pass that as `model`."
            )
        steps, search = (table.tolist() for table in tables)  # type: ignore[union-attr]
        for rate, noise, records, is_secret, count in steps:
            entry = Mechanism(rate, noise, int(records), bool(is_secret))
            # Going back to an earlier checkpoint does not undo what later steps have shown.
            self.entries[entry] = max(self.entries.get(entry, 0), math.ceil(count))
        self.caveats.update(Caveat(int(code)) for code in state.get(prefix + "caveats", ()))
        for order, cost in search:
            self.search_cost[order] = max(self.search_cost.get(order, 0.0), cost)
