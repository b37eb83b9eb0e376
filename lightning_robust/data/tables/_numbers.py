"""Numbers as people write them: with a decimal point or comma, and with or without marks between thousands."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_THOUSANDS = {".": "[, \u00a0\u202f'’]", ",": "[. \u00a0\u202f'’]"}


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Which of `texts` contain the regular expression."""
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def is_number(texts: pa.Array, mark: str) -> np.ndarray:
    """Which of `texts` are numbers, if `mark` is the decimal mark."""
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{_THOUSANDS[mark]}\d{{3}})+"
    return matches(texts, rf"^[-+−]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?$")


def is_ambiguous(texts: pa.Array) -> np.ndarray:
    """Which of `texts` are, like ``1.234``, a different number under each decimal mark."""
    return matches(texts, r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}(?:[eE][-+]?\d+)?$")


def evident_mark(texts: pa.Array) -> str | None:
    """The decimal mark under which more of `texts` are numbers, or None if they read equally well."""
    points, commas = is_number(texts, "."), is_number(texts, ",")
    if (points == commas).all():
        return None
    return "." if points.sum() >= commas.sum() else ","


def to_numbers(texts: pa.Array, mark: str) -> np.ndarray:
    """The values of `texts`, with NaN for whatever is not a finite number.

    >>> to_numbers(pa.array(["1.234,5", "−2", "many"]), ",").tolist()
    [1234.5, -2.0, nan]
    """
    valid = is_number(texts, mark)
    plain = texts.filter(valid)
    if matches(plain, r"[^-\d.eE]" if mark == "." else r"[^-\deE]").any():
        plain = pc.replace_substring_regex(plain, rf"\+|{_THOUSANDS[mark]}", "")
        plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "−", "-")
    numbers = np.full(len(texts), np.nan)
    numbers[valid] = plain.cast(pa.float64()).to_numpy()
    return np.where(np.isfinite(numbers), numbers, np.nan)
