"""``lightning-robust compare``."""

from typing import Any

from lightning_robust import reports
from lightning_robust._distributed import launched_tasks
from lightning_robust.cli._flags import flags_of
from lightning_robust.cli._model_and_data import with_launched_tasks
from lightning_robust.cli._outcome import print_outcome


@flags_of(reports.compare, skip={"progress"})
def compare(**options: Any) -> int:
    """Train methods over seeds on one dataset. Run it again to resume."""
    options = with_launched_tasks(options)
    comparison = reports.compare(**options)
    if options.get("devices", 1) != 1 and launched_tasks().rank:
        return int(bool(comparison.failures))
    return print_outcome(comparison, options["output_dir"])
