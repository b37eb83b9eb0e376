"""Checks of arguments and labels whose errors name the cause and the remedy."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from torch import Tensor


def number(
    name: str,
    value: float | str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> float:
    """Return `value` as a finite float inside the given limits. Text such as ``8/255`` is read as a fraction.

    >>> number("eps", "1/4", at_least=0)
    0.25
    """
    result = _read_fraction(value) if isinstance(value, str) else value
    limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    if (
        isinstance(result, bool)
        or not isinstance(result, Real | Tensor)
        or not math.isfinite(result)
        or (at_least is not None and result < at_least)
        or (above is not None and result <= above)
        or (at_most is not None and result > at_most)
        or (below is not None and result >= below)
    ):
        wanted = " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)
        raise ValueError(f"`{name}` is {value!r}. Set it to a finite number{wanted and f' that is {wanted}'}.")
    return float(result)


def whole_number(name: str, value: int, *, at_least: int = 1, at_most: int | None = None) -> int:
    """Return `value` as an int inside the given limits."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or value < at_least or (at_most is not None and value > at_most):
        wanted = f"of at least {at_least}" if at_most is None else f"from {at_least} to {at_most}"
        raise ValueError(f"`{name}` is {value!r}. Set it to a whole number {wanted}.")
    return int(value)


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    """Return `value` if it is among `choices`, else list them."""
    if value not in choices:
        raise ValueError(f"`{name}` is {value!r}. Choose one of: {', '.join(map(str, choices))}.")
    return value


def indices_in_range(kind: str, values: Tensor, count: int) -> None:
    """Refuse class labels or group ids outside ``0 … count - 1``. Waits for the device."""
    if values.numel() == 0:
        return
    lowest, highest = (int(end) for end in values.aminmax())
    if lowest < 0 or highest >= count:
        plural = {"label": "classes", "prediction": "classes", "group": "groups"}[kind]
        raise ValueError(
            f"Found the {kind} {lowest if lowest < 0 else highest}, out of range for {count} {plural}. "
            f"Number the {plural} from 0 to {count - 1}, or correct `num_{plural}`."
        )


def _read_fraction(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1.0)
    except (ValueError, ZeroDivisionError):
        return math.nan
