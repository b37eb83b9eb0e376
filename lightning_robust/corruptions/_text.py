"""Corruptions of text that leave it readable. Digits, punctuation and spacing stay as they are."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

#: The share of words that each severity changes.
SHARES = {"typos": (0.05, 0.1, 0.2, 0.35, 0.5), "letter_case": (0.1, 0.25, 0.5, 0.75, 1.0)}

_WORD = re.compile(r"[^\W\d_]+")
# A typo turns a shorter word into another one too easily: "not" into "nit".
_SHORTEST_MISTYPED = 4
_NEIGHBOURS = {
    key: row[max(0, place - 1) : place] + row[place + 1 : place + 2]
    for rows in (("qwertyuiop", "asdfghjkl", "zxcvbnm"), ("QWERTYUIOP", "ASDFGHJKL", "ZXCVBNM"))
    for row in rows
    for place, key in enumerate(row)
}


def corrupt_text(text: str, name: str, severity: int, seed: int, index: int) -> str:
    """A higher severity makes the changes of a lower one, and more."""
    random = np.random.default_rng([seed, list(SHARES).index(name), index % 2**64])
    change = _typo if name == "typos" else _other_case
    return _WORD.sub(partial(_maybe, change, SHARES[name][severity - 1], random), text)


def _maybe(change: Callable[..., str], share: float, random: np.random.Generator, word: re.Match[str]) -> str:
    chance, *draws = random.random(4).tolist()
    return change(word[0], *draws) if chance < share else word[0]


def _typo(word: str, where: float, how: float, which: float) -> str:
    """One inner letter is dropped, doubled, swapped with the next or replaced by a key beside it."""
    if len(word) < _SHORTEST_MISTYPED:
        return word
    place = 1 + int(where * (len(word) - 2))
    letter, following = word[place], word[place + 1]
    beside = _NEIGHBOURS.get(letter, "")
    slips = [following, letter + letter + following]
    slips += [following + letter] if letter != following else []
    slips += [beside[int(which * len(beside))] + following] if beside else []
    return word[:place] + slips[int(how * len(slips))] + word[place + 2 :]


def _other_case(word: str, how: float, *_: float) -> str:
    others = [other for other in dict.fromkeys([word.upper(), word.lower(), word.capitalize()]) if other != word]
    return others[int(how * len(others))] if others else word
