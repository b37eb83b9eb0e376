"""One report on a classifier's classes, groups, corruptions, attacks, drift and privacy."""

from lightning_robust.workflows.audit._report import AuditReport
from lightning_robust.workflows.audit._run import audit

__all__ = ["AuditReport", "audit"]
