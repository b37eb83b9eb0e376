"""``lightning-robust audit``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule
from torch import nn

from lightning_robust import reports
from lightning_robust.cli._saved_models import open_model, with_stored_data
from lightning_robust.config import Spec
from lightning_robust.workflows._subject import DIFFERENT_ENCODINGS

DESCRIBED = {"data": LightningDataModule}


def with_defaults(options: Sequence[str]) -> list[str]:
    """Add the checkpoint's DataModule, and let ``--quick`` stand alone."""
    pairs = zip(options, [*options[1:], "-"], strict=False)
    return with_stored_data([f"{one}=true" if one == "--quick" and after[:1] == "-" else one for one, after in pairs])


def audit(
    *,
    ckpt_path: Path | None = None,
    model: nn.Module | str | None = None,
    model_options: dict[str, Any] | None = None,
    data: dict[str, Any],
    baseline_ckpt_path: Path | None = None,
    baseline: nn.Module | str | None = None,
    output_dir: Path = Path("runs/audit"),
    thresholds: list[str] | str | None = None,
    quick: bool = False,
    split: Literal["test", "val"] = "test",
    max_samples: int | None = None,
    corruptions: list[str] | str | None = None,
    severity: int = 3,
    attack_budgets: list[float | str] | float | str | None = None,
    examples: int = 0,
    name: str | None = None,
    baseline_name: str | None = None,
    device: str = "auto",
    seed: int = 0,
) -> int:
    """Find a classifier's weak classes, groups and conditions. The exit status is 1 if a threshold fails.

    Args:
        ckpt_path: A checkpoint of this library. With `model`, also a state dict or any Lightning checkpoint.
        model: A timm name, which has its published weights unless `ckpt_path` is given; or your network's class.
        model_options: Options of a timm network, such as input_size.
        data: The DataModule. By default the one that the checkpoint was trained on.
        baseline_ckpt_path: As `ckpt_path`, for a second model to show beside the first.
        baseline: As `model`, for the second model.
        output_dir: Where the page, the figures and the configs go.
        thresholds: Conditions such as 'worst_group_accuracy >= 0.7'. Add more with --thresholds+.
        quick: Use fewer samples, corruptions and attack steps.
        split: The split to audit.
        max_samples: The most samples that any section uses.
        corruptions: The corruptions to try. [] skips them.
        severity: Of the corruptions, from 1 to 5.
        attack_budgets: ℓ∞ budgets such as 8/255. [] skips the attack.
        examples: How many of the most confident mistakes to embed as images.
        name: What to call the model.
        baseline_name: What to call the second model.
        device: Such as cpu or cuda:1. auto takes an accelerator if there is one.
        seed: Decides the subsets, the corruptions and the noise.
    """
    place = _device(device)
    datamodule = Spec(data).build(LightningDataModule)
    saved = open_model(ckpt_path, model, datamodule, model_options)
    other = (
        None
        if baseline_ckpt_path is None and baseline is None
        else open_model(baseline_ckpt_path, baseline, datamodule)
    )
    if state := saved.data_state(datamodule):
        if other is not None and other.data_state(datamodule) not in (None, state):
            raise ValueError(DIFFERENT_ENCODINGS)
        datamodule.load_state_dict(state)
    report = reports.audit(
        saved.module.to(place),
        datamodule,
        output_dir,
        baseline=None if other is None else other.module.to(place),
        thresholds=thresholds or (),
        quick=quick,
        split=split,
        max_samples=max_samples,
        corruptions=corruptions,
        severity=severity,
        attack_budgets=attack_budgets,
        examples=examples,
        name=name or saved.name,
        baseline_name=baseline_name or (None if other is None else other.name),
        epochs=saved.epochs,
        seed=seed,
    )
    return 0 if report.passed else 1


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use the device {name!r}: {error}. Leave out --device, or name another.") from error
