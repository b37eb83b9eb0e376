"""``lightning-robust compare``."""

from typing import Any

from lightning_robust import reports
from lightning_robust.cli._flags import flags_of
from lightning_robust.cli._outcome import print_outcome


@flags_of(reports.compare, skip={"progress"})
def compare(**options: Any) -> int:
    """Train methods over seeds on one dataset. Run it again to resume."""
    return print_outcome(reports.compare(**options), options["output_dir"])
