"""Measuring one of our layers while its model runs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mixprec._autocast.calls import function_setting
from mixprec._core.numerics import Numerics
from mixprec._core.precedence import Setting
from mixprec._ops import Product, int8_linear, recording
from mixprec._tools.report.op_log import OpLog
from mixprec._tools.report.quantized import float_result
from mixprec._tools.report.rows import STOCK, Row, distinct
from mixprec.nn._frozen.base import QuantizedLayer
from mixprec.nn._layer import ConvertedLayer, needs_stock

FUSED_PARENT = "its parent's fused path bypasses it in eval mode: convert the parent"
_SPARSE = "stock multiplies a sparse input"


class Meter:
    """Stands in for a layer's ``_mp_run``, and fills the layer's row.

    Over calls, bytes add up and the worst error stays.
    """

    def __init__(self, layer: ConvertedLayer | QuantizedLayer, row: Row, log: OpLog) -> None:
        self._layer, self._row, self._log = layer, row, log
        self._run: Callable[..., Any] = layer._mp_run
        self._products: list[Product] = []
        self._precisions: list[str] = []
        self._notes = [FUSED_PARENT] if row.note == FUSED_PARENT else []

    def __call__(self, *arguments: Any) -> Any:
        layer, run = self._layer, functools.partial(self._run, *arguments)
        if isinstance(layer, QuantizedLayer):
            if needs_stock(arguments[0]):
                self._row.note = f"weights only: {_SPARSE}"
            reference = functools.partial(float_result, layer)
            return self._measure(run, arguments, self._row.precision, reference)
        setting, *inputs = arguments
        if needs_stock(inputs[0]):
            setting = Setting(None)
        numerics = None if setting.calibrating else setting.numerics
        precision = None if numerics is None else numerics.precision
        result = self._measure(run, inputs, precision, layer._mp_multiply_in_fp32)
        self._note_call(layer, setting, inputs)
        return result

    def _measure(
        self,
        run: Callable[[], Any],
        inputs: Sequence[Any],
        precision: str | None,
        reference: Callable[..., Tensor],
    ) -> Any:
        """Without a precision it runs stock's operators, which the log lists one by one."""
        layer, random_state = self._layer, torch.get_rng_state()
        with recording() as products:
            if precision is None:
                result = run()
            else:
                operands = inputs, list(layer.parameters())
                result = self._log.watch(layer._mp_operators[0], run, operands, precision)
        self._products += products
        self._row.calls += 1
        with self._log.unseen():
            note_products(self._row, self._products)
            _note_error(self._row, result, lambda: reference(*inputs), random_state)
        return result

    def _note_call(self, layer: ConvertedLayer, setting: Setting, inputs: list[Any]) -> None:
        """Regions may give each call of a converted layer another precision."""
        row = self._row
        if remark := note_setting(row, layer, setting, *inputs):
            self._notes.append(_SPARSE if needs_stock(inputs[0]) else remark)
        row.note = "; ".join(dict.fromkeys(self._notes)) or None
        if setting.numerics is not None and not setting.calibrating:
            rounded = layer._mp_rounded_inputs(setting.numerics, *inputs)
            saved = sum(_saved_bytes(x, layer._mp_runs_in(setting.numerics)) for x in rounded)
            row.saved_input_bytes = (row.saved_input_bytes or 0) + saved
        self._precisions.append(row.precision)
        row.precision = distinct(self._precisions)


def note_setting(row: Row, layer: ConvertedLayer, setting: Setting, *arguments: Any) -> str | None:
    """Fill in the row's precision, and return the layer's remark on it."""
    numerics, calibrating = setting.numerics, setting.calibrating
    if numerics is None or calibrating:
        row.precision, row.recipe = STOCK, None
        if calibrating:
            return "calibrating"
        if not function_setting().denied.isdisjoint(layer._mp_operators):
            return "stock maths: its region denies it"
        return "stock maths until a region sets a precision"
    used = layer._mp_runs_in(numerics)
    row.precision, row.recipe = used.precision, used.recipe
    return layer._mp_remark(numerics, *arguments)


def note_products(row: Row, products: list[Product]) -> None:
    if products:
        row.kernel = distinct([p.kernel for p in products])
        row.backend = distinct([p.backend for p in products])
        row.reason = distinct([p.reason for p in products])
        row.redone = max(p.redone for p in products)


def _note_error(
    row: Row, result: Any, reference: Callable[[], Tensor], random_state: Tensor
) -> None:
    output = result[0] if isinstance(result, tuple) else result
    if output.is_meta:
        return
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        torch.set_rng_state(random_state)  # For the same dropout.
        error = _relative_error(output, reference())
    if row.error is None or error > row.error or math.isnan(error):
        row.error = error


def _saved_bytes(input: Tensor, numerics: Numerics) -> int:
    if numerics.recipe is None or numerics.recipe.bf16_weight_gradient:
        return 2 * input.numel()
    is_padded = numerics.precision == "int8" and not input.is_nested
    return int8_linear.saved_bytes(input) if is_padded else input.numel()


def _relative_error(output: Tensor, reference: Tensor) -> float:
    if output.is_nested:
        output, reference = (
            torch.cat([part.flatten() for part in nested.unbind()])
            for nested in (output, reference)
        )
    difference = (output.double() - reference.double()).norm()
    return 0.0 if difference == 0 else float(difference / reference.double().norm())
