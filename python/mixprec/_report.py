"""``report``: what each layer of a model really does."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ._arguments import check_model
from ._bypasses import behind_open_fast_path, never_called
from ._convert import is_supported, obstacle
from ._dry_run import dry_run
from ._ops import recording
from ._recipes import Recipe
from .nn._layer import ConvertedLayer

_STOCK = "stock"
_BYTES_PER_ELEMENT = {"bf16": 2, "fp16": 2, "fp8": 1}
# Listed so that nobody takes them for accelerated.
_UNSUPPORTED = (
    nn.modules.conv._ConvNd,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.Bilinear,
)


@dataclass
class Row:
    """One layer. The fields from ``calls`` on are measured, so they need example inputs."""

    name: str
    layer: str
    parameter_bytes: int
    precision: str = _STOCK
    recipe: Recipe | None = None
    skipped: str | None = None
    note: str | None = None
    calls: int = 0
    kernel: str | None = None
    backend: str | None = None
    reason: str | None = None
    redone: float | None = None
    saved_input_bytes: int | None = None
    error: float | None = None


@dataclass(repr=False)
class Report:
    """The rows of a model's layers. It prints as a table, and is indexed by layer name."""

    rows: list[Row] = field(default_factory=list)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def __repr__(self) -> str:
        table = [_HEADINGS, *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        low = sum(row.precision != _STOCK for row in self.rows)
        return "\n".join([*lines, f"{low} of {len(self.rows)} layers in low precision"])


_HEADINGS = (
    "layer",
    "type",
    "precision",
    "kernel",
    "parameter bytes",
    "saved input bytes",
    "error",
    "why",
)


def _cells(row: Row) -> tuple[str, ...]:
    precision = row.precision
    if row.recipe is not None:
        precision += f" {row.recipe.fp8_format.value} {type(row.recipe).__name__}"
    remarks = (
        row.skipped and f"skipped: {row.skipped}",
        row.note,
        row.reason,
        f"{row.redone:.1%} redone with FMA" if row.redone else None,
    )
    return (
        row.name or "(model)",
        row.layer,
        precision,
        row.kernel or "-",
        f"{row.parameter_bytes:,}",
        "-" if row.saved_input_bytes is None else f"{row.saved_input_bytes:,}",
        "-" if row.error is None else f"{row.error:.1e}",
        "; ".join(filter(None, remarks)),
    )


def report(model: nn.Module, /, *example_inputs: Any, **kwargs: Any) -> Report:
    """Describe each layer: its precision, kernel, bytes and error, or why it was skipped.

    Given inputs, it calls ``model(*example_inputs, **kwargs)`` once to measure. That changes
    no state. Without inputs there are no kernels and errors.
    """
    check_model(model)
    bypassed, fused = never_called(model), behind_open_fast_path(model)
    result = Report()
    converted: list[tuple[ConvertedLayer, Row]] = []
    for name, module in model.named_modules():
        if not is_supported(module) and not isinstance(module, _UNSUPPORTED):
            continue
        row = Row(name, type(module).__name__, _parameter_bytes(module))
        row.skipped = bypassed.get(id(module)) or _why_skipped(module)
        if row.skipped is None and isinstance(module, ConvertedLayer):
            _note_setting(row, module)
            converted.append((module, row))
            if id(module) in fused:
                row.note = "its parent's fused path bypasses it in eval mode: convert the parent"
        result.rows.append(row)
    if example_inputs or kwargs:
        _measure(model, converted, example_inputs, kwargs)
    return result


def _why_skipped(module: nn.Module) -> str | None:
    if not is_supported(module):
        return "this kind of layer is not supported"
    if isinstance(module, ConvertedLayer):
        return None
    return obstacle(module) or "excluded, or not converted"


def _parameter_bytes(module: nn.Module) -> int:
    # A supported layer's children are its parametrizations. Others' have rows of their own.
    parameters = module.parameters(recurse=is_supported(module))
    return sum(p.numel() * p.element_size() for p in parameters if not nn.parameter.is_lazy(p))


def _note_setting(row: Row, layer: ConvertedLayer) -> None:
    numerics, calibrating = layer._current_setting()
    if numerics is None or calibrating:
        row.precision, row.recipe = _STOCK, None
    else:
        row.precision, row.recipe = numerics.precision, numerics.recipe


def _measure(
    model: nn.Module,
    converted: list[tuple[ConvertedLayer, Row]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    with dry_run(model), contextlib.ExitStack() as hooks:
        for layer, row in converted:
            meter = _Meter(row)
            hooks.enter_context(meter.recordings)
            hooks.enter_context(layer.register_forward_pre_hook(meter.before))
            # First in line, since other hooks may replace the output.
            hooks.enter_context(
                layer.register_forward_hook(meter.after, prepend=True, with_kwargs=True)
            )
        model(*args, **kwargs)
    for _, row in converted:
        if row.calls == 0:
            row.precision, row.recipe = _STOCK, None
            row.skipped = "never called for these inputs"


class _Meter:
    """The hooks that fill one row. Over several calls, bytes add up and the worst error stays."""

    def __init__(self, row: Row) -> None:
        self._row = row
        self.recordings = contextlib.ExitStack()
        self._latest_products: list[Any] = []
        self._products: list[Any] = []
        self._precisions: list[str] = []

    def before(self, layer: nn.Module, args: object) -> None:
        self._latest_products = self.recordings.enter_context(recording())

    def after(self, layer: Any, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
        row = self._row
        input = (*args, *kwargs.values())[0]
        row.calls += 1
        _note_setting(row, layer)
        if row.precision != _STOCK:
            saved = input.numel() * _BYTES_PER_ELEMENT[row.precision]
            row.saved_input_bytes = (row.saved_input_bytes or 0) + saved
        self._precisions.append(row.precision)
        row.precision = _distinct(self._precisions)

        self.recordings.close()
        self._products += self._latest_products
        if products := self._products:
            row.kernel = _distinct([p.kernel for p in products])
            row.backend = _distinct([p.backend for p in products])
            row.reason = _distinct([p.reason for p in products])
            row.redone = max(p.redone for p in products)
        if not output.is_meta:
            with torch.autocast("cpu", enabled=False):
                error = _relative_error(output, layer._multiply_in_fp32(input))
            if row.error is None or error > row.error or math.isnan(error):
                row.error = error


def _distinct(values: list[str]) -> str:
    return ", ".join(dict.fromkeys(values))


def _relative_error(output: Tensor, reference: Tensor) -> float:
    if output.is_nested:
        output, reference = (
            torch.cat([part.flatten() for part in nested.unbind()])
            for nested in (output, reference)
        )
    difference = (output.double() - reference.double()).norm()
    return 0.0 if difference == 0 else float(difference / reference.double().norm())
