"""A tensor to which a nuisance is added."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from lightning_robust.nuisance import Covariance
from lightning_robust.nuisance._probes import Probes
from lightning_robust.penalties._features import channels_last, real_positions


class Site:
    """Makes probes in the shape of `values`, which are zero at the padding that `masks` mark.

    With a `layout`, Σ describes the channels of one position.
    """

    def __init__(
        self, values: Tensor, covariance: Covariance, masks: Any, *, broadcast: str | None, layout: str | None
    ) -> None:
        self.values, self._moves_channels = values, layout == "channels_first"
        self._is_real: Tensor | None
        if layout is None:
            self._is_real = real_positions(values, masks)
        else:
            values, self._is_real = channels_last(values, masks, layout)
            if covariance.dimension not in (None, values.shape[-1]):
                raise ValueError(
                    f"The covariance is over {covariance.dimension} values, and with dense={layout!r} the layer has "
                    f"{values.shape[-1]} channels. Estimate it with the same `dense` and `inject_at`."
                )
        self.probes = Probes(covariance, values.shape, broadcast or (layout and "independent"))

    def draws(self, count: int) -> Iterator[Tensor]:
        return map(self._placed, self.probes.draws(count))

    def basis(self) -> Iterator[Tensor]:
        return map(self._placed, self.probes.basis())

    def _placed(self, probe: Tensor) -> Tensor:
        probe = probe.to(self.values) if self._is_real is None else probe.to(self.values) * self._is_real
        return probe.movedim(-1, 1) if self._moves_channels else probe
