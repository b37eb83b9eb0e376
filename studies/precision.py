"""bf16 where the CPU has instructions for it. Elsewhere it is emulated, and several times slower than fp32."""

import torch
from lightning.pytorch.plugins import MixedPrecision, Precision

HAS_BF16 = torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()
DTYPE = torch.bfloat16 if HAS_BF16 else torch.float32


def fastest() -> Precision:
    """The Trainer's precision plugin."""
    return MixedPrecision("bf16-mixed", "cpu") if HAS_BF16 else Precision()
