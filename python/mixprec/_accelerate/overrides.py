"""Puts the routes in front of stock's kernels in torch's dispatcher, and takes them out."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import convolution, products, widened
from .routes import Route, accelerated

ROUTES = products.ROUTES | convolution.ROUTES | widened.ROUTES

_library: torch.library.Library | None = None


def _kernel(route: Route, stock: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        if arguments[0].dtype in accelerated:
            result = route(*arguments, **options)
            if result is not None:
                return result
        return stock(keys, *arguments, **options)

    return kernel


def _autocast_kernel(route: Route, stock: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: Any, *arguments: Any) -> Any:
        if torch.get_autocast_dtype("cpu") in accelerated:
            return route(*arguments)
        return stock(keys, *arguments)

    return kernel


def is_installed() -> bool:
    return _library is not None


def install() -> None:
    global _library
    if _library is not None:
        return
    library = torch.library.Library("aten", "IMPL")

    def override(name: str, key: str, kernel: Callable[..., Any]) -> None:
        stock: Any = torch.library.get_kernel(f"aten::{name}", key)
        library.impl(name, kernel(stock.call_boxed), key, with_keyset=True, allow_override=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, route in ROUTES.items():
            override(name, "CPU", functools.partial(_kernel, route))
        lstm = functools.partial(_autocast_kernel, widened.lstm_layer_under_autocast)
        override("mkldnn_rnn_layer", "AutocastCPU", lstm)
    _library = library


def remove() -> None:
    """The dispatcher frees a kernel even while another thread is calling it.

    So while there are other threads the overrides stay, and pass every call on to stock.
    """
    global _library
    if _library is not None and len(sys._current_frames()) == 1:
        _library._destroy()
        _library = None
