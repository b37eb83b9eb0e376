"""Checkpoints that leave out the frozen weights of a base model, and record which base that was."""

import copy
import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def frozen_digests(module: nn.Module, state: Mapping[str, Tensor] | None = None) -> dict[str, str]:
    """The digest of each frozen weight of `module`, by name; of its value in `state`, if that is given."""
    weights = module.named_parameters(remove_duplicate=False)
    values = {
        name: weight if state is None else state.get(name) for name, weight in weights if not weight.requires_grad
    }
    return {name: _digest(value) for name, value in values.items() if value is not None}


def without_base(module: nn.Module, state: Any, base: Collection[str]) -> tuple[Any, dict[str, Any]]:
    """`state` less the weights whose digests are in `base`, and their identity. Any that has changed stays."""
    digests = {name: digest for name, digest in frozen_digests(module, state).items() if digest in base}
    kept = copy.copy(state)
    for name in digests:
        del kept[name]
    return kept, {"weights": list(digests), "sha256": _identity(digests.values())}


def base_weights(own: Mapping[str, Tensor], identity: Mapping[str, Any]) -> dict[str, Tensor]:
    """What a checkpoint left out, from the state of a module that must have been built on the same base."""
    found = {name: own[name] for name in identity["weights"] if name in own}
    if _identity([_digest(weight) for weight in found.values()]) != identity["sha256"]:
        raise ValueError(
            f"This checkpoint holds only the weights that were trained, on top of {identity['name']}, and the base "
            "at hand has other weights. Pass the same base as `model`; if the Hub's copy has changed since, name the "
            "earlier one with model_options={'revision': ...}."
        )
    return found


def _digest(weight: Tensor) -> str:
    return hashlib.sha256(weight.detach().to("cpu", torch.float32).contiguous().numpy().data).hexdigest()


def _identity(digests: Collection[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()
