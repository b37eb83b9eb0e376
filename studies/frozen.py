"""The frozen early stages of a pretrained network, computed once for each input."""

import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor


class Remembered:
    """`stage`, looked up by each input's content. No gradient passes through it, so it suits no attack.

    Args:
        stage: Maps a batch to a batch, each row on its own.
        folder: Keeps the outputs for later runs. Use one folder for one stage.
    """

    def __init__(self, stage: Callable[[Tensor], Tensor], folder: Path | None = None) -> None:
        self.stage, self.folder = stage, folder
        self.known: dict[str, Tensor] = {}
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            for path in folder.glob("*.pt"):
                self.known |= torch.load(path)

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            raise ValueError("A remembered stage has no gradient in its inputs. Use the whole network.")
        keys = [hashlib.sha256(row).hexdigest() for row in inputs.float().contiguous().cpu().numpy()]
        if missing := [at for at, key in enumerate(keys) if key not in self.known]:
            with torch.inference_mode(False), torch.no_grad():
                outputs = torch.cat([self.stage(part) for part in inputs[missing].cpu().split(16)])
            found = dict(zip((keys[at] for at in missing), outputs, strict=True))
            self.known |= found
            if self.folder is not None:
                path = self.folder / uuid.uuid4().hex
                torch.save(found, path)
                path.rename(path.with_suffix(".pt"))
        return torch.stack([self.known[key] for key in keys]).to(inputs.device, torch.float32)
