"""A threat model, and the rules by which every attack's result is scored."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_robust._checks import indices_in_range, number, one_of, whole_number
from lightning_robust._labels import check_logits, hard_labels
from lightning_robust._passes import seed_generators
from lightning_robust._precision import at_least_fp32
from lightning_robust.attacks._isolation import Network, isolated, ordinary
from lightning_robust.attacks._objectives import is_right

# Resizing or mixing images can overshoot a bound by a rounding error.
_BOUNDS_TOLERANCE = 1e-6
# So many logits are hardly ever all inside [0, 1] by chance.
_ENOUGH_OUTPUTS = 20
UNMASK = (
    "Look for rounding, `detach`, `no_grad`, dead units or a softmax in the network; give a step that cannot be "
    "differentiated a straight-through gradient."
)
_MASKED = (
    "The network's input gradient is zero, non-finite or misleading for some samples, so the attack says nothing "
    "about them and they count as not robust. The figure for the others may still be too high. " + UNMASK
)
_MISLEADING = (
    "The network's input gradient does not predict how its loss changes, so the attack is nearly blind and the "
    "robust accuracy may be far too high. " + UNMASK
)
_PROBABILITIES = (
    "The network's outputs all lie in [0, 1]. If they are probabilities, the attack is weakened and the robust "
    "accuracy may be far too high. Return logits: remove the final softmax or sigmoid."
)


@dataclass(frozen=True, kw_only=True)
class AttackResult:
    """What :meth:`Attack.evaluate` found. Every tensor has one row per sample.

    Attributes:
        adversarial: An input that fools the network where one was found, else the clean input.
        correct: Whether the clean input is classified correctly.
        robust: Whether the sample is correct, was never fooled, and is not `masked`.
        masked: Whether the sample survived only an attack that had no usable gradient.
        attacks: The names of the attacks used.
    """

    adversarial: Tensor
    correct: Tensor
    robust: Tensor
    masked: Tensor
    attacks: tuple[str, ...]


class Findings(NamedTuple):
    """The outcome of a search on correctly classified samples."""

    adversarial: Tensor
    fooled: Tensor
    masked: Tensor
    misleading: bool = False


class Attack:
    """Base of this library's attacks.

    An attack changes nothing but its output: modes, BatchNorm's statistics, ``.grad`` and torch's random
    stream stay as they were. It also works under ``no_grad`` and inference mode.

    Args:
        eps: The budget ε in the units of the inputs; text such as ``8/255`` is accepted.
        norm: How a perturbation is measured.
        bounds: The range of valid inputs, or None for unbounded ones such as standardised table columns.
    """

    def __init__(
        self,
        eps: float | str = 8 / 255,
        *,
        norm: Literal["linf", "l2"] = "linf",
        bounds: Sequence[float] | None = (0.0, 1.0),
    ) -> None:
        self.eps = number("eps", eps, at_least=0)
        self.norm = norm
        one_of("norm", norm, ("linf", "l2"))
        self.bounds = None if bounds is None else _read_bounds(bounds)
        if self.bounds is not None and norm == "linf":
            self._warn_if_everything_is_allowed(*self.bounds)

    def __call__(self, model: Network, inputs: Tensor, target: Tensor) -> Tensor:
        """Adversarial examples with the shape of `inputs`."""
        return self.evaluate(model, inputs, target).adversarial

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"

    def evaluate(self, model: Network, inputs: Tensor, target: Tensor, *, seed: int = 0) -> AttackResult:
        """Find out which samples withstand the attack, in fp32 or better, dropping each once it is fooled.

        Args:
            model: Maps inputs to logits. Pass the nn.Module itself, so that it can be put in eval mode.
            inputs: ``(B, ...)``.
            target: Labels ``(B,)``.
            seed: Decides the random starts.
        """
        whole_number("seed", seed, at_least=0)
        self._check_inputs(inputs)
        with isolated(model, inputs.device, full_precision=True):
            seed_generators(seed, inputs.device)
            clean, labels = at_least_fp32(ordinary(inputs)), hard_labels(ordinary(target))
            with torch.no_grad():
                logits = model(clean.clone())
            check_scores(logits, labels)
            labels = labels.long()
            correct = is_right(logits, labels)
            adversarial, robust, masked = clean.clone(), correct.clone(), torch.zeros_like(correct)
            if self.eps > 0 and correct.any():
                found = self._search(_guarded(model), clean[correct], labels[correct], logits[correct], seed)
                adversarial[correct], masked[correct] = found.adversarial, found.masked & ~found.fooled
                robust[correct] = ~(found.fooled | found.masked)
                if found.misleading and not masked.any():
                    warnings.warn(_MISLEADING, stacklevel=2)
                if robust.any() and logits.numel() >= _ENOUGH_OUTPUTS and ((logits >= 0) & (logits <= 1)).all():
                    warnings.warn(_PROBABILITIES, stacklevel=2)
        if masked.any():
            warnings.warn(_MASKED, stacklevel=2)
        names = self._names(inputs.shape[1:], logits.shape[1])
        return AttackResult(adversarial=adversarial, correct=correct, robust=robust, masked=masked, attacks=names)

    def _search(self, model: Network, inputs: Tensor, labels: Tensor, clean_logits: Tensor, seed: int) -> Findings:
        raise NotImplementedError(f"{type(self).__name__} is not an attack by itself. Use PGD, FGSM or AutoAttack.")

    def _names(self, shape: Sequence[int], num_classes: int) -> tuple[str, ...]:
        return (type(self).__name__.lower(),)

    def _check_inputs(self, inputs: Tensor) -> None:
        """Waits for the device."""
        if not isinstance(inputs, Tensor) or not inputs.is_floating_point() or inputs.ndim < 2:
            got = f"{inputs.dtype} {tuple(inputs.shape)}" if isinstance(inputs, Tensor) else type(inputs).__name__
            raise TypeError(
                f"An attack needs one tensor of floating-point inputs, (batch, ...), but got {got}. "
                "Convert images to floats in [0, 1]."
            )
        if inputs.numel() == 0:
            return
        lowest, highest = (float(end) for end in inputs.detach().aminmax())
        if not math.isfinite(lowest + highest):
            raise ValueError("The inputs hold non-finite (NaN or infinite) values. Remove or fill them first.")
        low, high = self.bounds or (-math.inf, math.inf)
        if lowest < low - _BOUNDS_TOLERANCE or highest > high + _BOUNDS_TOLERANCE:
            raise ValueError(
                f"The inputs range from {lowest:g} to {highest:g}, outside the attack's bounds [{low:g}, {high:g}]. "
                "Keep images in [0, 1] and normalise inside the model, or set `bounds` (None for unbounded data)."
            )
        if self.bounds is None and lowest >= 0 and highest <= 1 and self.norm == "linf":
            self._warn_if_everything_is_allowed(0, 1)
        elif self.norm == "l2":
            self._warn_if_everything_is_allowed(low, high, math.sqrt(inputs[0].numel()))

    def _warn_if_everything_is_allowed(self, low: float, high: float, diagonal: float = 1.0) -> None:
        if self.eps >= (high - low) * diagonal:
            warnings.warn(
                f"`eps` is {self.eps:g}, which lets the attack replace inputs in [{low:g}, {high:g}] with anything. "
                f"The budget is in the units of the inputs: did you mean {self.eps:g}/255?",
                stacklevel=4,
            )


def check_scores(logits: Tensor, target: Tensor) -> None:
    """Refuse anything but logits with a label for each row. Waits for the device."""
    if check_logits(logits) is not logits:
        raise ValueError(f"The model returned a {type(logits).__name__}. Attack a model that returns its logits.")
    is_soft = target.is_floating_point()
    if target.shape != (logits.shape if is_soft else logits.shape[:1]):
        raise ValueError(
            f"Got labels of type {target.dtype} and shape {tuple(target.shape)} for {len(logits)} samples. "
            "Pass one integer per sample."
        )
    if not is_soft:
        indices_in_range("label", target, logits.shape[1])


def _guarded(model: Network) -> Network:
    # A network may normalise its input in place, or squeeze away the batch axis once one sample is left.
    return lambda inputs: model(inputs.clone()).reshape(len(inputs), -1)


def _read_bounds(bounds: Sequence[float]) -> tuple[float, float]:
    is_pair = isinstance(bounds, Sequence) and len(bounds) == 2 and all(isinstance(end, Real) for end in bounds)
    if not is_pair or not bounds[0] < bounds[1]:
        raise ValueError(f"`bounds` is {bounds!r}. Set it to (lowest, highest), or to None for unbounded inputs.")
    return float(bounds[0]), float(bounds[1])
