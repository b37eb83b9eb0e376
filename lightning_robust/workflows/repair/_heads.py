"""Linear heads, and the two ways of fitting one: softmax regression on features, and offsets on logits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

#: Maps logits ``(N, K)`` to a scalar.
HeadLoss = Callable[[Tensor], Tensor]

_ITERATIONS = 40
# Wider features are fitted in their leading directions.
_MOST_DIRECTIONS = 2048
# The usual size of p·(1 − p), by which the loss curves along a direction of unit variance.
_CURVATURE = 0.2
# Calibrated probabilities are sharpened by this much to stand in for right and wrong.
_SHARPNESS = 2.0
_OFFSET_DECAY = 0.002


@dataclass(frozen=True)
class Head:
    """Logits as ``features @ weight.T + bias``."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight.T)

    def __add__(self, other: "Head") -> "Head":
        return Head(self.weight + other.weight, self.bias + other.bias)

    def __mul__(self, factor: float) -> "Head":
        return Head(self.weight * factor, self.bias * factor)

    def shifted(self, offsets: Tensor) -> "Head":
        return Head(self.weight, self.bias + offsets)


class Basis:
    """The principal directions of standardised features, in which a fit needs few iterations."""

    def __init__(self, features: Tensor) -> None:
        spread, self.mean = torch.std_mean(features, 0, correction=0)
        # A unit that is nearly always silent would otherwise be blown up to the size of the others.
        spread = spread.clamp(min=0.1 * float(spread.mean()) or 1.0)
        standard = (features - self.mean) / spread
        if standard.shape[1] <= _MOST_DIRECTIONS:
            variances, directions = torch.linalg.eigh(standard.T @ standard / len(standard))
        else:
            _, values, directions = torch.svd_lowrank(standard, min(len(standard), _MOST_DIRECTIONS))
            variances = values.square() / len(standard)
        self.variances, self.directions = variances.clamp(min=0), directions / spread[:, None]

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.directions


def fit_head(
    basis: Basis,
    coordinates: Tensor,
    loss: HeadLoss,
    num_classes: int,
    *,
    l2: float,
    anchor: tuple[Head, Tensor] | None = None,
    shift_moment: Tensor | None = None,
) -> Head:
    """The head that minimises `loss` plus ``l2 / 2`` times the squared weights on standardised features.

    Args:
        basis: Of the features.
        coordinates: The samples in that basis.
        loss: Of the samples' logits.
        num_classes: The number of logits.
        l2: The strength of the penalty.
        anchor: A head and its logits. Any multiple of it is then free, and only the departure is penalised.
        shift_moment: Σ in the basis, which adds Tr(WΣWᵀ).
    """
    stiffness = l2 + (0 if shift_moment is None else 2 * shift_moment.diagonal())
    step = (_CURVATURE * 2 / num_classes * basis.variances + stiffness).rsqrt()
    bias_step = (_CURVATURE * 2 / num_classes) ** -0.5
    raw, bias, gain = torch.zeros(num_classes, len(step)), torch.zeros(num_classes), torch.zeros(())
    unit = 1.0 if anchor is None else 1 / (float(anchor[1].std(1).mean()) or 1.0)

    def penalised() -> Tensor:
        weight = raw * step
        logits = torch.addmm(bias * bias_step, coordinates, weight.T)
        total = loss(logits if anchor is None else logits + gain * unit * anchor[1]) + l2 / 2 * weight.square().sum()
        return total if shift_moment is None else total + (weight @ shift_moment * weight).sum()

    minimise(penalised, raw, bias, gain)
    weight = raw * step @ basis.directions.T
    head = Head(weight, bias * bias_step - weight @ basis.mean)
    return head if anchor is None else head + anchor[0] * (float(gain) * unit)


def calibration(logits: Tensor, target: Tensor) -> float:
    """The factor that makes `logits` most likely, with every class weighing the same and a free offset each."""
    unit = 1 / (float(logits.std(1).mean()) or 1.0)
    log_factor, offsets, weights = torch.zeros(()), torch.zeros(logits.shape[1]), equal_shares(target)

    def loss() -> Tensor:
        losses = F.cross_entropy(logits * (unit * log_factor.exp()) + offsets, target, reduction="none")
        # Without the priors, separable samples would send the factor to infinity.
        return losses @ weights + (log_factor.square() + 0.1 * offsets.square().mean()) / len(target)

    minimise(loss, log_factor, offsets, iterations=12)
    return unit * float(log_factor.exp())


def fit_offsets(logits: Tensor, target: Tensor, cells: Tensor, *, factor: float, temperature: float) -> Tensor:
    """Offsets ``(K,)`` that lower a soft maximum of the cells' error rates. `factor` calibrates the logits."""
    offsets, scaled = torch.zeros(logits.shape[1]), _SHARPNESS * factor * logits
    step, cells = logits.shape[1] ** 0.5, cells.unique(return_inverse=True)[1]
    # Odds change by a factor per class, so each step costs a product of a matrix and a vector.
    odds = (scaled - scaled.amax(1, keepdim=True)).exp()
    own = odds.gather(1, target[:, None])[:, 0]

    def loss() -> Tensor:
        moved = step * offsets
        boost = (_SHARPNESS * moved).log_softmax(0).exp()
        errors = 1 - own * boost[target] / (odds @ boost).clamp(min=1e-30)
        return soft_maximum(cell_means(errors, cells), temperature) + _OFFSET_DECAY * moved.square().mean()

    minimise(loss, offsets)
    return step * offsets / factor


def equal_shares(cells: Tensor) -> Tensor:
    """Weights ``(N,)`` that sum to 1, and to the same in every cell."""
    _, inverse, sizes = cells.unique(return_inverse=True, return_counts=True)
    return 1 / (sizes[inverse] * len(sizes))


def cell_means(values: Tensor, cells: Tensor) -> Tensor:
    """`cells` must be numbered from 0 without gaps."""
    sizes = cells.bincount()
    return torch.zeros(len(sizes)).index_add(0, cells, values) / sizes


def soft_maximum(values: Tensor, temperature: float) -> Tensor:
    """The maximum at a temperature near 0, and the mean at a high one."""
    return temperature * (values / temperature).logsumexp(0)


def minimise(loss: Callable[[], Tensor], *parameters: Tensor, iterations: int = _ITERATIONS) -> None:
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=iterations, history_size=10, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value.detach()

    for parameter in parameters:
        parameter.requires_grad_(True)
    optimizer.step(closure)
    for parameter in parameters:
        parameter.requires_grad_(False)
