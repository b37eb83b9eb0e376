"""Comparisons and audits: tables, intervals, plots and pages."""

__all__: list[str] = []
