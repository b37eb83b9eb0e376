"""Comparisons and audits: tables, intervals, plots and pages."""

from lightning_robust.workflows._controls import ControlsReport, controls
from lightning_robust.workflows._private_search import SearchResult, private_search
from lightning_robust.workflows.audit import AuditReport, audit
from lightning_robust.workflows.compare._comparison import Comparison
from lightning_robust.workflows.compare._run import compare
from lightning_robust.workflows.export import export
from lightning_robust.workflows.repair import Fix, RepairResult, repair

__all__ = [
    "AuditReport",
    "Comparison",
    "ControlsReport",
    "Fix",
    "RepairResult",
    "SearchResult",
    "audit",
    "compare",
    "controls",
    "export",
    "private_search",
    "repair",
]
