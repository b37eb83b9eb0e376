"""One report on a classifier's classes, groups, corruptions, attacks, drift and privacy.

`audit` is three steps, which also run apart: ``Evaluator(...).measure()``, `judge` and `write`.
"""

from lightning_robust.workflows.audit._judge import judge
from lightning_robust.workflows.audit._measure import Evaluator, Measurement
from lightning_robust.workflows.audit._report import AuditReport
from lightning_robust.workflows.audit._run import audit
from lightning_robust.workflows.audit._write import write

__all__ = ["AuditReport", "Evaluator", "Measurement", "audit", "judge", "write"]
