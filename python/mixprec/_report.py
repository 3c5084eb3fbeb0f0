"""``report``: what each layer of a model really does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ._arguments import check_model
from ._autocast.regions import Setting
from ._bypasses import behind_open_fast_path, never_called
from ._convert import is_supported, obstacle
from ._dry_run import dry_run
from ._ops import Numerics, Product, recording
from ._recipes import Recipe
from .nn._layer import ConvertedLayer

_STOCK = "stock"
_FUSED_PARENT = "its parent's fused path bypasses it in eval mode: convert the parent"
# Listed so that nobody takes them for accelerated.
_UNSUPPORTED = (nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)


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
            remark = _note_setting(row, module, module._current_setting())
            row.note = _FUSED_PARENT if id(module) in fused else remark
            converted.append((module, row))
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
    parameters = list(module.parameters(recurse=False))
    if nn.utils.parametrize.is_parametrized(module):
        parameters += module.get_submodule("parametrizations").parameters()
    return sum(p.numel() * p.element_size() for p in parameters if not nn.parameter.is_lazy(p))


def _note_setting(row: Row, layer: ConvertedLayer, setting: Setting, *arguments: Any) -> str | None:
    """Fill in the row's precision, and return the layer's remark on it."""
    numerics, calibrating = setting
    if numerics is None or calibrating:
        row.precision, row.recipe = _STOCK, None
        return "calibrating" if calibrating else "stock maths until a region sets a precision"
    row.precision, row.recipe = numerics.precision, numerics.recipe
    return layer._remark(numerics, *arguments)


def _measure(
    model: nn.Module,
    converted: list[tuple[ConvertedLayer, Row]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    with dry_run(model):
        # Hooks would close fused paths that ordinary calls take. The dry run removes the meters.
        for layer, row in converted:
            vars(layer)["_run"] = _Meter(layer, row)
        model(*args, **kwargs)
    for _, row in converted:
        if row.calls == 0:
            row.precision, row.recipe = _STOCK, None
            row.skipped = "never called for these inputs"
            row.note = _FUSED_PARENT if row.note == _FUSED_PARENT else None


class _Meter:
    """Runs a layer and fills its row. Over calls, bytes add up and the worst error stays."""

    def __init__(self, layer: ConvertedLayer, row: Row) -> None:
        self._layer, self._run, self._row = layer, layer._run, row
        self._products: list[Product] = []
        self._precisions: list[str] = []
        self._notes = [_FUSED_PARENT] if row.note == _FUSED_PARENT else []

    def __call__(self, setting: Setting, *arguments: Any) -> Any:
        random_state = torch.get_rng_state()
        with recording() as products:
            result = self._run(setting, *arguments)
        self._count(setting, arguments)
        self._note_products(products)
        output = result[0] if isinstance(result, tuple) else result
        if not output.is_meta:
            with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
                torch.set_rng_state(random_state)  # For the same dropout.
                self._note_error(output, self._layer._multiply_in_fp32(*arguments))
        return result

    def _count(self, setting: Setting, arguments: tuple[Any, ...]) -> None:
        row = self._row
        row.calls += 1
        if remark := _note_setting(row, self._layer, setting, *arguments):
            self._notes.append(remark)
        row.note = "; ".join(dict.fromkeys(self._notes)) or None
        if setting.numerics is not None and not setting.calibrating:
            inputs = self._layer._rounded_inputs(setting.numerics, *arguments)
            saved = sum(x.numel() for x in inputs) * _saved_element_size(setting.numerics)
            row.saved_input_bytes = (row.saved_input_bytes or 0) + saved
        self._precisions.append(row.precision)
        row.precision = _distinct(self._precisions)

    def _note_products(self, latest: list[Product]) -> None:
        self._products += latest
        if products := self._products:
            self._row.kernel = _distinct([p.kernel for p in products])
            self._row.backend = _distinct([p.backend for p in products])
            self._row.reason = _distinct([p.reason for p in products])
            self._row.redone = max(p.redone for p in products)

    def _note_error(self, output: Tensor, reference: Tensor) -> None:
        error = _relative_error(output, reference)
        if self._row.error is None or error > self._row.error or math.isnan(error):
            self._row.error = error


def _saved_element_size(numerics: Numerics) -> int:
    return 1 if numerics.recipe is not None and not numerics.recipe.bf16_weight_gradient else 2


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
