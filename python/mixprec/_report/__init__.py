"""Measuring what a model's layers and operators really run in."""

from .report import report

__all__ = ["report"]
