"""``lightning-robust export``."""

from pathlib import Path

from lightning.pytorch import LightningDataModule
from torch import nn

from lightning_robust import reports
from lightning_robust._files import printable
from lightning_robust.cli._saved_models import open_model


def export(
    *,
    ckpt_path: str,
    output_dir: Path = Path("runs/export"),
    model: nn.Module | None = None,
    data: LightningDataModule | None = None,
    input_shape: list[int] | None = None,
    onnx: bool = True,
) -> None:
    """Save plain weights, a script that rebuilds the network, and ONNX, for use without this library.

    Args:
        ckpt_path: The checkpoint.
        output_dir: Where the files go.
        model: Your network's class, if the checkpoint does not name it.
        data: The DataModule, to describe the inputs; by default the checkpoint's. No data is read.
        input_shape: The shape of one sample, if the checkpoint does not have it.
        onnx: Also write ONNX.
    """
    saved = open_model(ckpt_path, model, data)
    if data is not None and (state := saved.data_state(data)):
        data.load_state_dict(state)
    files = reports.export(saved.module, output_dir, datamodule=data, input_shape=input_shape, onnx=onnx)
    print(f"Wrote {', '.join(files)} to {printable(str(output_dir))}, checked against the checkpoint.")
