"""How figures and names read, on the page and in the terminal."""

import math
from collections.abc import Mapping
from typing import Any

from lightning_robust._files import printable

_LONGEST_NAME = 80
UNDEFINED = "n/a"
_METHOD_NAMES = {
    "AdversarialTraining": "adversarial training",
    "AugmentedTraining": "training on augmented samples",
    "CAR": "confusion-aware regularisation (CAR)",
    "DPSGD": "differentially private stochastic gradient descent (DPSGD)",
    "ERM": "ordinary training (ERM)",
    "FairSAM": "fair sharpness-aware minimisation (FairSAM)",
    "GroupDRO": "group distributionally robust optimisation (GroupDRO)",
    "PMH": "the matching principle (PMH)",
}


def percent(value: float) -> str:
    return UNDEFINED if math.isnan(value) else f"{100 * value:.1f}%"


def points(value: float) -> str:
    return f"{100 * value:.0f} points"


def value_text(value: float, unit: str) -> str:
    """A bare number. `unit` is ``percent``, ``points``, ``signed`` (points), ``ratio`` (‰) or ``number``.

    The last two may be ``signed`` as well.

    >>> value_text(0.012345, "number"), value_text(12345.6, "signed number")
    ('0.0123', '+12,346')
    """
    if math.isnan(value):
        return UNDEFINED
    sign = "+" if unit.startswith("signed") and value else ""
    if "number" in unit:
        form = ",.0f" if 100 <= abs(value) < 1e9 else "#.3g" if value else ".0f"
        return f"{value:{sign}{form}}".replace("-", "−").replace("inf", "∞").rstrip(".")
    if "ratio" in unit:
        # TDI spans orders of magnitude, so it keeps three digits.
        decimals = min(6, max(0, -1 - math.floor(math.log10(abs(value))))) if value else 0
        return f"{1000 * value:{sign or 'z'}.{decimals}f}".replace("-", "−")
    # A limit just below zero keeps its sign, which decides whether a difference is clear.
    return f"{100 * value:{sign or 'z'}.1f}".replace("-", "−")


def figure_text(figure: Mapping[str, Any], unit: str) -> str:
    unit = _own_unit(figure, unit)
    is_percent = unit == "percent" and not math.isnan(figure["value"])
    return value_text(figure["value"], unit) + ("%" if is_percent else "")


def interval_text(figure: Mapping[str, Any], unit: str) -> str:
    if math.isnan(figure["low"]):
        return ""
    unit = _own_unit(figure, unit)
    return f"{value_text(figure['low'], unit)} to {value_text(figure['high'], unit)}"


def _own_unit(figure: Mapping[str, Any], unit: str) -> str:
    """A figure that is no fraction says so itself."""
    return "signed " * unit.startswith("signed") + figure["unit"] if "unit" in figure else unit


def unit_of(metric: str) -> str:
    return {"tdi": "ratio", "degradation_disparity": "points"}.get(metric, "percent")


def difference_unit(unit: str) -> str:
    return "signed ratio" if unit == "ratio" else "signed"


def budget_text(budget: float) -> str:
    """A budget in 255ths if it is a whole number of them.

    >>> budget_text(8 / 255), budget_text(0.1)
    ('8/255', '0.1')
    """
    levels = round(budget * 255)
    return f"{levels}/255" if 0 < levels <= 32 and math.isclose(levels, budget * 255) else f"{budget:g}"


def epsilon_text(epsilon: float) -> str:
    """Rounded up, so that it never reads better than it is.

    >>> epsilon_text(2.9901)
    '2.991'
    """
    return f"{math.ceil(epsilon * 1000) / 1000:.3f}" if math.isfinite(epsilon) else "∞"


def corruption_text(name: str | None) -> str:
    return "Corruption on average" if name is None else name.replace("_", " ").capitalize().replace("Jpeg", "JPEG")


def method_text(name: str) -> str:
    """A method's short name, or a model's that begins with one, in words.

    >>> method_text("ERM (resnet18)"), method_text("MyNet")
    ('resnet18, ordinary training (ERM)', 'MyNet')
    """
    method, _, network = name.removesuffix(")").partition(" (")
    return ", ".join(filter(None, (network, _METHOD_NAMES[method]))) if method in _METHOD_NAMES else name


def shortened(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


def quoted(name: str) -> str:
    return f"“{shortened(name)}”"
