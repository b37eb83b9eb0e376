"""Projected gradient ascent (Madry et al., 2018) and its one-step form (Goodfellow et al., 2015)."""

import warnings
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust._passes import seed_generators
from lightning_robust._precision import at_least_fp32
from lightning_robust.attacks._ball import Ball
from lightning_robust.attacks._base import UNMASK, Attack, Findings, check_scores
from lightning_robust.attacks._isolation import Network, isolated, ordinary
from lightning_robust.attacks._objectives import is_right, log_odds_of_error, margin, soft_margin

_OBJECTIVES = {"cross_entropy": log_odds_of_error, "margin": margin}
# A fall in the objective that is smaller than this share of it may be a rounding error.
_NOISE = 1e-4
# Sound gradients correlate with the changes that they predict; fewer samples than this say too little.
_LEAST_CORRELATION, _LEAST_SAMPLES = 0.5, 24
_BLIND = (
    "The network's input gradient is zero or non-finite for most samples of a batch, so the attack is blind and the "
    "robust figures may be far too good. " + UNMASK
)


class PGD(Attack):
    """Steepest ascent on a loss, projected back to the budget after every step.

    Args:
        eps: The budget ε in the units of the inputs; text such as ``8/255`` is accepted.
        steps: Gradient steps per start.
        step_size: The length of a step. By default 2.5·ε/steps, and at least ε/4.
        norm: How a perturbation is measured.
        bounds: The range of valid inputs, or None for unbounded ones.
        restarts: The number of starts. Each sample keeps its worst result.
        loss: What is ascended. ``margin`` is the best wrong logit minus the right one.
        random_start: Start uniformly in the ball instead of at the input.

    >>> model, inputs = torch.nn.Linear(4, 3), torch.rand(5, 4)
    >>> adversarial = PGD(eps="8/255")(model, inputs, torch.tensor([0, 1, 2, 0, 1]))
    >>> round(float((adversarial - inputs).abs().max()) * 255, 3)
    8.0
    """

    def __init__(
        self,
        eps: float | str = 8 / 255,
        *,
        steps: int = 10,
        step_size: float | str | None = None,
        norm: Literal["linf", "l2"] = "linf",
        bounds: Sequence[float] | None = (0.0, 1.0),
        restarts: int = 1,
        loss: Literal["cross_entropy", "margin"] = "cross_entropy",
        random_start: bool = True,
    ) -> None:
        super().__init__(eps, norm=norm, bounds=bounds)
        self.steps = whole_number("steps", steps)
        self.step_size = None if step_size is None else number("step_size", step_size, above=0)
        self.restarts = whole_number("restarts", restarts)
        self.loss = one_of("loss", loss, _OBJECTIVES)
        self.random_start = random_start
        if restarts > 1 and not random_start:
            raise ValueError("Restarts from the same point repeat each other. Set `random_start=True` or `restarts=1`.")
        if self.steps * self._step_length < self.eps * (1 - 1e-6):
            warnings.warn(
                f"{self.steps} steps of {self._step_length:g} cannot cover eps = {self.eps:g}, so the attack is "
                "weaker than its budget suggests. Raise `steps` or `step_size`.",
                stacklevel=2,
            )

    def __call__(self, model: Network, inputs: Tensor, target: Tensor) -> Tensor:
        """Adversarial examples to train on: every sample takes every step, under the caller's autocast.

        `target` holds labels ``(B,)`` or soft labels ``(B, K)``. To measure robustness use `evaluate`.
        """
        self._check_inputs(inputs)
        with torch.inference_mode(False):
            target = ordinary(target)
        is_checked = False

        def objective(logits: Tensor) -> Tensor:
            nonlocal is_checked, target
            if not is_checked:
                check_scores(logits, target)
                is_checked, target = True, target if target.ndim == 2 else target.long()
            return margin(logits, target) if self.loss == "margin" else soft_margin(logits, target)

        # Ranking restarts by the margin prefers one that fools the network to one that does not.
        return self._best_start(model, inputs, objective, lambda logits: margin(logits, target), None)

    def maximize(
        self,
        model: Network,
        inputs: Tensor,
        objective: Callable[[Tensor], Tensor],
        *,
        start_noise: float | None = None,
        check_inputs: bool = True,
        budgets: Tensor | None = None,
    ) -> Tensor:
        """Ascend an objective of your own in place of `loss`.

        Args:
            model: Maps inputs to logits.
            inputs: ``(B, ...)``.
            objective: Maps the logits to one value per sample.
            start_noise: Start from Gaussian noise of this standard deviation, as TRADES does.
            check_inputs: False skips the check against `bounds`, which waits for the device.
            budgets: Each sample's budget ``(B,)``, as a multiple of `eps`. Its steps are scaled alike.
        """
        if check_inputs:
            self._check_inputs(inputs)
        if budgets is not None and budgets.shape != inputs.shape[:1]:
            raise ValueError(f"`budgets` has shape {tuple(budgets.shape)}. Pass one for each of {len(inputs)} samples.")
        return self._best_start(model, inputs, objective, objective, start_noise, budgets)

    def worst_case(
        self, model: Network, inputs: Tensor, objective: Callable[[Tensor], Tensor], *, seed: int = 0
    ) -> Tensor:
        """The model's outputs where each sample's `objective` was highest, at any step or at the input itself.

        This measures tasks whose samples are not simply right or wrong. It runs in fp32 or better, and with
        `random_start` it also starts once from the input, since a random start may flip the sign of an error.
        """
        self._check_inputs(inputs)
        with isolated(model, inputs.device, full_precision=True):
            seed_generators(seed, inputs.device)
            ball = Ball(at_least_fp32(ordinary(inputs)), self.eps, self.norm, self.bounds)
            generator = torch.Generator().manual_seed(seed)
            with torch.no_grad():
                worst = model(ball.centre.clone())
                highest = objective(worst).nan_to_num(torch.inf)
            has_gradient = torch.full_like(highest, self.eps == 0, dtype=torch.bool)
            for start in range((1 + self.restarts * self.random_start) * (self.eps > 0)):
                points = ball.uniform_start(generator) if start else ball.centre
                for step in range(self.steps + 1):
                    points = points.detach().requires_grad_(step < self.steps)
                    values = objective(outputs := model(points.clone()))
                    is_worse = (reached := values.detach().nan_to_num(torch.inf)) > highest
                    worst = torch.where(is_worse.view(-1, *[1] * (worst.ndim - 1)), outputs.detach(), worst)
                    highest = torch.maximum(reached, highest)
                    if (gradient := _input_gradient(values, points)) is not None:
                        slopes = gradient.flatten(1).abs().amax(1)
                        has_gradient |= (slopes > 0) & slopes.isfinite()
                        points = ball.step(points.detach(), gradient, self._step_length)
        # A single sample may have nothing to attack, such as an image whose pixels are all ignored.
        if 2 * has_gradient.sum() < len(has_gradient):
            warnings.warn(_BLIND, stacklevel=2)
        return worst

    @property
    def _step_length(self) -> float:
        return self.eps * max(2.5 / self.steps, 0.25) if self.step_size is None else self.step_size

    @property
    def _slack(self) -> float:
        """How far an example to train on may lie beyond its budget."""
        return 0.0

    def _names(self, shape: Sequence[int], num_classes: int) -> tuple[str, ...]:
        name = "fgsm" if isinstance(self, FGSM) else f"pgd-{self.steps}"
        return (name + "-margin" * (self.loss == "margin") + f"-x{self.restarts}" * (self.restarts > 1),)

    def _start(self, ball: Ball, generator: torch.Generator, noise: float | None = None) -> Tensor:
        if noise is not None:
            return ball.normal_start(generator, noise)
        return ball.uniform_start(generator) if self.random_start else ball.centre

    def _best_start(
        self,
        model: Network,
        inputs: Tensor,
        objective: Callable[[Tensor], Tensor],
        rank: Callable[[Tensor], Tensor],
        start_noise: float | None,
        budgets: Tensor | None = None,
    ) -> Tensor:
        def logits_at(points: Tensor) -> Tensor:
            logits = model(points.to(inputs.dtype))
            return at_least_fp32(logits) if isinstance(logits, Tensor) else logits

        with isolated(model, inputs.device, full_precision=False):
            if self.eps == 0 or len(inputs) == 0:
                return inputs.detach().clone()
            ball = Ball(at_least_fp32(ordinary(inputs)), self.eps, self.norm, self.bounds, budgets, self._slack)
            generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
            best, best_rank = ball.centre, ball.centre.new_full((len(inputs),), -torch.inf)
            for _ in range(self.restarts):
                points = self._start(ball, generator, start_noise)
                for _ in range(self.steps):
                    points = points.detach().requires_grad_()
                    gradient = _input_gradient(objective(logits_at(points)), points)
                    if gradient is None:
                        raise ValueError(
                            "The model's output has no gradient with respect to its inputs, so it cannot be "
                            "attacked. Remove `detach` or `no_grad` from its forward pass."
                        )
                    points = ball.step(points.detach(), gradient, self._step_length)
                if self.restarts == 1:
                    return ball.rounded_inwards(points, inputs.dtype)
                with torch.no_grad():
                    reached = rank(logits_at(points)).nan_to_num(torch.inf)
                best = torch.where((reached > best_rank).view(-1, *[1] * (points.ndim - 1)), points, best)
                best_rank = torch.maximum(reached, best_rank)
            return ball.rounded_inwards(best, inputs.dtype)

    def _search(self, model: Network, inputs: Tensor, labels: Tensor, clean_logits: Tensor, seed: int) -> Findings:
        ball, generator = Ball(inputs, self.eps, self.norm, self.bounds), torch.Generator().manual_seed(seed)
        adversarial, fooled = inputs.clone(), torch.zeros_like(labels, dtype=torch.bool)
        masked, misleading = fooled.clone(), False
        clean_values = _OBJECTIVES[self.loss](clean_logits, labels)
        for _ in range(self.restarts):
            rows = (~fooled).nonzero()[:, 0]
            if len(rows):
                found = self._search_once(model, ball.select(rows), labels[rows], clean_values[rows], generator)
                adversarial[rows], fooled[rows] = found.adversarial, found.fooled
                # One lucky start must not clear a sample, or restarts would raise the robust accuracy.
                masked[rows] |= found.masked
                misleading |= found.misleading
        return Findings(adversarial, fooled, masked, misleading)

    def _search_once(
        self, model: Network, ball: Ball, labels: Tensor, clean_values: Tensor, generator: torch.Generator
    ) -> Findings:
        adversarial, rows = ball.centre.clone(), torch.arange(len(labels), device=labels.device)
        fooled = torch.zeros_like(labels, dtype=torch.bool)
        values_seen, slopes_seen = ball.centre.new_zeros(2, self.steps + 1, len(labels))
        points, predicted = self._start(ball, generator), torch.zeros_like(clean_values)
        for step in range(self.steps + 1):
            moves_on = step < self.steps
            logits = model(points := points.detach().requires_grad_(moves_on))
            values = _OBJECTIVES[self.loss](logits, labels)
            values_seen[step].index_copy_(0, rows, values.detach().to(values_seen.dtype))
            holds = is_right(logits.detach(), labels)
            kept = holds.nonzero()[:, 0]
            if drops := len(kept) < len(rows):
                lost = (~holds).nonzero()[:, 0]
                adversarial[rows[lost]], fooled[rows[lost]] = points.detach()[lost], True
            if not moves_on or len(kept) == 0:
                break
            gradient = _input_gradient(values, points)
            gradient = torch.zeros_like(points) if gradient is None else gradient
            if step == 0:
                predicted = (gradient * (points.detach() - ball.centre)).flatten(1).sum(1)
            slopes_seen[step].index_copy_(0, rows, gradient.flatten(1).abs().amax(1))
            points = ball.step(points.detach(), gradient, self._step_length)
            if drops:
                rows, labels, points, ball = rows[kept], labels[kept], points[kept], ball.select(kept)
        steepest = slopes_seen.amax(0)
        first = values_seen[0]
        only_fell = values_seen[1:].amax(0) < first - _NOISE * (1 + first.abs())
        misleading = _mispredicts(predicted[~fooled], first[~fooled], clean_values[~fooled])
        return Findings(adversarial, fooled, (steepest == 0) | ~steepest.isfinite() | only_fell, misleading)


class FGSM(PGD):
    """One step of the whole budget. In ℓ2 the step follows the gradient rather than its sign.

    Args:
        eps: The budget ε in the units of the inputs.
        norm: How a perturbation is measured.
        bounds: The range of valid inputs, or None for unbounded ones.
        restarts: The number of starts; more than one needs `random_start`.
        loss: What is ascended.
        random_start: Start uniformly in the ball and step 1.25·ε, the form used for fast adversarial training.
    """

    def __init__(
        self,
        eps: float | str = 8 / 255,
        *,
        norm: Literal["linf", "l2"] = "linf",
        bounds: Sequence[float] | None = (0.0, 1.0),
        restarts: int = 1,
        loss: Literal["cross_entropy", "margin"] = "cross_entropy",
        random_start: bool = False,
    ) -> None:
        super().__init__(
            eps, steps=1, norm=norm, bounds=bounds, restarts=restarts, loss=loss, random_start=random_start
        )

    @property
    def _step_length(self) -> float:
        return 1.25 * self.eps if self.random_start else self.eps


def _mispredicts(predicted: Tensor, at_start: Tensor, clean: Tensor) -> bool:
    """Whether the gradients fail to explain how the loss changed from the inputs to their random starts."""
    change = at_start - clean
    is_clear = change.abs() > _NOISE * (1 + clean.abs())
    if is_clear.sum() < _LEAST_SAMPLES:
        return False
    # Ranks, so that a few steep samples do not decide.
    ranks = torch.stack([predicted[is_clear].to(change), change[is_clear]]).argsort(1).argsort(1)
    return bool(torch.corrcoef(ranks.float())[0, 1] < _LEAST_CORRELATION)


def _input_gradient(values: Tensor, points: Tensor) -> Tensor | None:
    if not values.requires_grad:
        return None
    with torch.autocast(points.device.type, enabled=False):
        return torch.autograd.grad(values.sum(), points, allow_unused=True)[0]
