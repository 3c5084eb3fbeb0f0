"""``report``: what each layer of a model really does."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mixprec._autocast.calls import function_setting
from mixprec._core.checks import check_model
from mixprec._core.numerics import Numerics
from mixprec._core.precedence import Setting, resolve
from mixprec._core.recipes import DelayedScaling
from mixprec._ops import Product, recording
from mixprec._quantization.quantize import why_not_quantized
from mixprec._tools.dry_run import dry_run
from mixprec._tools.report.op_log import CURRENT_SCALING, Call, NonFinite, OpLog
from mixprec._tools.report.quantized import describe, float_result
from mixprec._tools.report.rows import STOCK, Left, Op, Ops, Report, Row, distinct
from mixprec.nn._conversion.bypasses import behind_open_fast_path, never_called
from mixprec.nn._conversion.classes import class_after_convert
from mixprec.nn._conversion.convert import why_not_convertible
from mixprec.nn._conversion.coverage import LOOKUPS, matrices, own_parameters
from mixprec.nn._conversion.kinds import has_converted_form, has_quantized_form
from mixprec.nn._frozen.base import REPLACED, QuantizedLayer
from mixprec.nn._frozen.weight import FrozenWeight
from mixprec.nn._layer import ConvertedLayer, OwnLayer, needs_stock

_UNCONVERTED = "excluded, or not converted"
_REACHED = "not converted, but its calls reach our kernels"
_NEVER_CALLED = "never called for these inputs"
_SPARSE = "stock multiplies a sparse input"
_FUSED_PARENT = "its parent's fused path bypasses it in eval mode: convert the parent"
# Listed so that nobody takes them for accelerated.
_UNSUPPORTED = (nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)


def report(model: nn.Module, /, *example_inputs: Any, **kwargs: Any) -> Report:
    """Describe each layer: its precision, kernel, bytes and error, or why it was skipped.

    Given inputs, it calls ``model(*example_inputs, **kwargs)`` once to measure. That changes
    no state. Without inputs there are no kernels, errors, ``ops`` or ``first_non_finite``.
    """
    check_model(model)
    bypassed, fused = never_called(model), behind_open_fast_path(model)
    result = Report()
    converted: list[tuple[OwnLayer, Row]] = []
    has_quantized = any(isinstance(module, QuantizedLayer) for module in model.modules())
    unquantized = why_not_quantized(model) if has_quantized else {}
    listed = (*_UNSUPPORTED, *LOOKUPS) if has_quantized else _UNSUPPORTED
    for name, module in model.named_modules():
        if not has_converted_form(module) and not isinstance(module, listed):
            continue
        row = Row(name, type(module).__name__, _parameter_bytes(module))
        row.skipped = bypassed.get(id(module)) or _why_skipped(module, unquantized)
        if row.skipped is None and isinstance(module, QuantizedLayer):
            row.precision = module._mp_precision()
            row.note = _FUSED_PARENT if id(module) in fused else describe(module)
            converted.append((module, row))
        elif row.skipped is None and isinstance(module, ConvertedLayer):
            remark = _note_setting(row, module, module._mp_current_setting())
            row.note = _FUSED_PARENT if id(module) in fused else remark
            converted.append((module, row))
        elif (
            row.skipped == _UNCONVERTED
            and has_converted_form(module)
            and not (example_inputs or kwargs)
        ):
            _note_region(row, module)
        result.rows.append(row)
    if example_inputs or kwargs:
        calls, result.first_non_finite = _measure(model, converted, example_inputs, kwargs)
        result.ops = _count_ops(calls)
        _note_unconverted([row for row in result if row.skipped is not None], calls)
    _note_coverage(result, model)
    return result


def _note_coverage(result: Report, model: nn.Module) -> None:
    paths = {id(module): path for path, module in model.named_modules()}
    by_name = {row.name: row for row in result}
    rows = {key: by_name[path] for key, path in paths.items() if path in by_name}
    low = {key for key, row in rows.items() if row.precision != STOCK}
    every = matrices(model)
    for matrix in every:
        if matrix.is_frozen or matrix.is_weight_of(low):
            continue
        layer = matrix.holders[0][0]
        row = rows.get(id(layer))
        reason = None if row is None or id(layer) in low else row.skipped or row.note
        if reason is None and isinstance(layer, LOOKUPS):
            reason = "it only looks rows up; quantize makes an Embedding smaller"
        reason = reason or f"{type(layer).__name__} uses it in its own code"
        result.left.append(Left(matrix.name, paths[id(layer)], matrix.bytes, reason))
    if total := sum(matrix.bytes for matrix in every):
        result.coverage = (total - sum(x.bytes for x in result.left)) / total


def _note_region(row: Row, module: nn.Module) -> None:
    """What the region around the report does to a layer that was not converted."""
    layer: Any = class_after_convert(module)
    if replacement := resolve(kernel=torch.float32):
        row.note = f"{replacement.source} is on: give example inputs to see what it does here"
    setting = function_setting()
    if setting.numerics is None:
        return
    if setting.allowed.issuperset(layer._mp_operators):
        delayed = isinstance(setting.numerics.recipe, DelayedScaling)
        row.precision, row.skipped = setting.numerics.precision, None
        row.note = f"{_REACHED}; {CURRENT_SCALING}" if delayed else _REACHED


def _note_unconverted(rows: list[Row], calls: list[Call]) -> None:
    """A region or accelerate() may have brought them to our kernels all the same."""
    ours: dict[str, list[Call]] = {}
    for call in calls:
        if call.products or call.precision == "int8":
            ours.setdefault(call.module, []).append(call)
    for row in rows:
        if own := ours.get(row.name):
            row.precision, row.skipped = distinct([call.precision for call in own]), None
            row.note = "; ".join(dict.fromkeys([_REACHED, *(c.note for c in own if c.note)]))
            row.calls = len(own)
            _note_products(row, [product for call in own for product in call.products])


def _count_ops(calls: list[Call]) -> Ops:
    groups: dict[tuple[str, str, str | None], list[Call]] = {}
    for call in calls:
        groups.setdefault((call.name, call.precision, call.note), []).append(call)
    ops = Ops()
    for (name, precision, note), group in groups.items():
        kernels = [product.kernel for call in group for product in call.products]
        ops.append(Op(name, precision, len(group), distinct(kernels) or None, note))
    return ops


def _note_products(row: Row, products: list[Product]) -> None:
    if products:
        row.kernel = distinct([p.kernel for p in products])
        row.backend = distinct([p.backend for p in products])
        row.reason = distinct([p.reason for p in products])
        row.redone = max(p.redone for p in products)


def _why_skipped(module: nn.Module, unquantized: dict[int, str]) -> str | None:
    if not has_quantized_form(module):
        return "this kind of layer is not supported"
    if isinstance(module, QuantizedLayer) and len(module._mp_weights()) < len(module._mp_frozen):
        return f"it {REPLACED}"
    if isinstance(module, OwnLayer):
        return None
    return why_not_convertible(module) or unquantized.get(id(module)) or _UNCONVERTED


def _parameter_bytes(module: nn.Module) -> int:
    stored = [
        p.stored.tensors().values() if isinstance(p, FrozenWeight) else [p]
        for p in own_parameters(module).values()
    ]
    return sum(p.numel() * p.element_size() for group in stored for p in group)


def _note_setting(row: Row, layer: ConvertedLayer, setting: Setting, *arguments: Any) -> str | None:
    """Fill in the row's precision, and return the layer's remark on it."""
    numerics, calibrating = setting.numerics, setting.calibrating
    if numerics is None or calibrating:
        row.precision, row.recipe = STOCK, None
        if calibrating:
            return "calibrating"
        if not function_setting().denied.isdisjoint(layer._mp_operators):
            return "stock maths: its region denies it"
        return "stock maths until a region sets a precision"
    row.precision, row.recipe = numerics.precision, numerics.recipe
    return layer._mp_remark(numerics, *arguments)


def _measure(
    model: nn.Module,
    converted: list[tuple[OwnLayer, Row]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[list[Call], NonFinite | None]:
    log = OpLog(model)
    with dry_run(model):
        # Hooks would close fused paths that ordinary calls take. The dry run removes the meters.
        for layer, row in converted:
            meter: Any = _QuantizedMeter if isinstance(layer, QuantizedLayer) else _Meter
            vars(layer)["_mp_run"] = meter(layer, row, log)
        with log.watching():
            output = model(*args, **kwargs)
    for layer, row in converted:
        if row.calls == 0 and isinstance(layer, QuantizedLayer):
            row.skipped = _NEVER_CALLED  # Its weight is at 8 bits all the same.
        elif row.calls == 0:
            row.precision, row.recipe = STOCK, None
            row.skipped = _NEVER_CALLED
            row.note = _FUSED_PARENT if row.note == _FUSED_PARENT else None
    return log.calls, log.first_non_finite(output)


class _Meter:
    """Runs a layer and fills its row. Over calls, bytes add up and the worst error stays."""

    def __init__(self, layer: ConvertedLayer, row: Row, log: OpLog) -> None:
        self._layer, self._run, self._row, self._log = layer, layer._mp_run, row, log
        self._products: list[Product] = []
        self._precisions: list[str] = []
        self._notes = [_FUSED_PARENT] if row.note == _FUSED_PARENT else []

    def __call__(self, setting: Setting, *arguments: Any) -> Any:
        random_state = torch.get_rng_state()
        if needs_stock(arguments[0]):
            setting = Setting(None)
        with recording() as products:
            result = self._run_logged(setting, arguments)
        self._products += products
        self._count(setting, arguments)
        reference = self._layer._mp_multiply_in_fp32
        with self._log.unseen():
            _note_products(self._row, self._products)
            _note_error(self._row, result, lambda: reference(*arguments), random_state)
        return result

    def _run_logged(self, setting: Setting, arguments: tuple[Any, ...]) -> Any:
        if setting.numerics is None or setting.calibrating:
            return self._run(setting, *arguments)
        precision, layer = setting.numerics.precision, self._layer
        return self._log.watch(
            layer._mp_operators[0],
            lambda: (self._run(setting, *arguments), precision, None),
            (arguments, list(layer.parameters())),
        )

    def _count(self, setting: Setting, arguments: tuple[Any, ...]) -> None:
        row = self._row
        row.calls += 1
        if remark := _note_setting(row, self._layer, setting, *arguments):
            self._notes.append(_SPARSE if needs_stock(arguments[0]) else remark)
        row.note = "; ".join(dict.fromkeys(self._notes)) or None
        if setting.numerics is not None and not setting.calibrating:
            inputs = self._layer._mp_rounded_inputs(setting.numerics, *arguments)
            saved = sum(x.numel() for x in inputs) * _saved_element_size(setting.numerics)
            row.saved_input_bytes = (row.saved_input_bytes or 0) + saved
        self._precisions.append(row.precision)
        row.precision = distinct(self._precisions)


class _QuantizedMeter:
    """The same for a quantized layer, which no setting changes."""

    def __init__(self, layer: QuantizedLayer, row: Row, log: OpLog) -> None:
        self._layer, self._run, self._row, self._log = layer, layer._mp_run, row, log
        self._products: list[Product] = []

    def __call__(self, *arguments: Any) -> Any:
        layer, row, random_state = self._layer, self._row, torch.get_rng_state()
        with recording() as products:
            result = self._log.watch(
                layer._mp_operators[0],
                lambda: (self._run(*arguments), row.precision, None),
                (arguments, list(layer.parameters())),
            )
        self._products += products
        row.calls += 1
        if needs_stock(arguments[0]):
            row.note = f"weights only: {_SPARSE}"
        with self._log.unseen():
            _note_products(row, self._products)
            _note_error(row, result, lambda: float_result(layer, *arguments), random_state)
        return result


def _note_error(
    row: Row, result: Any, reference: Callable[[], Tensor], random_state: Tensor
) -> None:
    output = result[0] if isinstance(result, tuple) else result
    if output.is_meta:
        return
    with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        torch.set_rng_state(random_state)  # For the same dropout.
        error = _relative_error(output, reference())
    if row.error is None or error > row.error or math.isnan(error):
        row.error = error


def _saved_element_size(numerics: Numerics) -> int:
    return 1 if numerics.recipe is not None and not numerics.recipe.bf16_weight_gradient else 2


def _relative_error(output: Tensor, reference: Tensor) -> float:
    if output.is_nested:
        output, reference = (
            torch.cat([part.flatten() for part in nested.unbind()])
            for nested in (output, reference)
        )
    difference = (output.double() - reference.double()).norm()
    return 0.0 if difference == 0 else float(difference / reference.double().norm())
