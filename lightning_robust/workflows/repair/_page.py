"""The repair's page."""

from collections.abc import Mapping
from html import escape
from typing import Any


def render_page(figures: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """`figures` are those of ``repair.json``, and `after` those of the paired audit."""
    return f"<!doctype html><title>Repair</title><p>{escape(figures['sentence'])}</p>"
