"""Process-wide switches that run unconverted float32 models in bf16 or int8."""

from mixprec.compat.ipex._toggles.by_layer import calibration_by_running
from mixprec.compat.ipex._toggles.passes import forget_run
from mixprec.compat.ipex._toggles.state import current, suspended
from mixprec.compat.ipex._toggles.switch import change, changed
from mixprec.compat.ipex._toggles.table import (
    ScaleTable,
    parse_table,
    read_table,
    table_document,
    write_table,
)

__all__ = [
    "ScaleTable",
    "calibration_by_running",
    "change",
    "changed",
    "current",
    "forget_run",
    "parse_table",
    "read_table",
    "suspended",
    "table_document",
    "write_table",
]
