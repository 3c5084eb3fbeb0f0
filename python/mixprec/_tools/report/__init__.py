"""Measuring what a model's layers and operators really run in."""

from mixprec._tools.report.report import report

__all__ = ["report"]
