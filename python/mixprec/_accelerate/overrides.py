"""Puts the routes in front of stock's kernels in torch's dispatcher, and takes them out."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from mixprec._accelerate import convolution, products, widened
from mixprec._core.precedence import resolve
from mixprec._core.state import Kernel, Replacement

ACCELERATED = Replacement("accelerate", products.KERNELS | convolution.KERNELS | widened.KERNELS)

FUSED_LAYERS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")

_COMPOSITE = "CompositeImplicitAutograd"
_Kernel = Callable[..., Any]


def _kernel(name: str, stock: _Kernel) -> _Kernel:
    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        replacement = resolve(kernel=arguments[0].dtype)
        if replacement is not None and name in replacement.kernels:
            result = replacement.kernels[name](*arguments, **options)
            if result is not None:
                return result
        return stock(keys, *arguments, **options)

    return kernel


def _autocast_kernel(route: Kernel, stock: _Kernel) -> _Kernel:
    def kernel(keys: Any, *arguments: Any) -> Any:
        if resolve(kernel=torch.get_autocast_dtype("cpu")) is ACCELERATED:
            return route(*arguments)
        return stock(keys, *arguments)

    return kernel


class _Overrides:
    """For each operator and dispatch key, what makes our kernel out of stock's."""

    def __init__(self, makers: dict[tuple[str, str], Callable[[_Kernel], _Kernel]]) -> None:
        self._makers = makers
        self._library: torch.library.Library | None = None

    def is_installed(self) -> bool:
        return self._library is not None

    def set_installed(self, installed: bool) -> None:
        """The dispatcher frees a kernel even while another thread is calling it.

        So while there are other threads the overrides stay, and pass every call on to stock.
        """
        if installed and self._library is None:
            library = torch.library.Library("aten", "IMPL")
            try:
                self._register(library)
                self._library = library
            except BaseException:  # A second try would take these kernels for stock's.
                library._destroy()
                raise
        elif not installed and self._library is not None and len(sys._current_frames()) == 1:
            _, self._library = self._library._destroy(), None

    def _register(self, library: torch.library.Library) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for (name, key), make in self._makers.items():
                stock: Any = torch.library.get_kernel(
                    f"aten::{name}", key.replace(_COMPOSITE, "CPU")
                )
                kernel = make(stock.call_boxed)
                library.impl(name, kernel, key, with_keyset=True, allow_override=True)


_lstm = functools.partial(_autocast_kernel, widened.lstm_layer_under_autocast)
KERNELS = _Overrides(
    {(name, "CPU"): functools.partial(_kernel, name) for name in ACCELERATED.kernels}
    | {("mkldnn_rnn_layer", "AutocastCPU"): _lstm}
)
# At the CPU key a Linear is one more product. A kernel of its own there would stop compilers from
# decomposing it.
LAYERS = _Overrides(
    {("linear", _COMPOSITE): functools.partial(_kernel, "linear")}
    | {(name, "CPU"): functools.partial(_kernel, name) for name in FUSED_LAYERS}
)
