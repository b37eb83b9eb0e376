"""Find the weakness, fix it, and prove the gain."""

from lightning_robust.workflows.repair._own_fixes import Fix
from lightning_robust.workflows.repair._result import RepairResult
from lightning_robust.workflows.repair._run import repair

__all__ = ["Fix", "RepairResult", "repair"]
