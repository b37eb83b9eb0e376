"""Comparisons and audits: tables, intervals, plots and pages."""

from lightning_robust.reports._audit import AuditReport, audit
from lightning_robust.reports._compare import compare
from lightning_robust.reports._comparison import Comparison
from lightning_robust.reports._controls import ControlsReport, controls
from lightning_robust.reports._export import export
from lightning_robust.reports._private_search import SearchResult, private_search

__all__ = [
    "AuditReport",
    "Comparison",
    "ControlsReport",
    "SearchResult",
    "audit",
    "compare",
    "controls",
    "export",
    "private_search",
]
