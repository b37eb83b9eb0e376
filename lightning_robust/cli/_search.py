"""``lightning-robust search``."""

import json
from pathlib import Path
from typing import Any

from lightning_robust import reports
from lightning_robust._files import printable
from lightning_robust.cli._flags import flags_of
from lightning_robust.methods import DPSGD

MODEL_CLASS = DPSGD


@flags_of(reports.private_search, skip={"method"})
def search(*, model: dict[str, Any], output_dir: Path = Path("runs/search"), **options: Any) -> None:
    """Tune DPSGD privately: train a random number of candidates, keep the best, and report the total ε.

    Args:
        model: DPSGD, with the budget of one run.
        data: The DataModule. Its validation data must be public.
    """
    print("Searching. No progress is shown, because the number of runs is secret.", flush=True)
    result = reports.private_search(model, output_dir=output_dir, **options)
    print(f"The search spent ε = {result.epsilon:.3f} at δ = {result.delta:g}.")
    if result.module is None:
        print("It drew no run. Searching again spends that ε again.")
    else:
        print(
            printable(
                f"Best: {json.dumps(result.candidate, default=str)}, with {options['monitor']} = {result.score:.4f}"
            )
        )
        print(printable(f"The checkpoint and its privacy statement are in {output_dir}"))
