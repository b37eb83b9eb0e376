"""The precision in which losses, scores and statistics are computed."""

import torch
from torch import Tensor


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Half precision and integers become float32, and float64 stays."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
