"""BatchNorm mixes the records of a batch, so private training replaces it or fixes its statistics."""

import math
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def replace_batch_norm(model: nn.Module) -> nn.Module:
    """Swap BatchNorm for GroupNorm, in place, keeping each layer's scale and shift. Returns `model`.

    There are gcd(32, channels) groups, or one for BatchNorm1d. Subclasses that compute something of their own stay,
    except timm's BatchNormAct2d. Call this on a fresh network to load weights that :class:`DPSGD` trained.

    >>> replace_batch_norm(nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64)))[1].num_groups
    32
    """
    replaced: dict[nn.Module, nn.Module] = {}
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if path and isinstance(layer, _BatchNorm):
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, replaced.setdefault(layer, _group_norm_for(layer)))
    return model


def batch_norm_layers(model: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


def _group_norm_for(layer: _BatchNorm) -> nn.Module:
    # A group of one feature, with no positions to average over, would normalise to zero.
    groups = 1 if isinstance(layer, nn.BatchNorm1d) else math.gcd(32, layer.num_features)
    norm: Any
    if type(layer) in _PLAIN:
        norm = nn.GroupNorm(groups, layer.num_features, layer.eps, layer.affine)
    elif type(layer).__module__.startswith("timm.") and type(layer).__name__ == "BatchNormAct2d":
        from timm.layers import GroupNormAct

        norm = GroupNormAct(layer.num_features, groups, layer.eps, layer.affine)
        norm.drop, norm.act = layer.drop, layer.act
    else:
        return layer
    norm.weight, norm.bias = layer.weight, layer.bias
    return norm.train(layer.training)
