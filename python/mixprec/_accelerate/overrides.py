"""Puts our kernels in front of stock's in torch's dispatcher, and takes them out."""

import functools
import threading
import warnings
from collections.abc import Callable
from threading import current_thread
from typing import Any

import torch

from mixprec._accelerate import attention, convolution, lstm, matmul
from mixprec._core.precedence import resolve
from mixprec._core.state import Kernel, Replacement
from mixprec._torch.dispatcher import FUSED_LAYERS, current_kernel, unregister

ACCELERATED = Replacement(
    "accelerate",
    matmul.VECTOR_KERNELS | matmul.MATRIX_KERNELS | convolution.KERNELS | attention.KERNELS,
)

_COMPOSITE = "CompositeImplicitAutograd"
# Takes the dispatch keys and then the operator's arguments, as does stock's kernel.
_Override = Callable[..., Any]
# Each installation's kernels are kept, and this many were measured to take 8 MB.
_MAX_INSTALLATIONS = 256


def _override(name: str, stock: _Override) -> _Override:
    def override(keys: Any, *arguments: Any, **options: Any) -> Any:
        current_thread()  # See `_Overrides`.
        replacement = resolve(kernel=arguments[0].dtype)
        if replacement is not None and name in replacement.kernels:
            result = replacement.kernels[name](*arguments, **options)
            if result is not None:
                return result
        return stock(keys, *arguments, **options)

    return override


def _autocast_override(kernel: Kernel, stock: _Override) -> _Override:
    def override(keys: Any, *arguments: Any) -> Any:
        current_thread()
        if resolve(kernel=torch.get_autocast_dtype("cpu")) is ACCELERATED:
            return kernel(*arguments)
        return stock(keys, *arguments)

    return override


class _Overrides:
    """For each operator and dispatch key, what makes our override out of stock's kernel.

    The dispatcher has no lock, and frees a kernel even while a thread is calling it. So while
    there are other threads the overrides stay, and pass every call on to stock. ``threading``
    lists a thread that it did not start once that has called ``current_thread``, which each
    override does. Such a thread's first call may still be waiting for the GIL when the overrides
    go, so they are never freed. To bound that memory, the last installation allowed stays for good.
    """

    def __init__(self, makers: dict[tuple[str, str], Callable[[_Override], _Override]]) -> None:
        self._makers = makers
        self._library: torch.library.Library | None = None
        self._kept: list[list[object]] = []

    def is_installed(self) -> bool:
        return self._library is not None

    def set_installed(self, installed: bool) -> None:
        if installed and self._library is None:
            library = torch.library.Library("aten", "IMPL")
            try:
                self._register(library)
                self._library = library
            except BaseException:  # A second try would take these kernels for stock's.
                unregister(library)
                raise
        elif not installed and self._library is not None and self._may_remove():
            _, self._library = unregister(self._library), None  # One line, for an interrupt's sake.

    def _may_remove(self) -> bool:
        return len(self._kept) < _MAX_INSTALLATIONS and [current_thread()] == threading.enumerate()

    def _register(self, library: torch.library.Library) -> None:
        kept: list[object] = []
        self._kept.append(kept)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for (name, key), make in self._makers.items():
                runtime_key = "CPU" if key == _COMPOSITE else key
                override = make(current_kernel(name, runtime_key).call_boxed)
                library.impl(name, override, key, with_keyset=True, allow_override=True)
                kept.append(current_kernel(name, runtime_key))


_lstm = functools.partial(_autocast_override, lstm.lstm_layer_under_autocast)
KERNELS = _Overrides(
    {(name, "CPU"): functools.partial(_override, name) for name in ACCELERATED.kernels}
    | {("mkldnn_rnn_layer", "AutocastCPU"): _lstm}
)
# For replacements that need whole layers: at the CPU key a Linear is just one more product.
# `linear` stays composite, since a CPU kernel of its own would stop compilers from decomposing it.
LAYERS = _Overrides(
    {("linear", _COMPOSITE): functools.partial(_override, "linear")}
    | {(name, "CPU"): functools.partial(_override, name) for name in FUSED_LAYERS}
)
