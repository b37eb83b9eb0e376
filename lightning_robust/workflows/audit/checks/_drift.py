"""What faint noise does to the predictions and to the features."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from lightning_robust._checks import number, one_of
from lightning_robust.corruptions import AUDIO_CORRUPTIONS
from lightning_robust.evaluation import DriftProbe
from lightning_robust.evaluation._proportions import overall
from lightning_robust.evaluation._scores import (
    Table,
    mean_figure,
    paired,
    ratio_figure,
)
from lightning_robust.workflows.audit._settings import Settings
from lightning_robust.workflows.audit._wording import percent
from lightning_robust.workflows.audit.checks._base import (
    ALPHA_SHARE,
    Check,
    Finding,
    Headline,
    Skip,
    nan_outputs,
)

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Evaluator, Measurement

_LEAST_FLIP_RATE = 0.05


class Drift(Check):
    """Gaussian noise on the inputs.

    Args:
        features: What `tdi` follows, as in `DriftEvaluation`, whose default is ``trained``.
        noise_std: The noise's standard deviation. The default, 0.01, is not used on waveforms.
    """

    name = "drift"
    headlines: ClassVar = {
        "flip_rate": Headline("Flipped by faint noise"),
        "tdi": Headline("Feature drift × 1000", is_fraction=False),
    }
    template = '{% include "sections/drift.html" %}'

    def __init__(
        self, *, features: Literal["trained", "head_input"] = "head_input", noise_std: float | None = None
    ) -> None:
        one_of("features", features, ("trained", "head_input"))
        self.features = features
        self.noise_std = 0.01 if noise_std is None else number("noise_std", noise_std, above=0)
        self._has_default_noise = noise_std is None

    def describe(self, settings: Settings) -> dict[str, Any]:
        return {"drift_noise": self.noise_std}

    def measure(self, evaluator: "Evaluator") -> list[Table]:
        if reason := evaluator.inputs.why_not_continuous:
            raise Skip(reason)
        settings = evaluator.settings
        if self._has_default_noise and set(settings.corruptions) & set(AUDIO_CORRUPTIONS):
            raise Skip(
                "The default noise can be as loud as quiet speech. See the corruption white_noise, which follows "
                "each clip's level, or pass a Drift(noise_std=...) in `checks`."
            )
        probe = DriftProbe(features=self.features, noise_std=self.noise_std, seed=settings.seed, scored=True)
        return evaluator.run("Drift", probe, settings.corruption_limit)

    def section(self, measurement: "Measurement", results: list[Table]) -> dict[str, Any]:
        tdi = ratio_figure(results, lambda table: table["isotropic"][:, :, 0])
        is_undefined = any(math.isnan(own["value"]) for own in (tdi, tdi.get("baseline", tdi)))
        return {
            "flip_rate": mean_figure(paired(results, _flips)),
            "tdi": tdi,
            "note": "TDI needs a last nn.Linear layer with finite, non-zero inputs." if is_undefined else None,
        }

    def findings(self, measurement: "Measurement", results: list[Table]) -> Iterator[Finding]:
        flips = paired(results[:1], _flips)[0].pooled()
        if overall(flips, ALPHA_SHARE).low >= _LEAST_FLIP_RATE:
            title = f"Faint noise changes {percent(overall(flips).value)} of the predictions"
            detail = "The features move with changes of the input that carry no meaning."
            yield Finding("drift", self.name, title, detail, {"Predictions changed": overall(flips)})

    def notes(self, measurement: "Measurement", results: list[Table]) -> Iterator[str]:
        if nans := nan_outputs(results[0]):
            yield f"Under faint noise the model’s {nans}."
        model = measurement.subjects[0]
        is_frozen = not all(weight.requires_grad for weight in model.network.parameters())
        if self.features == "head_input" and is_frozen and model.trains_only_head:
            yield (
                "The drift is that of the frozen features, which training the head cannot change. For the logits', as "
                'DriftEvaluation logs it, pass checks=["all", Drift(features="trained")].'
            )


def _flips(table: Table) -> np.ndarray:
    return table["preds"][:, 0] != table["preds"][:, 1]
