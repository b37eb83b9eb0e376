"""The privacy statement: what a run's ε means, and what it leaves out."""

import itertools
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_robust.privacy._ledger import Ledger

FORMAT_VERSION = 1
UNIT = "One training record (one index of the dataset), added or removed."
NOT_COVERED = (
    "Validation and test metrics, which are computed without noise.",
    "Preprocessing fitted on private rows, such as scalers, encoders, the list of classes and the split itself.",
    "Tuning outside a private search: other runs, and later steps of a run that this checkpoint was picked from.",
    "Floating-point noise and rounding, and the time that steps take. The proof is for real numbers.",
    "The number of records, the number of classes and the starting weights, which are taken as public.",
    "A person who has several records, beyond what group privacy gives.",
)
_REPRODUCIBLE = "Anybody who knows `insecure_seed`, which the checkpoint holds: they can subtract the noise."


def privacy_statement(ledger: Ledger, delta: float, clipping: str) -> dict[str, Any]:
    """Plain values. The rate and the noise at the top are the latest; ``phases`` lists all that were used."""
    epsilon, accountant = ledger.spent(delta)
    phases = [
        {"sample_rate": rate, "noise_multiplier": noise, "steps": steps, "records": records}
        for (rate, noise, records, _), steps in ledger.entries.items()
    ]
    latest = phases[-1] if phases else {}
    is_secret = all(entry.is_secret for entry in ledger.entries)
    return {
        "format_version": FORMAT_VERSION,
        "guarantee_holds": is_secret and math.isfinite(epsilon),
        "epsilon": epsilon,
        "delta": delta,
        "accountant": accountant,
        "sampling": "Poisson",
        "sample_rate": latest.get("sample_rate"),
        "noise_multiplier": latest.get("noise_multiplier"),
        "steps": ledger.steps,
        "records": latest.get("records"),
        "phases": phases,
        "clipping": clipping,
        "includes_search": bool(ledger.search_cost),
        "unit": UNIT,
        "not_covered": [*([] if is_secret else [_REPRODUCIBLE]), *NOT_COVERED],
    }


def set_aside_if_higher(path: Path, epsilon: float) -> Path | None:
    """Rename a statement of more than `epsilon`, which may be all that covers the checkpoints beside it."""
    if not path.is_file():
        return None
    with suppress(ValueError, KeyError, TypeError):
        stated = json.loads(path.read_bytes())["epsilon"]
        if (math.inf if stated is None else stated) <= epsilon * (1 + 1e-6):
            return None
    names = (path.with_stem(f"{path.stem}-v{version}") for version in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
