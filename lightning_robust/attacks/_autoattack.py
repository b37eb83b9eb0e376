"""AutoAttack (Croce and Hein, 2020) through the `pyautoattack` package."""

import logging
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from lightning_robust._checks import one_of, whole_number
from lightning_robust.attacks._ball import Ball
from lightning_robust.attacks._base import Attack, Findings
from lightning_robust.attacks._isolation import Network
from lightning_robust.attacks._objectives import is_right
from lightning_robust.attacks._pgd import PGD

_FEWEST_CLASSES = {"apgd-ce": 2, "apgd-dlr": 3, "apgd-t": 4, "fab-t": 2, "square": 2}
_STANDARD_STEPS, _STANDARD_QUERIES, _TARGETS = 100, 5000, 9
_SMALLEST_SIDE_FOR_L2_SQUARE = 5
_PROBE_STEPS = 5


class AutoAttack(Attack):
    """The standard ensemble: APGD on cross-entropy, targeted APGD, targeted FAB and the black-box Square.

    Targeted APGD needs four classes. With three, APGD on the untargeted DLR loss takes its place; with two it is
    left out. In ℓ2, Square needs images of at least 5 pixels. Five steps of PGD come first, to detect masked
    gradients. `AttackResult.attacks` names what was used.

    Args:
        eps: The budget ε in the units of the inputs; text such as ``8/255`` is accepted.
        norm: How a perturbation is measured.
        bounds: The range of valid inputs, or None for unbounded ones.
        attacks: Use only these, out of ``apgd-ce``, ``apgd-dlr``, ``apgd-t``, ``fab-t`` and ``square``.
        steps: Iterations of APGD and FAB. Any other value than 100 shows in the names.
        queries: Queries of Square. Any other value than 5,000 shows in its name.
    """

    def __init__(
        self,
        eps: float | str = 8 / 255,
        *,
        norm: Literal["linf", "l2"] = "linf",
        bounds: Sequence[float] | None = (0.0, 1.0),
        attacks: Sequence[str] | None = None,
        steps: int = _STANDARD_STEPS,
        queries: int = _STANDARD_QUERIES,
    ) -> None:
        super().__init__(eps, norm=norm, bounds=bounds)
        _import_package()
        if attacks is not None and (isinstance(attacks, str) or not attacks):
            raise ValueError(f"`attacks` is {attacks!r}. List some of {', '.join(_FEWEST_CLASSES)}, or leave it out.")
        self.attacks = None if attacks is None else [one_of("attacks", name, _FEWEST_CLASSES) for name in attacks]
        self.steps = whole_number("steps", steps)
        self.queries = whole_number("queries", queries)

    def _members(self, shape: Sequence[int], num_classes: int) -> list[str]:
        fits_square = self.norm == "linf" or min(_image_shape(shape)[1:]) >= _SMALLEST_SIDE_FOR_L2_SQUARE
        usable = [name for name, fewest in _FEWEST_CLASSES.items() if num_classes >= fewest]
        usable = [name for name in usable if name != "square" or fits_square]
        if self.attacks is None:
            return [name for name in usable if name != "apgd-dlr" or "apgd-t" not in usable]
        if unusable := [name for name in self.attacks if name not in usable]:
            raise ValueError(
                f"{unusable[0]} cannot attack {num_classes} classes with samples of shape {tuple(shape)} in "
                f"{self.norm}. Choose `attacks` from {', '.join(usable)}, or leave it out."
            )
        return self.attacks

    def _names(self, shape: Sequence[int], num_classes: int) -> tuple[str, ...]:
        steps = "" if self.steps == _STANDARD_STEPS else f"-{self.steps}"
        queries = "" if self.queries == _STANDARD_QUERIES else f"-{self.queries}"
        members = (name + (queries if name == "square" else steps) for name in self._members(shape, num_classes))
        return (f"pgd-{_PROBE_STEPS}", *members)

    def _search(self, model: Network, inputs: Tensor, labels: Tensor, clean_logits: Tensor, seed: int) -> Findings:
        probe = PGD(self.eps, steps=_PROBE_STEPS, norm=self.norm, bounds=self.bounds)
        adversarial, fooled, masked, misleading = probe._search(model, inputs, labels, clean_logits, seed)
        num_classes = clean_logits.shape[1]
        for name in self._members(inputs.shape[1:], num_classes):
            rows = (~fooled & ~masked).nonzero()[:, 0]
            if len(rows) == 0:
                break
            with torch.no_grad():
                points = self._run_member(name, model, inputs[rows], labels[rows], num_classes, seed)
                # What the package returns is checked here, against this attack's own budget.
                is_valid = points.flatten(1).isfinite().all(1)
                points = Ball(inputs[rows], self.eps, self.norm, self.bounds).project(points.nan_to_num())
                fools = is_valid & ~is_right(model(points), labels[rows])
            adversarial[rows[fools]], fooled[rows], masked[rows] = points[fools], fools, ~is_valid
        return Findings(adversarial, fooled, masked, misleading)

    def _run_member(
        self, name: str, model: Network, inputs: Tensor, labels: Tensor, num_classes: int, seed: int
    ) -> Tensor:
        # The package knows only fp32 images in [0, 1]. An open end becomes one that the budget cannot reach.
        low, high = self.bounds or (-math.inf, math.inf)
        low = low if math.isfinite(low) else float(inputs.min()) - self.eps
        high = high if math.isfinite(high) else float(inputs.max()) + self.eps

        def from_images(images: Tensor) -> Tensor:
            return (images.to(inputs.dtype) * (high - low) + low).reshape(-1, *inputs.shape[1:])

        def predict(images: Tensor) -> Tensor:
            return model(from_images(images)).float()

        package = _import_package()
        shared = {"eps": self.eps / (high - low), "norm": self.norm.capitalize(), "device": inputs.device, "seed": seed}
        targets = {"n_iter": self.steps, "n_target_classes": min(_TARGETS, num_classes - 1)}
        logger = logging.getLogger(__name__)
        if name == "square":
            member = package.SquareAttack(predict, n_queries=self.queries, resc_schedule=False, **shared)
        elif name == "fab-t":
            member = package.FABAttack_PT(predict, targeted=True, **targets, **shared)
        elif name == "apgd-t":
            member = package.APGDAttack_targeted(predict, logger=logger, **targets, **shared)
        else:
            loss = name.removeprefix("apgd-")
            member = package.APGDAttack(predict, n_iter=self.steps, loss=loss, logger=logger, **shared)
        images = ((inputs - low) / (high - low)).float().reshape(-1, *_image_shape(inputs.shape[1:])).contiguous()
        # Each member seeds torch on every GPU, not only on the one in use.
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            return from_images(member.perturb(images, labels))


def _image_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    *channels, height, width = (1, *shape)
    return math.prod(channels), height, width


def _import_package() -> ModuleType:
    try:
        from pyautoattack import autoattack
    except ImportError:
        raise ModuleNotFoundError(
            "AutoAttack needs the `pyautoattack` package. Install it: pip install pyautoattack."
        ) from None
    return autoattack
