"""The frozen early stages of a pretrained network, computed once for each input."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_robust.data.sources._feature_cache import FeatureCache

FOLDER = "runs/features"


class Remembered:
    """`stage`, looked up by each input's content. No gradient passes through it, so it suits no attack.

    Args:
        stage: Maps a batch to a batch, each row on its own.
        stored_under: The network behind `stage`. With it, the outputs are kept in `FOLDER` for later runs, and must
            be vectors.
    """

    def __init__(self, stage: Callable[[Tensor], Tensor], stored_under: nn.Module | None = None) -> None:
        self.stage = stage
        self.store = None if stored_under is None else FeatureCache(FOLDER, stored_under, ())
        self.known: dict[bytes, Tensor] = {}

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            raise ValueError("A remembered stage has no gradient in its inputs. Use the whole network.")
        keys = [hashlib.sha256(row).digest() for row in inputs.float().contiguous().cpu().numpy()]
        if missing := [at for at, key in enumerate(keys) if key not in self.known]:
            with torch.inference_mode(False), torch.no_grad():
                outputs = torch.cat([self._outputs(part) for part in inputs[missing].cpu().split(16)])
            self.known.update(zip((keys[at] for at in missing), outputs, strict=True))
        return torch.stack([self.known[key] for key in keys]).to(inputs.device, torch.float32)

    def _outputs(self, rows: Tensor) -> Tensor:
        return self.stage(rows) if self.store is None else self.store.features(rows, lambda at: self.stage(rows[at]))
