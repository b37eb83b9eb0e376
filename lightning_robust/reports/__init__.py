"""Comparisons and audits: tables, intervals, plots and pages."""

from lightning_robust.reports._audit import AuditReport, audit
from lightning_robust.reports._compare import compare
from lightning_robust.reports._comparison import Comparison
from lightning_robust.reports._controls import ControlsReport, controls
from lightning_robust.reports._export import export

__all__ = [
    "AuditReport",
    "Comparison",
    "ControlsReport",
    "audit",
    "compare",
    "controls",
    "export",
]
