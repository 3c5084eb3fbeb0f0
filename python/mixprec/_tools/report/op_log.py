"""Watches a model's run for ``report``: each operator's precision, and the first NaN."""

import contextlib
import enum
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mixprec._core.numerics import DTYPES, KernelSettings, Numerics
from mixprec._core.precedence import Setting
from mixprec._core.recipes import DelayedScaling
from mixprec._core.state import NO_OVERRIDES, thread, update_thread
from mixprec._ops import Product, recording
from mixprec._ops.attention import product_numerics
from mixprec._ops.checks import PLAIN_TYPES
from mixprec._ops.frozen import Scheme, is_int4
from mixprec._ops.int8_linear import INT8_OUTPUT
from mixprec._tools.report.running_module import RunningModule
from mixprec._torch.dispatch_mode import DispatchMode
from mixprec._torch.pytree import tree_leaves

CURRENT_SCALING = "current scaling: DelayedScaling keeps its state in converted layers"

_DTYPE_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
}
_FORMAT_NAMES = ("fp32", "bf16", "fp16", "fp8", "fp8")


class _Finiteness(enum.IntEnum):
    FINITE = 0
    INFINITY = 1
    NAN = 2


@dataclass
class OpCall:
    """One call of an operator."""

    name: str
    module: str
    precision: str
    products: list[Product]
    note: str | None = None


@dataclass(frozen=True)
class NonFinite:
    """Where NaN or infinity first appeared."""

    op: str
    module: str
    precision: str
    value: str  # "NaN" or "infinity"
    produced: bool  # False if it came with the model's inputs or parameters

    def __str__(self) -> str:
        verb = "produced by" if self.produced else "passed in to"
        place = self.module or "(model)"
        return f"first {self.value}: {verb} {self.op} in {place}, in {self.precision}"


def _finiteness(values: Any) -> _Finiteness:
    """That of the worst among them."""
    has_nan = has_infinity = False
    for value in tree_leaves(values):
        if isinstance(value, float):  # Such as the -inf that fills a mask.
            has_nan, has_infinity = has_nan or math.isnan(value), has_infinity or math.isinf(value)
        elif type(value) in PLAIN_TYPES and value.dtype in _DTYPE_NAMES:
            for part in value.unbind() if value.is_nested else [value]:
                if part.layout == torch.strided and not part.is_meta and not part.isfinite().all():
                    has_nan, has_infinity = has_nan or bool(part.isnan().any()), True
    if has_nan:
        return _Finiteness.NAN
    return _Finiteness.INFINITY if has_infinity else _Finiteness.FINITE


def _precision_of(values: Any) -> str | None:
    dtypes = (x.dtype for x in tree_leaves(values) if isinstance(x, Tensor))
    return next((_DTYPE_NAMES[dtype] for dtype in dtypes if dtype in _DTYPE_NAMES), None)


class OpLog(DispatchMode):
    """Regions and our layers report their calls to it, under the names in ``allow`` and ``deny``.

    It sees all other calls in the dispatcher, under ATen's names.
    """

    supports_higher_order_operators = True  # Such as `torch.cond`.

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: list[OpCall] = []
        # What the running call has said of itself, as through `describe_call`.
        self.description: tuple[str, str | None] | None = None
        self._module = RunningModule(model)
        self._paused = False
        self._produced: NonFinite | None = None
        self._passed_in: NonFinite | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer = thread.state.observer
        try:
            update_thread(observer=self)
            with self._module.tracking(), self:
                yield
        finally:
            update_thread(observer=outer)

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """For the report's own arithmetic, which regions must not change either."""
        paused, functions = self._paused, thread.state.functions
        try:
            self._paused = True
            update_thread(functions=NO_OVERRIDES)
            yield
        finally:
            self._paused = paused
            update_thread(functions=functions)

    def first_non_finite(self, output: Any) -> NonFinite | None:
        # Masks hold infinity too, so one that was passed in counts only if the output has it.
        return self._produced or (self._passed_in if _finiteness(output) else None)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Collectives fill their buffers later, so until then those may hold anything.
        if self._paused or getattr(op, "is_view", False) or op.namespace in ("c10d", "fsdp"):
            return op(*args, **kwargs)
        name, precision = op.__name__.partition(".")[0].lstrip("_"), None
        if op.namespace == "mp" and name in ("frozen_forward", "frozen_packed_forward"):
            name, precision = "frozen", "int8" if args[1].dtype == torch.int8 else "fp8"
            if is_int4(Scheme(*args[4:9]), args[11:]):  # Only packed codes come with a shape.
                precision = "int4"
        elif op.namespace == "mp" and name == "attention_forward":
            name, precision = "attention", _FORMAT_NAMES[DTYPES.index(args[6])]
        elif op.namespace == "mp" and name.endswith("_forward"):
            *_, settings, geometry, _dtype, _copies = args
            format = KernelSettings(*settings).forward_format
            name, precision = name.removesuffix("_forward"), _FORMAT_NAMES[format]
            if name == "int8_linear" and geometry[0] & INT8_OUTPUT:
                precision = "int8"
        return self.watch(name, lambda: op(*args, **kwargs), (args, kwargs), precision)

    def watch_call(
        self, name: str, run: Any, setting: Setting, function: Any, args: Any, kwargs: Any
    ) -> Any:
        """A functional call in a region. ``run`` returns its result, and the numerics it used."""
        is_nested = self._paused

        def call() -> Any:
            result, numerics = run(name, setting, function, args, kwargs)
            if numerics is not None and not is_nested:
                self.description = self.description or _describe(name, numerics)
            return result

        return self.watch(name, call, (args, kwargs))

    def watch(
        self, name: str, call: Callable[[], Any], operands: Any, precision: str | None = None
    ) -> Any:
        """Logs ``call`` as one operator. By default its result's dtype tells its precision."""
        if self._paused or "empty" in name:  # Unfilled memory may hold NaN.
            with self._pause():
                return call()
        with self.unseen():  # A call in place overwrites its operand.
            received = _finiteness(operands) if name.endswith("_") else None
        self.description = None
        with self._pause(), recording() as products:
            result = call()
        precision, note = self.description or (precision, None)
        with self.unseen():
            if precision := precision or _precision_of(result):
                self.calls.append(OpCall(name, self._module.name, precision, products, note))
                if self._produced is None and (returned := _finiteness(result)):
                    self._blame(returned, _finiteness(operands) if received is None else received)
        return result

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _blame(self, returned: _Finiteness, received: _Finiteness) -> None:
        call, value = self.calls[-1], "NaN" if returned is _Finiteness.NAN else "infinity"
        finding = NonFinite(call.name, call.module, call.precision, value, returned > received)
        if finding.produced:
            self._produced = finding
        elif self._passed_in is None:
            self._passed_in = finding


def _describe(name: str, numerics: Numerics) -> tuple[str, str | None]:
    if name == "scaled_dot_product_attention":
        return product_numerics(numerics).precision, "softmax in fp32"
    delayed = isinstance(numerics.recipe, DelayedScaling)
    return numerics.precision, CURRENT_SCALING if delayed else None
