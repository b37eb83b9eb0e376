"""Raw text as inputs. The network's own tokenizer turns it into tensors."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_robust._splits import Fingerprints, text_hashes


class Texts:
    """Indexes as a list of strings or, given several columns, of tuples of them."""

    def __init__(self, *columns: Sequence[str]) -> None:
        self._rows: Sequence[Any] = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Tensor, /) -> list[Any]:
        return [self._rows[row] for row in rows.tolist()]

    def fingerprints(self, rows: Tensor) -> Fingerprints:
        """Letter case and spacing make no new sample, and neither does swapping or rewriting a pair's answers."""
        parts = ([row] if isinstance(row, str) else row[:3] for row in self[rows])
        texts = ["\0".join(sorted(map(_plain, own))) for own in parts]
        traces = text_hashes(re.sub(r"\W", "", text) or text for text in texts)
        return Fingerprints(text_hashes(texts), True, traces[:, None])


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
