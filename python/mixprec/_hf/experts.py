"""transformers' experts interface, which `use_experts_implementation` gives a class."""

import sys
from typing import Any

from torch import Tensor


def is_experts(cls: type) -> bool:
    """Such a class has a ``forward`` from the interface's own module."""
    interface = sys.modules.get("transformers.integrations.moe")
    scope = getattr(vars(cls).get("forward"), "__globals__", None)
    return interface is not None and scope is vars(interface) and hasattr(cls, "_apply_gate")


def product_name(function: Any) -> str:
    """While it is compiled, transformers has an operator of its own for float32 experts."""
    return "grouped_mm" if getattr(function, "__name__", "") == "grouped_mm_fallback" else ""


def between(layer: Any, rows: Tensor) -> Tensor:
    return layer._apply_gate(rows) if layer.has_gate else layer.act_fn(rows)


def after(layer: Any, rows: Tensor, indices: Tensor) -> Tensor:
    return layer._apply_post_expert_norm(rows, indices)
