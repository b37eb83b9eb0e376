"""How far a module's features move under small and nuisance-shaped changes of its inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust.batch import Batch, unpack_inputs
from lightning_robust.callbacks._evaluation import EvaluationCallback
from lightning_robust.callbacks._records import Columns
from lightning_robust.metrics._drift import layer_energies, mean_ratio
from lightning_robust.models._activations import first_tensor, recording_outputs
from lightning_robust.models._head import find_head, find_layer, recording_inputs
from lightning_robust.nuisance import Covariance
from lightning_robust.nuisance._probes import Probes


class DriftEvaluation(EvaluationCallback):
    """Logs ``tdi``, ``embedding_drift``, ``inside_drift`` and ``outside_drift`` for the first dataloader.

    It works on any LightningModule whose forward takes a batch's float inputs, and reads no labels. A collapsed
    encoder scores well, so read these beside the task's own score. A sample's probes do not depend on the batch
    size or the rank.

    Args:
        covariance: The nuisance's Σ over the inputs. `embedding_drift` is the last layer's mean squared movement
            under draws from it; `inside_drift` and `outside_drift` are TDI for probes inside and outside the span
            of its low-rank part. Without it, `embedding_drift` uses TDI's probes and the other two are NaN.
        layers: Names of layers whose outputs to follow. By default the head's input, or the output of a
            module that has no linear layers or trains nothing but its head.
        broadcast: How a Σ that describes one position is spread over a sequence.
        noise_std: The standard deviation of TDI's probes, whose norm the directional ones share.
        seed: Decides the probes.
    """

    def __init__(
        self,
        covariance: Covariance | None = None,
        *,
        layers: Sequence[str] = (),
        broadcast: Literal["independent", "shared"] | None = None,
        noise_std: float = 0.01,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(covariance, Covariance | None):
            raise TypeError(f"`covariance` is a {type(covariance).__name__}. Pass a `nuisance.Covariance`.")
        self.covariance = covariance
        self.layers = [layers] if isinstance(layers, str) else list(layers)
        self.broadcast = None if broadcast is None else one_of("broadcast", broadcast, ("independent", "shared"))
        self.noise_std = number("noise_std", noise_std, above=0)
        self.seed = whole_number("seed", seed, at_least=0)
        self._basis = covariance.eigenpairs()[1].cpu() if covariance is not None and covariance.rank else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name in self.layers:
            find_layer(pl_module, self._full_name(pl_module, name))

    def runs_in(self, trainer: Trainer, stage: str, dataloader_idx: int) -> bool:
        return dataloader_idx == 0

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not hasattr(pl_module, "unpack_batch"):
            # Its targets may be anything, or missing.
            inputs = unpack_inputs(batch)
            batch = inputs, torch.zeros(len(inputs), dtype=torch.long)
        super().on_validation_batch_end(trainer, pl_module, outputs, batch, batch_idx, dataloader_idx)

    on_test_batch_end = on_validation_batch_end

    def measure(self, module: LightningModule, batch: Batch, positions: Tensor, stage: str) -> Columns:
        inputs = batch.inputs
        if not inputs.is_floating_point():
            raise TypeError(f"DriftEvaluation adds noise to the inputs, which are {inputs.dtype}. Give it floats.")
        # Half precision's rounding is as large as the probes.
        with torch.autocast(inputs.device.type, enabled=False):
            clean = self._features(module, inputs)
            return {
                name: layer_energies(clean, self._features(module, inputs + probe.to(inputs).view(inputs.shape)))
                for name, probe in self._probes(positions, inputs.shape[1:]).items()
            }

    def summarise(self, module: LightningModule, columns: Columns, stage: str) -> Mapping[str, Tensor | float]:
        relative = {name: mean_ratio(*energies.sum(0)) for name, energies in columns.items()}
        return {
            "tdi": relative["isotropic"],
            "embedding_drift": columns.get("nuisance", columns["isotropic"])[:, 0, -1].mean(),
            "inside_drift": relative.get("inside", math.nan),
            "outside_drift": relative.get("outside", math.nan),
        }

    def _probes(self, positions: Tensor, shape: torch.Size) -> dict[str, Tensor]:
        size = shape.numel()
        generators = [torch.Generator().manual_seed(self.seed * 1_000_003 + row) for row in positions.tolist()]
        noise = torch.stack([torch.randn(size, generator=generator) for generator in generators])
        probes = {"isotropic": self.noise_std * noise}
        if self.covariance is not None:
            nuisance = Probes(self.covariance, (1, *shape), self.broadcast)
            probes["nuisance"] = torch.cat([next(nuisance.draws(1, each)) for each in generators])
        if self._basis is not None and self._basis.shape[1] < len(self._basis):
            inside = noise.view(len(noise), -1, len(self._basis)) @ self._basis @ self._basis.T
            if self.broadcast == "shared":
                inside = inside.mean(1, keepdim=True).expand_as(inside)
            inside, norm = inside.flatten(1), self.noise_std * math.sqrt(size)
            probes.update(inside=norm * F.normalize(inside), outside=norm * F.normalize(noise - inside))
        return probes

    def _features(self, module: LightningModule, inputs: Tensor) -> list[Tensor]:
        if self.layers:
            names = [self._full_name(module, name) for name in self.layers]
            with recording_outputs(module, names) as outputs:
                module(inputs)
            return [outputs[name] for name in names]
        head = getattr(module, "head", None)
        # A method keeps its network in `model`, and may hold linear layers of its own beside it.
        network = module.get_submodule("model") if hasattr(module, "facts") else module
        head = head if isinstance(head, str) else None
        if head is None and not any(isinstance(layer, nn.Linear) for layer in network.modules()):
            return [first_tensor(module(inputs))]
        layer = find_head(network, head)
        with recording_inputs(layer) as seen:
            output = module(inputs)
        # Features that training cannot change say nothing about the training.
        return [seen[-1] if seen and not _learns_only_in(layer, network) else first_tensor(output)]

    @staticmethod
    def _full_name(module: LightningModule, name: str) -> str:
        """Names may leave out the `model.` under which a method keeps its network."""
        known = dict(module.named_modules())
        return next((full for full in (name, f"model.{name}", f"model.backbone.{name}") if full in known), name)


def _learns_only_in(head: nn.Module, network: nn.Module) -> bool:
    """A network frozen as a whole is taken to have been trained as a whole."""
    trained = [weight for weight in network.parameters() if weight.requires_grad] or list(network.parameters())
    return set(trained) <= set(head.parameters())
