"""The set of inputs that an attacker may choose from, and moves inside it."""

import math

import torch
from torch import Tensor

_KEY_MODULUS = 1_073_741_789  # The largest prime under 2³⁰, which keeps the products below inside int64.


class Ball:
    """Everything within `eps` of each row of `centre`, and inside `bounds`.

    `scales` multiply each row's lengths, and `slack` is then added to every radius.
    """

    def __init__(
        self,
        centre: Tensor,
        eps: float,
        norm: str,
        bounds: tuple[float, float] | None,
        scales: Tensor | None = None,
        slack: float = 0.0,
    ) -> None:
        self.centre, self.eps, self.norm, self.bounds, self.slack = centre, eps, norm, bounds, slack
        self.scales = None if scales is None else scales.to(centre).view(-1, *[1] * (centre.ndim - 1))
        self._radius = (eps if self.scales is None else eps * self.scales) + slack
        if norm == "linf":
            self._lower, self._upper = self._clip(centre - self._radius), self._clip(centre + self._radius)

    def select(self, rows: Tensor) -> "Ball":
        scales = None if self.scales is None else self.scales[rows]
        return Ball(self.centre[rows], self.eps, self.norm, self.bounds, scales, self.slack)

    def project(self, points: Tensor) -> Tensor:
        if self.norm == "linf":
            return points.clamp(self._lower, self._upper)
        offsets = points - self.centre
        return self._clip(self.centre + offsets * (self._radius / _lengths(offsets)).clamp(max=1))

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """The steepest move of length `size`, projected. A NaN in `gradient` counts as zero."""
        gradient = gradient.nan_to_num()
        if self.norm == "linf":
            direction = self._scaled(gradient.sign_())
            return torch.add(points, direction, alpha=size, out=gradient).clamp_(self._lower, self._upper)
        # Squaring a tiny gradient would underflow, and a huge one overflow.
        gradient = gradient / _lengths(gradient, math.inf)
        return self.project(points.add(self._scaled(gradient / _lengths(gradient)), alpha=size))

    def uniform_start(self, generator: torch.Generator) -> Tensor:
        """One point per row, uniform in the ball before it is clipped to the bounds."""
        if self.norm == "linf":
            offsets = self._uniform(generator, self.centre.shape[1:]).mul_(2).sub_(1)
        else:
            direction = self._normal(generator)
            radius = self._uniform(generator, (1,) * (self.centre.ndim - 1)) ** (1 / self.centre[0].numel())
            offsets = direction / _lengths(direction) * radius
        return self.project(self.centre.add(self._scaled(offsets), alpha=self.eps))

    def normal_start(self, generator: torch.Generator, deviation: float) -> Tensor:
        return self.project(self.centre.add(self._normal(generator), alpha=deviation))

    def rounded_inwards(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        """`points` in a coarser `dtype`, where rounding to the nearest value could leave the ball."""
        if points.dtype == dtype:
            return points
        rounded = points.to(dtype)
        outside = (rounded - self.centre).abs() > (points - self.centre).abs()
        return torch.where(outside, rounded.nextafter(self.centre.to(dtype)), rounded)

    def _scaled(self, offsets: Tensor) -> Tensor:
        return offsets if self.scales is None else offsets * self.scales

    def _clip(self, points: Tensor) -> Tensor:
        return points if self.bounds is None else points.clamp_(*self.bounds)

    def _normal(self, generator: torch.Generator) -> Tensor:
        # By `erfinv`, because MPS has no `ndtri`.
        uniform = self._uniform(generator, self.centre.shape[1:]).clamp(1e-7, 1 - 1e-7)
        return uniform.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def _uniform(self, generator: torch.Generator, shape: tuple[int, ...]) -> Tensor:
        """Noise in [0, 1] that depends on the generator and on each sample's own values, not on its batch.

        Every coordinate applies its own random multiply-add hash to a key made of the sample's bits.
        """
        keys = self.centre.float().flatten(1).contiguous().view(torch.int32).sum(1) % _KEY_MODULUS
        factor, offset = torch.randint(2**32, (2, *shape), generator=generator).to(keys.device)
        hashed = torch.addcmul(offset, keys.view(-1, *[1] * len(shape)), factor).bitwise_and_(2**32 - 1)
        return hashed.to(self.centre.dtype).div_(2**32)


def _lengths(rows: Tensor, order: float = 2) -> Tensor:
    lengths = torch.linalg.vector_norm(rows, order, dim=tuple(range(1, rows.ndim)), keepdim=True)
    return lengths.clamp(min=torch.finfo(rows.dtype).tiny)
