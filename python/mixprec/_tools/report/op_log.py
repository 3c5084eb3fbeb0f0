"""Watches a model's run for ``report``: each operator's precision, and the first NaN."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from mixprec._core.numerics import KernelSettings, Numerics
from mixprec._core.precedence import Setting
from mixprec._core.recipes import DelayedScaling
from mixprec._core.state import NO_OVERRIDES, thread, update_thread
from mixprec._ops import Product, recording
from mixprec._ops.checks import PLAIN_TYPES
from mixprec._torch.pytree import tree_leaves

CURRENT_SCALING = "current scaling: DelayedScaling keeps its state in converted layers"

_DTYPE_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
}
_FORMAT_NAMES = ("fp32", "bf16", "fp16", "fp8", "fp8")
_FINITE, _INFINITY, _NAN = range(3)


@dataclass
class Call:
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


def _worst(values: Any) -> int:
    worst = _FINITE
    for value in tree_leaves(values):
        if isinstance(value, float):  # Such as the -inf that fills a mask.
            worst = max(worst, _NAN if math.isnan(value) else int(math.isinf(value)))
        elif type(value) not in PLAIN_TYPES or value.dtype not in _DTYPE_NAMES:
            continue
        elif value.is_nested:
            worst = max(worst, _worst(value.unbind()))
        elif value.layout == torch.strided and not value.is_meta and not value.isfinite().all():
            worst = max(worst, _NAN if value.isnan().any() else _INFINITY)
    return worst


def _precision_of(values: Any) -> str | None:
    dtypes = (x.dtype for x in tree_leaves(values) if isinstance(x, Tensor))
    return next((_DTYPE_NAMES[dtype] for dtype in dtypes if dtype in _DTYPE_NAMES), None)


class OpLog(TorchDispatchMode):
    """Regions and converted layers tell it of their calls, under the names that lists use.

    It sees the rest in the dispatcher, which unlike hooks leaves fused paths open.
    """

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.description: tuple[str, str] | None = None  # set by `describe_call`
        self._names = {id(module): name for name, module in model.named_modules()}
        self._paused = False
        self._produced: NonFinite | None = None
        self._passed_in: NonFinite | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled in a dry run, and skipping would import Dynamo.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer = thread.state.observer
        try:
            update_thread(observer=self)
            with self:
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
        # Masks and unfilled memory are passed around too, so that alone is no finding.
        return self._produced or (self._passed_in if _worst(output) else None)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Collectives fill their buffers later, so until then those may hold anything.
        if self._paused or getattr(op, "is_view", False) or op.namespace in ("c10d", "fsdp"):
            return op(*args, **kwargs)
        name, precision = op.__name__.partition(".")[0].lstrip("_"), None
        if op.namespace == "mp" and name == "frozen_forward":
            name, precision = "frozen", "int8" if args[1].dtype == torch.int8 else "fp8"
        elif op.namespace == "mp" and name.endswith("_forward"):
            *_, settings, _geometry, _dtype, _copies = args
            format = KernelSettings(*settings).forward_format
            name, precision = name.removesuffix("_forward"), _FORMAT_NAMES[format]
        return self.watch(name, lambda: (op(*args, **kwargs), precision, None), (args, kwargs))

    def watch_call(
        self, name: str, run: Any, setting: Setting, function: Any, args: Any, kwargs: Any
    ) -> Any:
        """A functional call in a region."""

        def call() -> tuple[Any, str | None, str | None]:
            result, numerics = run(name, setting, function, args, kwargs)
            return result, *_describe(name, numerics)

        return self.watch(name, call, (args, kwargs))

    def watch(
        self, name: str, call: Callable[[], tuple[Any, str | None, str | None]], operands: Any
    ) -> Any:
        """``call`` returns the result, a precision if its dtype does not tell, and a note."""
        if self._paused or "empty" in name:
            with self._pause():
                return call()[0]
        with self.unseen():
            received = _worst(operands) if name.endswith("_") else None
        self.description = None
        with self._pause(), recording() as products:
            result, precision, note = call()
        precision, note = self.description or (precision, note)
        with self.unseen():
            if precision := precision or _precision_of(result):
                self.calls.append(Call(name, self._running_module(), precision, products, note))
                if self._produced is None and (returned := _worst(result)):
                    self._blame(returned, _worst(operands) if received is None else received)
        return result

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _blame(self, returned: int, received: int) -> None:
        call, value = self.calls[-1], "NaN" if returned == _NAN else "infinity"
        finding = NonFinite(call.name, call.module, call.precision, value, returned > received)
        if finding.produced:
            self._produced = finding
        elif self._passed_in is None:
            self._passed_in = finding

    def _running_module(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == "_call_impl":
                name = self._names.get(id(frame.f_locals.get("self")))
                if name is not None:
                    return name
            frame = frame.f_back
        return ""


def _describe(name: str, numerics: Numerics | None) -> tuple[str | None, str | None]:
    if numerics is None:
        return None, None
    if name == "scaled_dot_product_attention":
        precision = "fp16" if numerics.precision == "fp16" else "bf16"
        return precision, "softmax in fp32; long sequences use torch's fp32 kernel"
    delayed = isinstance(numerics.recipe, DelayedScaling)
    return numerics.precision, CURRENT_SCALING if delayed else None
