"""Users' names in plots, in whichever installed font has their letters."""

import functools
from typing import Any

from lightning_robust._files import printable

_LONGEST = 48


def drawable(*names: str) -> tuple[list[str], dict[str, Any]]:
    """The names as matplotlib can draw them, and the text options to draw them with.

    A letter that no font has is spelled as its code, and a long name loses its middle.
    """
    from matplotlib import rcParams

    texts = [printable(name) for name in names]
    families = {letter: _family_with(letter) for text in texts for letter in text if not letter.isascii()}
    codes = {ord(letter): ascii(letter)[1:-1] for letter, family in families.items() if family is None}
    texts = [text.translate(codes) for text in texts]
    half = _LONGEST // 2
    texts = [text if len(text) <= _LONGEST else f"{text[:half]}…{text[-half:]}" for text in texts]
    fonts = dict.fromkeys([*rcParams["font.family"], *filter(None, families.values())])
    return texts, {"family": list(fonts), "parse_math": False}


@functools.cache
def _family_with(letter: str) -> str | None:
    from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

    regular = (400, "normal", "normal")
    names = {font.name for font in fontManager.ttflist if (font.weight, font.style, font.stretch) == regular}
    # The "Last Resort" font has every letter, as a box.
    for family in ["DejaVu Sans", *sorted(name for name in names if "Last Resort" not in name)]:
        if get_font(findfont(FontProperties(family=[family]))).get_char_index(ord(letter)):
            return family
    return None
