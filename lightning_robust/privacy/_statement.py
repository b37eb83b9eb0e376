"""The privacy statement: what a run's ε means, and what it leaves out."""

import itertools
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from lightning_robust._files import write_json
from lightning_robust.privacy._ledger import Caveat, Ledger

FORMAT_VERSION = 2
STATEMENT_FILE = "privacy_statement.json"
UNIT = "One training record (one index of the dataset), added or removed."
NOT_COVERED = (
    "Validation and test metrics, which are computed without noise.",
    "Preprocessing fitted on private rows, such as scalers, encoders, the list of classes and the split itself.",
    "Tuning outside a private search: other runs, and later steps of a run that this checkpoint was picked from.",
    "Floating-point noise and rounding, and the time that steps take. The proof is for real numbers.",
    "The number of records, the number of classes and the starting weights, which are taken as public.",
    "A person who has several records, beyond what group privacy gives.",
    "What a checkpoint holds beside the weights: the names of classes and groups, even one that a single record has, "
    "the size of the inputs, and the validation scores that callbacks and schedulers keep.",
)
CAVEATS = {
    Caveat.REPEATED_FILES: (
        "The training data lists the same file or name in several records. ε protects one of those records, and not "
        "the file: one that is listed k times has only the group privacy of k records."
    ),
    Caveat.REPEATED_UNITS: (
        "Several training records belong to the same unit, such as a person or an image. ε protects one of those "
        "records, and not the unit: one with k records has only the group privacy of k records."
    ),
    Caveat.FITTED_ENCODERS: (
        "The source's encoders were fitted on the private records without noise, and checkpoints and exports hold "
        "them. For a table these are exact means and deviations, and the names of categories."
    ),
}
_REPRODUCIBLE = "Anybody who knows `insecure_seed`, which the checkpoint holds: they can subtract the noise."


def privacy_statement(
    ledger: Ledger, delta: float, clipping: str, run: str | None = None, repairs: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """Plain values. The rate and the noise at the top are the latest; ``phases`` lists all that were used."""
    epsilon, accountant = ledger.spent(delta)
    phases = [
        {"sample_rate": rate, "noise_multiplier": noise, "steps": steps, "records": records}
        for (rate, noise, records, _), steps in ledger.entries.items()
    ]
    latest = phases[-1] if phases else {}
    caveats = [CAVEATS[caveat] for caveat in sorted(ledger.caveats)] + [repair_caveat(own) for own in repairs]
    is_secret = all(entry.is_secret for entry in ledger.entries)
    return {
        "format_version": FORMAT_VERSION,
        "run": run,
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
        "caveats": caveats,
        "not_covered": [*([] if is_secret else [_REPRODUCIBLE]), *caveats, *NOT_COVERED],
    }


def repair_caveat(repair: Mapping[str, Any]) -> str:
    """What a repair read outside the ledger."""
    use = "fitted and chosen" if "val" in repair["fitted_on"] else "chosen"
    return (
        f"A repair ({repair['fix']}) was {use} on {repair['validation_samples']:,} validation samples without noise. "
        "ε still holds for the training records, which it did not read. The validation samples have no guarantee."
    )


def declare(ledger: Ledger, caveat: Caveat, remedy: str) -> None:
    """Warn now, and say so in every later statement. Only the warning shows `remedy`, so it may describe the data."""
    ledger.caveats.add(caveat)
    warnings.warn(f"{CAVEATS[caveat]} The privacy statement will say so. {remedy}", stacklevel=3)


def save_statement(folder: Path, statement: dict[str, Any]) -> Path | None:
    """Make `statement` the folder's latest, in place of any earlier one of its own run.

    Another run's may be all that covers the checkpoints beside it, so it is renamed. Returns its new path.
    """
    path, aside = folder / STATEMENT_FILE, None
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(lock := folder / f".{STATEMENT_FILE}.lock"):
        superseded = []
        if _run_of(path) != statement["run"]:
            superseded = [old for old in folder.glob(f"{path.stem}-v*.json") if _run_of(old) == statement["run"]]
            if path.exists():
                names = (path.with_stem(f"{path.stem}-v{version}") for version in itertools.count(1))
                aside = path.rename(next(name for name in names if not name.exists()))
        write_json(path, statement)
        for old in superseded:
            old.unlink()
        with suppress(OSError):
            lock.unlink()
    return aside


def _run_of(path: Path) -> str | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())["run"]
    return None
