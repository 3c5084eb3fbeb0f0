"""What a tensor subclass with its own ``__torch_dispatch__`` needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mixprec._torch.lookup import private, unsupported
from mixprec._torch.tensors import NO_HANDLER

_FEATURE = "quantized weights"

# The operator that `Tensor.to` dispatches when it has to copy.
CAST = private("torch:ops.aten._to_copy.default", _FEATURE)
# Called with a class, a plain tensor and requires_grad. The result shares that tensor's memory.
with_memory_of = private("torch:Tensor._make_subclass", _FEATURE)

_make_wrapper = private("torch:Tensor._make_wrapper_subclass", _FEATURE)
_forbid_data_pointer = private("torch._C:_set_throw_on_mutable_data_ptr", _FEATURE)
# The only operator that `tensor.data = other` runs.
_MAY_TAKE_DATA = "_has_compatible_shallow_copy_type"


def without_memory(cls: type, shape: Sequence[int], dtype: Any, device: torch.device) -> Any:
    """A tensor of ``cls``. C++ code that asks for its address gets an error, not a null pointer."""
    tensor = _make_wrapper(cls, shape, dtype=dtype, device=device)
    _forbid_data_pointer(tensor)
    return tensor


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those that the operator's schema says it changes in place."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [given.get(each.name) for each in declared if each.is_write]


class _Probe(Tensor):
    __torch_function__ = NO_HANDLER
    was_seen = False

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> bool:
        return True


def before_data_assignment(hook: Callable[[Tensor, Tensor], None]) -> torch.library.Library:
    """Runs ``hook(target, source)`` before ``target.data = source``, while the result is kept.

    Only subclasses with a ``__torch_dispatch__`` have the dispatch key, so others pay nothing.
    """
    op, key = f"aten::{_MAY_TAKE_DATA}", "PythonTLSSnapshot"
    library = torch.library.Library("aten", "IMPL")

    def kernel(keys: Any, target: Tensor, source: Tensor) -> bool:
        if isinstance(source, _Probe):
            source.was_seen = True
            return True
        hook(target, source)
        return stock.call_boxed(keys, target, source)

    if hasattr(torch.ops.aten, _MAY_TAKE_DATA):
        stock = torch.library.get_kernel(op, key)
        library.impl(op, kernel, key, with_keyset=True, allow_override=True)
    target, source = (without_memory(_Probe, [0], None, torch.device("cpu")) for _ in range(2))
    target.data = source
    if not source.was_seen:
        raise unsupported(_FEATURE, f"assigning .data does not run {op}")
    return library
