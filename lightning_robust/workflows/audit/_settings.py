"""How much of each section an audit does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust._normalisation import Normalisation
from lightning_robust.corruptions._corrupt import BY_MODALITY, CORRUPTIONS, corruption_names
from lightning_robust.evaluation._autocast import DTYPES

QUICK_CORRUPTIONS = ("gaussian_noise", "defocus_blur", "snow", "fog", "contrast", "jpeg_compression")
_BUDGETS = (1 / 255, 2 / 255, 4 / 255, 8 / 255)
_MOST_EXAMPLES = 100


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A limit of None means every sample."""

    quick: bool
    clean_limit: int | None
    corruption_limit: int
    attack_limit: int
    corruptions: tuple[str, ...]
    severity: int
    budgets: tuple[float, ...]
    has_own_budgets: bool
    attack_steps: int
    examples: int
    seed: int
    normalisation: Normalisation | None
    precision: str

    def for_modality(self, modality: str | None) -> "Settings":
        """For text or audio, with its own corruptions in place of the default or of a whole set for images."""
        is_general = self.corruptions in (QUICK_CORRUPTIONS, CORRUPTIONS, CORRUPTIONS[:15])
        return (
            replace(self, corruptions=BY_MODALITY[modality]) if is_general and modality in ("text", "audio") else self
        )

    def check_budgets(self, are_pixels: bool) -> None:
        if are_pixels and self.budgets and self.budgets[-1] >= 1:
            raise ValueError(
                f"An attack budget of {self.budgets[-1]:g} covers all of [0, 1]. Write budgets like 8/255."
            )


def choose_settings(
    *,
    quick: bool = False,
    max_samples: int | None = None,
    corruptions: str | Sequence[str] | None = None,
    severity: int = 3,
    attack_budgets: float | str | Sequence[float | str] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    examples: int = 0,
    precision: str | int = "32-true",
    seed: int = 0,
) -> Settings:
    clean, corruption, attack = (10_000, 1_000, 500) if quick else (None, 10_000, 2_000)
    if max_samples is not None:
        clean = corruption = attack = whole_number("max_samples", max_samples)
    if corruptions is None:
        corruptions = QUICK_CORRUPTIONS if quick else CORRUPTIONS
    budgets = [attack_budgets] if isinstance(attack_budgets, float | int | str) else attack_budgets
    return Settings(
        quick=quick,
        clean_limit=clean,
        corruption_limit=corruption,
        attack_limit=attack,
        corruptions=corruption_names(corruptions) if len(corruptions) else (),
        severity=whole_number("severity", severity, at_most=5),
        budgets=_BUDGETS if budgets is None else tuple(sorted({number("attack_budgets", b, above=0) for b in budgets})),
        has_own_budgets=budgets is not None,
        attack_steps=10 if quick else 20,
        examples=whole_number("examples", examples, at_least=0, at_most=_MOST_EXAMPLES),
        normalisation=None if mean is None and std is None else Normalisation(mean, std),
        precision=one_of("precision", "32-true" if precision in (32, "32") else str(precision), DTYPES),
        seed=whole_number("seed", seed, at_least=0),
    )
