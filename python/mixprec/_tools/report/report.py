"""``report``: what each layer of a model really does."""

from typing import Any

import torch
from torch import nn

from mixprec._autocast.calls import function_setting
from mixprec._compile import CompiledForward
from mixprec._compile.timing import timed_parts
from mixprec._core.checks import check_model
from mixprec._core.precedence import resolve
from mixprec._core.recipes import DelayedScaling
from mixprec._quantization.quantize import why_not_quantized
from mixprec._tools.dry_run import dry_run
from mixprec._tools.report.meter import FUSED_PARENT, Meter, note_products, note_setting
from mixprec._tools.report.op_log import CURRENT_SCALING, NonFinite, OpCall, OpLog
from mixprec._tools.report.quantized import describe
from mixprec._tools.report.rows import STOCK, Left, Op, Ops, Report, Row, Share, distinct
from mixprec._torch.modules import AnyConvolution
from mixprec.nn._conversion.bypasses import behind_open_fast_path, never_called
from mixprec.nn._conversion.classes import class_after_convert
from mixprec.nn._conversion.convert import why_not_convertible
from mixprec.nn._conversion.coverage import LOOKUPS, matrices, own_parameters
from mixprec.nn._conversion.kinds import has_converted_form, has_quantized_form
from mixprec.nn._frozen.base import REPLACED, QuantizedLayer
from mixprec.nn._frozen.weight import stored_bytes
from mixprec.nn._layer import ConvertedLayer, OwnLayer

_UNCONVERTED = "excluded, or not converted"
_REACHED = "not converted, but its calls reach our kernels"
_NEVER_CALLED = "never called for these inputs"
# These get a row too, so that nobody takes them for accelerated.
_UNSUPPORTED = (AnyConvolution, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)


def report(model: nn.Module, /, *example_inputs: Any, **kwargs: Any) -> Report:
    """Describe each layer: its precision, kernel, bytes and error, or why it was skipped.

    Given inputs, it calls ``model(*example_inputs, **kwargs)`` once to measure. That changes
    no state. Without inputs there are no kernels, errors, ``ops`` or ``first_non_finite``. A
    compiled model is called a second time, for the ``shares`` of its time.
    """
    check_model(model)
    bypassed, fused = never_called(model), behind_open_fast_path(model)
    result = Report()
    converted: list[tuple[ConvertedLayer | QuantizedLayer, Row]] = []
    has_quantized = any(isinstance(module, QuantizedLayer) for module in model.modules())
    unquantized = why_not_quantized(model) if has_quantized else {}
    listed = (*_UNSUPPORTED, *LOOKUPS) if has_quantized else _UNSUPPORTED
    for name, module in model.named_modules():
        if not has_converted_form(module) and not isinstance(module, listed):
            continue
        row = Row(
            name, type(module).__name__, sum(map(stored_bytes, own_parameters(module).values()))
        )
        row.skipped = bypassed.get(id(module)) or _why_skipped(module, unquantized)
        if row.skipped is None and isinstance(module, QuantizedLayer):
            row.precision = module._mp_precision()
            row.note = FUSED_PARENT if id(module) in fused else describe(module)
            converted.append((module, row))
        elif row.skipped is None and isinstance(module, ConvertedLayer):
            remark = note_setting(row, module, module._mp_current_setting())
            row.note = FUSED_PARENT if id(module) in fused else remark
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
        if any(isinstance(vars(part).get("forward"), CompiledForward) for part in model.modules()):
            result.shares = _time_compiled(model, example_inputs, kwargs)
    _note_coverage(result, model)
    return result


def _time_compiled(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Share]:
    with dry_run(model, eager=False), timed_parts() as parts:
        model(*args, **kwargs)
    groups: dict[tuple[str, str | None], list[float]] = {}
    for part in parts:
        groups.setdefault((part.name, part.reason), []).append(part.seconds)
    total = sum(part.seconds for part in parts)
    shares = [Share(name, len(x), sum(x) / total, reason) for (name, reason), x in groups.items()]
    return sorted(shares, key=lambda share: -share.share)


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


def _note_unconverted(rows: list[Row], calls: list[OpCall]) -> None:
    """A region or ``accelerate`` may have run a layer on our kernels without converting it."""
    ours: dict[str, list[OpCall]] = {}
    for call in calls:
        if call.products or call.precision == "int8":
            ours.setdefault(call.module, []).append(call)
    for row in rows:
        if own := ours.get(row.name):
            row.precision, row.skipped = distinct([call.precision for call in own]), None
            row.note = "; ".join(dict.fromkeys([_REACHED, *(c.note for c in own if c.note)]))
            row.calls = len(own)
            note_products(row, [product for call in own for product in call.products])


def _count_ops(calls: list[OpCall]) -> Ops:
    groups: dict[tuple[str, str, str | None], list[OpCall]] = {}
    for call in calls:
        groups.setdefault((call.name, call.precision, call.note), []).append(call)
    ops = Ops()
    for (name, precision, note), group in groups.items():
        kernels = [product.kernel for call in group for product in call.products]
        ops.append(Op(name, precision, len(group), distinct(kernels) or None, note))
    return ops


def _why_skipped(module: nn.Module, unquantized: dict[int, str]) -> str | None:
    if not has_quantized_form(module):
        return "this kind of layer is not supported"
    if isinstance(module, QuantizedLayer) and len(module._mp_weights()) < len(module._mp_frozen):
        return f"it {REPLACED}"
    if isinstance(module, OwnLayer):
        return None
    return why_not_convertible(module) or unquantized.get(id(module)) or _UNCONVERTED


def _measure(
    model: nn.Module,
    converted: list[tuple[ConvertedLayer | QuantizedLayer, Row]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[list[OpCall], NonFinite | None]:
    log = OpLog(model)
    with dry_run(model):
        # A hook on a layer would close its parent's fused path. The dry run removes the meters.
        for layer, row in converted:
            vars(layer)["_mp_run"] = Meter(layer, row, log)
        with log.watching():
            output = model(*args, **kwargs)
    for layer, row in converted:
        if row.calls == 0 and isinstance(layer, QuantizedLayer):
            row.skipped = _NEVER_CALLED  # Its weight is frozen all the same.
        elif row.calls == 0:
            row.precision, row.recipe = STOCK, None
            row.skipped = _NEVER_CALLED
            row.note = FUSED_PARENT if row.note == FUSED_PARENT else None
    return log.calls, log.first_non_finite(output)
