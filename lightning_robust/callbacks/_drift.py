"""How far a module's features move under small and nuisance-shaped changes of its inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_robust.batch import Batch, unpack_inputs
from lightning_robust.callbacks._evaluation import EvaluationCallback
from lightning_robust.callbacks._records import Columns
from lightning_robust.evaluation import DriftProbe, Predictor
from lightning_robust.metrics._drift import mean_ratio
from lightning_robust.models._head import find_layer
from lightning_robust.nuisance import Covariance


class DriftEvaluation(EvaluationCallback):
    """Logs ``tdi``, ``embedding_drift``, ``inside_drift`` and ``outside_drift`` for the first dataloader.

    It works on any LightningModule whose forward takes a batch's float inputs, and reads no labels. A collapsed
    encoder scores well, so read these beside the task's own score. A sample's probes do not depend on the batch
    size or the rank.

    Args:
        covariance: The nuisance's Σ over the inputs. `embedding_drift` is the last layer's mean squared movement
            under draws from it; `inside_drift` and `outside_drift` are TDI for probes inside and outside the span
            of its low-rank part. Without it, `embedding_drift` uses TDI's probes and the other two are NaN.
        layers: Names of layers whose outputs to follow, in place of `features`.
        features: ``trained`` follows the head's input, or the output of a module that has no linear layers or
            trains nothing but its head. ``head_input`` always follows the head's input, as `audit` does.
        broadcast: How a Σ that describes one position is spread over a sequence.
        noise_std: The standard deviation of TDI's probes, whose norm the directional ones share.
        seed: Decides the probes.
    """

    def __init__(
        self,
        covariance: Covariance | None = None,
        *,
        layers: Sequence[str] = (),
        features: Literal["trained", "head_input"] = "trained",
        broadcast: Literal["independent", "shared"] | None = None,
        noise_std: float = 0.01,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.covariance, self.layers = covariance, [layers] if isinstance(layers, str) else list(layers)
        self.features, self.broadcast, self.noise_std, self.seed = features, broadcast, noise_std, seed
        self._probe = self._make_probe()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name in self.layers:
            find_layer(pl_module, Predictor(pl_module).layer_name(name))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._probe = self._make_probe()

    def runs_in(self, trainer: Trainer, stage: str, dataloader_idx: int) -> bool:
        return dataloader_idx == 0

    def unpack(self, module: LightningModule, batch: Any) -> Batch:
        if hasattr(module, "unpack_batch"):
            return super().unpack(module, batch)
        # Its targets may be anything, or missing.
        inputs = unpack_inputs(batch)
        return Batch(inputs, torch.zeros(len(inputs), dtype=torch.long))

    def measure(self, module: LightningModule, batch: Batch, positions: Tensor, stage: str) -> Columns:
        return self._probe.measure(Predictor(module), batch, positions)

    def summarise(self, module: LightningModule, columns: Columns, stage: str) -> Mapping[str, Tensor | float]:
        relative = {name: mean_ratio(*energies.sum(0)) for name, energies in columns.items()}
        return {
            "tdi": relative["isotropic"],
            "embedding_drift": columns.get("nuisance", columns["isotropic"])[:, 0, -1].mean(),
            "inside_drift": relative.get("inside", math.nan),
            "outside_drift": relative.get("outside", math.nan),
        }

    def _make_probe(self) -> DriftProbe:
        options = {name: getattr(self, name) for name in ("layers", "features", "broadcast", "noise_std", "seed")}
        return DriftProbe(self.covariance, **options)
